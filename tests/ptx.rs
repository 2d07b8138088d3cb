//! The CUDA kernels of the test models, compiled with no card and assembled by `ptxas`.

use std::process::Command;

use libtest_mimic::Trial;

use crate::support::{Outcome, Run, Skipped, file_of, tiny_file, trial, whip};

const FAMILIES: [&str; 5] = ["llama", "qwen2", "qwen3", "gemma3", "gemma4"];
/// The kernels whose speed a trip through local memory would ruin.
const HOT: [&str; 5] = ["mmvq", "batch", "mmq", "flash", "splits"];

pub fn trials() -> Vec<Trial> {
    let for_arch = |arch: &'static str| trial(format!("ptx::{arch}"), move || assemble(arch));
    ["sm_75", "sm_86", "sm_89", "sm_90"].map(for_arch).into()
}

fn assemble(arch: &str) -> Outcome {
    if !cfg!(feature = "cuda") {
        return Err(Skipped("this build lacks the feature `cuda`".into()));
    }
    Command::new("ptxas").output().map_err(|_| Skipped("ptxas is not installed".into()))?;
    let mut kernels: Vec<String> =
        FAMILIES.iter().flat_map(|family| kernels(family, arch)).collect();
    kernels.sort();
    kernels.dedup();
    for skeleton in HOT {
        let skeleton = if (skeleton, arch) == ("mmq", "sm_90") { "wgmma" } else { skeleton };
        assert!(kernels.iter().any(|ptx| is(skeleton, ptx)), "no model uses {skeleton}");
    }
    for ptx in &kernels {
        assert!(!ptx.contains("__nv_"), "a kernel needs the CUDA toolkit:\n{ptx}");
        assert!(!ptx.contains(".func"), "a hook is not inlined:\n{ptx}");
        let target = ptx.lines().find_map(|line| line.strip_prefix(".target ")).unwrap();
        assert!(target.starts_with(arch), "{target}");
        let (source, object) = (file_of(ptx), file_of(""));
        let mut ptxas = Command::new("ptxas");
        ptxas.args(["-v", "-arch", target, "-o"]).args([object.path(), source.path()]);
        let report = ptxas.succeed().stderr;
        let in_registers = report.contains(" 0 bytes stack frame, 0 bytes spill stores");
        let hot = arch == "sm_86" && HOT.iter().any(|skeleton| is(skeleton, ptx));
        assert!(in_registers || !hot, "{report}");
    }
    Ok(())
}

fn is(skeleton: &str, ptx: &str) -> bool {
    ptx.contains(&format!(".entry {skeleton}_kernel"))
}

fn kernels(family: &str, arch: &str) -> Vec<String> {
    let (model, cache) = (tiny_file(family), tempfile::tempdir().unwrap());
    let emitted = ["", "-np 16", "--prefill", "--prefill -ub 128"].map(|role| {
        let mut plan =
            whip(&format!("plan --backend cuda --cuda-arch {arch} --emit ptx {role} -m"));
        plan.arg(model.path()).env("XDG_CACHE_HOME", cache.path()).succeed().stdout
    });
    let parts = emitted.iter().flat_map(|text| text.split("// ==== kernel ").skip(1));
    parts.map(|part| part.split_once('\n').unwrap().1.to_owned()).collect()
}
