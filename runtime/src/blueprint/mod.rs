//! Everything that is decided before a byte of device memory is taken.

mod fit;
mod graph;
pub(crate) mod mtp;
mod offload;
mod packing;
mod sizes;
mod winners;
mod work;

use std::collections::BTreeSet;
use std::sync::Arc;

use rayon::prelude::*;
use whipcrack_core::backend::{self, Backend, Capabilities, Device, Executor, Filled};
use whipcrack_core::plan::{Allocation, Home, Memory, Plan, Role, Step};
use whipcrack_core::tensor::Tensor;
use whipcrack_models::forward::{Sight, state};

pub(crate) use self::packing::Packing;
pub(crate) use self::winners::{Winners, shape};
pub(crate) use self::work::Work;
use crate::devices::shared::{self, HostOptions};
use crate::devices::{self, TUNING};
use crate::vision::EncoderPlan;
use crate::{Error, Model, Offload, Options};

/// With more sequences than this, a batch makes better use of the device than drafts do.
const MOST_MTP_SEQUENCES: usize = 2;
/// A sequence may have this many rows in a step even with no drafts, to replay what it generated.
const REPLAY_ROWS: usize = 4;

/// A model's plans for one device: a session that is not loaded yet.
#[derive(Clone)]
pub struct Blueprint {
    pub(crate) backend: Arc<dyn Backend>,
    /// The plan for a whole chunk, perhaps another for a short one, decode plans for 1, 2, 4... rows,
    /// and last the plans of draft runs for 1, 2... sequences.
    pub(crate) plans: Vec<Arc<Plan>>,
    draft_plans: usize,
    pub(crate) context: usize,
    pub(crate) sequences: usize,
    pub(crate) vocabulary: usize,
    /// Present if the plans are an embedder's, which has none for decoding.
    pub(crate) packing: Option<Packing>,
    /// Present if prompts can have images.
    pub(crate) sight: Option<Sight>,
    /// What encodes them.
    pub(crate) encoder: Option<EncoderPlan>,
    /// See [`Options::draft`].
    pub(crate) draft: usize,
    /// See [`Options::mtp`]; zero if the model has no block or the device no room.
    pub(crate) mtp: usize,
    /// The block drafts among this many of the first tokens.
    pub(crate) draft_vocabulary: usize,
    /// Whether drafts pause after some were rejected.
    pub(crate) backs_off: bool,
    /// Zero if no layer is recurrent.
    checkpoints: usize,
    /// The tokens that end a turn of a conversation.
    pub(crate) turn_ends: Vec<u32>,
    /// The tables whose rows the host looks up in the file for each run, as the device shares its memory.
    pub(crate) host_tables: Vec<Tensor>,
    /// See [`Options::host_cache`].
    pub(crate) host_cache: usize,
    host: HostOptions,
    /// See [`Self::placement`].
    placement: Vec<String>,
    window: Option<usize>,
    chunk: usize,
    run_ahead: bool,
}

/// What a session takes of its device's memory, in bytes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Footprint {
    /// Weights and other constants.
    pub weights: usize,
    /// The KV cache, and the state and checkpoints of recurrent layers.
    pub cache: usize,
    /// Everything, temporaries and any projector included.
    pub total: usize,
    /// The weights in pinned host memory, which are no part of that.
    pub host: usize,
}

/// A backend's capabilities, under [`Options::buffer_limit`].
pub(crate) fn limited_capabilities(backend: &dyn Backend, options: &Options) -> Capabilities {
    let own = backend.capabilities();
    let buffer_bytes = own.buffer_bytes.min(options.buffer_limit.unwrap_or(usize::MAX));
    Capabilities { buffer_bytes, ..own.clone() }
}

impl Blueprint {
    /// Picks the device and plans the model for it, with what [tuning](crate::tune) has found.
    pub fn new(model: &Model, options: &Options) -> Result<Self, Error> {
        let backend = devices::open_trusted(options)?;
        let capabilities = limited_capabilities(&*backend, options);
        let blueprint = Self::on(backend, &capabilities, model, options)?;
        if !options.enables(TUNING) {
            return Ok(blueprint);
        }
        Ok(Winners::of(blueprint.device()).apply(blueprint))
    }

