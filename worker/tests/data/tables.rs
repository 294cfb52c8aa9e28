//! CSV and TSV, as people and spreadsheets save them.

use poprun_worker::data::Target;

use super::*;

const CLEAN: &str = "größe,b,label\n1.5,-2,café\n1234.25,4,\"x, y\"\n0.125,6,café\n";

pub fn table(content: impl AsRef<[u8]>, more: &str) -> anyhow::Result<DataSet> {
    training_split(Folder::new().write("table.csv", content), more)
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let utf16 = |bytes: fn(u16) -> [u8; 2], mark| {
        format!("{mark}{CLEAN}")
            .encode_utf16()
            .flat_map(bytes)
            .collect()
    };
    let saved: [Vec<u8>; _] = [
        CLEAN.into(),
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")).into(),
        CLEAN.replace('\n', "\r").trim_end().into(),
        utf16(u16::to_le_bytes, "\u{feff}"),
        utf16(u16::to_be_bytes, "\u{feff}"),
        utf16(u16::to_le_bytes, ""),
        CLEAN.chars().map(|letter| letter as u8).collect(),
        "größe\tb\tlabel\n1.5\t-2\tcafé\n1234.25\t4\tx, y\n0.125\t6\tcafé\n".into(),
        "größe;b;label\n1,5;-2;café\n1.234,25;4;x, y\n0,125;6;café\n".into(),
        "sep=|\r\ngröße|b|label\n1.5|-2|café\n1234.25|4|x, y\n0.125|6|café\n".into(),
        "\"größe\", \"b\" , label \n \"1.5\",-2 ,café\n\"1,234.25\",4, \"x, y\"\n.125,6.0,\"café\""
            .into(),
        format!("\n,,\n{}\n  \n", CLEAN.replace('\n', ",,\n,,\n")).into(),
        format!("Target, by region,\nYear,2024,\n\n{CLEAN}").into(),
        ",größe,b,label\n0,1.5,-2,café\n1,1234.25,4,\"x, y\"\n2,0.125,6,café\n".into(),
    ];
    // A model finds its columns by name, so this loads only if the names were read right.
    let folder = Folder::new();
    let reordered = options(folder.write("new.csv", "b,label,größe\n1,café,2\n"), "");
    for content in saved {
        let text = String::from_utf8_lossy(&content);
        let set = table(&content, "").unwrap_or_else(|error| panic!("{text}: {error:#}"));
        assert_eq!(
            samples::<f32>(&set, 0),
            [1.5, -2.0, 1234.25, 4.0, 0.125, 6.0],
            "{text}"
        );
        assert_eq!(classes(&set), [0, 1, 0], "{text}");
        let new = reordered.load_test(&trained_on(&set)).expect(&text);
        assert_eq!(samples::<f32>(&new, 0), [2.0, 1.0], "{text}");
        assert_eq!(set.class_names().unwrap(), ["café", "x, y"]);
    }
}

#[test]
fn the_label_column_is_found_by_name() {
    for name in ["label", "TARGET", "Class", "Y"] {
        assert_eq!(
            classes(&table(format!("a,{name},b\n5,1,5\n5,0,5\n"), "").unwrap()),
            [1, 0]
        );
    }
    let kinds = "width,kind\n1,n\n2,y\n3,y\n";
    assert_refused(table(kinds, ""), &["--label", "width, kind"]);
    assert_refused(table(kinds, "--label sort"), &["\"sort\"", "width, kind"]);
    assert_eq!(classes(&table(kinds, "--label kind").unwrap()), [0, 1, 1]);
    assert_eq!(
        classes(&table("2,y\n1,n\n3,y\n", "--label 2").unwrap()),
        [1, 0, 1]
    );
    assert_eq!(
        classes(&table("400,410,label\n1,2,1\n3,4,0\n", "").unwrap()),
        [1, 0]
    );
    assert!(table("x,y,class\n1,2,a\n3,4,b\n", "").unwrap().warnings()[0].contains("--label"));
}

#[test]
fn a_bad_cell_is_named_by_row_and_column() {
    for (row, words) in [
        ("3,4,", &["row 4, column 3 (y) is empty"][..]),
        (
            "3,abc,1",
            &["row 4, column 2 (b)", "\"abc\" is not a number"],
        ),
        ("3,inf,1", &["row 4, column 2 (b)"]),
        ("3,1e39,1", &["row 4, column 2 (b)", "too large"]),
        ("3,4", &["row 4, column 3 (y) is empty"]),
        ("3,4,n/a", &["row 4, column 3 (y)", "--task classification"]),
        ("3,4,1,9", &["row 4, column 4", "no name"]),
        ("3,\"4,1", &["row 4, column 2", "quote"]),
    ] {
        assert_refused(table(format!("a,b,y\n1,2,0\n\n{row}\n5,6,1\n"), ""), words);
    }
    assert_eq!(table("a,b,y\n,,0\n1,2,0\n3,4,1\n", "").unwrap().len(), 3);
    assert_refused(table("a,b,y\n", ""), &["no rows"]);
    assert_eq!(
        samples::<f32>(
            &table("id,a,y\nA7,1,0\nB2,2,1\n", "--ignore id").unwrap(),
            0
        ),
        [1.0, 2.0]
    );
}

