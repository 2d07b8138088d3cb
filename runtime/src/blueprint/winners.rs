//! The schedules that won on a device, kept on disk by the shape of the step.

use std::collections::{BTreeMap, BTreeSet};

use whipcrack_core::backend::Device;
use whipcrack_core::cache::Cache;
use whipcrack_core::expr::BufferId;
use whipcrack_core::plan::{Kernel, Plan, Role, Step};

use crate::Blueprint;

/// A schedule other than the first for each [`shape`] that has one.
pub(crate) struct Winners(pub(crate) BTreeMap<String, usize>);

impl Winners {
    /// What tuning has found for this device, of any model.
    pub fn of(device: &Device) -> Self {
        // The released version called some kernel paths "matrices in GLSL"; its entries still count.
        let path = device.path.replacen("matrices", "matrices in GLSL", 1);
        let entry = [device, &Device { path, ..device.clone() }]
            .into_iter()
            .find_map(|device| Cache::named("tuning").get(&key(device)));
        Self(entry.and_then(|entry| serde_json::from_slice(&entry).ok()).unwrap_or_default())
    }

    /// Replaces what was known of these shapes.
    pub(crate) fn note(&mut self, found: impl Iterator<Item = (String, usize)>) {
        self.0.extend(found);
        self.0.retain(|_, &mut schedule| schedule > 0);
    }

    pub(crate) fn save(&self, device: &Device) {
        let entry = serde_json::to_vec(&self.0).expect("the keys are strings");
        Cache::named("tuning").put(&key(device), &entry);
    }

    pub fn apply(&self, blueprint: Blueprint) -> Blueprint {
        if self.0.is_empty() {
            return blueprint;
        }
        let schedules = blueprint.backend.capabilities().schedules;
        blueprint.scheduled(|plan, step| {
            self.0.get(&shape(plan, step)).copied().filter(|&n| n < schedules).unwrap_or(0)
        })
    }
}

fn key(device: &Device) -> [&[u8]; 5] {
    let Device { backend, name, driver, path, .. } = device;
    [env!("CARGO_PKG_VERSION"), backend, name, driver, path].map(str::as_bytes)
}

/// What a step's best schedule depends on. It names no tensor and does not change with the
/// context, so layers, sessions and models share it.
pub(crate) fn shape(plan: &Plan, step: &Step) -> String {
    let row = |id: BufferId| match plan[id].home.packed() {
        Some((tensor, _)) => format!("{} {}", tensor.format.name, plan[id].width),
        None => format!("{} {}", plan[id].element, plan[id].width),
    };
    let kernel = match &step.kernel {
        Kernel::Rows(rows) => {
            format!(
                "{} in spans of {}, reduced {} times",
                rows.width,
                rows.span,
                rows.reductions.len()
            )
        }
        Kernel::Matmul(matmul) => {
            let segments = matmul.segments.iter().map(|segment| {
                let operands = Vec::from_iter(segment.operands.iter().map(|o| row(o.weights)));
                format!("{} x {}", segment.width, operands.join(" & "))
            });
            let made = if matmul.prologue.is_some() { "computed " } else { "" };
            let routed = matmul.routing.as_ref().map_or_else(String::new, |routing| {
                format!(
                    ", {} of {} experts fanning {:?}",
                    routing.slots, routing.experts, routing.fan
                )
            });
            format!(
                "{made}{} by {}{routed}",
                plan[matmul.input].element,
                Vec::from_iter(segments).join(", ")
            )
        }
        Kernel::Gather(gather) => format!("gather {}", row(gather.table)),
        Kernel::Attention(a) => {
            let [queries, keys, values] = [a.queries, a.keys, a.values].map(row);
            let window = a.window.map(|len| format!(", window {len}")).unwrap_or_default();
            format!("attention {queries} over {keys}, {values}, heads of {}{window}", a.head_size)
        }
        Kernel::DeltaRule(d) => {
            format!("delta rule {} on {}, heads of {}", d.value_heads, d.key_heads, d.head_size)
        }
        Kernel::ArgMax(argmax) => format!("argmax of {}", argmax.width),
        Kernel::Largest(largest) => format!("largest {} of {}", largest.count, largest.width),
        Kernel::Cutoff(cutoff) => format!("cutoff of {}", cutoff.width),
        Kernel::TopK(top) => format!("top {} of {}", top.count, top.width),
        Kernel::Fetch(_) | Kernel::Admit(_) => "fetch".into(),
    };
    let role = if plan.role == Role::Prompt { "prompt" } else { "decode" };
    let stores = step.kernel.writes().into_iter().map(|id| plan[id].element.to_string());
    let stores = Vec::from_iter(BTreeSet::from_iter(stores)).join(", ");
    format!("{role} {}: {kernel} -> {stores}", step.rows.len(plan.capacity))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use whipcrack_backend_cpu::Cpu;
    use whipcrack_core::backend::Backend;
    use whipcrack_core::gguf::Gguf;
    use whipcrack_core::tensor::Bytes;

    use super::*;
    use crate::{Model, Options};
    use whipcrack_models::tiny::tiny_model;

    #[test]
    fn layers_and_contexts_share_their_shapes() {
        let file = Gguf::from_bytes(Bytes::new(tiny_model("gemma4", 300))).unwrap();
        let (model, cpu) = (Model::new(file).unwrap(), Arc::new(Cpu::new(Some(1))));
        let shapes = |context: usize| -> Vec<String> {
            let options = Options { context: Some(context), ..Options::default() };
            let plans =
                Blueprint::on(cpu.clone(), cpu.capabilities(), &model, &options).unwrap().plans;
            plans.iter().flat_map(|plan| plan.steps.iter().map(|step| shape(plan, step))).collect()
        };
        let all = shapes(1024);
        assert_eq!(all, shapes(5000));
        assert!(BTreeSet::from_iter(&all).len() < all.len());
    }
}
