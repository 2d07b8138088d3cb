//! A request that is under way, and its events.

use std::collections::VecDeque;
use std::ffi::{CString, c_char};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use whipcrack_engine::completion::{Delta, Prompt, StopReason, Stream, Usage};
use whipcrack_engine::{Event, Message};

use crate::pointers::{c_string, create, non_null};
use crate::request::{self, whip_call, whip_request, whip_turn};
use crate::scheduler::{Loaded, whip_scheduler};
use crate::session::{WHIP_END_CONTEXT, WHIP_END_LIMIT, WHIP_END_STOP};
use crate::status::{Result, guard, invalid, lock, release, whip_status};

/// The model ended its turn after calling a tool.
pub const WHIP_END_CALLS: u32 = 4;
/// `whip_stream_cancel` was called.
pub const WHIP_END_CANCELLED: u32 = 5;

/// The request has left the queue. This is the first event.
pub const WHIP_EVENT_STARTED: u32 = 1;
/// A `token` of the prompt, with `WHIP_ECHO`.
pub const WHIP_EVENT_PROMPT_TOKEN: u32 = 2;
/// A generated `token`. Any text that it completes comes next.
pub const WHIP_EVENT_TOKEN: u32 = 3;
/// `text` is more thinking, without its markers.
pub const WHIP_EVENT_THINKING: u32 = 4;
/// `text` is more of the answer.
pub const WHIP_EVENT_TEXT: u32 = 5;
/// A call starts: `text` is the tool's name, and `call_id` is what its result refers to.
pub const WHIP_EVENT_CALL: u32 = 6;
/// `text` is more of the latest call's arguments, which add up to a JSON object.
pub const WHIP_EVENT_ARGUMENTS: u32 = 7;
/// The last event. `end` says why, and `text` is the stop string if one ended the reply.
pub const WHIP_EVENT_FINISHED: u32 = 8;

/// A token and its log-probability, before any sampling setting.
#[repr(C)]
pub struct whip_logprob {
    token: u32,
    logprob: f32,
}

/// An increment of a reply. Its strings are never null. Skip an event of a kind that you do not know.
#[repr(C)]
pub struct whip_event {
    /// One of `WHIP_EVENT_*`.
    kind: u32,
    /// Zero, or in the last event one of `WHIP_END_*`.
    end: u32,
    /// Valid UTF-8, which may hold a NUL before its end.
    text: *const c_char,
    text_size: usize,
    call_id: *const c_char,
    token: u32,
    /// With `WHIP_LOGPROBS`; otherwise NaN, as for the prompt's first token.
    logprob: f32,
    /// The likeliest tokens in its place, from the likeliest down.
    top: *const whip_logprob,
    top_count: usize,
    /// From here on, what the reply has taken so far.
    prompt_tokens: usize,
    /// Those of the prompt that were found in the cache.
    cached_tokens: usize,
    generated_tokens: usize,
    /// Those that were generated before the thinking ended.
    thinking_tokens: usize,
}

/// One request's events, in order. They wait until they are read, so a slow reader delays no other
/// request.
pub struct whip_stream {
    /// Borrows from `loaded`, and is dropped first.
    reader: Mutex<Reader<'static>>,
    cancelled: Arc<AtomicBool>,
    loaded: Arc<Loaded>,
}

struct Reader<'a> {
    stream: Stream<'a>,
    events: Receiver<Event>,
    deltas: VecDeque<Delta>,
    /// What was last handed out.
    event: Option<HeldEvent>,
    turn: Option<HeldTurn>,
}

/// A [`whip_event`], and what it points to.
struct HeldEvent {
    event: whip_event,
    _texts: [String; 2],
    _top: Vec<whip_logprob>,
}

/// A [`whip_turn`], and what it points to.
struct HeldTurn {
    turn: whip_turn,
    _texts: Vec<CString>,
    _calls: Vec<whip_call>,
}

