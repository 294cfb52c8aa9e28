//! `report` and `--trace`.

use std::fs;

use crate::harness::{Sandbox, hash};

#[test]
fn the_page_stands_alone_and_names_stay_text() {
    let sandbox = Sandbox::new();
    let rows = (0..40).map(|row| {
        format!(
            "{},{}\n",
            row % 2,
            ["<script>alert(1)</script>", "a&b"][row % 2]
        )
    });
    fs::write(
        sandbox.path("data.csv"),
        format!("x,label\n{}", rows.collect::<String>()),
    )
    .unwrap();
    let job = "--num-instances 2 train --json --data data.csv --holdout 0.25 --batch-size 4 --output <b>run --resume";
    sandbox.result(&format!("{job} --epochs 2"));
    sandbox.result(&format!("{job} --epochs 4"));
    assert_eq!(sandbox.run("--dry-run report <b>run").status, 0);
    assert!(!sandbox.path("<b>run/report.html").exists());
    assert_eq!(sandbox.run("report <b>run").status, 0);

    let page = fs::read_to_string(sandbox.path("<b>run/report.html")).unwrap();
    for part in [
        "Loss",
        "Accuracy",
        "Throughput",
        "Restarts",
        "Where the time went",
        "Confusion matrix",
    ] {
        assert!(page.contains(&format!("<h2>{part}")), "{part}");
    }
    for name in [
        "&lt;script&gt;alert(1)&lt;/script&gt;",
        "a&amp;b",
        "&lt;b&gt;run",
    ] {
        assert!(page.contains(name), "{name}");
    }
    for forbidden in ["<script", "<b>run", "src=", "href=", "url(", "NaN"] {
        assert!(!page.contains(forbidden), "{forbidden}");
    }
}

#[test]
fn a_damaged_line_is_left_out_with_a_warning() {
    let sandbox = Sandbox::new();
    sandbox.result("train --json --max-steps 3 --output run");
    let path = sandbox.path("run/metrics.jsonl");
    fs::write(
        &path,
        fs::read_to_string(&path)
            .unwrap()
            .replacen("loss", "lost", 1)
            .trim_end(),
    )
    .unwrap();
    sandbox
        .run("report run")
        .succeeds()
        .says("left out 1 damaged line");
    assert!(
        fs::read_to_string(sandbox.path("run/report.html"))
            .unwrap()
            .contains("steps<dd>3<")
    );
}

#[test]
fn a_folder_that_holds_no_run_is_an_error() {
    Sandbox::new()
        .run("report .")
        .fails_once_with("is not a run folder");
}

#[test]
fn a_trace_has_five_steps_of_every_instance_op_by_op() {
    let sandbox = Sandbox::new();
    let job = "--num-instances 2 train --json --model cnn --max-steps 9";
    assert_eq!(
        hash(&sandbox.result(&format!("{job} --trace trace.json"))),
        hash(&sandbox.result(job))
    );
    let trace: serde_json::Value =
        serde_json::from_slice(&fs::read(sandbox.path("trace.json")).unwrap()).unwrap();
    for instance in 1..=2 {
        let events = trace["traceEvents"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|event| event["pid"] == instance);
        let named = |name: &'static str| {
            events
                .clone()
                .filter(move |event| event["name"].as_str().unwrap().starts_with(name))
        };
        assert_eq!(named("step ").count(), 5);
        for phase in ["forward", "backward"] {
            assert!(
                named("Conv").filter(|event| event["cat"] == phase).count() >= 10,
                "{phase}"
            );
        }
        assert!(events.clone().any(|event| event["cat"] == "communication"));
    }
    sandbox
        .run(&format!("{job} --trace no/trace.json"))
        .fails_once_with("cannot write the trace");
}
