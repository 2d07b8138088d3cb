//! Cases for embedders: against the reference, and against themselves.

use whipcrack_core::Error;
use whipcrack_runtime::probes::INT8_ERROR;
use whipcrack_runtime::{Embedder, Pooling};

use super::bits::differences;
use super::case::Tolerance;
use super::families::{blueprint, differing, tokens};
use super::{Case, Deviation, Subject};

/// Texts that end within a page, on its edge and beyond it, and that fill runs unevenly.
const LENGTHS: [usize; 9] = [5, 64, 1, 150, 17, 65, 3, 2, 30];

pub(super) fn cases() -> Vec<Case> {
    let tolerance = Tolerance::relative(3.0 * INT8_ERROR);
    let family = Case::compared("family/bert".into(), tolerance, |subject| {
        embedder(subject, "bert", 512)?.pool(&texts())
    });
    let packed = |family: &'static str, chunk: usize| {
        let name = format!("bits/embedding alone and packed, {family}");
        Case::new(name, move |subject| packing(subject, family, chunk))
    };
    vec![
        family.lengthy(),
        packed("bert", 512).lengthy(),
        packed("qwen3moe", 100).only(Subject::is_hardware),
        packed("gemma4", 70).only(Subject::is_hardware),
    ]
}

fn texts() -> Vec<Vec<u32>> {
    (0..).zip(LENGTHS).map(|(seed, len)| tokens(seed, len)).collect()
}

fn embedder(subject: &Subject, family: &str, chunk: usize) -> Result<Embedder, Error> {
    Embedder::load(blueprint(subject, family, |options| {
        (options.embeddings, options.pooling) = (true, Some(Pooling::None));
        (options.context, options.chunk) = (Some(200), chunk);
    })?)
}

fn packing(subject: &Subject, family: &str, chunk: usize) -> Result<Deviation, Error> {
    let (mut texts, mut alone, mut expected) =
        (texts(), embedder(subject, family, 512)?, Vec::new());
    for text in &texts {
        expected.extend(alone.pool(&[text])?);
    }
    let (mut together, mut count) = (embedder(subject, family, chunk)?, 0);
    for _ in 0..2 {
        count += differences(&expected.concat(), &together.pool(&texts)?.concat());
        texts.reverse();
        expected.reverse();
    }
    Ok(differing(count))
}
