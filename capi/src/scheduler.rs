//! A model on a device that answers several requests at once, and the memory that it needs.

use std::ffi::{c_char, c_void};
use std::ptr;
use std::sync::Arc;

use whipcrack_engine::{Blueprint, ChatTemplate, Footprint, Scheduler, Session};

use crate::devices::{Described, whip_device};
use crate::model::{Opened, reporter, whip_model, whip_progress};
use crate::options::{self, nonzero, whip_options};
use crate::pointers::{create, non_null, optional_string, string, write_optional};
use crate::status::{Result, guard, invalid, release, whip_status};
use crate::worker::Worker;

/// The tokens in a draft model's drafts, unless the caller says.
const DEFAULT_DRAFT: usize = 7;

/// What a scheduler has besides `whip_options`. Speculation changes no token.
#[repr(C)]
pub struct whip_scheduling {
    /// `sizeof(whip_scheduling)`.
    size: usize,
    /// The most requests that run at once, in one context; by default 1. The others wait.
    sequences: usize,
    /// The most tokens in a draft from prompt lookup, or from `draft_model`; up to 31.
    draft: usize,
    /// The same from the model's own block for multi-token prediction, if it has one; up to 7.
    mtp: usize,
    /// A smaller model with the same vocabulary. With it, `draft` is 7 by default.
    draft_model: *const whip_model,
    /// A Jinja template to use in place of the model's own.
    chat_template: *const c_char,
}

/// One copy of a model's weights on a device, with a thread that batches its requests. They share
/// one KV cache, and reuse each other's prefixes.
pub struct whip_scheduler(pub(crate) Arc<Loaded>);

pub(crate) struct Loaded {
    pub worker: Worker,
    pub model: Arc<Opened>,
    /// Only a chat fails without it.
    pub template: Result<ChatTemplate>,
    pub context: usize,
    device: Described,
    bytes: u64,
}

/// All that is decided before any device memory is taken.
struct Plans {
    main: Blueprint,
    draft: Option<Blueprint>,
}

impl Plans {
    /// # Safety
    /// The structs keep the header's rules.
    unsafe fn new(
        model: &Opened,
        options: *const whip_options,
        own: &whip_scheduling,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (mut options, draft) =
            unsafe { (options::options(options)?, own.draft_model.as_ref()) };
        options.sequences = nonzero(own.sequences).unwrap_or(1);
        (options.draft, options.mtp) = (own.draft, own.mtp);
        let Some(whip_model(draft)) = draft else {
            return Ok(Self { main: Blueprint::new(&model.model, &options)?, draft: None });
        };
        if own.mtp > 0 {
            return Err(invalid("drafts come from a draft model or from `mtp`, not from both"));
        }
        if !model.tokenizer()?.agrees_with(draft.tokenizer()?) {
            return Err(invalid(
                "the draft model has another vocabulary; use one of the same family",
            ));
        }
        options.draft = nonzero(own.draft).unwrap_or(DEFAULT_DRAFT);
        let [main, draft] = Blueprint::with_draft(&model.model, &draft.model, &options)?;
        Ok(Self { main, draft: Some(draft) })
    }

    fn bytes(&self, part: fn(Footprint) -> usize) -> u64 {
        let all = self.draft.iter().chain([&self.main]);
        all.map(|blueprint| part(blueprint.footprint()) as u64).sum()
    }
}

/// What loading would take of the device, without uploading a weight: the context that fits, and
/// the bytes of the weights, of the KV cache, and of everything. Without `scheduling` this is a
/// session's too. If the model does not fit, the status is `WHIP_OUT_OF_MEMORY` and the message has
/// the figures. All but the model are optional.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_model_estimate(
    model: Option<&whip_model>,
    options: *const whip_options,
    scheduling: *const whip_scheduling,
    context: Option<&mut usize>,
    weights: Option<&mut u64>,
    cache: Option<&mut u64>,
    total: Option<&mut u64>,
) -> whip_status {
    guard(|| {
        let model = &non_null(model, "the model")?.0;
        // SAFETY: the header's rules.
        let plans =
            unsafe { Plans::new(model, options, &options::read(scheduling, "whip_scheduling")?) }?;
        write_optional(context, plans.main.context());
        write_optional(weights, plans.bytes(|needs| needs.weights));
        write_optional(cache, plans.bytes(|needs| needs.cache));
        write_optional(total, plans.bytes(|needs| needs.total));
        Ok(())
    })
}

