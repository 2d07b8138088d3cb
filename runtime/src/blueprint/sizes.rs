//! From options to sizes, and from sizes to plans.

use std::sync::Arc;

use rayon::prelude::*;
use whipcrack_core::backend::{Backend, Capabilities, Kind};
use whipcrack_core::graph::{CHUNK, Counts, Graph, LONGEST_RANKING, Op, PAGE};
use whipcrack_models::forward::{Layout, PageLayout, RecurrentLayout, state};
use whipcrack_planner::Planner;

use super::mtp::Mtp;
use super::{Blueprint, Packing, graph};
use crate::devices::shared::HostOptions;
use crate::devices::{DRAFT_BACKOFF, DRAFT_VOCABULARY, RUN_AHEAD};
use crate::model::Equations;
use crate::state::{Budget, Capacity, ring_for};
use crate::{Error, Model, Options, Role};

const DEFAULT_CONTEXT: usize = 8192;
const LARGEST_CONTEXT: usize = 1 << 20;
const LARGEST_CHUNK: usize = 8192;
/// A conversation's turn would leave most of a GPU idle in the tiles of a whole chunk. Each of these
/// sizes has a plan of its own, if a chunk is at least twice as long.
const SHORT_CHUNKS: [usize; 2] = [512, 128];
const MOST_SEQUENCES: usize = 256;
const LONGEST_DRAFT: usize = 31;
/// Each is a copy of the block in the draft run's plan, and is right less often than the last.
const LONGEST_MTP_DRAFT: usize = 7;
/// The room that [`Options::all_logits`] makes.
const LOGITS_BYTES: usize = 128 << 20;
/// Tokenizers number their merges from the most frequent, so drafts lose little by leaving out the
/// later ones, and a head of a quarter of a million tokens is most of a draft's cost.
const REDUCED_VOCABULARY: usize = 1 << 16;

const MOST_CHECKPOINTS: usize = 1024;

pub(super) fn wanted_context(model: &Model, options: &Options) -> usize {
    let context = options.context.unwrap_or(model.trained_context().min(DEFAULT_CONTEXT));
    // An encoder has learned a vector for each of its positions.
    if model.is_encoder() { context.min(model.trained_context()) } else { context }
}

impl Blueprint {
    /// What the options ask for, with no plans yet.
    pub(super) fn wanted(
        backend: Arc<dyn Backend>,
        model: &Model,
        options: &Options,
    ) -> Result<Self, Error> {
        let context = wanted_context(model, options);
        for (what, value, most) in [
            ("context (-c)", context, LARGEST_CONTEXT),
            ("chunk (-ub)", options.chunk, LARGEST_CHUNK),
            ("largest chunk", options.offload.largest_chunk.max(1), LARGEST_CHUNK),
            ("number of sequences", options.sequences, MOST_SEQUENCES),
            ("number of checkpoints", options.checkpoints.unwrap_or(1).max(1), MOST_CHECKPOINTS),
            ("model's number of tokens", model.vocabulary(), LONGEST_RANKING),
        ] {
            if !(1..=most).contains(&value) {
                return Err(Error::Invalid(format!(
                    "the {what} must be from 1 to {most}, not {value}"
                )));
            }
        }
        if let Some(share) = options.offload.cpu_share.filter(|it| !(0.0..=1.0).contains(it)) {
            return Err(Error::Invalid(format!(
                "the CPU's share must be from 0 to 1, not {share}"
            )));
        }
        let reduced =
            if options.enables(DRAFT_VOCABULARY) { REDUCED_VOCABULARY } else { usize::MAX };
        let token = |name: &str| {
            model.gguf.metadata.get::<usize>(&format!("tokenizer.ggml.{name}_token_id"))
        };
        let packing = Packing::of(model, options)?;
        let sight = model.projector.as_ref().filter(|_| packing.is_none()).map(|(_, sight)| *sight);
        let whole_image =
            sight.filter(|sight| sight.is_whole()).map_or(0, |sight| sight.most_tokens);
        Ok(Self {
            backend,
            plans: Vec::new(),
            draft_plans: 0,
            context,
            sequences: options.sequences,
            vocabulary: model.vocabulary(),
            packing,
            sight,
            encoder: None,
            draft: options.draft.min(LONGEST_DRAFT),
            mtp: if model.has_mtp() { options.mtp.min(LONGEST_MTP_DRAFT) } else { 0 },
            draft_vocabulary: model.vocabulary().min(reduced),
            backs_off: options.enables(DRAFT_BACKOFF),
            checkpoints: 0,
            turn_ends: ["eos", "eot"].into_iter().flat_map(token).map(|id| id as u32).collect(),
            host_tables: Vec::new(),
            host_cache: options.host_cache,
            host: HostOptions { threads: options.threads, share: options.offload.cpu_share },
            placement: Vec::new(),
            window: model.config.sliding.as_ref().map(|sliding| sliding.window),
            chunk: options.chunk.max(whole_image),
            run_ahead: options.enables(RUN_AHEAD),
        })
    }

    /// What one more checkpoint adds to the state that the layers declare.
    pub(super) fn checkpoint_bytes(
        &self,
        model: &Model,
        options: &Options,
    ) -> Result<usize, Error> {
        if self.packing.is_some() {
            return Ok(0);
        }
        let bytes = |checkpoints: usize| -> Result<usize, Error> {
            let layout =
                Self { checkpoints, context: 1, ..self.clone() }.layout(model, options, false);
            let graph = graph::step(model, &layout, Role::Decode, None)?;
            let bytes = |op: &Op| match op {
                Op::State(_, element, shape) => {
                    element.size_of(shape.lens(Counts::all(1)).iter().product())
                }
                _ => 0,
            };
            Ok(graph.nodes().map(|(_, node)| bytes(&node.op)).sum())
        };
        Ok(bytes(1)? - bytes(0)?)
    }

