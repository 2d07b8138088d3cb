//! A model on a device.

use std::ffi::{c_char, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use whipcrack_engine::{Blueprint, Role, Session};

use crate::devices::{Described, whip_device};
use crate::generator::{End, Generator, Slot};
use crate::model::{Opened, reporter, whip_model, whip_progress};
use crate::options::{self, whip_limits, whip_options, whip_sampling};
use crate::pointers::{
    array, cleared, copy_text_to_c, create, fill, non_null, string, write_optional,
};
use crate::status::{Failure, Result, WHIP_CANCELLED, guard, invalid, lock, release, whip_status};
use crate::text::{WHIP_RAW, has_only};

/// The model ended its turn, or wrote a stop string.
pub const WHIP_END_STOP: u32 = 1;
/// The reply has as many tokens as `whip_limits` allows.
pub const WHIP_END_LIMIT: u32 = 2;
/// The context is full. This last piece has no token.
pub const WHIP_END_CONTEXT: u32 = 3;

/// A streamed increment of a reply. Its texts are valid UTF-8, NUL-terminated, and may be empty.
#[repr(C)]
pub struct whip_piece {
    token: u32,
    /// Zero, or in the last piece one of `WHIP_END_*`.
    end: u32,
    /// New text of the answer.
    text: *const c_char,
    text_size: usize,
    /// New text of the thinking before the answer, without its markers.
    thought: *const c_char,
    thought_size: usize,
}

/// A model loaded on a device, with a KV cache for one sequence. Calls on one session are
/// serialized, and all but `whip_session_next` and `whip_session_describe` end a reply that is
/// under way.
pub struct whip_session {
    state: Mutex<State>,
    model: Arc<Opened>,
    cancelled: AtomicBool,
    device: Described,
    context: usize,
    chunk: usize,
    bytes: u64,
}

struct State {
    generator: Generator,
    /// The latest piece, and the texts that it points to.
    piece: Option<(whip_piece, [String; 2])>,
}

impl whip_session {
    fn with_slot(&self, work: impl FnOnce(&mut Slot) -> Result) -> Result {
        work(lock(&self.state)?.generator.slot())
    }

    fn unless_cancelled(&self) -> Result {
        let cancelled = || Failure(WHIP_CANCELLED, "the call was cancelled".into());
        (!self.cancelled.load(Ordering::Relaxed)).then_some(()).ok_or_else(cancelled)
    }

    /// Prefills all of a prompt but its last chunk, and returns where that chunk starts.
    fn prefill_leading_chunks(
        &self,
        slot: &mut Slot,
        prompt: &[u32],
        reused: Option<&mut usize>,
    ) -> Result<usize> {
        self.cancelled.store(false, Ordering::Relaxed);
        let mut done = slot.session.reuse(&slot.sequence, prompt)?;
        write_optional(reused, done);
        while prompt.len() - done > self.chunk {
            let chunk = &prompt[done..][..self.chunk];
            slot.session.prefill_logits(&slot.sequence, chunk, chunk.len(), |_| ())?;
            done += chunk.len();
            self.unless_cancelled()?;
        }
        Ok(done)
    }
}

/// Plans, compiles and uploads. All the memory that the session will use is allocated here.
/// `options` and `progress` are optional.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_session_new(
    model: Option<&whip_model>,
    options: *const whip_options,
    progress: whip_progress,
    user: *mut c_void,
    session: Option<&mut *mut whip_session>,
) -> whip_status {
    create(session, || {
        let model = &non_null(model, "the model")?.0;
        // SAFETY: the header's rules.
        let (options, report) = unsafe { (options::options(options)?, reporter(progress, user)) };
        let blueprint = Blueprint::new(&model.model, &options)?;
        let (device, context) = (Described::new(blueprint.device()), blueprint.context());
        let bytes = blueprint.footprint().total as u64;
        let loaded =
            Session::load_watched(blueprint, |done, total| report("loading", done, total))?;
        let state = State { generator: Generator::new(model.clone(), loaded)?, piece: None };
        let (state, cancelled) = (Mutex::new(state), AtomicBool::new(false));
        Ok(whip_session {
            state,
            model: model.clone(),
            cancelled,
            device,
            context,
            chunk: options.chunk,
            bytes,
        })
    })
}

/// The device that was chosen, the context that fitted, and the bytes that were allocated. All
/// three results are optional.
#[unsafe(no_mangle)]
pub extern "C" fn whip_session_describe(
    session: Option<&whip_session>,
    device: Option<&mut *const whip_device>,
    context: Option<&mut usize>,
    bytes: Option<&mut u64>,
) -> whip_status {
    guard(|| {
        let session = non_null(session, "the session")?;
        write_optional(device, ptr::from_ref(&session.device.device));
        write_optional(context, session.context);
        write_optional(bytes, session.bytes);
        Ok(())
    })
}

/// A stage of compilation, such as "graph" or "plan", for prefill or for decode. The text is for
/// people, and may change.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_session_emit(
    session: Option<&whip_session>,
    stage: *const c_char,
    prompt: u8,
    text: Option<&mut *mut c_char>,
) -> whip_status {
    guard(|| {
        // SAFETY: the header's rules.
        let (out, stage) = (cleared(text)?, unsafe { string(stage, "the stage") }?);
        let role = if prompt == 0 { Role::Decode } else { Role::Prompt };
        non_null(session, "the session")?.with_slot(|slot| {
            *out = copy_text_to_c(&slot.session.blueprint().emit(role, stage)?)?;
            Ok(())
        })
    })
}

