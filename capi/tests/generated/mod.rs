//! The files that are generated, and the record of the interface. The tests compare them with what
//! the sources give; `scripts/generate` has them write the files instead.

pub mod abi;
mod header;
mod manual;
pub mod scheme;

use std::{env, fs};

use libtest_mimic::Trial;

use crate::installed::in_checkout;
use crate::trials::always;

pub fn trials() -> Vec<Trial> {
    vec![
        always("generated::header", || {
            let header = header::text();
            let record = fs::read_to_string(in_checkout(RECORD)).unwrap();
            let broken = abi::broken(&record, &header);
            assert!(broken.is_empty(), "built programs rely on these:\n{}", broken.join("\n"));
            is_current("capi/include/whipcrack.h", &header);
            is_current(RECORD, &abi::record(&header));
        }),
        always("generated::scheme", || {
            is_current("bindings/guile/whipcrack/operators.scm", &scheme::module());
        }),
        always("generated::manual", || is_current("docs/operators.md", &manual::page())),
        always("abi::breaking_changes_are_noticed", abi::breaking_changes_are_noticed),
    ]
}

const RECORD: &str = "capi/abi.txt";

fn is_current(path: &str, text: &str) {
    if env::var_os("WHIP_GENERATE").is_some() {
        fs::write(in_checkout(path), text).unwrap();
    }
    let current = fs::read_to_string(in_checkout(path)).is_ok_and(|found| found == text);
    assert!(current, "{path} is out of date; run scripts/generate");
}

/// An operator's description, with something before each line.
fn prefixed(prefix: &str, about: &str) -> String {
    Vec::from_iter(about.lines().map(|line| format!("{prefix}{}", line.trim()))).join("\n")
}
