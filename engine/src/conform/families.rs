//! Cases that run whole models against the reference, and the tools of all that run models.

use std::sync::Arc;

use whipcrack_backend_cpu::Reference;
use whipcrack_core::gguf::Gguf;
use whipcrack_core::tensor::Bytes;

use super::{Case, Deviation, Subject, mean_divergence, tiny_model};
use crate::session::DEVICE_TABLES;
use crate::{Blueprint, CacheType, Error, Model, Options, Sampling, Session, models};

pub(super) const VOCABULARY: usize = 300;
/// Long enough to cross pages, splits, tiles and windows.
pub(super) const PROMPT: usize = 150;

pub(super) fn cases() -> Vec<Case> {
    let case = |architecture: &'static str, variant: &str, change: fn(&mut Options)| {
        Case::new(format!("family/{architecture}{variant}"), move |subject| {
            agreement(subject, architecture, change)
        })
    };
    let variants = [
        case("llama", " with a q8_0 cache", quantize_cache),
        case("gemma4", " with a q8_0 cache, and its table on the host", |options| {
            quantize_cache(options);
            options.disabled.push(DEVICE_TABLES.into());
        }),
    ];
    let plain = models::ALL.iter().map(|family| case(family.architecture, "", |_| ()));
    plain.chain(variants).collect()
}

pub(super) fn quantize_cache(options: &mut Options) {
    (options.key_type, options.value_type) = (CacheType::Q8_0, CacheType::Q8_0);
}

/// A tiny model, loaded with these changes to the options.
pub(super) fn session(
    subject: &Subject,
    architecture: &str,
    change: impl FnOnce(&mut Options),
) -> Result<Session, Error> {
    let model = Model::new(Gguf::from_bytes(Bytes::new(tiny_model(architecture, VOCABULARY)))?)?;
    let (backend, disabled) = (&subject.backend, subject.disabled.clone());
    let mut options =
        Options { context: Some(2048), all_logits: true, disabled, ..Options::default() };
    change(&mut options);
    Session::load(Blueprint::on(backend.clone(), backend.capabilities(), &model, &options)?)
}

pub(super) fn tokens(seed: u64, len: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.u32(..VOCABULARY as u32)).collect()
}

/// The logits of every token of a prompt, then of some decoded after it.
pub(super) fn all_logits(session: &mut Session, steps: usize) -> Result<Vec<f32>, Error> {
    let (sequence, mut logits) = (session.admit(PROMPT + steps, Sampling::GREEDY)?, Vec::new());
    session.prefill_logits(&sequence, &tokens(0, PROMPT), 0, |row| logits.extend(row))?;
    for token in tokens(1, steps) {
        session.decode(&[(&sequence, token)])?;
        logits.extend(session.logits()?);
    }
    session.release(sequence);
    Ok(logits)
}

pub(super) fn differing(count: usize) -> Deviation {
    Deviation { measure: "values that differ", value: count as f64, limit: 0.0 }
}

fn agreement(
    subject: &Subject,
    architecture: &str,
    change: fn(&mut Options),
) -> Result<Deviation, Error> {
    const STEPS: usize = 24;
    let reference = Subject { backend: Arc::new(Reference::new()), disabled: Vec::new() };
    let expected = all_logits(&mut session(&reference, architecture, |_| ())?, STEPS)?;
    let actual = all_logits(&mut session(subject, architecture, change)?, STEPS)?;
    let parts = [0..PROMPT * VOCABULARY, PROMPT * VOCABULARY..expected.len()];
    let [prompt, decode] =
        parts.map(|part| mean_divergence(&expected[part.clone()], &actual[part], VOCABULARY));
    Ok(Deviation { measure: "mean KL", value: prompt.max(decode), limit: 0.005 })
}
