//! Tests of the installed library, from C and from Guile, and of the examples in every language.
//!
//! A test whose tool or model is missing is reported as ignored, with the reason.

mod archive;
mod c;
mod examples;
mod generated;
mod guile;
mod installed;
#[path = "../../tests/trials.rs"]
mod trials;

use std::process::ExitCode;

fn main() -> ExitCode {
    let trials = [generated::trials, c::trials, guile::trials, examples::trials, archive::trials];
    let trials = trials.into_iter().flat_map(|trials| trials()).collect();
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), trials).exit_code()
}