impl HeldEvent {
    fn new(delta: Delta, usage: Usage) -> Option<Self> {
        let (mut text, mut id, mut picked, mut end) =
            (String::new(), String::new(), (u32::MAX, None), 0);
        let kind;
        match delta {
            Delta::Started => kind = WHIP_EVENT_STARTED,
            Delta::PromptToken { token, log_probabilities } => {
                (kind, picked) = (WHIP_EVENT_PROMPT_TOKEN, (token, log_probabilities));
            }
            Delta::Token { token, log_probabilities } => {
                (kind, picked) = (WHIP_EVENT_TOKEN, (token, log_probabilities));
            }
            Delta::Thinking(more) => (kind, text) = (WHIP_EVENT_THINKING, more),
            Delta::Text(more) => (kind, text) = (WHIP_EVENT_TEXT, more),
            Delta::Call { id: new, name } => (kind, text, id) = (WHIP_EVENT_CALL, name, new),
            Delta::Arguments(more) => (kind, text) = (WHIP_EVENT_ARGUMENTS, more),
            Delta::Finished { reason, .. } => {
                (kind, end) = (WHIP_EVENT_FINISHED, end_of(&reason));
                if let StopReason::Stop(stop) = reason {
                    text = stop;
                }
            }
            _ => return None,
        }
        let (texts, (token, logprobs)) = ([text + "\0", id + "\0"], picked);
        let likeliest = logprobs.iter().flat_map(|all| &all.likeliest);
        let top =
            Vec::from_iter(likeliest.map(|&(token, logprob)| whip_logprob { token, logprob }));
        let event = whip_event {
            kind,
            end,
            text: texts[0].as_ptr().cast(),
            text_size: texts[0].len() - 1,
            call_id: texts[1].as_ptr().cast(),
            token,
            logprob: logprobs.map_or(f32::NAN, |all| all.chosen),
            top: top.as_ptr(),
            top_count: top.len(),
            prompt_tokens: usage.prompt,
            cached_tokens: usage.cached,
            generated_tokens: usage.generated,
            thinking_tokens: usage.thinking,
        };
        Some(Self { event, _texts: texts, _top: top })
    }
}

fn end_of(reason: &StopReason) -> u32 {
    match reason {
        StopReason::ToolCalls => WHIP_END_CALLS,
        StopReason::Length => WHIP_END_LIMIT,
        StopReason::Context => WHIP_END_CONTEXT,
        StopReason::Cancelled => WHIP_END_CANCELLED,
        _ => WHIP_END_STOP,
    }
}

impl HeldTurn {
    fn new(message: &Message) -> Self {
        let mut texts = Vec::new();
        let mut hold = |text: &str| texts.push_mut(c_string(text)).as_ptr();
        let calls = Vec::from_iter(message.calls.iter().map(|call| whip_call {
            id: hold(&call.id),
            name: hold(&call.name),
            arguments: hold(&call.arguments),
        }));
        let turn = whip_turn {
            role: hold(&message.role),
            content: hold(&message.content),
            thought: hold(&message.thought),
            calls: calls.as_ptr(),
            call_count: calls.len(),
            call_id: ptr::null(),
        };
        Self { turn, _texts: texts, _calls: calls }
    }
}

impl whip_stream {
    /// The next delta, unless the deadline comes first.
    fn wait(&self, reader: &mut Reader, deadline: Option<Instant>) -> Result<Option<Delta>> {
        let is_cancelled = || self.cancelled.load(Ordering::Relaxed);
        while reader.deltas.is_empty() {
            if reader.stream.is_finished() {
                return Err(invalid("the stream has had its last event"));
            }
            let received = match deadline {
                _ if is_cancelled() => Err(RecvTimeoutError::Disconnected),
                Some(end) => {
                    reader.events.recv_timeout(end.saturating_duration_since(Instant::now()))
                }
                None => reader.events.recv().map_err(Into::into),
            };
            reader.deltas.extend(match received {
                Ok(event) => reader.stream.push(event)?,
                Err(RecvTimeoutError::Timeout) => return Ok(None),
                Err(_) if is_cancelled() => reader.stream.cancel(),
                Err(_) => return Err(self.loaded.worker.failure()),
            });
            // A stop string finishes the stream before its request.
            self.cancelled.fetch_or(reader.stream.is_finished(), Ordering::Relaxed);
        }
        Ok(reader.deltas.pop_front())
    }
}

