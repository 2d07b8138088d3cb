//! Opening and fetching models.

use std::ffi::{c_char, c_void};
use std::sync::{Arc, OnceLock};

use whipcrack_engine::{ChatTemplate, Model, Tokenizer, hub};

use crate::pointers::{
    c_string, cleared, copy_to_c, create, file, non_null, string, write_optional,
};
use crate::status::{Failure, Result, WHIP_NOT_FOUND, guard, release, whip_status};
use crate::tensor::whip_tensor;
use crate::weights::whip_weights;

/// A callback, run on the calling thread, that takes the current stage, its bytes done and its
/// total bytes. It must return: no exception or `longjmp` may leave it.
pub type whip_progress =
    Option<unsafe extern "C" fn(user: *mut c_void, stage: *const c_char, done: u64, total: u64)>;

/// # Safety
/// The callback can be called with `user`.
pub(crate) unsafe fn reporter(
    progress: whip_progress,
    user: *mut c_void,
) -> impl Fn(&str, u64, u64) {
    move |stage, done, total| {
        // SAFETY: the caller's promise; the string outlives the call.
        progress.inspect(|report| unsafe { report(user, c_string(stage).as_ptr(), done, total) });
    }
}

/// A memory-mapped file and its forward pass, not yet loaded on a device. Threads can share one.
pub struct whip_model(pub(crate) Arc<Opened>);

/// A model whose tokenizer is unsupported still runs on ids, so that is built when it is needed.
pub(crate) struct Opened {
    pub model: Model,
    tokenizer: OnceLock<Result<Tokenizer>>,
}

impl whip_model {
    fn new(model: Model) -> Self {
        Self(Arc::new(Opened { model, tokenizer: OnceLock::new() }))
    }
}

impl Opened {
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.get_or_init(|| Ok(self.model.tokenizer()?)).as_ref().map_err(Failure::clone)
    }

    pub fn template(&self) -> Result<ChatTemplate> {
        let advice = "the model has no chat template; tokenize a text for it to continue";
        self.model.chat_template()?.ok_or_else(|| Failure(WHIP_NOT_FOUND, advice.into()))
    }
}

/// The path of a GGUF file for "OWNER/NAME" or "OWNER/NAME:QUANT" on the Hugging Face Hub, which is
/// downloaded, and converted from safetensors, unless it is in the cache. `progress` is optional.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_fetch(
    repository: *const c_char,
    progress: whip_progress,
    user: *mut c_void,
    path: Option<&mut *mut c_char>,
) -> whip_status {
    guard(|| {
        let out = cleared(path)?;
        // SAFETY: the header's rules.
        let (name, mut report) =
            unsafe { (string(repository, "the name")?, reporter(progress, user)) };
        *out = copy_to_c(hub::fetch(name, &mut report)?.as_os_str().as_encoded_bytes())?.cast();
        Ok(())
    })
}

/// Opens a GGUF file of a built-in family. This reads no weights.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_model_open(
    path: *const c_char,
    model: Option<&mut *mut whip_model>,
) -> whip_status {
    // SAFETY: the header's rules.
    create(model, || Ok(whip_model::new(Model::open(unsafe { file(path) }?)?)))
}

/// A model with a forward pass of your own. `logits` is `[tokens, vocabulary]`, computed from
/// `whip_tensor_tokens`. The file gives the tokenizer, the chat template and the trained context.
#[unsafe(no_mangle)]
pub extern "C" fn whip_model_define(
    weights: Option<&whip_weights>,
    logits: Option<&whip_tensor>,
    model: Option<&mut *mut whip_model>,
) -> whip_status {
    create(model, || {
        let (weights, logits) = (non_null(weights, "the file")?, non_null(logits, "the tensor")?);
        Ok(whip_model::new(Model::define(&weights.0, &logits.0)?))
    })
}

/// The length of a row of logits, and the longest sequence that the model was trained on. Both
/// results are optional.
#[unsafe(no_mangle)]
pub extern "C" fn whip_model_describe(
    model: Option<&whip_model>,
    vocabulary: Option<&mut usize>,
    trained_context: Option<&mut usize>,
) -> whip_status {
    guard(|| {
        let model = &non_null(model, "the model")?.0.model;
        write_optional(vocabulary, model.vocabulary());
        write_optional(trained_context, model.trained_context());
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn whip_model_free(model: Option<Box<whip_model>>) {
    release(model);
}