#[test]
fn a_number_that_could_be_two_is_not_guessed() {
    let content = "a\ty\n1,234\t0\n5\t1\n";
    assert_refused(table(content, ""), &["row 2, column 1", "--decimal"]);
    assert_eq!(
        samples::<f32>(&table(content, "--decimal point").unwrap(), 0),
        [1234.0, 5.0]
    );
    assert_eq!(
        samples::<f32>(&table(content, "--decimal comma").unwrap(), 0),
        [1.234, 5.0]
    );
}

#[test]
fn the_labels_show_the_task() {
    let target = |labels: [&str; 2], more| {
        table(
            format!("a,b,y\n1,2,{}\n3,4,{}\n", labels[0], labels[1]),
            more,
        )
        .map(|set| set.target().unwrap())
    };
    assert_eq!(target(["0.5", "2"], "").unwrap(), Target::Values(1));
    assert_eq!(target(["0.0", "2.0"], "").unwrap(), Target::Classes(3));
    assert_eq!(target(["-1", "1"], "").unwrap(), Target::Classes(2));
    assert_eq!(
        target(["0", "2"], "--task regression").unwrap(),
        Target::Values(1)
    );
    assert_eq!(
        target(["0", "2"], "--label b,y").unwrap(),
        Target::Values(2)
    );
    assert_eq!(
        target(["100", "900"], "--task classification").unwrap(),
        Target::Classes(2)
    );
    assert_refused(
        target(["100", "900"], ""),
        &["label 900", "--task regression"],
    );
}

#[test]
fn a_run_finds_its_columns_and_classes_by_name() {
    let needs = trained_on(&table("a,b,kind\n1,2,cat\n3,4,dog\n", "--label kind").unwrap());
    let folder = Folder::new();
    let new = |content: &str| options(folder.write("new.csv", content), "");
    let set = new("Kind,note,B,a\ndog,good boy,8,7\n")
        .load_test(&needs)
        .unwrap();
    assert_eq!(
        (samples::<f32>(&set, 0), classes(&set)),
        (vec![7.0, 8.0], vec![1])
    );
    for content in ["b,a\n8,7\n", "7,8\n", "a,b,kind\n7,8,\n"] {
        let set = new(content).load_unlabelled(&needs).unwrap();
        assert_eq!(
            (samples::<f32>(&set, 0), set.class_names().unwrap().len()),
            (vec![7.0, 8.0], 2)
        );
    }
    let unlabelled = options(folder.write("new.csv", "a,b\n7,8\n"), "--label kind");
    assert_eq!(unlabelled.load_unlabelled(&needs).unwrap().len(), 1);
    assert_refused(new("a,kind\n1,cat\n").load_test(&needs), &["column \"b\""]);
    assert_refused(
        new("a,b,kind\n1,2,owl\n").load_test(&needs),
        &["\"owl\"", "cat, dog"],
    );
}

#[test]
fn a_large_table_is_read_whole_through_its_spool() {
    let rows: String = (0..150_000)
        .map(|row| format!("{row},1,{}\n", row % 3))
        .collect();
    let set = table(format!("a,b,y\n{rows}"), "").unwrap();
    assert_eq!(
        samples::<i64>(&set, 0),
        Vec::from_iter((0..150_000).flat_map(|row| [row, 1]))
    );
}

#[test]
fn swapped_class_names_change_the_fingerprint() {
    let print = |content| table(content, "").unwrap().fingerprint();
    assert_ne!(print("a,y\n1,cat\n2,dog\n"), print("a,y\n1,dog\n2,cat\n"));
}

#[test]
fn class_names_that_look_alike_are_joined_or_reported() {
    let set = table("a,y\n1,café\n2,cafe\u{301}\n3,tea\n", "").unwrap();
    assert_eq!((classes(&set), set.warnings()), (vec![0, 0, 1], &[][..]));
    for slip in ["Tea", "tea.", "ｔｅａ"] {
        let set = table(format!("a,y\n1,tea\n2,{slip}\n"), "").unwrap();
        assert!(set.warnings()[0].contains("two classes"), "{slip}");
    }
}

#[test]
fn classes_are_named_by_two_or_more_trimmed_names() {
    let given = |names| Line::try_parse_from(["test", "--classes", names]);
    assert_eq!(given("dog, cat ").unwrap().options.classes, ["dog", "cat"]);
    assert!(given("dog,,cat").is_err());
    assert_refused(
        table("a,y\n1,cat\n2,cat\n", "--classes cat"),
        &["--classes needs at least two"],
    );
}

#[test]
fn one_fraction_among_classes_is_an_error_and_not_a_regression() {
    let content = format!("a,y\n{}1,0.5\n", "1,0\n2,1\n".repeat(20));
    assert_refused(
        table(content, ""),
        &["label 0.5 of sample 40", "--task regression"],
    );
}

