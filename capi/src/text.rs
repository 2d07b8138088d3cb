//! Tokens and chat templates.

use std::ffi::c_char;

use whipcrack_engine::{ChatTemplate, Message, Tokenizer};

use crate::model::whip_model;
use crate::pointers::{
    array, cleared, copy_text_to_c, copy_to_c, non_null, string, utf8, write_optional,
};
use crate::status::{Result, guard, invalid, whip_status};

/// For `whip_tokenize`: control tokens are not parsed, and stay plain text.
pub const WHIP_PLAIN: u32 = 1;
/// For chat templates that offer the choice: enables thinking.
pub const WHIP_THINK: u32 = 2;
/// For chat templates that offer the choice: disables thinking.
pub const WHIP_NO_THINK: u32 = 4;
/// For `whip_session_generate`: the reply continues a text, and is not parsed for thinking.
pub const WHIP_RAW: u32 = 8;

/// One turn of a conversation.
#[repr(C)]
pub struct whip_message {
    /// "system", "user", "assistant", or another role that the template knows.
    role: *const c_char,
    content: *const c_char,
}

/// Whether the one flag that a function takes is set.
pub(crate) fn has_only(flags: u32, flag: u32) -> Result<bool> {
    let unknown = || invalid(format!("this function does not take the flags {flags:#x}"));
    (flags & !flag == 0).then_some(flags == flag).ok_or_else(unknown)
}

/// The ids of `size` bytes of text, with BOS if the vocabulary asks for it. The flag is `WHIP_PLAIN`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_tokenize(
    model: Option<&whip_model>,
    text: *const c_char,
    size: usize,
    flags: u32,
    tokens: Option<&mut *mut u32>,
    count: Option<&mut usize>,
) -> whip_status {
    return_tokens(tokens, count, || {
        let tokenizer = non_null(model, "the model")?.0.tokenizer()?;
        // SAFETY: the header's rules.
        let text = utf8(unsafe { array(text.cast(), size, "the text") }?, "the text")?;
        let plain = has_only(flags, WHIP_PLAIN)?;
        Ok(if plain { tokenizer.encode_plain(text) } else { tokenizer.encode(text) })
    })
}

/// The text of some tokens, of which control tokens have none. It may hold a NUL before its end;
/// `size` is optional.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_detokenize(
    model: Option<&whip_model>,
    tokens: *const u32,
    count: usize,
    text: Option<&mut *mut c_char>,
    size: Option<&mut usize>,
) -> whip_status {
    guard(|| {
        let (out, model) = (cleared(text)?, non_null(model, "the model")?);
        let (mut decoder, mut text) = (model.0.tokenizer()?.decoder(), String::new());
        // SAFETY: the header's rules.
        for &token in unsafe { array(tokens, count, "the list of tokens") }? {
            text += &decoder.push(in_range(model, token)?);
        }
        text += &decoder.finish();
        *out = copy_text_to_c(&text)?;
        write_optional(size, text.len());
        Ok(())
    })
}

/// Whether a token ends the model's turn or the document.
#[unsafe(no_mangle)]
pub extern "C" fn whip_token_ends(
    model: Option<&whip_model>,
    token: u32,
    ends: Option<&mut u8>,
) -> whip_status {
    guard(|| {
        let (out, model) =
            (non_null(ends, "the place for the result")?, non_null(model, "the model")?);
        *out = model.0.tokenizer()?.ends_generation(in_range(model, token)?).into();
        Ok(())
    })
}

/// The prompt for the assistant's next turn, as ids. A control token that a message quotes stays
/// text. The flag is `WHIP_THINK` or `WHIP_NO_THINK`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_chat_encode(
    model: Option<&whip_model>,
    messages: *const whip_message,
    message_count: usize,
    flags: u32,
    tokens: Option<&mut *mut u32>,
    count: Option<&mut usize>,
) -> whip_status {
    return_tokens(tokens, count, || {
        // SAFETY: the header's rules.
        let (template, tokenizer, messages) =
            unsafe { chat(model, messages, message_count, flags) }?;
        Ok(template.encode(tokenizer, &messages)?)
    })
}

/// The same prompt as text, for people to read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_chat_render(
    model: Option<&whip_model>,
    messages: *const whip_message,
    message_count: usize,
    flags: u32,
    text: Option<&mut *mut c_char>,
) -> whip_status {
    guard(|| {
        let out = cleared(text)?;
        // SAFETY: the header's rules.
        let (template, tokenizer, messages) =
            unsafe { chat(model, messages, message_count, flags) }?;
        *out = copy_text_to_c(&template.render(tokenizer, &messages)?)?;
        Ok(())
    })
}

/// # Safety
/// The messages keep the header's rules.
unsafe fn chat(
    model: Option<&whip_model>,
    messages: *const whip_message,
    count: usize,
    flags: u32,
) -> Result<(ChatTemplate, &Tokenizer, Vec<Message>)> {
    let model = &non_null(model, "the model")?.0;
    let mut template = model.template()?;
    if flags == WHIP_THINK || has_only(flags, WHIP_NO_THINK)? {
        template.set_thinking(flags == WHIP_THINK);
    }
    let mut owned = Vec::new();
    // SAFETY: the caller's promise.
    unsafe {
        for &whip_message { role, content } in array(messages, count, "the list of messages")? {
            let mut message = Message::user(string(content, "a message")?);
            message.role = string(role, "a role")?.into();
            owned.push(message);
        }
    }
    Ok((template, model.tokenizer()?, owned))
}

fn return_tokens(
    tokens: Option<&mut *mut u32>,
    count: Option<&mut usize>,
    encode: impl FnOnce() -> Result<Vec<u32>>,
) -> whip_status {
    guard(|| {
        let (out, count) = (cleared(tokens)?, non_null(count, "the place for the count")?);
        let tokens = encode()?;
        (*out, *count) = (copy_to_c(&tokens)?, tokens.len());
        Ok(())
    })
}

fn in_range(model: &whip_model, token: u32) -> Result<u32> {
    let vocabulary = model.0.model.vocabulary();
    let outside = || invalid(format!("token {token} is not among this model's {vocabulary}"));
    ((token as usize) < vocabulary).then_some(token).ok_or_else(outside)
}
