//! Cases that run whole models: against the reference, and against themselves bit for bit.

use std::sync::Arc;

use whipcrack_backend_cpu::Reference;
use whipcrack_core::gguf::Gguf;
use whipcrack_core::tensor::Bytes;

use super::{Case, Deviation, Subject, mean_divergence, tiny_model};
use crate::{Blueprint, Error, Model, Options, Sampling, Sequence, Session, models};

const VOCABULARY: usize = 300;
/// Long enough to cross pages, splits and tiles.
const PROMPT: usize = 150;
const STEPS: usize = 6;

pub(super) fn cases() -> Vec<Case> {
    let family = |family: &&'static models::Family| {
        let name = family.architecture;
        Case::new(format!("family/{name}"), move |subject| agreement(subject, name))
    };
    let contracts = [
        Case::new("bits/chunks of 1, 7 and 512", chunking),
        Case::new("bits/decoding alone and among 3 and 16", batching),
        Case::new("bits/running ahead", running_ahead),
    ];
    models::ALL.iter().map(family).chain(contracts).collect()
}

fn session(
    subject: &Subject,
    architecture: &str,
    chunk: usize,
    sequences: usize,
) -> Result<Session, Error> {
    let model = Model::new(Gguf::from_bytes(Bytes::new(tiny_model(architecture, VOCABULARY)))?)?;
    let disabled = subject.disabled.clone();
    let options = Options {
        context: Some(2048),
        chunk,
        sequences,
        all_logits: true,
        disabled,
        ..Options::default()
    };
    Session::load(Blueprint::on(
        subject.backend.clone(),
        subject.backend.capabilities(),
        &model,
        &options,
    )?)
}

fn tokens(seed: u64, len: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.u32(..VOCABULARY as u32)).collect()
}

/// The logits of every token of a prompt, then of some decoded after it.
fn all_logits(session: &mut Session, steps: usize) -> Result<Vec<f32>, Error> {
    let (sequence, mut logits) = (session.admit(PROMPT + steps, Sampling::GREEDY)?, Vec::new());
    session.prefill_logits(&sequence, &tokens(0, PROMPT), 0, |row| logits.extend(row))?;
    for token in tokens(1, steps) {
        session.decode(&[(&sequence, token)])?;
        logits.extend(session.logits()?);
    }
    session.release(sequence);
    Ok(logits)
}

fn agreement(subject: &Subject, architecture: &str) -> Result<Deviation, Error> {
    let reference = Subject { backend: Arc::new(Reference::new()), disabled: Vec::new() };
    let expected = all_logits(&mut session(&reference, architecture, 512, 1)?, 4 * STEPS)?;
    let actual = all_logits(&mut session(subject, architecture, 512, 1)?, 4 * STEPS)?;
    let parts = [0..PROMPT * VOCABULARY, PROMPT * VOCABULARY..expected.len()];
    let [prompt, decode] =
        parts.map(|part| mean_divergence(&expected[part.clone()], &actual[part], VOCABULARY));
    Ok(Deviation { measure: "mean KL", value: prompt.max(decode), limit: 0.005 })
}

fn differing(count: usize) -> Deviation {
    Deviation { measure: "values that differ", value: count as f64, limit: 0.0 }
}

fn differences(expected: &[f32], actual: &[f32]) -> usize {
    assert_eq!(expected.len(), actual.len());
    expected.iter().zip(actual).filter(|(a, b)| a.to_bits() != b.to_bits()).count()
}

fn chunking(subject: &Subject) -> Result<Deviation, Error> {
    let mut whole = session(subject, "llama", 512, 1)?;
    let expected = all_logits(&mut whole, 1)?;
    // Asking for the last logits alone must not change them either.
    let sequence = whole.admit(PROMPT, Sampling::GREEDY)?;
    whole.prefill(&sequence, &tokens(0, PROMPT))?;
    let mut count =
        differences(&expected[(PROMPT - 1) * VOCABULARY..][..VOCABULARY], &whole.logits()?);
    for chunk in [1, 7] {
        count += differences(&expected, &all_logits(&mut session(subject, "llama", chunk, 1)?, 1)?);
    }
    Ok(differing(count))
}

fn batching(subject: &Subject) -> Result<Deviation, Error> {
    let mut session = session(subject, "qwen2", 512, 16)?;
    let mut sequences: Vec<Sequence> = Vec::new();
    for n in 0..16 {
        let len = if n == 0 { PROMPT } else { 4 * n };
        sequences.push(session.admit(len + 2 * STEPS, Sampling::GREEDY)?);
        session.prefill(&sequences[n], &tokens(n as u64, len))?;
    }
    // The first sequence's logits, when it is the last row of a batch.
    let mut among = |rows: usize| -> Result<Vec<f32>, Error> {
        session.truncate(&sequences[0], PROMPT)?;
        let mut logits = Vec::new();
        for token in tokens(1, STEPS) {
            session.decode(&Vec::from_iter(
                sequences[..rows].iter().rev().map(|sequence| (sequence, token)),
            ))?;
            logits.extend(&session.logits()?[(rows - 1) * VOCABULARY..]);
        }
        Ok(logits)
    };
    let alone = among(1)?;
    Ok(differing(differences(&alone, &among(3)?) + differences(&alone, &among(16)?)))
}

/// Sampled tokens are the same whether the device feeds itself or the host feeds it, and a
/// generation that is cut short leaves no trace.
fn running_ahead(subject: &Subject) -> Result<Deviation, Error> {
    let (mut session, prompt) = (session(subject, "llama", 512, 1)?, tokens(0, 60));
    let sequence = session.admit(PROMPT, Sampling { temperature: 1.0, seed: 7 })?;
    let mut ahead: Vec<u32> =
        session.generate(&sequence, &prompt)?.take(2 * STEPS).collect::<Result<_, _>>()?;
    ahead.extend(session.decode(&[(&sequence, ahead[ahead.len() - 1])])?);

    session.truncate(&sequence, 0)?;
    let mut fed = vec![session.prefill(&sequence, &prompt)?];
    while fed.len() < ahead.len() {
        fed.extend(session.decode(&[(&sequence, fed[fed.len() - 1])])?);
    }
    Ok(differing(ahead.iter().zip(&fed).filter(|(a, b)| a != b).count()))
}
