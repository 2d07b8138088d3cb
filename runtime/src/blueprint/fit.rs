//! Giving things up until the plans fit the device.

use std::sync::Arc;

use rayon::prelude::*;
use whipcrack_core::backend::{Backend, Capabilities, Kind};
use whipcrack_core::plan::{self, Memory, Plan};
use whipcrack_planner::Placement;

use super::offload::{Inventory, host_room};
use super::{Blueprint, Footprint};
use crate::devices::{self, DEVICE_TABLES, host_agrees};
use crate::vision::EncoderPlan;
use crate::{Error, Model, Options, Projector, SplitPart};

const SMALLEST_DEFAULT_CONTEXT: usize = 512;
/// A default context shrinks no further than this to keep the layers on the device.
const SMALLEST_USEFUL_CONTEXT: usize = 4096;

/// A prefill run reads one checkpoint and writes another.
const FEWEST_CHECKPOINTS: usize = 2;
/// By default a sequence adds this many, within [`CHECKPOINT_BYTES`] for all.
const CHECKPOINTS_PER_SEQUENCE: usize = 8;
const CHECKPOINT_BYTES: usize = 2 << 30;

/// With layers in host memory, every byte of the device has a use. These parts of it may go to default
/// checkpoints, to a larger chunk, and to a reserve for what the driver takes beside our buffers.
const CHECKPOINT_PART: usize = 32;
const CHUNK_PART: usize = 8;
const RESERVE_PART: usize = 6;
/// CUDA's context and code take over 600 MiB of an H100.
const LARGEST_RESERVE: usize = 768 << 20;
/// Each try moves at least this part of the layers' weights to the host, which bounds the tries.
const SHED_PART: usize = 256;

impl Blueprint {
    /// Plans for a backend, as if it had these capabilities.
    ///
    /// What does not fit is given up in this order: checkpoints, tables on the device, multi-token
    /// prediction, and half the context at a time. If that is too little, the last two are taken back
    /// and weights leave for host memory. Before any of that, a projector's weights do.
    #[doc(hidden)]
    pub fn on(
        backend: Arc<dyn Backend>,
        capabilities: &Capabilities,
        model: &Model,
        options: &Options,
    ) -> Result<Self, Error> {
        let wanted = Self::wanted(backend, model, options)?;
        let available = wanted.device().memory.into_iter().chain(options.memory_limit).min();
        let fit = Fit {
            capabilities,
            model,
            options,
            available: available.unwrap_or(usize::MAX).saturating_sub(options.reserved_memory),
            checkpoint_bytes: wanted.checkpoint_bytes(model, options)?,
            can_offload: wanted.backend.can_pin() && options.offload.automatic,
            encoder_bytes: 0,
        };
        let mut blueprint = match model.projector().filter(|_| wanted.sight.is_some()) {
            Some(projector) => fit.with_projector(&wanted, projector)?,
            None => fit.alone(&wanted)?,
        };
        if blueprint.host_cache > 0 {
            let Footprint { total, host, .. } = blueprint.footprint();
            let taken = if blueprint.device().kind == Kind::Discrete { host } else { total };
            blueprint.host_cache = blueprint.host_cache.min(host_room().saturating_sub(taken) / 2);
        }
        if blueprint.context < wanted.context {
            let (from, to) = (wanted.context, blueprint.context);
            tracing::warn!("the context is cut from {from} to {to} tokens to fit the device");
        }
        if blueprint.mtp < wanted.mtp {
            tracing::warn!(
                "multi-token prediction is off to fit the device, at some cost in speed"
            );
        }
        blueprint.placement.extend(blueprint.backend.placement(&blueprint.plans));
        blueprint.placement.iter().for_each(|line| tracing::info!("{line}"));
        Ok(blueprint)
    }
}