    pub(super) fn plan(
        &mut self,
        capabilities: &Capabilities,
        model: &Model,
        options: &Options,
        tables_in_file: bool,
    ) -> Result<(), Error> {
        let layout = self.layout(model, options, tables_in_file);
        let graphs = match self.packing {
            Some(packing) => {
                let graph = graph::embedding(model, &layout, packing)?;
                let runs = self.chunks(self.packed_rows(packing)).map(Counts::all);
                runs.map(|counts| (graph.clone(), Role::Prompt, counts)).collect()
            }
            None => self.graphs(capabilities, model, options, &layout)?,
        };
        let planner = Planner::new(capabilities.clone(), &options.disabled);
        let plans =
            graphs.into_par_iter().map(|(graph, role, counts)| planner.plan(graph, role, counts));
        self.plans = plans.collect::<Vec<_>>().into_iter().collect::<Result<_, _>>()?;
        let table = |op: &Op| {
            if let Op::State(name, ..) = op { model.gguf.tensor(name).cloned() } else { None }
        };
        self.host_tables =
            self.plans[0].graph.nodes().filter_map(|(_, node)| table(&node.op)).collect();
        Ok(())
    }

    /// The rows of each plan for prompts, given those of the largest.
    fn chunks(&self, rows: usize) -> impl Iterator<Item = usize> {
        let is_gpu = self.device().kind != Kind::Processor;
        let shorter = SHORT_CHUNKS.into_iter().filter(move |&short| is_gpu && rows >= 2 * short);
        [rows].into_iter().chain(shorter)
    }

    /// The graphs of a session, in the order of its plans.
    fn graphs(
        &mut self,
        capabilities: &Capabilities,
        model: &Model,
        options: &Options,
        layout: &Layout,
    ) -> Result<Vec<(Graph, Role, Counts)>, Error> {
        // A recurrent model's runs start on the edges of its scan's chunks.
        let whole = if self.checkpoints > 0 { CHUNK } else { 1 };
        let tokens = (self.chunk / whole * whole).max(whole).min(self.context);
        let room = LOGITS_BYTES.min(capabilities.buffer_bytes) / (4 * self.vocabulary.max(1));
        let prompts = self.chunks(tokens).map(|tokens| {
            let outputs = if options.all_logits { room.clamp(1, tokens) } else { 1 };
            (Role::Prompt, Counts { tokens, outputs, ..Counts::all(1) })
        });
        let powers = |most: usize| (0..=most.ilog2()).map(|power| 1_usize << power);
        let decode = powers(self.decode_rows()).map(|rows| (Role::Decode, Counts::all(rows)));
        let (mut graphs, mtp) = (Vec::new(), self.block(model));
        for (role, counts) in prompts.chain(decode) {
            graphs.push((graph::step(model, layout, role, mtp)?, role, counts));
        }
        let steps = graphs.len();
        if let Some(mtp) = mtp {
            for rows in 1..=self.mtp_sequences() {
                graphs.push((mtp.graph(model, layout)?, Role::Decode, Counts::all(rows)));
            }
        }
        self.draft_plans = graphs.len() - steps;
        Ok(graphs)
    }

    fn block(&self, model: &Model) -> Option<Mtp> {
        let Equations::Family(family) = model.equations else { return None };
        Some(Mtp {
            block: family.mtp.filter(|_| self.mtp > 0)?,
            tokens: self.mtp,
            vocabulary: self.draft_vocabulary,
            sequences: self.mtp_sequences(),
            decode_rows: self.decode_rows(),
            longest_draft: self.draft.max(self.mtp),
        })
    }

    /// The sizes of the state that a session manages.
    pub(crate) fn capacity(&self) -> Capacity {
        Capacity {
            sequences: self.sequences,
            pages: self.context.div_ceil(PAGE),
            window: self.window.map(|window| Budget::new(window, self.chunk)),
            recurrent: (self.checkpoints > 0).then(|| self.recurrent_layout()),
        }
    }

    fn recurrent_layout(&self) -> RecurrentLayout {
        let Self { sequences, checkpoints, .. } = *self;
        RecurrentLayout { sequences, ring: ring_for(self.longest_run()), checkpoints }
    }

    fn layout(&self, model: &Model, options: &Options, tables_in_file: bool) -> Layout {
        let (config, capacity) = (&model.config, self.capacity());
        let positions = capacity.pages * PAGE;
        let packed_pages = self.packing.map(|packing| self.packed_pages(packing));
        Layout {
            sequences: if self.packing.is_some() { 1 } else { self.sequences },
            packs_texts: self.packing.is_some(),
            sight: self.sight,
            paged: PageLayout {
                table: state::PAGES,
                pages: packed_pages.unwrap_or(capacity.pages),
                window: None,
                rope: config.rope.table("rope table", positions),
            },
            windowed: config.sliding.as_ref().map(|sliding| PageLayout {
                table: state::SLIDING_PAGES,
                pages: packed_pages.unwrap_or(capacity.windowed_pages()),
                window: self.window,
                rope: sliding.rope.table("sliding rope table", positions),
            }),
            recurrent: self.recurrent_layout(),
            key_type: options.key_type.element(),
            value_type: options.value_type.element(),
            tables_in_file,
            traces_routes: options.trace_routes,
        }
    }
}
