//! The CUDA kernels of the test models, compiled with no card and assembled by `ptxas`.

use std::path::Path;
use std::process::Command;

use libtest_mimic::Trial;
use whipcrack_engine::conform::tiny_pipeline;
use whipcrack_engine::diffusion::{Files, Pipeline};
use whipcrack_engine::tensor::{self, Tensor, Weights};
use whipcrack_engine::{BackendChoice, Blueprint, Error, Model, Options, Role};
use whipcrack_runtime::devices;
use whipcrack_runtime::probes::{self, Probe};

use crate::support::{Outcome, Run, Skipped, benchmarks, file_of, tiny_file, trial, whip};

const FAMILIES: [&str; 7] = ["llama", "qwen2", "qwen3", "qwen35", "gemma3", "gemma4", "gpt-oss"];
/// The kernels whose speed a trip through local memory would ruin.
const HOT: [&str; 10] = [
    "mmvq",
    "multistage",
    "batch",
    "mmq",
    "wgmma",
    "flash",
    "splits",
    "delta_steps",
    "delta_chunks",
    "delta_scan",
];

pub fn trials() -> Vec<Trial> {
    let for_arch = |arch: &'static str| trial(format!("ptx::{arch}"), move || tiny_models(arch));
    let mut trials = Vec::from(["sm_75", "sm_86", "sm_89", "sm_90"].map(for_arch));
    trials.push(trial("ptx::benchmark_spills", benchmark_spills));
    trials
}

fn tiny_models(arch: &str) -> Outcome {
    require_tools()?;
    let roles = ["", "-np 16", "--prefill", "--prefill -ub 128"];
    let of_family = |family: &&str| kernels(tiny_file(family).path(), arch, &roles);
    let mut kernels: Vec<String> = FAMILIES.iter().flat_map(of_family).collect();
    kernels.extend(self::kernels(tiny_file("qwen35").path(), arch, &["-np 4"]));
    // Half of the experts stay, which makes a cache if a token uses no more.
    let with_a_cache = "-ncmoe 1 --override-kv .expert_used_count=int:2";
    kernels.extend(self::kernels(tiny_file("gpt-oss").path(), arch, &[with_a_cache]));
    // Its weights have codebooks.
    let of_few_bits = ["-ctk q4_0 -ctv q4_0", "-ctk q8_0 -ctv q4_0 --prefill"];
    kernels.extend(self::kernels(tiny_file("phi3").path(), arch, &of_few_bits));
    kernels.extend(self::kernels(tiny_file("bert").path(), arch, &["--prefill"]));
    kernels.extend(of_encoder_operators(arch).unwrap());
    kernels.extend(of_the_self_test(arch));
    kernels.extend((arch == "sm_90").then(|| of_diffusion(arch)).into_iter().flatten());
    kernels.sort();
    kernels.dedup();
    let unused: &[&str] = match arch {
        "sm_75" => &["wgmma", "multistage"],
        "sm_90" => &["mmq"],
        _ => &["wgmma"],
    };
    for name in HOT.into_iter().filter(|hot| !unused.contains(hot)).chain(["admit"]) {
        assert!(kernels.iter().any(|ptx| skeleton(ptx) == name), "no model uses {name}");
    }
    for ptx in &kernels {
        let stack = assemble(ptx, arch);
        let is_hot = arch == "sm_86" && HOT.contains(&skeleton(ptx));
        assert!(stack == 0 || !is_hot, "{} has a stack frame of {stack} bytes", skeleton(ptx));
    }
    Ok(())
}

/// The sm_90 kernels behind the published figures, with their default schedules.
fn benchmark_spills() -> Outcome {
    require_tools()?;
    for model in benchmarks::MODELS {
        let name = model.architecture;
        let mut kernels = kernels(model.file().path(), "sm_90", &["", "--prefill"]);
        kernels.retain(|ptx| HOT.contains(&skeleton(ptx)));
        for hot in ["mmvq", "splits", "wgmma", "flash"] {
            assert!(kernels.iter().any(|ptx| skeleton(ptx) == hot), "{name} does not use {hot}");
        }
        let stacks = kernels.iter().map(|ptx| (skeleton(ptx), assemble(ptx, "sm_90")));
        let stacks = Vec::from_iter(stacks.filter(|&(_, bytes)| bytes > 0));
        assert!(stacks.is_empty(), "{name} has stack frames of these bytes: {stacks:?}");
    }
    Ok(())
}

