//! The structs that a caller fills in, whose first field is the struct's size in the caller's
//! version of the header.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::slice;
use std::str::FromStr;

use whipcrack_engine::{BackendChoice, DryBreakers, Options, Sampling};

use crate::model::Opened;
use crate::pointers::{array, optional_string, strings};
use crate::status::{Failure, Result, WHIP_UNSUPPORTED, invalid};

/// No struct will ever be larger, so a size above this was never set.
const MAX_STRUCT_BYTES: usize = 4096;
/// The limit that `whip_options.threads` documents.
const MAX_THREADS: usize = 1024;

/// How a session, a scheduler or a runtime is set up.
#[repr(C)]
pub struct whip_options {
    /// `sizeof(whip_options)`.
    size: usize,
    /// "cuda", "vulkan", "cpu" or "reference", or a `whip_device.id`. By default, the best real
    /// GPU, or else the CPU.
    device: *const c_char,
    /// Positions in the KV cache. By default, the trained context up to 8192, halved until it fits.
    context: usize,
    /// The prefill chunk size in tokens; by default 512. It changes no result.
    chunk: usize,
    /// Threads for the CPU, up to 1024; by default one for each core.
    threads: usize,
    /// The KV cache's type for keys: "f16", the default, "q8_0" or "q4_0".
    key_type: *const c_char,
    /// The same for values.
    value_type: *const c_char,
    /// Optimizations to disable, separated by commas.
    disabled: *const c_char,
}

/// What is added to a token's logit. Negative infinity bans the token.
#[repr(C)]
pub struct whip_bias {
    token: u32,
    bias: f32,
}

/// How tokens are sampled; by default, greedily. Biases and penalties apply first, then the
/// filters, then the temperature.
#[repr(C)]
pub struct whip_sampling {
    /// `sizeof(whip_sampling)`.
    size: usize,
    /// Divides the logits.
    temperature: f32,
    /// The same seed gives the same tokens.
    seed: u32,
    /// Keeps this many of the likeliest tokens.
    top_k: u32,
    /// Keeps the fewest of those whose probabilities add up to this.
    top_p: f32,
    /// Keeps the tokens that have at least this fraction of the likeliest token's probability.
    min_p: f32,
    /// Divides a recent token's logit if that is positive, and multiplies it otherwise.
    repetition_penalty: f32,
    /// Is subtracted from a recent token's logit.
    presence_penalty: f32,
    /// Is subtracted from a token's logit for each recent occurrence.
    frequency_penalty: f32,
    /// How many recent tokens the penalties cover; by default 64.
    penalty_window: usize,
    biases: *const whip_bias,
    bias_count: usize,
    /// DRY's penalty for a token that would lengthen a repetition; by default there is none.
    dry_multiplier: f32,
    /// Multiplies that penalty for each token past the allowed length; by default 1.75.
    dry_base: f32,
    /// How many tokens may repeat with no penalty; by default 2.
    dry_allowed_length: usize,
    /// How many recent tokens DRY searches; by default all.
    dry_window: usize,
    /// What ends a repetition; by default a line end, `:`, `"` and `*`. For nothing, give "".
    dry_breakers: *const *const c_char,
    dry_breaker_count: usize,
    /// How often XTC drops the likeliest tokens; by default never.
    xtc_probability: f32,
    /// Of the tokens that are at least this likely, XTC keeps only the last; by default 0.1.
    xtc_threshold: f32,
}

/// Where a reply ends, if the model does not end it.
#[repr(C)]
pub struct whip_limits {
    /// `sizeof(whip_limits)`.
    size: usize,
    /// The most tokens to generate; by default, until the context is full.
    tokens: usize,
    /// The reply ends just before the first occurrence of any of these.
    stops: *const *const c_char,
    stop_count: usize,
}

/// The fields that both sides know, and zeros for the rest.
///
/// # Safety
/// All zeros are a `T`, which has no padding. Unless it is null, `from` points to as many bytes as
/// its first field says.
pub(crate) unsafe fn read<T>(from: *const T, what: &str) -> Result<T> {
    let mut own = MaybeUninit::<T>::zeroed();
    // SAFETY: the caller's promise.
    if let Some(&size) = unsafe { from.cast::<usize>().as_ref() } {
        if !(size_of::<usize>()..=MAX_STRUCT_BYTES).contains(&size)
            || size % size_of::<usize>() != 0
        {
            return Err(invalid(format!("{what}.size is {size}; set it to sizeof({what})")));
        }
        // SAFETY: the caller's promise.
        let bytes = unsafe { slice::from_raw_parts(from.cast::<u8>(), size) };
        let (known, newer) = bytes.split_at(size.min(size_of::<T>()));
        if newer.iter().any(|&byte| byte != 0) {
            let message =
                format!("{what} sets a field that this version lacks; update the library");
            return Err(Failure(WHIP_UNSUPPORTED, message));
        }
        // SAFETY: no more is copied than a `T` holds.
        unsafe { own.as_mut_ptr().cast::<u8>().copy_from(known.as_ptr(), known.len()) };
    }
    // SAFETY: each field is the caller's, or zero.
    Ok(unsafe { own.assume_init() })
}

