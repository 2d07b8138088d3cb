//! Choosing the weights that stay in host memory, so that the others fit the device.

use std::collections::BTreeMap;
use std::sync::Arc;

use sysinfo::{MemoryRefreshKind, RefreshKind, System};
use whipcrack_core::formats::Format;
use whipcrack_core::plan::{Buffer, Home, Kernel, Plan, Role};
use whipcrack_models::forward::state::layer_of;
use whipcrack_planner::{ExpertCache, Placement, is_cacheable, is_shareable};

use crate::Offload;

/// A cache of this many fifths of the experts hits some 97% of real routing. Further room goes to
/// keeping whole layers on the device, which need no copy in host memory.
const AMPLE_FIFTHS: usize = 3;

/// The weights that can leave the device, by their tensors' names.
#[derive(Default)]
pub(super) struct Inventory {
    /// Those that are only looked up.
    tables: Vec<String>,
    layers: Vec<Layer>,
    /// The formats of the weights of each decode matmul that the host could share in, by name.
    shareable: Vec<BTreeMap<String, &'static Format>>,
}

#[derive(Clone, Default)]
struct Layer {
    /// The cacheable stacks, with their bytes.
    stacks: BTreeMap<String, usize>,
    /// Their experts, and how many of those a token uses.
    experts: usize,
    used: usize,
    /// All other matrices.
    matrices: BTreeMap<String, usize>,
}

impl Layer {
    fn expert_bytes(&self) -> usize {
        self.stacks.values().sum()
    }

    fn bytes(&self) -> usize {
        self.expert_bytes() + self.matrices.values().sum::<usize>()
    }
}

impl Inventory {
    /// The head and the block for multi-token prediction are not among the `layers`. Every step reads
    /// them, and no staging memory would be smaller than the head.
    pub fn of(plans: &[Arc<Plan>], layers: usize) -> Self {
        let mut inventory = Self { layers: vec![Layer::default(); layers], ..Self::default() };
        let mut multiplied = Vec::new();
        let steps = plans.iter().flat_map(|plan| plan.steps.iter().map(move |step| (plan, step)));
        for (plan, step) in steps {
            if let (Role::Decode, Kernel::Matmul(matmul)) = (plan.role, &step.kernel) {
                let operands = matmul.segments.iter().flat_map(|segment| &segment.operands);
                let weights = operands.map(|operand| &plan[operand.weights]);
                let format = |weights: &Buffer| {
                    let (tensor, _) =
                        weights.home.packed().filter(|_| is_shareable(matmul, weights))?;
                    Some((tensor.name.clone(), tensor.format))
                };
                inventory.shareable.extend(weights.map(format).collect::<Option<BTreeMap<_, _>>>());
            }
            for buffer in step.kernel.operands().into_iter().map(|id| &plan[id]) {
                let Home::Packed(tensor, _) = &buffer.home else { continue };
                let (name, bytes) = (tensor.name.clone(), buffer.bytes(plan.capacity));
                let Kernel::Matmul(matmul) = &step.kernel else {
                    inventory.tables.push(name);
                    continue;
                };
                let Some(layer) = layer_of(&name).and_then(|n| inventory.layers.get_mut(n)) else {
                    multiplied.push(name);
                    continue;
                };
                let matches = |experts: usize| [0, experts].contains(&layer.experts);
                match &matmul.routing {
                    Some(routing) if is_cacheable(routing, buffer) && matches(routing.experts) => {
                        (layer.experts, layer.used) = (routing.experts, routing.slots);
                        layer.stacks.insert(name, bytes)
                    }
                    _ => layer.matrices.insert(name, bytes),
                };
            }
        }
        inventory.tables.retain(|table| !multiplied.contains(table) && layer_of(table).is_none());
        inventory
    }

    /// The bytes of all layers' weights.
    pub fn bytes(&self) -> usize {
        self.layers.iter().map(Layer::bytes).sum()
    }