    /// The same for a model and for its draft model, which share the device's memory. The draft
    /// model stays on the device whole.
    pub fn with_draft(model: &Model, draft: &Model, options: &Options) -> Result<[Self; 2], Error> {
        let of_draft = |context: usize| {
            let offload = Offload { automatic: false, ..Offload::default() };
            let context = Some(context);
            let options = Options { context, offload, host_cache: 0, ..options.clone() };
            Self::new(draft, &Options { draft: 0, mtp: 0, ..options })
        };
        let largest = of_draft(sizes::wanted_context(model, options))?;
        let reserved_memory = largest.footprint().total;
        let own = Self::new(model, &Options { reserved_memory, ..options.clone() })?;
        let draft = if own.context == largest.context { largest } else { of_draft(own.context)? };
        Ok([own, draft])
    }

    /// The same plans, with the [schedule](Step::schedule) that `pick` gives each step.
    #[doc(hidden)]
    pub fn scheduled(mut self, mut pick: impl FnMut(&Plan, &Step) -> usize) -> Self {
        for plan in &mut self.plans {
            let picks: Vec<usize> = plan.steps.iter().map(|step| pick(plan, step)).collect();
            let steps = Arc::make_mut(plan).steps.iter_mut();
            steps.zip(picks).for_each(|(step, schedule)| step.schedule = schedule);
        }
        self
    }

    #[doc(hidden)]
    pub fn plans(&self) -> &[Arc<Plan>] {
        &self.plans
    }

    /// Compiles and uploads the plans of a session.
    pub(crate) fn load(&self, filled: &Filled) -> Result<Box<dyn Executor>, Error> {
        if self.packing.is_some() {
            let advice = "use `whip embed`, or another model";
            return Err(Error::Unsupported(format!(
                "this model embeds text, and cannot generate; {advice}"
            )));
        }
        self.executor(filled)
    }

    /// Compiles and uploads any plans.
    pub(crate) fn executor(&self, filled: &Filled) -> Result<Box<dyn Executor>, Error> {
        Ok(shared::load(&*self.backend, &self.plans, self.host, filled)?)
    }

    /// Looks tokens up in the tables that stay in host memory.
    pub(crate) fn write_lookups(
        &self,
        executor: &mut dyn Executor,
        tokens: &[u32],
    ) -> Result<(), Error> {
        for table in &self.host_tables {
            let mut rows = vec![0.0; tokens.len() * table.width()];
            let rows_and_tokens = rows.par_chunks_mut(table.width()).zip(tokens);
            let size = table.format.size_of(table.width());
            let read = rows_and_tokens.try_for_each(|(row, &token)| {
                let start = token as usize * size;
                table.data.read(start..start + size).map(|bytes| table.format.decode(&bytes, row))
            });
            read.ok_or(backend::Error::FileChanged)?;
            executor.write(&table.name, 0, bytemuck::cast_slice(&rows))?;
        }
        Ok(())
    }

    /// The most rows of a prompt's run.
    pub(crate) fn prompt_rows(&self) -> usize {
        self.plans[0].capacity.tokens
    }

    /// The most rows of a decode step.
    pub(crate) fn decode_rows(&self) -> usize {
        let predicted = self.mtp_sequences() * (1 + self.mtp);
        self.sequences.max(1 + self.draft).max(predicted).next_power_of_two()
    }

    /// The most rows that one sequence has in a decode step.
    pub(crate) fn longest_run(&self) -> usize {
        REPLAY_ROWS.max(1 + self.draft.max(self.mtp))
    }

    /// How many of a sequence's generated tokens a step computes again after a preemption.
    pub(crate) fn replay_rows(&self) -> usize {
        self.decode_rows().min(if self.checkpoints > 0 { self.longest_run() } else { usize::MAX })
    }

    /// The most sequences that run with multi-token prediction.
    pub(crate) fn mtp_sequences(&self) -> usize {
        if self.mtp == 0 { 0 } else { self.sequences.min(MOST_MTP_SEQUENCES) }
    }

    /// The plans of prompts and of decode steps.
    pub(crate) fn step_plans(&self) -> &[Arc<Plan>] {
        &self.plans[..self.plans.len() - self.draft_plans]
    }

