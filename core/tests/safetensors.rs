//! Safetensors files, whole and in shards, and a clear message for each kind of bad one.

use std::fs;

use whipcrack_core::safetensors::{self, INDEX, SINGLE};
use whipcrack_core::tensor::Tensor;

/// A file with one tensor, whose data is 1 and -2 in BF16.
fn file(name: &str, dtype: &str, shape: &str) -> Vec<u8> {
    let row = format!(r#"{{"dtype":"{dtype}","shape":{shape},"data_offsets":[0,4]}}"#);
    let table = format!(r#"{{"__metadata__":{{"format":"pt"}},"{name}":{row}}} "#);
    [&(table.len() as u64).to_le_bytes(), table.as_bytes(), &[0x80, 0x3f, 0, 0xc0]].concat()
}

fn open(files: &[(&str, &[u8])]) -> Result<Vec<Tensor>, String> {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
    safetensors::open(folder.path()).map_err(|error| error.to_string())
}

#[track_caller]
fn assert_says(files: &[(&str, &[u8])], words: &str) {
    let message = open(files).unwrap_err();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

#[test]
fn one_file_opens() {
    let tensors = open(&[(SINGLE, &file("w", "BF16", "[2,1]"))]).unwrap();
    assert_eq!(format!("{tensors:?}"), "[w: BF16[2, 1]]");
    assert_eq!(tensors[0].to_f32(), [1.0, -2.0]);
}

#[test]
fn shards_open_through_their_index() {
    let (a, b) = (file("x", "F16", "[2]"), file("y", "F32", "[]"));
    let index = br#"{"weight_map":{"x":"a","y":"b"}}"#;
    let files: &[(_, &[u8])] = &[(INDEX, index), ("a", &a), ("b", &b)];
    assert_eq!(format!("{:?}", open(files).unwrap()), "[x: F16[2], y: F32[]]");
    assert_says(&files[..2], "/b: no such file");
    assert_says(&[files[0], files[1], ("b", &a)], r#"two shards hold "x""#);
    assert_says(&[(INDEX, br#"{"weight_map":{"x":"../a"}}"#)], "outside its folder");
    assert_says(&[], "no model.safetensors or");
}

#[test]
fn bad_files_are_explained() {
    let whole = file("w", "BF16", "[2]");
    for length in 1..whole.len() {
        assert_says(&[(SINGLE, &whole[..length])], &format!("truncated: it has {length} bytes"));
    }
    assert_says(&[(SINGLE, b"version https://git-lfs.github.com/spec/v1")], "Git LFS pointer");
    assert_says(&[(SINGLE, b"something else")], "not a safetensors file");
    assert_says(&[(SINGLE, &file("w", "I32", "[1]"))], r#""w" is I32"#);
    // The name ends one row and starts another, for the same bytes.
    let twice = r#"v":{"dtype":"BF16","shape":[2],"data_offsets":[0,4]},"w"#;
    assert_says(&[(SINGLE, &file(twice, "BF16", "[2]"))], r#""v" and "w" overlap"#);
    let long = format!("[{}2]", "1,".repeat(8 << 20));
    assert_says(&[(SINGLE, &file("w", "BF16", &long))], "the limit is 16777216");
    for shape in ["[3]", "[0]", "[-1]", "[9223372036854775809,2]"] {
        assert_says(&[(SINGLE, &file("w", "BF16", shape))], "damaged");
    }
}