pub(crate) fn nonzero<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

fn parse<T: FromStr<Err = &'static str>>(name: Option<&str>, default: T) -> Result<T> {
    let unknown = |known| invalid(format!("there is no {:?}; {known}", name.unwrap_or_default()));
    name.map_or(Ok(default), str::parse).map_err(unknown)
}

/// # Safety
/// The struct and its strings keep the header's rules, as do those of the next two.
pub(crate) unsafe fn options(from: *const whip_options) -> Result<Options> {
    // SAFETY: the caller's promise.
    let own = unsafe { read(from, "whip_options") }?;
    let [device, keys, values, disabled] = [own.device, own.key_type, own.value_type, own.disabled]
        // SAFETY: the caller's promise.
        .map(|text| unsafe { optional_string(text, "an option") });
    let (backend, index) = match device? {
        Some(id) => id.split_once(':').map_or((Some(id), None), |(name, n)| (Some(name), Some(n))),
        None => (None, None),
    };
    let mut options = Options::default();
    options.backend = parse(backend, options.backend)?;
    let no_number = |_| invalid("a device is named as in \"vulkan\" or \"vulkan:0\"");
    options.device = index.map(str::parse).transpose().map_err(no_number)?;
    if matches!(options.backend, BackendChoice::Cpu | BackendChoice::Reference)
        && options.device.take().is_some_and(|index| index > 0)
    {
        return Err(invalid("the processor is device 0"));
    }
    if own.threads > MAX_THREADS {
        return Err(invalid(format!(
            "there can be up to {MAX_THREADS} threads, not {}",
            own.threads
        )));
    }
    (options.context, options.threads) = (nonzero(own.context), nonzero(own.threads));
    options.chunk = nonzero(own.chunk).unwrap_or(options.chunk);
    options.key_type = parse(keys?, options.key_type)?;
    options.value_type = parse(values?, options.value_type)?;
    let names = disabled?.unwrap_or_default().split_terminator(',');
    options.disabled = names.map(String::from).collect();
    Ok(options)
}

pub(crate) unsafe fn sampling(from: *const whip_sampling, model: &Opened) -> Result<Sampling> {
    // SAFETY: the caller's promise.
    let own = unsafe { read(from, "whip_sampling") }?;
    // SAFETY: the caller's promise.
    let biases = unsafe { array(own.biases, own.bias_count, "the list of biases") }?;
    let mut sampling = Sampling::GREEDY;
    (sampling.temperature, sampling.seed) = (own.temperature, own.seed);
    (sampling.top_k, sampling.min_p) = (own.top_k as usize, own.min_p);
    sampling.top_p = nonzero(own.top_p).unwrap_or(1.0);
    sampling.repetition_penalty = nonzero(own.repetition_penalty).unwrap_or(1.0);
    sampling.presence_penalty = own.presence_penalty;
    sampling.frequency_penalty = own.frequency_penalty;
    sampling.penalty_window = nonzero(own.penalty_window).unwrap_or(sampling.penalty_window);
    sampling.logit_bias = biases.iter().map(|entry| (entry.token, entry.bias)).collect();
    (sampling.dry_multiplier, sampling.xtc_probability) = (own.dry_multiplier, own.xtc_probability);
    sampling.dry_base = nonzero(own.dry_base).unwrap_or(sampling.dry_base);
    sampling.dry_allowed_length =
        nonzero(own.dry_allowed_length).unwrap_or(sampling.dry_allowed_length);
    sampling.dry_window = nonzero(own.dry_window).unwrap_or(sampling.dry_window);
    sampling.xtc_threshold = nonzero(own.xtc_threshold).unwrap_or(sampling.xtc_threshold);
    if own.dry_multiplier > 0.0 {
        // SAFETY: the caller's promise.
        let given = unsafe { strings(own.dry_breakers, own.dry_breaker_count, "a breaker") }?;
        let breakers = if given.is_empty() { &DryBreakers::DEFAULT_STRINGS[..] } else { &given };
        sampling.dry_breakers = DryBreakers::new(model.tokenizer()?, breakers)?;
    }
    Ok(sampling)
}

/// The most tokens, and the stop strings.
pub(crate) unsafe fn limits(from: *const whip_limits) -> Result<(usize, Vec<String>)> {
    // SAFETY: the caller's promise.
    unsafe {
        let own = read(from, "whip_limits")?;
        let stops = strings(own.stops, own.stop_count, "a stop")?.into_iter().map(String::from);
        Ok((nonzero(own.tokens).unwrap_or(usize::MAX), stops.collect()))
    }
}
