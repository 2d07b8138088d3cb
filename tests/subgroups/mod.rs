//! The kernels of AMD's and Intel's profiles, run on lavapipe with their own subgroup sizes.
//!
//! `wide.wgsl` makes a wide subgroup of several of lavapipe's. Each of those keeps a whole copy of
//! the wide one's fragments, in lavapipe's smaller matrices. All else is the profile's own.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use libtest_mimic::Trial;
use whipcrack_backend_vulkan::{self as vulkan, Vulkan};
use whipcrack_shaders::{Launch, Matrices, Target};

use crate::support::{Outcome, Skipped, lavapipe, trial};

/// The lanes of lavapipe's own subgroups.
const NARROW: usize = 8;

pub fn trials() -> Vec<Trial> {
    vec![
        trial("subgroups::amd_apu", || covers("amd-apu", &[], 64, &[DECODE, PREFILL, OTHERS])),
        trial("subgroups::rdna3", || covers("rdna3", &[], 64, &[ON_MATRICES])),
        trial("subgroups::rdna3_int8", || covers("rdna3", &["half-products"], 64, &[ON_INT8])),
        trial("subgroups::alchemist", || covers("alchemist", &[], 8, &[DECODE, PREFILL])),
        trial("subgroups::battlemage", || {
            covers("battlemage", &[], 16, &[DECODE, ON_F16, &PREFILL[2..]])
        }),
        trial(
            "subgroups::an_assumption_of_32_lanes_is_caught",
            an_assumption_of_32_lanes_is_caught,
        ),
    ]
}

/// Skeletons, each with the conformance cases that run it.
type Skeletons = &'static [(&'static str, &'static str)];

const DECODE: Skeletons = &[
    ("mmvq", "fusion/glu of floats and int8, decode of 11"),
    ("mmvq-f32", "format/F16 experts, decode"),
    ("rows", "op/norms"),
    ("attention-splits", "attention/8 heads on 2 of 128 at depth 1100, decode of 3"),
    ("attention-splits", "attention/40 heads on 20 of 32 at depth 7000"),
    ("attention-splits", "attention/8 heads on 1 of 512 at depth 90, decode of 1"),
    ("delta-steps", "delta/steps"),
];
const PREFILL: Skeletons = &[
    ("mmq-dot", "format/Q4_K matmul"),
    ("mmq-f32", "format/F16 matmul, prompt"),
    ("attention", "attention/14 heads on 2 of 64 at depth 0, prompt"),
    ("delta-serial", "delta/scan of 1 heads on 1 of 128, forgetting 100"),
];
const OTHERS: Skeletons = &[
    ("argmax", "op/argmax"),
    ("largest", "op/largest"),
    ("cutoff", "sampling/cutoffs"),
    ("gather", "format/Q4_K gather"),
    ("top-k", "experts/top-k"),
    ("admit", "bits/a cache of experts"),
    ("fetch", "bits/a cache of experts"),
    ("group-pairs", "format/Q4_K experts, prompt"),
];
const ON_MATRICES: Skeletons = &[
    ON_F16[0],
    ("attention-flash", "attention/20 heads on 1 of 64 at depth 200, prompt"),
    ("delta-chunks", "delta/scan of 1 heads on 1 of 128 with like keys"),
    ("delta-scan", "delta/scan of 1 heads on 1 of 128 with like keys"),
];
const ON_F16: Skeletons = &[("mmq-f16", "format/Q4_K matmul")];
const ON_INT8: Skeletons = &[("mmq-int8", "format/Q4_K matmul")];

/// Each skeleton that has been compiled, with its subgroup size.
static SEEN: Mutex<BTreeSet<(&str, usize)>> = Mutex::new(BTreeSet::new());

/// The cases must pass, and must have run their skeletons with so many lanes.
fn covers(profile: &str, disabled: &[&str], lanes: usize, groups: &[Skeletons]) -> Outcome {
    let (mut skeletons, cases): (Vec<_>, Vec<_>) = groups.concat().into_iter().unzip();
    assert_eq!(failures(profile, disabled, &cases, widened)?, [""; 0]);
    skeletons.retain(|&name| !SEEN.lock().unwrap().contains(&(name, lanes)));
    assert_eq!(skeletons, [""; 0], "these did not run");
    Ok(())
}

