//! The log. Any of the library's threads may write to it, but many hosts can take a callback only
//! on a thread of their own, so messages wait for the end of a call.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ffi::{CString, c_char, c_void};
use std::fmt::{Debug, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::{self, Interest};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::pointers::c_string;
use crate::status::{guard, invalid, lock, whip_status};

/// Something failed that no call can report.
pub const WHIP_LOG_ERROR: u32 = 1;
/// The library did other than it was asked, such as cutting the context or relaxing a schema.
pub const WHIP_LOG_WARNING: u32 = 2;
/// Something of note.
pub const WHIP_LOG_INFO: u32 = 3;
/// What is being tried.
pub const WHIP_LOG_DEBUG: u32 = 4;

/// A callback that takes one of `WHIP_LOG_*` and a message with no line end. It must return: no
/// exception or `longjmp` may leave it.
pub type whip_log =
    Option<unsafe extern "C" fn(user: *mut c_void, level: u32, message: *const c_char)>;

/// The most messages that wait. Beyond that, the oldest are dropped.
const MAX_WAITING: usize = 1024;

/// The least important level that is kept; zero for none.
static LEVEL: AtomicU32 = AtomicU32::new(0);
static WAITING: Mutex<VecDeque<(u32, CString)>> = Mutex::new(VecDeque::new());
/// Held while the callback runs.
static RECEIVER: Mutex<Receiver> = Mutex::new(Receiver { log: None, user: std::ptr::null_mut() });
thread_local!(static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) });

struct Receiver {
    log: whip_log,
    user: *mut c_void,
}

// SAFETY: whoever sets it agrees to calls from any thread that uses the library.
unsafe impl Send for Receiver {}

/// Sends the process's messages, down to `level`, to `log`, or with null to nowhere. The library
/// keeps `user` until the next call of this. The callback never runs on a thread of the library's,
/// or twice at once: it runs as any function that has a status returns, on that function's thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_set_log(level: u32, log: whip_log, user: *mut c_void) -> whip_status {
    guard(|| {
        if IS_IN_CALLBACK.get() {
            return Err(invalid("the log cannot be set from its own callback"));
        }
        if log.is_some() && !(WHIP_LOG_ERROR..=WHIP_LOG_DEBUG).contains(&level) {
            return Err(invalid(format!("there is no level {level}; use one of WHIP_LOG_*")));
        }
        // This fails from the second time on, which changes nothing.
        _ = subscriber::set_global_default(Collector);
        *lock(&RECEIVER)? = Receiver { log, user };
        LEVEL.store(if log.is_some() { level } else { 0 }, Ordering::Relaxed);
        Ok(())
    })
}

/// Hands over the messages that wait, unless a callback is running, which will then get them.
pub(crate) fn deliver() {
    if LEVEL.load(Ordering::Relaxed) == 0 {
        return;
    }
    let Ok(receiver) = RECEIVER.try_lock() else { return };
    let next = || WAITING.lock().ok()?.pop_front();
    IS_IN_CALLBACK.set(true);
    while let Some(((level, message), log)) = next().zip(receiver.log) {
        // SAFETY: the promise of whoever set it; the string outlives the call.
        unsafe { log(receiver.user, level, message.as_ptr()) };
    }
    IS_IN_CALLBACK.set(false);
}

fn level_of(metadata: &Metadata) -> u32 {
    match *metadata.level() {
        Level::ERROR => WHIP_LOG_ERROR,
        Level::WARN => WHIP_LOG_WARNING,
        Level::INFO => WHIP_LOG_INFO,
        Level::DEBUG => WHIP_LOG_DEBUG,
        _ => u32::MAX,
    }
}

/// Takes events, and no spans.
struct Collector;

impl Subscriber for Collector {
    /// The level can change, so no answer may be cached.
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && level_of(metadata) <= LEVEL.load(Ordering::Relaxed)
    }

    fn event(&self, event: &Event) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => _ = write!(text, "{value:?}"),
            name => _ = write!(text, " {name}={value:?}"),
        });
        let Ok(mut waiting) = WAITING.lock() else { return };
        if waiting.len() == MAX_WAITING {
            waiting.pop_front();
        }
        waiting.push_back((level_of(event.metadata()), c_string(&text)));
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