/// Plans, compiles and uploads, and starts the scheduler's thread. `options`, `scheduling` and
/// `progress` are optional.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_scheduler_new(
    model: Option<&whip_model>,
    options: *const whip_options,
    scheduling: *const whip_scheduling,
    progress: whip_progress,
    user: *mut c_void,
    scheduler: Option<&mut *mut whip_scheduler>,
) -> whip_status {
    create(scheduler, || {
        let model = non_null(model, "the model")?.0.clone();
        model.tokenizer()?;
        // SAFETY: the header's rules.
        let (source, plans, report) = unsafe {
            let own = options::read(scheduling, "whip_scheduling")?;
            let source = optional_string(own.chat_template, "the template")?;
            (source, Plans::new(&model, options, &own)?, reporter(progress, user))
        };
        let template = source.map(ChatTemplate::compile).transpose()?;
        let template = template.map_or_else(|| model.template(), Ok);
        let (device, context) = (Described::new(plans.main.device()), plans.main.context());
        let bytes = plans.bytes(|needs| needs.total);
        let load = |plan, stage| Session::load_watched(plan, |done, all| report(stage, done, all));
        let session = load(plans.main, "loading")?;
        let worker = Worker::start(match plans.draft {
            Some(draft) => {
                Scheduler::with_draft_model(session, load(draft, "loading the draft model")?)
            }
            None => Scheduler::new(session),
        })?;
        Ok(whip_scheduler(Arc::new(Loaded { worker, model, template, context, device, bytes })))
    })
}

/// The device that was chosen, the context that fitted, and the bytes that were allocated. All
/// three results are optional.
#[unsafe(no_mangle)]
pub extern "C" fn whip_scheduler_describe(
    scheduler: Option<&whip_scheduler>,
    device: Option<&mut *const whip_device>,
    context: Option<&mut usize>,
    bytes: Option<&mut u64>,
) -> whip_status {
    guard(|| {
        let loaded = &non_null(scheduler, "the scheduler")?.0;
        write_optional(device, ptr::from_ref(&loaded.device.device));
        write_optional(context, loaded.context);
        write_optional(bytes, loaded.bytes);
        Ok(())
    })
}

/// A count as of the latest step: of the requests that are "running" or "waiting"; of all
/// "requests", decode "steps" and "preemptions"; or of the tokens that were "prefilled", "cached",
/// "generated", "drafted" or "accepted".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_scheduler_count(
    scheduler: Option<&whip_scheduler>,
    name: *const c_char,
    count: Option<&mut u64>,
) -> whip_status {
    guard(|| {
        let all = non_null(scheduler, "the scheduler")?.0.worker.statistics()?;
        // SAFETY: the header's rules.
        *non_null(count, "the place for the result")? = match unsafe { string(name, "the name") }? {
            "running" => all.running as u64,
            "waiting" => all.waiting as u64,
            "requests" => all.requests,
            "steps" => all.steps,
            "preemptions" => all.preemptions,
            "prefilled" => all.prefilled,
            "cached" => all.cached,
            "generated" => all.generated,
            "drafted" => all.drafted,
            "accepted" => all.accepted,
            other => return Err(invalid(format!("nothing called {other:?} is counted"))),
        };
        Ok(())
    })
}

/// The model is unloaded once its streams are freed too.
#[unsafe(no_mangle)]
pub extern "C" fn whip_scheduler_free(scheduler: Option<Box<whip_scheduler>>) {
    release(scheduler);
}