/// A butterfly of five levels sums a subgroup of 32, and half of one of 64.
fn an_assumption_of_32_lanes_is_caught() -> Outcome {
    let planted = |launch: &Launch| {
        let source = replaced(&launch.source, "level < 7u", "level < 5u");
        widened(&Launch { source, ..launch.clone() })
    };
    let failures = |profile| failures(profile, &[], &["op/norms"], planted);
    assert!(failures("rdna2")?.is_empty() && !failures("amd-apu")?.is_empty());
    Ok(())
}

fn failures(
    profile: &str,
    disabled: &[&str],
    cases: &[&str],
    rewrite: fn(&Launch) -> Launch,
) -> Result<Vec<String>, Skipped> {
    let owned = |names: &[&str]| Vec::from_iter(names.iter().map(|name| name.to_string()));
    let options =
        vulkan::Options { disabled: owned(disabled), rewrite: Some(rewrite), ..Default::default() };
    let [wanted, host] =
        [profile, "lavapipe"].map(|name| Vulkan::imagine(name, &options).unwrap().target().clone());
    let index = lavapipe()?.index;
    if Vulkan::open(index, &options).unwrap().target().matrices != host.matrices {
        return Err(Skipped("this lavapipe has no cooperative matrices".into()));
    }
    let matrices = (wanted.matrices.zip(host.matrices)).map(|(wanted, host)| Matrices {
        f16: host.f16,
        int8: host.int8,
        ..wanted
    });
    let target =
        Target { matrices, unrolls: host.unrolls, buffer_bytes: host.buffer_bytes, ..wanted };
    let backend = Arc::new(Vulkan::emulating(index, target, &options).unwrap());
    let mut failures = Vec::new();
    whipcrack_conform::run_on(backend, &owned(cases), |outcome| {
        if outcome.verdict.is_failure() {
            failures.push(format!("{}: {:?}", outcome.case, outcome.verdict));
        }
    })
    .unwrap();
    Ok(failures)
}

/// The same kernel for subgroups of [`NARROW`].
fn widened(launch: &Launch) -> Launch {
    SEEN.lock().unwrap().insert((launch.name, launch.subgroup));
    // A shuffle within a quad stays as it is. Any other has a mask that a loop computes.
    let line = |line: &str| {
        let line = match line.contains("1u << level)") {
            true => line.replace("subgroupShuffleXor(", "wide_shuffle_xor("),
            false => line.into(),
        };
        let in_quads = [", 1u)", ", 2u)", ", 3u)"].map(|mask| line.matches(mask).count());
        assert!(line.matches("subgroupShuffleXor(").count() <= in_quads.iter().sum(), "{line}");
        line + "\n"
    };
    let mut source = String::from_iter(launch.source.lines().map(line));
    for (own, wide) in [
        ("subgroupMax(", "wide_max("),
        ("subgroupMin(", "wide_min("),
        ("subgroupAny(", "wide_any("),
        ("subgroupBarrier(", "wide_subgroup_barrier("),
        ("workgroupBarrier(", "wide_workgroup_barrier("),
        ("storageBarrier(", "wide_workgroup_barrier("),
    ] {
        source = source.replace(own, wide);
    }
    let is_unknown =
        |rest: &&str| rest.starts_with(char::is_uppercase) && !rest.starts_with("ShuffleXor(");
    assert_eq!(source.split("subgroup").skip(1).find(is_unknown), None, "it is not emulated");
    source = replaced(&source, "(subgroup * SUBGROUP + lane)", "(subgroup * NARROW + lane)");
    // Lavapipe ends a workgroup with the first of its subgroups.
    let run = "wide_start(); load_levels(); kernel(); wide_workgroup_barrier();";
    source = replaced(&source, "load_levels();\n    kernel();", run);
    source += &format!("const NARROW: u32 = {NARROW};\n{}", include_str!("wide.wgsl"));
    Launch { source, subgroup: NARROW, ..launch.clone() }
}

fn replaced(source: &str, old: &str, new: &str) -> String {
    assert!(source.contains(old), "kernels no longer have {old:?}");
    source.replace(old, new)
}
