//! `whip conform` on every device present. The runs on Vulkan also serve the validation layer.

use std::process::Command;
use std::sync::OnceLock;

use libtest_mimic::Trial;
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::support::{
    Finished, Outcome, Run, Skipped, always, assert_has, devices_of, file_of, lavapipe, tiny_file,
    trial, whip,
};

pub fn trials() -> Vec<Trial> {
    let vulkan = PARTS.iter().enumerate().map(|(part, (name, _))| {
        trial(format!("conformance::vulkan::{name}"), move || all_pass(vulkan(part)?))
    });
    let others = [
        trial("conformance::lavapipe_with_subgroups_of_4", || lavapipe_with_subgroups_of(4)),
        trial("conformance::lavapipe_with_subgroups_of_16", || lavapipe_with_subgroups_of(16)),
        trial("conformance::cuda", || all_pass(&conform("cuda", "", None)?)),
        trial("conformance::cpu", || all_pass(&conform("cpu", "", None)?)),
        always("conformance::outcomes_as_json", outcomes_as_json),
        trial("conformance::a_model_across_backends", a_model_across_backends),
        always("conformance::bad_comparisons", bad_comparisons),
    ];
    vulkan.chain(others).collect()
}

/// These read the long runs on Vulkan, and would idle a thread if they came before those ended.
pub fn last_trials() -> Vec<Trial> {
    vec![trial("conformance::vulkan_validation_layer_is_silent", layer_is_silent)]
}

/// Between them, these have every case. Lavapipe compiles on one thread, so each gets a process.
const PARTS: [(&str, &str); 3] =
    [("bits", "bits/"), ("kernels", "^bits/ ^family/"), ("families", "family/")];

fn vulkan(part: usize) -> Result<&'static [Finished], Skipped> {
    static RUNS: [OnceLock<Result<Vec<Finished>, Skipped>>; PARTS.len()] =
        [const { OnceLock::new() }; PARTS.len()];
    let runs = RUNS[part].get_or_init(|| conform("vulkan", PARTS[part].1, Layer::find().as_ref()));
    runs.as_deref().map_err(Skipped::clone)
}

/// A run for each of a backend's devices.
fn conform(backend: &str, filters: &str, layer: Option<&Layer>) -> Result<Vec<Finished>, Skipped> {
    let runs = devices_of(backend)?.into_iter().map(|device| {
        let mut command =
            whip(&format!("conform --backend {backend} --device {} {filters}", device.index));
        layer.inspect(|layer| layer.enable(&mut command));
        command.finish()
    });
    Ok(runs.collect())
}

/// Lavapipe has a lane for every 32 bits of its vectors, and so by default 8. The groups and paths
/// that are left out run the same skeletons as these.
fn lavapipe_with_subgroups_of(size: usize) -> Outcome {
    let index = lavapipe()?.index;
    let mut command =
        whip(&format!("conform --backend vulkan --device {index} --subgroup-size {size}"));
    command.args([
        "--disable=cooperative-matrix,integer-dot,half-floats",
        "op/",
        "format/Q4_K",
        "matmul/",
        "fusion/",
        "attention/",
        "delta/steps",
        "delta/scan of 3",
        "sampling/",
        "family/gemma4",
    ]);
    all_pass(&[command.env("LP_NATIVE_VECTOR_WIDTH", (32 * size).to_string()).finish()])
}

fn all_pass(runs: &[Finished]) -> Outcome {
    for run in runs {
        let passed = run.status == Some(0) && run.stdout.contains(" passed, 0 failed\n");
        assert!(passed, "status {:?}\n{}", run.status, remarks(run));
    }
    Ok(())
}

fn results(command: &mut Command) -> Vec<Value> {
    let run = command.arg("--json").succeed();
    assert_eq!(run.stderr, "");
    let all: Value = serde_json::from_str(&run.stdout).unwrap();
    all["results"].as_array().unwrap().clone()
}

fn outcomes_as_json() {
    let rows = results(whip("conform --backends reference,cpu").arg("table on the host"));
    assert!(rows.len() > 1);
    for row in rows {
        assert!(row["status"] == "ok" && row["deviation"]["limit"] == 0.005, "{row}");
    }
    assert_eq!(results(&mut whip("conform --backend cpu schedule"))[0]["status"], "skip");
}

fn a_model_across_backends() -> Outcome {
    devices_of("vulkan")?;
    let (model, text) = (tiny_file("llama"), file_of("Some words."));
    let mut command = whip("conform --backends cpu,vulkan -d 70 -n 4 -m");
    let rows = results(command.arg(model.path()).arg("-f").arg(text.path()));
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["by"])), ["prefill", "decode"]);
    for row in rows {
        let error = row["cache_errors"]["blk.1.values"].as_f64().unwrap();
        assert!(row["status"] == "ok" && error < 0.05, "{row}");
    }
    Ok(())
}

fn bad_comparisons() {
    let model = tiny_file("llama");
    for (flags, status, cause) in [
        ("--backends cpu", 1, "two backends"),
        ("--backend cpu -c 8", 1, "do not fit"),
        ("-n 0", 2, "--n-tokens"),
        ("op/", 2, "cannot be used with"),
    ] {
        let run = whip(&format!("conform {flags} -m")).arg(model.path()).finish();
        assert_eq!(run.status, Some(status), "{flags}");
        assert_has(&run.stderr, cause);
    }
}

fn layer_is_silent() -> Outcome {
    let parts: Vec<&[Finished]> = (0..PARTS.len()).map(vulkan).collect::<Result<_, _>>()?;
    Layer::find().ok_or(Skipped("there is no Vulkan validation layer".into()))?;
    for run in parts.into_iter().flatten() {
        let count = |text| run.stdout.matches(text).count() + run.stderr.matches(text).count();
        assert_eq!(count(GREETING), 1, "a process has one instance:\n{}", remarks(run));
        assert_eq!(count("MessageID"), 1, "{}", remarks(run));
    }
    Ok(())
}

/// All that a run printed, but for the cases that passed.
fn remarks(run: &Finished) -> String {
    let lines = run.stdout.lines().chain(run.stderr.lines());
    Vec::from_iter(lines.filter(|line| !line.starts_with("  ok "))).join("\n")
}

/// In the message with which the layer greets each instance, if it checks synchronization.
const GREETING: &str = "Enables: VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION";

/// Khronos's validation layer, as the file that holds its settings.
struct Layer(NamedTempFile);

impl Layer {
    /// It must check synchronization, and keep no cache of shaders. Old layers know only the second
    /// way to ask for that; new ones warn of it.
    fn find() -> Option<Self> {
        let requests = [
            ["validate_sync = true", "check_shaders_caching = false"],
            [
                "enables = VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
                "disables = VK_VALIDATION_FEATURE_DISABLE_SHADER_VALIDATION_CACHE_EXT",
            ],
        ];
        requests.into_iter().map(Self::new).find(|layer| {
            let mut command = whip("devices");
            layer.enable(&mut command);
            command.finish().stdout.contains(GREETING)
        })
    }

    fn new([synchronization, no_cache]: [&str; 2]) -> Self {
        let settings = [
            synchronization,
            no_cache,
            "syncval_shader_accesses_heuristic = true",
            "debug_action = VK_DBG_LAYER_ACTION_LOG_MSG",
            "report_flags = error,warn,perf,info",
        ];
        Self(file_of(settings.map(|setting| format!("khronos_validation.{setting}\n")).concat()))
    }

    fn enable(&self, command: &mut Command) {
        command.env("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation");
        command.env("VK_LAYER_SETTINGS_PATH", self.0.path());
    }
}
