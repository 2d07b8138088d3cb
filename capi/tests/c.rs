//! The library from C.

use std::collections::BTreeSet;
use std::fs;

use libtest_mimic::Trial;

use crate::generated::abi;
use crate::installed::{Installed, tool};
use crate::trials::{Outcome, Run, trial};

/// The stack in which the manual says that ordinary use fits.
const STACK_BYTES: usize = 256 << 10;

pub fn trials() -> Vec<Trial> {
    vec![
        trial("c::exports_are_the_headers_functions", exports_are_the_headers_functions),
        trial("c::use_and_misuse", || passes("use", false)),
        trial("c::use_and_misuse_under_valgrind", || passes("use", true)),
        trial("c::requests", || passes("requests", false)),
        trial("c::requests_under_valgrind", || passes("requests", true)),
    ]
}

fn exports_are_the_headers_functions() -> Outcome {
    let installed = Installed::new();
    let mut list = tool("nm")?;
    list.args(["--dynamic", "--defined-only", "--format=just-symbols"]);
    let symbols = list.arg(installed.path("lib/libwhipcrack.so")).succeed().stdout;
    let header = fs::read_to_string(installed.path("include/whipcrack.h")).unwrap();
    let declared = abi::facts(&header)
        .into_iter()
        .filter_map(|fact| Some(fact.strip_prefix("function ")?.split(' ').next()?.to_owned()));
    assert_eq!(BTreeSet::from_iter(symbols.lines().map(String::from)), declared.collect());
    assert!(symbols.lines().all(|symbol| symbol.starts_with("whip_")));
    Ok(())
}

fn passes(name: &str, under_valgrind: bool) -> Outcome {
    let installed = Installed::new();
    let program = installed.compile(&format!("capi/tests/{name}.c"))?;
    let mut command = tool(if under_valgrind { "valgrind" } else { "prlimit" })?;
    if under_valgrind {
        // Jinja's built-ins and the threads that repack weights last as long as the process, and
        // count as possible leaks.
        command.args(["--error-exitcode=9", "--leak-check=full", "--fair-sched=yes"]);
        command.arg(concat!("--suppressions=", env!("CARGO_MANIFEST_DIR"), "/tests/valgrind.supp"));
        command.arg("--errors-for-leak-kinds=definite,indirect");
    } else {
        command.arg(format!("--stack={STACK_BYTES}"));
    }
    assert_eq!(command.arg(program).arg(installed.tiny_model()).succeed().stdout, "done\n");
    Ok(())
}