#[derive(Clone, Copy)]
struct Fit<'a> {
    capabilities: &'a Capabilities,
    model: &'a Model,
    options: &'a Options,
    available: usize,
    checkpoint_bytes: usize,
    /// Whether weights may leave the device beyond those that the options exclude.
    can_offload: bool,
    /// What a projector has taken of the room.
    encoder_bytes: usize,
}

impl Fit<'_> {
    fn alone(&self, wanted: &Blueprint) -> Result<Blueprint, Error> {
        match self.resident(wanted.clone()) {
            Ok(Some(blueprint)) => Ok(blueprint),
            Ok(None) => self.offloaded(wanted.clone()),
            Err(Error::DoesNotFit { .. }) if self.can_offload => self.offloaded(wanted.clone()),
            Err(error) => Err(error),
        }
    }

    /// An image is encoded once, so its projector is streamed before the model gives anything up.
    fn with_projector(
        &self,
        wanted: &Blueprint,
        projector: &Projector,
    ) -> Result<Blueprint, Error> {
        let Self { options, capabilities, .. } = *self;
        let resident = match options.split[..] {
            [] => EncoderPlan::new(
                projector,
                (wanted.backend.clone(), capabilities),
                &options.disabled,
            )?,
            [SplitPart { backend, device, .. }, ..] => {
                let first =
                    Options { backend, device: Some(device), split: Vec::new(), ..options.clone() };
                let first = devices::open_trusted(&first)?;
                EncoderPlan::new(
                    projector,
                    (first.clone(), first.capabilities()),
                    &options.disabled,
                )?
            }
        };
        let beside = |encoder: &EncoderPlan| -> Result<Blueprint, Error> {
            let (encoder_bytes, _) = encoder.bytes();
            let available = self.available.saturating_sub(encoder_bytes);
            let blueprint = Self { available, encoder_bytes, ..*self }.alone(wanted)?;
            Ok(Blueprint { encoder: Some(encoder.clone()), ..blueprint })
        };
        let outcome = beside(&resident);
        let is_whole = |it: &Blueprint| {
            (it.context, it.mtp, it.footprint().host) == (wanted.context, wanted.mtp, 0)
        };
        if outcome.as_ref().is_ok_and(is_whole) || !options.offload.automatic {
            return outcome;
        }
        let Some(streamed) = resident.streamed()? else { return outcome };
        let mut blueprint = beside(&streamed)?;
        let size = streamed.bytes().1 >> 20;
        blueprint
            .placement
            .push(format!("the projector: {size} MiB in host memory, read for each image"));
        Ok(blueprint)
    }

    /// With all layers on the device, unless the options exclude some.
    fn resident(&self, mut blueprint: Blueprint) -> Result<Option<Blueprint>, Error> {
        let Self { options, available, checkpoint_bytes, .. } = *self;
        let checkpoints = self.checkpoints(CHECKPOINT_BYTES);
        blueprint.checkpoints = checkpoints;
        // The processor has the file at hand, and would gain nothing from a copy.
        let prefers_host =
            blueprint.device().kind == Kind::Processor || !options.enables(DEVICE_TABLES);
        let (can_pin, mut tables_on_host) = (blueprint.backend.can_pin(), prefers_host);
        let smallest =
            if self.can_offload { SMALLEST_USEFUL_CONTEXT } else { SMALLEST_DEFAULT_CONTEXT };
        loop {
            let planned = self.plan(&mut blueprint, tables_on_host && !can_pin);
            let inventory = self.inventory(&blueprint);
            if can_pin && inventory.excluded(&options.offload) > 0 {
                return Ok(None);
            }
            if self.can_offload && inventory.bytes() > available {
                return Ok(None);
            }
            if planned.is_ok() && tables_on_host && can_pin {
                let placement = inventory.shed(0, 0);
                blueprint.plans = placed(&blueprint.plans, &placement)?;
                blueprint.placement = inventory.describe(&placement);
            }
            let needed = blueprint.backend.footprint(&blueprint.plans);
            if options.checkpoints.is_none() && blueprint.checkpoints > FEWEST_CHECKPOINTS {
                // By default they take at most half of what all else leaves free.
                let others = needed.saturating_sub(blueprint.checkpoints * checkpoint_bytes);
                let most = match planned {
                    Err(Error::Plan(plan::Error::TooLarge { .. })) => blueprint.checkpoints / 2,
                    _ => available.saturating_sub(others) / 2 / checkpoint_bytes,
                };
                if most < blueprint.checkpoints {
                    blueprint.checkpoints = most.max(FEWEST_CHECKPOINTS);
                    continue;
                }
            }
            match planned {
                Ok(()) if needed <= available => break,
                Ok(()) if !tables_on_host => tables_on_host = true,
                Ok(()) if blueprint.mtp > 0 => blueprint.mtp = 0,
                Ok(()) if self.may_halve(&blueprint, smallest) => blueprint.context /= 2,
                Ok(()) => return Err(self.refusal(&blueprint, needed)),
                // The buffer that is too large was not the checkpoints', after all.
                Err(Error::Plan(plan::Error::TooLarge { .. }))
                    if self.may_halve(&blueprint, SMALLEST_DEFAULT_CONTEXT) =>
                {
                    (blueprint.context, blueprint.checkpoints) =
                        (blueprint.context / 2, checkpoints);
                }
                Err(error) => return Err(error),
            }
        }
        for table in blueprint.host_tables.iter().filter(|_| !prefers_host) {
            let name = &table.name;
            tracing::warn!("{name} stays in host memory to fit the device, at some cost in speed");
        }
        Ok(Some(blueprint))
    }

    /// With some of the layers' weights in host memory.
    fn offloaded(&self, mut blueprint: Blueprint) -> Result<Blueprint, Error> {
        let room = self.available - LARGEST_RESERVE.min(self.available / RESERVE_PART);
        blueprint.checkpoints = self.checkpoints(CHECKPOINT_BYTES.min(room / CHECKPOINT_PART));
        loop {
            let may_halve = self.may_halve(&blueprint, SMALLEST_DEFAULT_CONTEXT);
            match self.plan(&mut blueprint, false) {
                Err(Error::Plan(plan::Error::TooLarge { .. })) if may_halve => {
                    blueprint.context /= 2;
                    continue;
                }
                planned => planned?,
            }
            let attempts = self.grown(&blueprint, room).into_iter().chain([blueprint.clone()]);
            let mut needed = 0;
            for attempt in attempts {
                let attempt = self.shed(attempt, room)?;
                needed = attempt.backend.footprint(&attempt.plans);
                if needed <= room {
                    return self.checked_against_host(attempt);
                }
            }
            match () {
                _ if blueprint.mtp > 0 => blueprint.mtp = 0,
                _ if may_halve => blueprint.context /= 2,
                _ => return Err(self.refusal(&blueprint, needed + self.available - room)),
            }
        }
    }

    /// With the largest chunk that takes no more than its part of the room, if that is a larger one.
    fn grown(&self, blueprint: &Blueprint, room: usize) -> Option<Blueprint> {
        let bytes = |blueprint: &Blueprint| Memory::of(&blueprint.plans).on_device();
        let largest = self.options.offload.largest_chunk.min(blueprint.context);
        let chunks = std::iter::successors(Some(largest), |chunk| Some(chunk / 2));
        chunks.take_while(|&chunk| chunk > blueprint.chunk).find_map(|chunk| {
            let mut grown = Blueprint { chunk, ..blueprint.clone() };
            self.plan(&mut grown, false).ok()?;
            (bytes(&grown) <= bytes(blueprint) + room / CHUNK_PART).then_some(grown)
        })
    }

    /// With the fewest weights in host memory that leave it within the room, or else with all.
    fn shed(&self, blueprint: Blueprint, room: usize) -> Result<Blueprint, Error> {
        let (inventory, host_room) = (self.inventory(&blueprint), host_room());
        let on_device = |plans: &[Arc<Plan>]| Memory::of(plans).on_device();
        let workspace = blueprint.backend.footprint(&blueprint.plans) - on_device(&blueprint.plans);
        let mut bytes = inventory.excluded(&self.options.offload);
        loop {
            let mut placement = inventory.shed(bytes, host_room);
            if self.options.offload.cpu_share != Some(0.0) {
                inventory.share(&mut placement, |format| host_agrees(&blueprint.backend, format));
            }
            let plans = placed(&blueprint.plans, &placement)?;
            // Staging memory takes back some of what was shed.
            let excess = (on_device(&plans) + workspace).saturating_sub(room);
            if excess == 0 || bytes >= inventory.bytes() || !self.can_offload {
                let (size, device) = (self.available >> 20, &blueprint.device().name);
                let why = match bytes > inventory.excluded(&self.options.offload) {
                    true => {
                        format!("the model is larger than the {size} MiB of {}", self.limit(device))
                    }
                    false => "the options keep weights off the device".into(),
                };
                let chunk = blueprint.prompt_rows();
                let mut lines = vec![format!("{why}; prefill takes chunks of {chunk} tokens")];
                lines.extend(inventory.describe(&placement));
                return Ok(Blueprint { plans, placement: lines, ..blueprint });
            }
            bytes += excess.max(inventory.bytes().div_ceil(SHED_PART));
        }
    }

    fn checked_against_host(&self, blueprint: Blueprint) -> Result<Blueprint, Error> {
        let (needed, available) = (Memory::of(&blueprint.plans).pinned(), host_room());
        // A profile stands for some other machine.
        if needed > available && self.options.profile.is_none() {
            return Err(Error::HostTooSmall { needed, available });
        }
        Ok(blueprint)
    }

    fn plan(&self, blueprint: &mut Blueprint, tables_in_file: bool) -> Result<(), Error> {
        blueprint.plan(self.capabilities, self.model, self.options, tables_in_file)
    }

    fn inventory(&self, blueprint: &Blueprint) -> Inventory {
        Inventory::of(&blueprint.plans, self.model.config.layers.len())
    }

    /// Those that the options ask for, or else the default within so many bytes.
    fn checkpoints(&self, bytes: usize) -> usize {
        bytes.checked_div(self.checkpoint_bytes).map_or(0, |fitting| {
            let default = fitting.min(CHECKPOINTS_PER_SEQUENCE * self.options.sequences);
            self.options.checkpoints.unwrap_or(default).max(FEWEST_CHECKPOINTS)
        })
    }

    fn may_halve(&self, blueprint: &Blueprint, smallest: usize) -> bool {
        self.options.context.is_none() && blueprint.context > smallest
    }

    /// What sets the room.
    fn limit(&self, device: &str) -> String {
        let Options { memory_limit, reserved_memory, .. } = *self.options;
        let whole = self.available.saturating_add(reserved_memory + self.encoder_bytes);
        let limit =
            if memory_limit.is_some_and(|it| it <= whole) { " under --memory-limit" } else { "" };
        let beside = match (reserved_memory, self.encoder_bytes) {
            (0, 0) => "",
            (_, 0) => ", beside the draft model,",
            (0, _) => ", beside the projector,",
            _ => ", beside the draft model and the projector,",
        };
        format!("{device}{limit}{beside}")
    }

    fn refusal(&self, blueprint: &Blueprint, needed: usize) -> Error {
        let (device, context) = (self.limit(&blueprint.device().name), blueprint.context);
        Error::DoesNotFit { device, context, needed, available: self.available }
    }
}

fn placed(plans: &[Arc<Plan>], placement: &Placement) -> Result<Vec<Arc<Plan>>, Error> {
    Ok(plans.par_iter().map(|plan| placement.apply(plan)).collect::<Result<_, _>>()?)
}