/// Changes how tokens are sampled from now on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_session_set_sampling(
    session: Option<&whip_session>,
    sampling: *const whip_sampling,
) -> whip_status {
    guard(|| {
        let session = non_null(session, "the session")?;
        // SAFETY: the header's rules.
        let sampling = unsafe { options::sampling(sampling, &session.model) }?;
        session.with_slot(|slot| Ok(slot.session.set_sampling(&slot.sequence, sampling)?))
    })
}

/// Makes a whole prompt the session's sequence, and samples the token to follow it. `reused` counts
/// the first tokens that an earlier prompt had left in the cache. Both results are optional.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_session_prefill(
    session: Option<&whip_session>,
    tokens: *const u32,
    count: usize,
    reused: Option<&mut usize>,
    next: Option<&mut u32>,
) -> whip_status {
    guard(|| {
        let session = non_null(session, "the session")?;
        // SAFETY: the header's rules.
        let prompt = unsafe { array(tokens, count, "the prompt") }?;
        session.with_slot(|slot| {
            let done = session.prefill_leading_chunks(slot, prompt, reused)?;
            write_optional(next, slot.session.prefill(&slot.sequence, &prompt[done..])?);
            Ok(())
        })
    })
}

/// Appends a token, and samples the one to follow it. The result is optional.
#[unsafe(no_mangle)]
pub extern "C" fn whip_session_decode(
    session: Option<&whip_session>,
    token: u32,
    next: Option<&mut u32>,
) -> whip_status {
    guard(|| {
        non_null(session, "the session")?.with_slot(|slot| {
            write_optional(next, slot.session.decode(&[(&slot.sequence, token)])?[0]);
            Ok(())
        })
    })
}

/// Copies out the logits that the last prefill or decode sampled from. `count` is the vocabulary.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_session_logits(
    session: Option<&whip_session>,
    logits: *mut f32,
    count: usize,
) -> whip_status {
    guard(|| {
        non_null(session, "the session")?.with_slot(|slot| match &slot.session.logits()?[..] {
            [] => Err(invalid("there are no logits; prefill or decode first")),
            // SAFETY: the header's rules.
            row => unsafe { fill(logits, count, row) },
        })
    })
}

/// Prefills a whole prompt, and starts the reply that `whip_session_next` gives out. This is faster
/// than decoding token by token, as the next step is queued before this one's token is read. The
/// flag is `WHIP_RAW`; `limits` and `reused` are optional.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_session_generate(
    session: Option<&whip_session>,
    tokens: *const u32,
    count: usize,
    limits: *const whip_limits,
    flags: u32,
    reused: Option<&mut usize>,
) -> whip_status {
    guard(|| {
        let (session, raw) = (non_null(session, "the session")?, has_only(flags, WHIP_RAW)?);
        // SAFETY: the header's rules.
        let (prompt, limits) =
            unsafe { (array(tokens, count, "the prompt")?, options::limits(limits)?) };
        let generator = &mut lock(&session.state)?.generator;
        let done = session.prefill_leading_chunks(generator.slot(), prompt, reused)?;
        generator.start((prompt, done), limits, raw)
    })
}

/// Waits for the reply's next token. The piece lasts until the next call of this function on the
/// session. To abandon a reply, stop calling.
#[unsafe(no_mangle)]
pub extern "C" fn whip_session_next(
    session: Option<&whip_session>,
    piece: Option<&mut *const whip_piece>,
) -> whip_status {
    guard(|| {
        let (out, session) =
            (non_null(piece, "the place for the result")?, non_null(session, "the session")?);
        *out = ptr::null();
        let state = &mut *lock(&session.state)?;
        session.unless_cancelled().inspect_err(|_| _ = state.generator.slot())?;
        let (token, piece, end) = state.generator.next()?;
        let texts = [piece.answer + "\0", piece.thought + "\0"];
        let piece = whip_piece {
            token: token.unwrap_or(u32::MAX),
            end: end.map_or(0, |end| match end {
                End::Stopped => WHIP_END_STOP,
                End::Limit => WHIP_END_LIMIT,
                End::Context => WHIP_END_CONTEXT,
            }),
            text: texts[0].as_ptr().cast(),
            text_size: texts[0].len() - 1,
            thought: texts[1].as_ptr().cast(),
            thought_size: texts[1].len() - 1,
        };
        *out = &state.piece.insert((piece, texts)).0;
        Ok(())
    })
}

/// Makes the prefill or the reply that is under way fail with `WHIP_CANCELLED`, within a chunk or a
/// token. What was prefilled stays. Any thread can call this, and so can a signal handler.
#[unsafe(no_mangle)]
pub extern "C" fn whip_session_cancel(session: Option<&whip_session>) {
    session.inspect(|session| session.cancelled.store(true, Ordering::Relaxed));
}

#[unsafe(no_mangle)]
pub extern "C" fn whip_session_free(session: Option<Box<whip_session>>) {
    release(session);
}