    /// The bytes of those that the limits keep off the device.
    pub fn excluded(&self, limits: &Offload) -> usize {
        let on_host = limits.device_layers.map_or(0, |n| self.layers.len().saturating_sub(n));
        let whole = self.layers[..on_host].iter().map(Layer::bytes);
        let experts = self.layers.iter().take(limits.host_expert_layers).map(Layer::expert_bytes);
        experts.sum::<usize>().saturating_sub(limits.expert_cache).max(whole.sum())
    }

    /// Has the tables and at least `bytes` of the layers' weights leave the device, or all that can.
    /// Experts go first, as a token needs few of them. Of what a cache holds, host memory has a copy
    /// too, so no more layers share the loss than `host_room` allows.
    pub fn shed(&self, bytes: usize, host_room: usize) -> Placement {
        let mut placement =
            Placement { pinned: self.tables.iter().cloned().collect(), ..Placement::default() };
        let (mut layers, mut pinned) = (Vec::new(), 0);
        for layer in self.layers.iter().filter(|layer| layer.experts > 0) {
            let is_ample = pinned * (5 - AMPLE_FIFTHS) >= 5 * bytes;
            if is_ample || pinned >= bytes && pinned + layer.expert_bytes() > host_room {
                break;
            }
            pinned += layer.expert_bytes();
            layers.push(layer);
        }
        for layer in layers {
            let stacks = Vec::from_iter(layer.stacks.keys().cloned());
            let slots = layer.experts * pinned.saturating_sub(bytes) / pinned;
            placement.pinned.extend(stacks.clone());
            placement.caches.extend((slots >= layer.used).then_some(ExpertCache { stacks, slots }));
        }
        for (name, size) in self.layers.iter().flat_map(|layer| &layer.matrices) {
            if pinned >= bytes {
                break;
            }
            pinned += size;
            placement.pinned.insert(name.clone());
        }
        placement
    }

    /// Lets the host share in the matmuls whose pinned weights all have formats that it `agrees` on.
    pub fn share(
        &self,
        placement: &mut Placement,
        mut agrees: impl FnMut(&'static Format) -> bool,
    ) {
        let mut verdicts: BTreeMap<&str, bool> = BTreeMap::new();
        for weights in &self.shareable {
            let pinned = weights.iter().filter(|(name, _)| placement.pinned.contains(*name));
            if pinned.clone().all(|(_, it)| *verdicts.entry(it.name).or_insert_with(|| agrees(it)))
            {
                placement.shared.extend(pinned.map(|(name, _)| name.clone()));
            }
        }
    }

    /// What is where, in a line for each kind of weights.
    pub fn describe(&self, placement: &Placement) -> Vec<String> {
        let is_pinned = |name: &String| placement.pinned.contains(name);
        let mut tables = self.tables.clone();
        tables.retain(is_pinned);
        tables.sort();
        tables.dedup();
        let mut lines = Vec::new();
        if !tables.is_empty() {
            lines.push(format!("{}: in host memory, read a row at a time", tables.join(", ")));
        }
        let routed = self.layers.iter().filter(|layer| layer.stacks.keys().any(is_pinned));
        if let Some(Layer { experts, .. }) = routed.clone().next() {
            let slots = placement.caches.first().map_or(0, |cache| cache.slots);
            lines.push(format!(
                "the experts of {} layers: {} MiB in host memory, with {slots} of each {experts} cached \
                 on the device",
                routed.clone().count(),
                routed.map(Layer::expert_bytes).sum::<usize>() >> 20,
            ));
        }
        let matrices = self.layers.iter().flat_map(|layer| &layer.matrices);
        let sizes =
            Vec::from_iter(matrices.filter(|(name, _)| is_pinned(name)).map(|(_, size)| size));
        if !sizes.is_empty() {
            lines.push(format!(
                "{} other matrices: {} MiB in host memory, which are read in every step",
                sizes.len(),
                sizes.into_iter().sum::<usize>() >> 20,
            ));
        }
        if !placement.shared.is_empty() {
            lines.push(
                "in decoding, the CPU multiplies by a share of them where that is faster".into(),
            );
        }
        lines
    }
}

/// The bytes that the host can give without swapping, if it tells.
pub(super) fn host_room() -> usize {
    let ram = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    System::new_with_specifics(ram).map_or(usize::MAX, |system| system.available_memory() as usize)
}