    /// The index of the plan that drafts for so many sequences.
    pub(crate) fn draft_plan_for(&self, sequences: usize) -> usize {
        self.step_plans().len() + sequences - 1
    }

    /// Whether a decode step can be queued before the host knows its token.
    pub(crate) fn runs_ahead(&self) -> bool {
        self.run_ahead && self.host_tables.is_empty()
    }

    /// Whether the backend holds a float for each element of state, however it was rounded.
    pub(crate) fn widens_state(&self) -> bool {
        self.device().backend == "reference"
    }

    /// The device that the plans are for.
    pub fn device(&self) -> &Device {
        self.backend.device()
    }

    /// Positions in the KV cache; for an embedder, the most tokens in a text.
    pub fn context(&self) -> usize {
        self.context
    }

    /// How many checkpoints of recurrent state it keeps: none, if no layer is recurrent.
    pub fn checkpoints(&self) -> usize {
        self.checkpoints
    }

    /// How many tokens the model's own block drafts at a time: none, unless [`Options::mtp`] asks
    /// for some, the file has the block, and the device has room.
    pub fn mtp(&self) -> usize {
        self.mtp
    }

    /// The memory that loading takes.
    pub fn footprint(&self) -> Footprint {
        let memory = Memory::of(&self.plans);
        let is_of_layer = |allocation: &Allocation| matches!(allocation, Allocation::State(name) if name.starts_with(state::OF_LAYER));
        let weights = memory
            .0
            .values()
            .filter(|(_, home)| matches!(home, Home::Constant(_) | Home::Packed(..)));
        let (encoder, streamed) = self.encoder.as_ref().map_or((0, 0), EncoderPlan::bytes);
        Footprint {
            weights: weights.map(|(bytes, _)| bytes).sum(),
            cache: memory.bytes(is_of_layer),
            total: self.backend.footprint(&self.plans) + encoder,
            host: memory.pinned() + streamed,
        }
    }

    /// Which weights are in host memory and why, in a few lines; none if all are on the device. The
    /// text is for people, and may change.
    pub fn placement(&self) -> &[String] {
        &self.placement
    }

    /// A stage of compilation as text: `graph`, `plan`, or a language that the backend compiles
    /// through, such as `wgsl`. It is that of a whole chunk, or of a step for all sequences; or with
    /// `vision ` before its name, that of the projector. The text is for people, and may change.
    pub fn emit(&self, role: Role, stage: &str) -> Result<String, Error> {
        let role = if self.packing.is_some() { Role::Prompt } else { role };
        let rows = if role == Role::Prompt { self.prompt_rows() } else { self.sequences };
        let plan = &self.plans[self.plan_for(role, rows)];
        let plan = self
            .encoder
            .as_ref()
            .filter(|_| stage.starts_with("vision "))
            .map_or(plan, EncoderPlan::plan);
        match stage.trim_start_matches("vision ") {
            "graph" => Ok(plan.graph.to_string()),
            "plan" => Ok(plan.to_string()),
            language => {
                let kernels = self.backend.emit(plan, language).ok_or_else(|| {
                    let backend = self.device().backend;
                    Error::Invalid(format!(
                        "the {backend} backend emits no {language}; choose another with --backend"
                    ))
                })??;
                let mut seen = BTreeSet::new();
                let distinct = kernels.iter().filter(|&kernel| seen.insert(kernel));
                Ok(distinct
                    .enumerate()
                    .map(|(n, kernel)| format!("// ==== kernel {n} ====\n{kernel}\n"))
                    .collect())
            }
        }
    }

    /// The index of the smallest plan that holds a batch, which must be within
    /// [`Self::prompt_rows`] or [`Self::decode_rows`].
    pub(crate) fn plan_for(&self, role: Role, rows: usize) -> usize {
        let capacity = |&index: &usize| self.plans[index].capacity.tokens;
        let holds = |index: &usize| self.plans[*index].role == role && capacity(index) >= rows;
        (0..self.step_plans().len())
            .filter(holds)
            .min_by_key(capacity)
            .expect("the batch fits a plan")
    }
}
