//! Everything that is decided before a byte of device memory is taken.

use std::collections::BTreeSet;
use std::sync::Arc;

use whipcrack_core::backend::{Backend, Capabilities, Device};
use whipcrack_core::graph::{Counts, Element, PAGE};
use whipcrack_core::plan::{Home, Memory, Plan, Role};
use whipcrack_planner::Planner;

use super::profile::multiplied;
use crate::backends::{self, RUN_AHEAD};
use crate::forward::{self, Cache, RopeTable};
use crate::{Error, Model, Options};

const DEFAULT_CONTEXT: usize = 8192;
const SMALLEST_DEFAULT_CONTEXT: usize = 512;
const LARGEST_CONTEXT: usize = 1 << 20;
const LARGEST_CHUNK: usize = 8192;
const MOST_SEQUENCES: usize = 256;
/// The room that [`Options::all_logits`] makes.
const LOGITS_BYTES: usize = 128 << 20;

/// A model's plans for one device: a session that is not loaded yet.
pub struct Blueprint {
    pub(super) backend: Arc<dyn Backend>,
    /// The prompt plan, then a decode plan for 1, 2, 4... rows.
    pub(crate) plans: Vec<Arc<Plan>>,
    pub(super) context: usize,
    pub(super) sequences: usize,
    pub(super) vocabulary: usize,
    pub(super) run_ahead: bool,
}

/// What a session takes of its device's memory, in bytes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Footprint {
    /// Weights and other constants.
    pub weights: usize,
    /// The KV cache.
    pub cache: usize,
    /// Everything, temporaries included.
    pub total: usize,
    /// The weights that decoding one token multiplies by.
    pub read_per_token: usize,
}

impl Blueprint {
    /// Picks the device and plans the model for it.
    pub fn new(model: &Model, options: &Options) -> Result<Self, Error> {
        let backend = backends::open(options)?;
        Self::on(backend.clone(), backend.capabilities(), model, options)
    }

    /// Plans for a backend, as if it had these capabilities.
    pub(crate) fn on(
        backend: Arc<dyn Backend>,
        capabilities: &Capabilities,
        model: &Model,
        options: &Options,
    ) -> Result<Self, Error> {
        let wanted = options.context.unwrap_or(model.trained_context().min(DEFAULT_CONTEXT));
        for (what, value, most) in [
            ("context (-c)", wanted, LARGEST_CONTEXT),
            ("chunk (-ub)", options.chunk, LARGEST_CHUNK),
            ("number of sequences", options.sequences, MOST_SEQUENCES),
        ] {
            if !(1..=most).contains(&value) {
                return Err(Error::Invalid(format!(
                    "the {what} must be from 1 to {most}, not {value}"
                )));
            }
        }
        let mut blueprint = Self {
            backend,
            plans: Vec::new(),
            context: wanted,
            sequences: options.sequences,
            vocabulary: model.vocabulary(),
            run_ahead: !options.disabled.iter().any(|name| name == RUN_AHEAD),
        };
        loop {
            match blueprint.plan(capabilities, model, options) {
                Err(
                    Error::DoesNotFit { .. }
                    | Error::Plan(whipcrack_planner::Error::TooLarge { .. }),
                ) if options.context.is_none() && blueprint.context > SMALLEST_DEFAULT_CONTEXT => {
                    blueprint.context /= 2;
                }
                result => break result?,
            }
        }
        if blueprint.context < wanted {
            tracing::warn!(
                "the context is cut from {wanted} to {} tokens to fit the device",
                blueprint.context
            );
        }
        Ok(blueprint)
    }

    fn plan(
        &mut self,
        capabilities: &Capabilities,
        model: &Model,
        options: &Options,
    ) -> Result<(), Error> {
        let pages = self.pages();
        let cache =
            Cache { pages, sequences: self.sequences, rope: RopeTable::new(model, pages * PAGE)? };
        let tokens = options.chunk.min(self.context);
        let room = LOGITS_BYTES.min(capabilities.buffer_bytes) / (4 * self.vocabulary.max(1));
        let outputs = if options.all_logits { room.clamp(1, tokens) } else { 1 };
        let buckets = (0..=self.sequences.next_power_of_two().ilog2()).map(|power| 1 << power);
        let decode = buckets.map(|rows: usize| (Role::Decode, Counts::all(rows)));

        let mut planner = Planner::new(capabilities.clone(), &options.disabled);
        let plan = |(role, counts): (Role, Counts)| {
            Ok(planner.plan(forward::graph(model, &cache, role)?, role, counts)?)
        };
        let batches =
            [(Role::Prompt, Counts { tokens, outputs, sampled: 0 })].into_iter().chain(decode);
        self.plans = batches.map(plan).collect::<Result<_, Error>>()?;

        let (needed, device) = (self.backend.footprint(&self.plans), self.device());
        match device.memory.filter(|&available| needed > available) {
            Some(available) => Err(Error::DoesNotFit {
                device: device.name.clone(),
                context: self.context,
                needed,
                available,
            }),
            None => Ok(()),
        }
    }

    pub(super) fn pages(&self) -> usize {
        self.context.div_ceil(PAGE)
    }

    /// The device that the plans are for.
    pub fn device(&self) -> &Device {
        self.backend.device()
    }

    /// Positions in the KV cache.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The memory that loading takes.
    pub fn footprint(&self) -> Footprint {
        let memory = Memory::of(&self.plans);
        let caches = self.plans[0]
            .buffers
            .iter()
            .filter(|b| b.element == Element::F16 && matches!(b.home, Home::State(_)));
        let weights = memory
            .0
            .values()
            .filter(|(_, home)| matches!(home, Home::Constant(_) | Home::Packed(..)));
        let decode = &self.plans[self.plan_for(Role::Decode, 1)];
        Footprint {
            weights: weights.map(|(bytes, _)| bytes).sum(),
            cache: caches.map(|buffer| buffer.bytes(self.plans[0].capacity)).sum(),
            read_per_token: decode
                .steps
                .iter()
                .flat_map(|step| multiplied(decode, step))
                .map(|(buffer, _)| buffer.bytes(decode.capacity))
                .sum(),
            total: self.backend.footprint(&self.plans),
        }
    }

    /// A stage of compilation as text: `graph`, `plan`, or a language that the backend compiles
    /// through, such as `wgsl`. The text is for people, and may change.
    pub fn emit(&self, role: Role, stage: &str) -> Result<String, Error> {
        let plan = &self.plans[self.plan_for(role, 1)];
        match stage {
            "graph" => Ok(plan.graph.to_string()),
            "plan" => Ok(plan.to_string()),
            language => {
                let kernels = self.backend.emit(plan, language).ok_or_else(|| {
                    let backend = self.device().backend;
                    Error::Invalid(format!(
                        "the {backend} backend emits no {language}; choose another with --backend"
                    ))
                })?;
                let mut seen = BTreeSet::new();
                let distinct = kernels.iter().filter(|&kernel| seen.insert(kernel));
                Ok(distinct
                    .enumerate()
                    .map(|(n, kernel)| format!("// ==== kernel {n} ====\n{kernel}\n"))
                    .collect())
            }
        }
    }

    /// The index of the plan that runs a batch.
    pub(super) fn plan_for(&self, role: Role, rows: usize) -> usize {
        match role {
            Role::Prompt => 0,
            Role::Decode => 1 + rows.next_power_of_two().ilog2() as usize,
        }
    }
}
