//! Tables in Parquet and JSON Lines. `make_table_fixtures.py` wrote `table_fixtures/`.

use super::*;

const HOUSES: &str = "--label price --task regression";

fn json_lines(content: &str, more: &str) -> anyhow::Result<DataSet> {
    training_split(Folder::new().write("table.jsonl", content), more)
}

#[test]
fn a_table_is_the_same_from_every_library_and_in_every_format() {
    let read = |name| {
        let set = training_split(table_fixture(name), HOUSES).expect(name);
        (set.fingerprint(), set.schema(), set.notes().to_vec())
    };
    let expected = read("pandas.csv");
    for name in [
        "pandas.parquet",
        "pandas.jsonl",
        "polars.csv",
        "polars.parquet",
        "polars.ndjson",
        "datasets.json",
        "shards",
    ] {
        assert_eq!(read(name), expected, "{name}");
    }
}

#[test]
fn parquet_types_are_read_or_refused_by_name() {
    let unread = [
        ("tags", "lists"),
        ("point", "records"),
        ("when", "dates"),
        ("picture", "not text"),
    ];
    let read_all_but = |kept| {
        let ignored = unread.iter().map(|it| it.0).filter(|&name| name != kept);
        let more = format!("--ignore {}", Vec::from_iter(ignored).join(","));
        training_split(table_fixture("types.parquet"), &more)
    };
    let set = read_all_but("").unwrap();
    let expected = [
        [4e9, 2f32.powi(63), 0.5, 0.25, -12.5, 0.0, 1.0, 1.0],
        [1.0, 1.0, -2.0, 1.0, 300.25, 1.0, 0.0, 0.5],
        [2.0, 2.0, -0.75, 2.0, 0.0, 0.0, 1.0, 0.0],
    ];
    assert_eq!(samples::<f32>(&set, 0), expected.concat());
    assert_eq!(classes(&set), [0, 1, 0]);
    for (name, why) in unread {
        assert_refused(read_all_but(name), &[name, why, "--ignore"]);
    }
    let lz4 = training_split(table_fixture("lz4.parquet"), "");
    assert_refused(lz4, &["LZ4", "snappy"]);
}

#[test]
fn a_cut_parquet_file_or_a_missing_shard_is_refused() {
    let (folder, name) = (Folder::new(), "train-00000-of-00002.parquet");
    let shard = fs::read(table_fixture("shards").join(name)).unwrap();
    let cut = folder.write(name, &shard[..shard.len() / 2]);
    assert_refused(training_split(cut, HOUSES), &[name, "truncated"]);
    folder.write(name, shard);
    assert_refused(training_split(folder.path(), HOUSES), &["one of 2 files"]);
    let other = fs::read(table_fixture("pandas.parquet")).unwrap();
    folder.write("train-00001-of-00002.parquet", other);
    let refused = training_split(folder.path(), HOUSES);
    assert_refused(refused, &["00001-of-00002", "other columns"]);
}

#[test]
fn a_copy_or_a_description_beside_a_table_is_not_a_second_split() {
    let folder = Folder::new();
    folder.write("train.csv", "a,y\n1,0\n2,1\n");
    for name in ["train.parquet", "train_info.json"] {
        folder.write(name, "{}");
    }
    assert_eq!(training_split(folder.path(), "").unwrap().len(), 2);
}

#[test]
fn json_keys_may_be_absent_or_in_any_order() {
    let content = "\u{feff}{\"a\": 1, \"y\": true}\r\n\r\n\
                   {\"y\": false, \"c\": \" caf\\u00e9\", \"a\": \"3\"}\r\n\
                   {\"a\": null, \"c\": \"café\", \"y\": true}";
    let set = json_lines(content, "").unwrap();
    assert_eq!(samples::<i64>(&set, 0), [1, 1, 0, 3, 0, 1, 2, 0, 1]);
    assert_eq!(set.class_names().unwrap(), ["False", "True"]);
    let [without, with] = ["", r#""a": null,"#].map(|null| {
        let content = format!("{{{null} \"b\": 1, \"y\": 0}}\n{{\"a\": 5, \"b\": 2, \"y\": 1}}");
        json_lines(&content, "").unwrap().fingerprint()
    });
    assert_eq!(without, with);
}

#[test]
fn a_bad_json_line_is_named() {
    for (line, words) in [
        (r#"{"a": 1, "y": 0"#, &["line 2"][..]),
        (r#"[{"a": 1, "y": 0}]"#, &["line 2", "lines=True"]),
        (r#"{"a": Infinity, "y": 0}"#, &["line 2", "null for a gap"]),
        (r#"{"a": [1], "y": 0}"#, &["line 2", "\"a\"", "--ignore"]),
        (r#"{"a": 1, "a": 2, "y": 0}"#, &["row 2", "twice"]),
        (r#"{"a": "1,234", "y": 0}"#, &["row 2", "--decimal"]),
        (r#"{"a": 1}"#, &["row 2, column 2 (y) is empty"]),
    ] {
        let good = r#"{"a": 5, "y": 1}"#;
        assert_refused(json_lines(&format!("{good}\n{line}\n{good}"), ""), words);
    }
}
