//! Runs plans on an NVIDIA card, with nothing of NVIDIA's but its driver.
//!
//! Skeletons (in `kernels/`) are CUDA C++ that the build compiles to LLVM bitcode. When a plan is
//! loaded, each step gets a schedule, and each distinct kernel an MLIR module with its entry point,
//! sizes and hooks, which is linked with its skeleton and lowered to PTX. The driver is opened at
//! run time, so a machine without one just has no devices.
//!
//! This crate is internal to Whipcrack, and has no stable API.

mod arch;
mod driver;
mod executor;
mod memory;
mod mlir;
mod program;
mod schedule;

use std::sync::Arc;

use arch::Arch;
use driver::{Card, Context};
use rayon::prelude::*;
use whipcrack_core::backend::{
    Backend, Capabilities, Device, Error, Executor, Filled, Kind, REPLAY,
};
use whipcrack_core::plan::{Memory, Plan, Step, SumOrder};

/// Kernel paths that can be switched off, with what each is.
pub const SWITCHES: &[(&str, &str)] = &[
    (DEPENDENT_LAUNCH, "start a kernel's loads while the one before it still runs (sm_90)"),
    (WARPGROUPS, "run prefill in f16 on wgmma (sm_90)"),
];

const DEPENDENT_LAUNCH: &str = "dependent-launch";
const WARPGROUPS: &str = "warpgroups";

/// Left free for modules, graphs and the rounding of allocations.
const RESERVE: usize = 192 << 20;
/// CUDA 12.3, the first whose graphs can capture a dependent launch.
const DEPENDENT_LAUNCH_VERSION: usize = 12030;

/// Ways to ask less of a card than it offers.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Names from [`SWITCHES`], and [`REPLAY`]; others are ignored.
    pub disabled: Vec<String>,
    /// An older compute capability, such as 86, whose kernels and schedules are to be used.
    pub arch: Option<u32>,
}

/// The cards that can run plans.
pub fn devices() -> Vec<Device> {
    let cards = Card::all().inspect_err(|error| tracing::debug!("{error}")).unwrap_or_default();
    let usable = |(index, card): (usize, &Card)| {
        let options = Options::default();
        let arch = choose(card, &options).inspect_err(|why| tracing::warn!("{why}")).ok()?;
        Some(describe(index, card, arch, &options))
    };
    cards.iter().enumerate().filter_map(usable).collect()
}

/// An opened card, or just an architecture to plan and compile for.
pub struct Cuda {
    /// Or why there is none.
    context: Result<Arc<Context>, String>,
    arch: Arch,
    overlaps: bool,
    replays: bool,
    device: Device,
    capabilities: Capabilities,
}

impl Cuda {
    /// Opens the card with this [`Device::index`]. If there is none but the options name an
    /// architecture, the backend can do everything except load plans.
    pub fn open(index: usize, options: &Options) -> Result<Self, Error> {
        let missing = || {
            Error::Unavailable(format!(
                "there is no CUDA device {index}; `whip devices` lists them"
            ))
        };
        let card = Card::all().and_then(|cards| cards.into_iter().nth(index).ok_or_else(missing));
        let (context, arch, overlaps, device) = match (card, options.arch) {
            (Ok(card), _) => {
                let (arch, context) = (choose(&card, options)?, Context::open(&card)?);
                let memory = Some(context.free_at_start.saturating_sub(RESERVE));
                let device = Device { memory, ..describe(index, &card, arch, options) };
                (Ok(context), arch, overlaps(&card, arch, options), device)
            }
            (Err(why), Some(capability)) => {
                let device = Device {
                    backend: "cuda",
                    index,
                    name: "no card".into(),
                    uuid: None,
                    driver: String::new(),
                    kind: Kind::Discrete,
                    memory: None,
                    path: format!("sm_{capability}"),
                };
                (Err(why.to_string()), Arch::named(capability)?, false, device)
            }
            (Err(why), None) => return Err(why),
        };
        let replays = options.allow(REPLAY);
        Ok(Self { context, arch, overlaps, replays, device, capabilities: arch.capabilities() })
    }
}