impl Drop for whip_stream {
    fn drop(&mut self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }
}

/// Renders and checks a request, compiles its grammar, and queues it. Pass the whole conversation
/// each time: only what is not in the cache is computed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_scheduler_submit(
    scheduler: Option<&whip_scheduler>,
    request: *const whip_request,
    stream: Option<&mut *mut whip_stream>,
) -> whip_status {
    create(stream, || {
        let loaded = non_null(scheduler, "the scheduler")?.0.clone();
        // SAFETY: the header's rules. The handle keeps the model for longer than its reader.
        let (completion, model) =
            unsafe { (request::completion(request, &loaded.model)?, &*Arc::as_ptr(&loaded.model)) };
        let is_chat = matches!(completion.prompt, Prompt::Chat(_));
        let template =
            is_chat.then(|| loaded.template.as_ref().map_err(Clone::clone)).transpose()?;
        let (request, stream) = completion.prepare(model.tokenizer()?, template)?;
        request.check(model.model.vocabulary(), loaded.context)?;
        let cancelled = Arc::<AtomicBool>::default();
        let events = loaded.worker.submit(request, cancelled.clone())?;
        let reader = Reader { stream, events, deltas: VecDeque::new(), event: None, turn: None };
        Ok(whip_stream { reader: Mutex::new(reader), cancelled, loaded })
    })
}

/// Waits for the next event, for up to `milliseconds`, or without a limit if that is negative. The
/// event is null if the time ran out, and lasts until the next call of this function on the stream.
/// After `WHIP_EVENT_FINISHED` or a failure, there is no other.
#[unsafe(no_mangle)]
pub extern "C" fn whip_stream_next(
    stream: Option<&whip_stream>,
    milliseconds: i64,
    event: Option<&mut *const whip_event>,
) -> whip_status {
    guard(|| {
        let (out, stream) =
            (non_null(event, "the place for the result")?, non_null(stream, "the stream")?);
        *out = ptr::null();
        let timeout = u64::try_from(milliseconds).ok().map(Duration::from_millis);
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let reader = &mut *lock(&stream.reader)?;
        while let Some(delta) = stream.wait(reader, deadline)? {
            if let Some(held) = HeldEvent::new(delta, reader.stream.usage()) {
                *out = &reader.event.insert(held).event;
                break;
            }
        }
        Ok(())
    })
}

/// The reply so far, as the assistant's turn for the conversation's next request. It lasts until the
/// next call of this function on the stream. A NUL in its text becomes U+FFFD.
#[unsafe(no_mangle)]
pub extern "C" fn whip_stream_turn(
    stream: Option<&whip_stream>,
    turn: Option<&mut *const whip_turn>,
) -> whip_status {
    guard(|| {
        let out = non_null(turn, "the place for the result")?;
        let reader = &mut *lock(&non_null(stream, "the stream")?.reader)?;
        *out = &reader.turn.insert(HeldTurn::new(reader.stream.message())).turn;
        Ok(())
    })
}

/// Ends the request within a step, and the stream with `WHIP_END_CANCELLED`. Any thread can call
/// this, and so can a signal handler.
#[unsafe(no_mangle)]
pub extern "C" fn whip_stream_cancel(stream: Option<&whip_stream>) {
    stream.inspect(|stream| stream.cancelled.store(true, Ordering::Relaxed));
}

/// This cancels the request too.
#[unsafe(no_mangle)]
pub extern "C" fn whip_stream_free(stream: Option<Box<whip_stream>>) {
    release(stream);
}
