//! Categories, gaps and scales: what a table's training split teaches, and how new rows get it.

use super::tables::table;
use super::*;

const FLATS: &str = "area,city,y\n10,Oslo,0\n,Bern,1\n20,,0\n60,Oslo,1\n";

fn new_rows(train: &DataSet, content: &str, more: &str) -> anyhow::Result<DataSet> {
    options(Folder::new().write("new.csv", content), more).load_unlabelled(&trained_on(train))
}

/// A table whose column `c` has these cells.
fn column_of(cells: impl Iterator<Item = String>) -> String {
    let rows = cells
        .zip(0..)
        .map(|(cell, n)| format!("{cell},1,{}\n", n % 2));
    format!("c,a,y\n{}", String::from_iter(rows))
}

#[test]
fn columns_are_prepared_as_scikit_learn_prepares_them() {
    let folder = Folder::new();
    for (name, fixture) in [
        ("train.parquet", "pandas.parquet"),
        ("test.csv", "test.csv"),
    ] {
        folder.write(name, fs::read(table_fixture(fixture)).unwrap());
    }
    let load = |data: &Path, more| options(data, more).load_splits(&Needs::default()).unwrap();
    let ours = load(
        folder.path(),
        "--label price --task regression --standardize",
    );
    let (ours, theirs) = (
        ours.test.unwrap(),
        load(&table_fixture("prepared.npz"), "").train,
    );
    let numbers = |set: &DataSet| {
        let mut targets = vec![0f32; set.len()];
        set.copy_targets(0..set.len(), &mut targets);
        [samples::<f32>(set, 0), targets].concat()
    };
    assert_eq!(ours.sample_shapes(), theirs.sample_shapes());
    for (ours, theirs) in numbers(&ours).into_iter().zip(numbers(&theirs)) {
        assert!((ours - theirs).abs() < 1e-5, "{ours} is not {theirs}");
    }
}

#[test]
fn text_becomes_categories_and_gaps_are_filled() {
    let set = table(FLATS, "").unwrap();
    let expected = [[10, 0, 0, 1], [30, 0, 1, 0], [20, 1, 0, 0], [60, 0, 0, 1]];
    assert_eq!(samples::<i64>(&set, 0), expected.concat());
    assert_eq!(
        set.notes(),
        [
            "area: numbers, 1 gap filled with the training mean (30)",
            "city: categories, with an input for each of Bern, Oslo, and one for gaps"
        ]
    );
    for gap in ["NA", "NaN", "#N/A", "null", "\"\"", " "] {
        let spelled = FLATS.replace("\n,", &format!("\n{gap},"));
        let spelled = table(spelled.replace(",,", &format!(",{gap},")), "").unwrap();
        assert_eq!(spelled.fingerprint(), set.fingerprint(), "{gap}");
    }
}

#[test]
fn new_rows_are_treated_as_the_training_rows_were() {
    let train = table(FLATS, "").unwrap();
    let new = new_rows(&train, "city,area\nOslo,?\nRome,7\n", "").unwrap();
    assert_eq!(samples::<i64>(&new, 0), [30, 0, 0, 1, 7, 0, 0, 0]);
    assert!(new.warnings()[0].contains("1 row") && new.warnings()[0].contains("(Rome)"));
    let word = new_rows(&train, "city,area\nOslo,big\n", "");
    assert_refused(word, &["row 2, column 2 (area)", "trained with numbers"]);

    let clean = table("a,b,y\n1,5,0\n3,5,1\n", "").unwrap();
    let new = new_rows(&clean, "a,b\n,6\n", "").unwrap();
    assert_eq!(samples::<f32>(&new, 0), [2.0, 6.0]);
}

#[test]
fn nothing_is_learnt_from_held_out_rows() {
    let rows = String::from_iter((0..4).map(|n| format!("{},c{n},{n}.5\n", 1 << n)));
    let file = Folder::new();
    let file = file.write("t.csv", format!("a,c,y\n{rows}"));
    let options = options(file, "--holdout 0.5 --standardize");
    let splits = options.load_splits(&Needs::default()).unwrap();
    // Any two different numbers standardize to -1 and 1.
    let (train, mut targets) = (splits.train, [0f32; 2]);
    train.copy_targets(0..2, &mut targets);
    assert_eq!(samples::<f32>(&train, 0), [-1.0, 1.0, 0.0, 1.0, 0.0, 1.0]);
    assert_eq!(targets, [-1.0, 1.0]);
    let labels = [0, 1].map(|index| train.row(index) as f32 + 0.5);
    assert_eq!(*train.in_label_units(&targets), labels);
    let held = samples::<f32>(&splits.test.unwrap(), 0);
    assert_eq!([&held[1..3], &held[4..]].concat(), [0.0; 4]);
    let scored = options.load_test(&trained_on(&train)).unwrap();
    assert_eq!(samples::<f32>(&scored, 0), held);
}

#[test]
fn most_cells_decide_what_a_column_holds_whichever_comes_first() {
    let column = |cells: &str| table(column_of(cells.split(' ').map(String::from)), "");
    let notes = |cells| column(cells).unwrap().notes()[0].clone();
    assert!(notes("1 1.0 A B 3+ A").ends_with("each of 1, 3+, A, B"));
    assert!(notes("None A B").ends_with("each of A, B, None"));
    assert!(notes("None 1 2").ends_with("mean (1.5)"));
    assert!(notes("NA NA").contains("left out"));
    assert_refused(column("x 1 2"), &["row 2, column 1 (c)", "--categorical"]);
    assert_refused(column("1.5 \"2,5\" \"3,5\""), &["row 3", "decimal mark"]);
    let late_names = table("a,y\n1,7\n2,cat\n3,dog\n", "").unwrap();
    assert_eq!(late_names.class_names().unwrap(), ["7", "cat", "dog"]);
}