#[test]
fn a_plot_beside_the_tables_is_not_the_data() {
    let folder = Folder::new();
    folder.write("train.csv", "a,y\n1,0\n2,1\n");
    folder.write("test.csv", "a,y\n3,1\n");
    folder.copy("plot.png", "noise.png");
    let needs = trained_on(&training_split(folder.path(), "").unwrap());
    assert_eq!(
        samples::<f32>(
            &options(folder.path(), "").load_unlabelled(&needs).unwrap(),
            0
        ),
        [3.0]
    );
}

#[test]
fn true_and_false_are_one_and_zero() {
    let rows = |[yes, no]: [&str; 2]| format!("size,red,label\n1.5,{yes},0\n2.5,{no},1\n");
    let numbers = table(rows(["1", "0"]), "").unwrap();
    for words in [["True", "False"], ["TRUE", "FALSE"], ["true", "0"]] {
        let set = table(rows(words), "").unwrap();
        assert_eq!(samples::<f32>(&set, 0), [1.5, 1.0, 2.5, 0.0]);
        assert_eq!(set.fingerprint(), numbers.fingerprint());
    }
    for words in [["True", "2.5"], ["7", "False"]] {
        assert_refused(table(rows(words), ""), &["row 3, column 2", "one kind"]);
    }
}

#[test]
fn true_and_false_as_labels_are_named_classes() {
    let set = table("a,y\n1,True\n2,False\n", "").unwrap();
    assert_eq!(set.class_names().unwrap(), ["False", "True"]);
    assert_eq!(classes(&set), [1, 0]);
}

#[test]
fn true_is_data_above_its_like_and_a_name_above_numbers() {
    let folder = Folder::new();
    for content in ["True,False\nFalse,True\n", "true,false\n1,0\n0,1\n"] {
        let set = options(folder.write("new.csv", content), "")
            .load_unlabelled(&takes("x", &[2]))
            .unwrap();
        assert_eq!(samples::<f32>(&set, 0), [1.0, 0.0, 0.0, 1.0], "{content}");
    }
}

#[test]
fn a_row_of_commas_takes_no_memory() {
    let peak_bytes = |read: &dyn Fn()| allocation_counter::measure(read).bytes_max;
    let commas = ",".repeat(3 << 20);
    for (above, row) in [("", "row 1"), ("a,y\n", "row 2"), ("a,y\n1,0\n", "row 3")] {
        let content = format!("{above}{commas}\n2,1\n");
        let refused = || assert_refused(table(&content, ""), &[row, "over 1048576 cells"]);
        assert!(peak_bytes(&refused) < 1 << 20);
    }
    let padded = format!(
        "a,y\n2,1\n{}",
        format!("1,0{}\n", &commas[..50_000]).repeat(20)
    );
    let read = || assert_eq!(table(&padded, "").unwrap().len(), 21);
    assert!(peak_bytes(&read) < 1 << 20);
}

#[test]
fn threads_change_nothing_that_is_read_or_said() {
    const ROWS: usize = 30_000;
    // Each case gives the cells of columns c, d and y, and says whether the table is refused.
    type Case = (bool, fn(usize) -> String);
    let cases: [Case; _] = [
        (false, |n| {
            format!("k{},{},{}", n * n % (2 + n / 900), n % 7, n % 3)
        }),
        (false, |n| format!("k,,class {}", n * n % (2 + n / 900))),
        (false, |n| {
            format!("\"{}\",1,{}", "1,2,3,0\n".repeat(1 + n % 9), n % 2)
        }),
        (false, |n| {
            format!("{},1,{}", if n < 20_000 { "" } else { "late" }, n % 2)
        }),
        (false, |n| {
            format!("{},1,{}", if n < 5000 { "1" } else { "word" }, n % 2)
        }),
        (false, |n| {
            format!("k,1,{}", if n < 5000 { "1" } else { "word" })
        }),
        (true, |n| format!("k{},1,{}", n / 25, n % 2)),
        (true, |n| {
            format!("k,{},{}", if n == 29_000 { "x" } else { "1" }, n % 2)
        }),
        (true, |n| {
            format!("k,{},{}", ["True", "0", "2"][n / 10_000], n % 2)
        }),
        (true, |n| {
            format!("k,1,{}", if n == 29_000 { "" } else { "cat" })
        }),
        (true, |n| {
            format!("k,1,{}", if n == 29_000 { "0,9" } else { "1" })
        }),
    ];
    for (index, (is_refused, cells)) in cases.into_iter().enumerate() {
        let rows = (0..ROWS).map(|n| format!("{n}.500000000000000000000,{}\r\n\n", cells(n)));
        let folder = Folder::new();
        let file = folder.write("t.csv", format!("a,c,d,y\n{}", String::from_iter(rows)));
        let [alone, together] = [1, 3].map(|threads| {
            let splits = options(&file, "")
                .threads(threads)
                .load_splits(&Needs::default());
            let told = |set: DataSet| [set.notes(), set.warnings(), &[set.fingerprint()]].concat();
            splits
                .map(|it| told(it.train))
                .map_err(|error| format!("{error:#}"))
        });
        assert_eq!(alone.is_err(), is_refused, "case {index}: {alone:?}");
        assert_eq!(together, alone, "case {index}");
    }
}
