//! Cases that run whole models against the reference, and the tools of all that run models.

use whipcrack_core::Error;
use whipcrack_core::gguf::Gguf;
use whipcrack_core::tensor::Bytes;
use whipcrack_models::families;
use whipcrack_models::tiny::predictable_model;
use whipcrack_runtime::devices::DEVICE_TABLES;
use whipcrack_runtime::probes::Outputs;
use whipcrack_runtime::{Blueprint, CacheType, Model, Options, Sampling, Session};

use super::case::Tolerance;
use super::{Case, Deviation, Subject, mean_divergence, tiny_model};

pub(super) const VOCABULARY: usize = 300;
/// Long enough to cross pages, splits, tiles and windows.
pub(super) const PROMPT: usize = 150;

/// How far a tiny model's logits may be from the reference's.
pub(super) const LOGITS_TOLERANCE: Tolerance = Tolerance {
    measure: "mean KL",
    distance: |expected, actual| mean_divergence(expected, actual, VOCABULARY),
    limit: 0.005,
};

/// In place of a family: a Qwen3.5 whose own drafts are often accepted and often rejected.
pub(super) const PREDICTABLE: &str = "predictable qwen35";

/// The families that differ little from another. A software GPU takes half a minute to compile each.
const ALIKE: [&str; 11] = [
    "qwen3",
    "qwen3vl",
    "qwen3moe",
    "qwen35moe",
    "gemma2",
    "mixtral",
    "mistral3",
    "granite",
    "smollm3",
    "phi3",
    "glm4",
];

pub(super) fn cases() -> Vec<Case> {
    let case = |architecture: &'static str, variant: &str, change: fn(&mut Options)| {
        Case::compared(
            format!("family/{architecture}{variant}"),
            LOGITS_TOLERANCE,
            move |subject| {
                // A variant answers for what its own options cost.
                let change = if subject.is_reference() { |_: &mut Options| () } else { change };
                prompt_and_decode(&mut session(subject, architecture, change)?)
            },
        )
    };
    let variants = [
        case("llama", " with a q8_0 cache", quantize_cache),
        case("gemma4", " with a q8_0 cache, and its table on the host", |options| {
            quantize_cache(options);
            options.disabled.push(DEVICE_TABLES.into());
        }),
    ];
    let names =
        families::DECODERS.iter().map(|family| family.architecture).chain(["mixtral", "gemma4moe"]);
    let plain = names.map(|name| match ALIKE.contains(&name) {
        true => case(name, "", |_| ()).only(Subject::is_hardware),
        false => case(name, "", |_| ()).lengthy(),
    });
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
    Session::load(blueprint(subject, architecture, change)?)
}

pub(super) fn blueprint(
    subject: &Subject,
    architecture: &str,
    change: impl FnOnce(&mut Options),
) -> Result<Blueprint, Error> {
    let file = match architecture {
        PREDICTABLE => predictable_model(VOCABULARY, 0.15),
        _ => tiny_model(architecture, VOCABULARY),
    };
    let model = Model::new(Gguf::from_bytes(Bytes::new(file))?)?;
    let (backend, disabled) = (&subject.backend, subject.disabled.clone());
    let mut options =
        with!(Options::default(), context = Some(2048), all_logits = true, disabled = disabled);
    change(&mut options);
    Blueprint::on(backend.clone(), backend.capabilities(), &model, &options)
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

fn prompt_and_decode(session: &mut Session) -> Result<Outputs, Error> {
    const STEPS: usize = 24;
    let mut prompt = all_logits(session, STEPS)?;
    let decode = prompt.split_off(PROMPT * VOCABULARY);
    Ok(vec![prompt, decode])
}