#[test]
fn names_keep_their_quotes_and_line_breaks_in_a_long_table() {
    let cells = [
        "plain",
        "\"5\"\" disk\"",
        "\"two\nlines\"",
        "\"3\"\" disk\"",
    ];
    let set = table(column_of((0..20_000).map(|n| cells[n % 4].into())), "").unwrap();
    let four_rows = [
        [0, 0, 1, 0, 1],
        [0, 1, 0, 0, 1],
        [0, 0, 0, 1, 1],
        [1, 0, 0, 0, 1],
    ];
    assert_eq!(samples::<i64>(&set, 0), four_rows.concat().repeat(5000));
    let late = column_of((0..20_000).map(|n| format!("{n}{}", if n < 19_999 { "" } else { "x" })));
    assert_refused(table(late, ""), &["row 20001, column 1"]);
}

#[test]
fn numbers_are_categories_if_an_option_says_so() {
    let set = table("zip,y\n10115,0\n75001.0,1\n10115,1\n", "--categorical zip").unwrap();
    assert_eq!(samples::<i64>(&set, 0), [1, 0, 0, 1, 1, 0]);
    for more in ["", "--categorical zip"] {
        let new = new_rows(&set, "zip\n75001\n", more).unwrap();
        assert_eq!(samples::<i64>(&new, 0), [0, 1]);
    }
}

#[test]
fn free_text_ids_and_dates_are_refused_by_name() {
    let ids = |count| column_of((0..count).map(|n| format!("P{n}")));
    let dates = column_of((0..30).map(|n| format!("2024-01-0{}", 1 + n % 3)));
    let essays = column_of((0..4).map(|_| "word ".repeat(60)));
    for (content, why) in [
        (ids(30), "30 different values in 30 cells"),
        (ids(3000), "free text or an id"),
        (essays, "free text"),
        (dates, "dates"),
    ] {
        let words = ["column \"c\"", why, "--ignore c", "popdist.torch.Job"];
        assert_refused(table(&content, ""), &words);
        assert_eq!(
            table(&content, "--ignore c").unwrap().sample_shapes(),
            [[1]]
        );
    }
    let declared = table(ids(3000), "--categorical c").unwrap();
    assert_eq!(declared.sample_shapes(), [[3001]]);
}

#[test]
fn doubtful_columns_and_short_rows_are_warned_of() {
    for (content, warning) in [
        ("PassengerId,y\n1,0\n2,1\n", "If it is an id"),
        ("c,y\nOslo,0\noslo,1\n", "two categories"),
        ("c,y\nNew York,0\nNew\u{a0}York,1\n", "two categories"),
        ("c,y\nOslo,0\nRome,1\nGrand Total,1\n", "remove that row"),
        ("y,a,b\n0,1,2\n1,3\n", "row 3 ends after 2 of 3 cells"),
    ] {
        assert!(table(content, "").unwrap().warnings()[0].contains(warning));
    }
    assert!(
        table("y,paid,b\n0,1,2\n1,3,\n", "")
            .unwrap()
            .warnings()
            .is_empty()
    );
}

#[test]
fn a_table_with_no_header_may_start_with_a_gap() {
    let set = table("0,1,\n1,3,4\n0,5,6\n", "--label 1").unwrap();
    assert_eq!(samples::<i64>(&set, 0), [1, 5, 3, 4, 5, 6]);
}

#[test]
fn a_table_of_words_alone_may_or_may_not_have_a_header() {
    let rows = "red,y\nblue,n\nred,n\nblue,y\n";
    assert_refused(table(rows, ""), &["no header"]);
    for set in [
        table(rows, "--label 2"),
        table(format!("colour,y\n{rows}"), ""),
    ] {
        assert_eq!(classes(&set.unwrap()), [1, 0, 0, 1]);
    }
}

#[test]
fn an_option_or_a_gap_that_the_model_never_learnt_is_refused() {
    let train = table(FLATS, "").unwrap();
    assert_refused(
        new_rows(&train, FLATS, "--standardize"),
        &["trained without"],
    );
    assert_refused(
        new_rows(&train, FLATS, "--categorical area"),
        &["as numbers"],
    );
    assert_refused(
        table(FLATS, "--categorical y"),
        &["not among the model's inputs"],
    );
    assert_refused(table(FLATS, "--standardize --mean 1"), &["do not go with"]);
    let arrays = |more| options(fixture("splits.npz"), more);
    assert_refused(
        arrays("--standardize").load_splits(&Needs::default()),
        &["for tables"],
    );
    assert_refused(
        arrays("").load_unlabelled(&trained_on(&train)),
        &["is not a table"],
    );

    let folder = Folder::new();
    let flats = options(folder.write("t.csv", FLATS), "");
    assert_refused(
        flats.load_test(&takes("x", &[2])),
        &["\"Oslo\"", "learnt no categories"],
    );
    assert_refused(
        flats.load_splits(&takes("x", &[2])),
        &["2 columns make 4 numbers"],
    );
    let gap = options(folder.write("t.csv", FLATS), "--ignore city");
    assert_refused(
        gap.load_test(&takes("x", &[1])),
        &["row 3, column 1 (area) is empty"],
    );
}
