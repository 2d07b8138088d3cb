//! Planning and loading the three networks, which take turns on a device that cannot hold them all.

use std::sync::Arc;

use whipcrack_core::backend::Executor;
use whipcrack_core::graph::Counts;
use whipcrack_core::plan::Plan;
use whipcrack_models::diffusion::z_image::{MULTIPLE, Stage};
use whipcrack_planner::{Placement, Planner};

use super::{MAX_TOKENS, Pipeline};
use crate::diffusion::decoder::Decoder;
use crate::diffusion::transformer;
use crate::{Error, Role};

/// The part of a device's memory that is left to its driver.
const RESERVE_PART: usize = 16;

/// A network on the device, and the memory that it takes there.
pub(super) struct Loaded<T> {
    pub network: T,
    pub bytes: usize,
}

impl Pipeline {
    pub(super) fn transformer_plans(&self, rows: usize) -> Result<Vec<Arc<Plan>>, Error> {
        let tokens = MAX_TOKENS.next_multiple_of(MULTIPLE);
        let plan = |stage: Stage| {
            let own = match stage {
                Stage::Patches => rows,
                Stage::Caption => tokens,
                Stage::Joint => rows + tokens,
            };
            let graph = self.config.graph(&self.file, stage, rows + tokens)?;
            Ok(self.planner().plan(graph, Role::Prompt, Counts::all(own))?)
        };
        transformer::STAGES.into_iter().map(plan).collect()
    }

    pub(super) fn decoder_plans(&self, size: [usize; 2]) -> Result<Decoder, Error> {
        Decoder::new(&self.vae, size, &self.planner(), self.capabilities.buffer_bytes)
    }

    /// The kernels of the transformer and the VAE for latents of this height and width, if the backend
    /// compiles them through `language`.
    #[doc(hidden)]
    pub fn emit(&self, size: [usize; 2], language: &str) -> Result<Vec<String>, Error> {
        let plans =
            [self.transformer_plans(transformer::rows(size))?, self.decoder_plans(size)?.plans]
                .concat();
        let kernels = plans.iter().filter_map(|plan| self.backend.emit(plan, language));
        Ok(kernels.collect::<Result<Vec<_>, _>>()?.concat())
    }

    fn planner(&self) -> Planner {
        Planner::new(self.capabilities.clone(), &self.options.disabled)
    }

    /// The device's memory, if it has a limit.
    fn room(&self) -> Option<usize> {
        let limits = self.device().memory.into_iter().chain(self.options.memory_limit);
        limits.min().map(|bytes| bytes - bytes / RESERVE_PART)
    }

    /// Unloads the other networks unless all fit, and returns its argument.
    pub(super) fn make_room(&mut self, bytes: usize) -> usize {
        let taken = [
            self.text_encoder.as_ref().map(|it| it.bytes),
            self.transformer.as_ref().map(|it| it.bytes),
            self.decoder.as_ref().map(|it| it.bytes),
        ];
        if self.room().is_none_or(|room| taken.iter().flatten().sum::<usize>() + bytes > room) {
            (self.text_encoder, self.transformer, self.decoder) = (None, None, None);
        }
        bytes
    }

    /// Weights that do not fit even alone are streamed from host memory.
    pub(super) fn load(
        &mut self,
        name: &str,
        mut plans: Vec<Arc<Plan>>,
    ) -> Result<Loaded<Box<dyn Executor>>, Error> {
        let room = self.room().unwrap_or(usize::MAX);
        if self.backend.footprint(&plans) > room && self.backend.can_pin() {
            plans = plans.iter().map(|plan| Placement::streamed(plan)).collect::<Result<_, _>>()?;
            tracing::warn!(
                "the {name}'s weights do not fit the device, and are streamed from host memory"
            );
        }
        let bytes = self.make_room(self.backend.footprint(&plans));
        if bytes > room {
            return Err(Error::Invalid(format!(
                "at this size the {name} needs {} MiB, but {} has {} MiB; make a smaller image",
                bytes >> 20,
                self.device().name,
                room >> 20
            )));
        }
        Ok(Loaded { network: self.backend.load(&plans, &|_| ())?, bytes })
    }
}
