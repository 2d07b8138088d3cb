//! `whip conform` on every device present. One run on Vulkan also serves the validation layer.

use std::process::Command;
use std::sync::LazyLock;

use libtest_mimic::Trial;
use tempfile::NamedTempFile;

use crate::support::{Finished, Outcome, Run, Skipped, devices_of, file_of, trial, whip};

pub fn trials() -> Vec<Trial> {
    vec![
        trial("conformance::vulkan", || all_pass(VULKAN.as_ref().map_err(Skipped::clone)?)),
        trial("conformance::cpu", || all_pass(&conform("cpu", None)?)),
        trial("conformance::vulkan_validation_layer_is_silent", layer_is_silent),
    ]
}

static VULKAN: LazyLock<Result<Vec<Finished>, Skipped>> =
    LazyLock::new(|| conform("vulkan", Layer::find().as_ref()));

/// A run for each of a backend's devices.
fn conform(backend: &str, layer: Option<&Layer>) -> Result<Vec<Finished>, Skipped> {
    let runs = devices_of(backend)?.into_iter().map(|device| {
        let mut command = whip(&format!("conform --backend {backend} --device {}", device.index));
        layer.inspect(|layer| layer.enable(&mut command));
        command.finish()
    });
    Ok(runs.collect())
}

fn all_pass(runs: &[Finished]) -> Outcome {
    for run in runs {
        let passed = run.status == Some(0) && run.stdout.contains(" passed, 0 failed\n");
        assert!(passed, "{}", remarks(run));
    }
    Ok(())
}

fn layer_is_silent() -> Outcome {
    let runs = VULKAN.as_ref().map_err(Skipped::clone)?;
    Layer::find().ok_or(Skipped("there is no Vulkan validation layer".into()))?;
    for run in runs {
        let count = |text| run.stdout.matches(text).count() + run.stderr.matches(text).count();
        assert!(count(GREETING) > 0, "the layer did not load:\n{}", remarks(run));
        assert_eq!(count("MessageID"), count(GREETING), "{}", remarks(run));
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
    /// Old layers know only the second way to ask for synchronization checks; new ones warn of it.
    fn find() -> Option<Self> {
        let requests = [
            "validate_sync = true",
            "enables = VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
        ];
        requests.into_iter().map(Self::new).find(|layer| {
            let mut command = whip("devices");
            layer.enable(&mut command);
            command.finish().stdout.contains(GREETING)
        })
    }

    fn new(request: &str) -> Self {
        let settings = [
            request,
            "syncval_shader_accesses_heuristic = true",
            "check_shaders_caching = false",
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