fn require_tools() -> Outcome {
    if !cfg!(feature = "cuda") {
        return Err(Skipped("this build lacks the feature `cuda`".into()));
    }
    Command::new("ptxas").output().map(drop).map_err(|_| Skipped("ptxas is not installed".into()))
}

/// Returns the bytes of the kernel's stack frame, which holds its spills and any local arrays.
fn assemble(ptx: &str, arch: &str) -> usize {
    assert!(!ptx.contains("__nv_"), "a kernel needs the CUDA toolkit:\n{ptx}");
    assert!(!ptx.contains(".func"), "a hook is not inlined:\n{ptx}");
    let target = ptx.lines().find_map(|line| line.strip_prefix(".target ")).unwrap();
    assert!(target.starts_with(arch), "{target}");
    let (source, object) = (file_of(ptx), file_of(""));
    let mut ptxas = Command::new("ptxas");
    ptxas.args(["-v", "-arch", target, "-o"]).args([object.path(), source.path()]);
    let report = ptxas.succeed().stderr;
    let (before, _) = report.split_once(" bytes stack frame").expect(&report);
    before.split_whitespace().last().unwrap().parse().unwrap()
}

fn skeleton(ptx: &str) -> &str {
    ptx.split_once(".entry ").unwrap().1.split_once("_kernel").unwrap().0
}

/// The distinct kernels of a model, planned with each of these sets of flags.
fn kernels(model: &Path, arch: &str, roles: &[&str]) -> Vec<String> {
    let (cache, mut kernels) = (tempfile::tempdir().unwrap(), Vec::new());
    for role in roles {
        let mut plan =
            whip(&format!("plan --backend cuda --cuda-arch {arch} --emit ptx {role} -m"));
        let text = plan.arg(model).env("XDG_CACHE_HOME", cache.path()).succeed().stdout;
        kernels.extend(each_kernel(&text));
    }
    kernels.sort();
    kernels.dedup();
    kernels
}

fn each_kernel(text: &str) -> impl Iterator<Item = String> {
    let parts = text.split("// ==== kernel ").skip(1);
    parts.map(|part| part.split_once('\n').unwrap().1.trim_end().to_owned())
}

/// No family computes its weights, so these come from a model whose head does.
fn of_encoder_operators(arch: &str) -> Result<Vec<String>, Error> {
    let file = tiny_file("llama");
    let weights = Weights::open(file.path())?;
    let table = weights.tensor("token_embd.weight").unwrap();
    let (&[rows, width], filters) = (table.shape(), tensor::ones(&[4, 2, 3, 3])?) else { panic!() };
    let image =
        tensor::group_norm(tensor::reshape(&table, &[1, 4, -1, width])?, 2, None, None, 1e-5)?;
    let heads = tensor::conv2d(image, filters, None, &[1], &[1], &[1], 2)?;
    let heads = tensor::reshape(heads, &[rows, -1, 32])?;
    let head = tensor::flash_attention(&heads, &heads, &heads, &[1, rows - 1], false, 0.0)?;
    let head = tensor::transpose(tensor::reshape(head, &[rows, width])?, 0, 1)?;
    let logits = tensor::matmul_f16(tensor::embedding(Tensor::tokens(), &table)?, head)?;

    let blueprint = Blueprint::new(&Model::define(&weights, &logits)?, &options(arch))?;
    Ok(each_kernel(&blueprint.emit(Role::Prompt, "ptx")?).collect())
}

/// Every first start on a card compiles these.
fn of_the_self_test(arch: &str) -> Vec<String> {
    let backend = devices::open(&options(arch)).unwrap();
    let kernels = |probe: Probe| backend.emit(&probe.plan(&*backend).unwrap(), "ptx").unwrap();
    probes::essential().into_iter().flat_map(|probe| kernels(probe).unwrap()).collect()
}

fn of_diffusion(arch: &str) -> Vec<String> {
    let (tiny, mut files) = (tiny_pipeline().map(file_of), Files::in_folder("".as_ref()));
    [files.transformer, files.text_encoder, files.vae] = tiny.each_ref().map(|it| it.path().into());
    Pipeline::open(&files, &options(arch)).unwrap().emit([16, 16], "ptx").unwrap()
}

fn options(arch: &str) -> Options {
    let mut options = Options::default();
    (options.backend, options.cuda_arch) = (BackendChoice::Cuda, arch["sm_".len()..].parse().ok());
    options
}