impl Options {
    fn allow(&self, switch: &str) -> bool {
        self.disabled.iter().all(|name| name != switch)
    }
}

fn choose(card: &Card, options: &Options) -> Result<Arch, Error> {
    let arch = arch_of(card, options)?;
    Ok(Arch {
        warpgroups: arch.warpgroups && card.capability == 90 && options.allow(WARPGROUPS),
        ..arch
    })
}

fn arch_of(card: &Card, options: &Options) -> Result<Arch, Error> {
    let (name, own) = (&card.name, card.capability);
    let Some(wanted) = options.arch else {
        let too_old =
            || Error::Unavailable(format!("{name} is older than sm_75; use --backend vulkan"));
        return Arch::of_card(own, card.processors, card.shared_bytes).ok_or_else(too_old);
    };
    let arch = Arch::named(wanted)?;
    if wanted > own {
        return Err(Error::Unavailable(format!(
            "{name} is sm_{own}, and cannot run kernels for sm_{wanted}"
        )));
    }
    Ok(Arch { shared_bytes: arch.shared_bytes.min(card.shared_bytes), ..arch })
}

/// Whether kernels use programmatic dependent launch.
fn overlaps(card: &Card, arch: Arch, options: &Options) -> bool {
    options.allow(DEPENDENT_LAUNCH)
        && arch.overlaps_launches()
        && card.version >= DEPENDENT_LAUNCH_VERSION
}

fn describe(index: usize, card: &Card, arch: Arch, options: &Options) -> Device {
    let extra = if overlaps(card, arch, options) { ", dependent launch" } else { "" };
    let cores = if arch.warpgroups { ", warpgroups" } else { "" };
    Device {
        backend: "cuda",
        index,
        name: card.name.clone(),
        uuid: Some(card.uuid),
        driver: format!("CUDA {}.{}", card.version / 1000, card.version % 1000 / 10),
        kind: if card.integrated { Kind::Integrated } else { Kind::Discrete },
        memory: Some(card.memory),
        path: format!("sm_{}{extra}{cores}", arch.capability),
    }
}

impl Backend for Cuda {
    fn device(&self) -> &Device {
        &self.device
    }

    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn footprint(&self, plans: &[Arc<Plan>]) -> usize {
        let launches: Vec<_> =
            plans.par_iter().map(|plan| schedule::launches(plan, self.arch)).collect();
        Memory::of(plans).on_device()
            + program::workspace_bytes(plans, &launches).iter().sum::<usize>()
    }

    fn can_pin(&self) -> bool {
        self.device.kind != Kind::Integrated
    }

    fn matvec_order(&self, plan: &Plan, step: &Step) -> Option<SumOrder> {
        schedule::matvec_order(plan, step, self.arch)
    }

    /// The driver tells only what is free, so this leaves out what opening the card took.
    fn memory_in_use(&self) -> Option<usize> {
        let context = self.context.as_ref().ok()?;
        context.free_at_start.checked_sub(context.free_memory().ok()?)
    }

    fn emit(&self, plan: &Plan, language: &str) -> Option<Result<Vec<String>, Error>> {
        let launches = schedule::launches(plan, self.arch);
        let signatures = schedule::distinct(&launches).0.into_par_iter();
        match language {
            "mlir" => Some(Ok(signatures.map(mlir::text).collect())),
            "ptx" => Some(signatures.map(mlir::ptx).collect()),
            _ => None,
        }
    }

    fn load(&self, plans: &[Arc<Plan>], filled: &Filled) -> Result<Box<dyn Executor>, Error> {
        let context = self.context.as_ref().map_err(|why| Error::Unavailable(why.clone()))?;
        let program = program::Program::load(context, self.arch, self.overlaps, plans, filled)?;
        Ok(Box::new(executor::Runner::new(context, program, self.replays)?))
    }
}
