//! Cases for prompts with images: against the reference, and against themselves.

use whipcrack_core::Error;
use whipcrack_core::gguf::Gguf;
use whipcrack_core::tensor::Bytes;
use whipcrack_runtime::{Blueprint, Event, Model, Options, Projector, Request, Scheduler, Session};

use super::bits::differences;
use super::families::{LOGITS_TOLERANCE, VOCABULARY, differing, session, tokens};
use super::{Case, Deviation, Subject, tiny_model, tiny_projector};

const FAMILIES: [&str; 4] = ["gemma3", "qwen35", "gemma4", "gemma4moe"];
/// The most tokens of an image, which are more than a page and than a window.
const IMAGE_TOKENS: usize = 70;
const STEPS: usize = 4;

pub(super) fn cases() -> Vec<Case> {
    let cases = |family: &'static str| {
        let compared = Case::compared(
            format!("family/{family} with images"),
            LOGITS_TOLERANCE,
            move |subject| Ok(vec![VisionModel::new(subject, family, |_| ())?.logits(&[1, 2])?]),
        );
        let own = Case::new(
            format!("bits/images in any chunks and from the cache, {family}"),
            move |subject| against_itself(subject, family),
        );
        [
            if family == FAMILIES[0] {
                compared.lengthy()
            } else {
                compared.only(Subject::is_hardware)
            },
            own.only(Subject::is_hardware),
        ]
    };
    FAMILIES.into_iter().flat_map(cases).collect()
}

struct VisionModel {
    scheduler: Scheduler<()>,
    projector: Projector,
}

impl VisionModel {
    fn new(
        subject: &Subject,
        family: &str,
        change: impl FnOnce(&mut Options),
    ) -> Result<Self, Error> {
        let open = |file: Vec<u8>| Gguf::from_bytes(Bytes::new(file));
        let projector = Projector::new(open(tiny_projector(family))?)?
            .with_tokens(Some(4), Some(IMAGE_TOKENS))?;
        let model =
            Model::new(open(tiny_model(family, VOCABULARY))?)?.with_projector(projector.clone())?;
        let mut options =
            with!(Options::default(), context = Some(1024), disabled = subject.disabled.clone());
        change(&mut options);
        let blueprint = Blueprint::on(
            subject.backend.clone(),
            subject.backend.capabilities(),
            &model,
            &options,
        )?;
        Ok(Self { scheduler: Scheduler::new(Session::load(blueprint)?), projector })
    }

    /// For a prompt with an image of noise for each seed, and text around them.
    fn logits(&mut self, seeds: &[u64]) -> Result<Vec<f32>, Error> {
        let mut request = Request::new(tokens(0, 30));
        for (&seed, size) in seeds.iter().zip([[301, 187], [75, 131]]) {
            let mut pixels = vec![0; 3 * size[0] as usize * size[1] as usize];
            fastrand::Rng::with_seed(seed).fill(&mut pixels);
            let picture = self.projector.picture(size, &pixels);
            request.prompt.extend(picture.tokens().chain(tokens(1, 9)));
            request.pictures.push(picture);
        }
        log_probabilities(&mut self.scheduler, request)
    }
}

/// Every token's, for a few steps that all pick the same one.
fn log_probabilities(
    scheduler: &mut Scheduler<()>,
    mut request: Request,
) -> Result<Vec<f32>, Error> {
    let sampling = &mut request.sampling;
    (sampling.log_probabilities, sampling.logit_bias) = (Some(VOCABULARY), vec![(7, 1000.0)]);
    (sampling.presence_penalty, request.max_tokens) = (0.5, Some(STEPS));
    scheduler.submit(request, ())?;
    let (mut events, mut rows) = (Vec::new(), Vec::new());
    while !scheduler.is_idle() {
        scheduler.step(|(), event| events.push(event))?;
    }
    for event in events {
        match event {
            Event::Token { log_probabilities: Some(mut row), .. } => {
                row.likeliest.sort_by_key(|&(token, _)| token);
                rows.extend(row.likeliest.into_iter().map(|(_, logarithm)| logarithm));
            }
            Event::Failed(error) => return Err(error),
            _ => {}
        }
    }
    Ok(rows)
}

/// An image that is encoded twice counts as a difference.
fn against_itself(subject: &Subject, family: &str) -> Result<Deviation, Error> {
    let mut small = VisionModel::new(subject, family, |options| {
        options.chunk = 13;
        options.offload.device_layers = Some(0);
        options.offload.largest_chunk = 13;
    })?;
    let mut count = 0;
    for seeds in [[1, 2], [1, 2], [1, 3], [4, 3]] {
        let expected = VisionModel::new(subject, family, |_| ())?.logits(&seeds)?;
        count += differences(&expected, &small.logits(&seeds)?);
    }
    count += small.scheduler.statistics().images.abs_diff(4) as usize;
    // Text alone is as it is without a projector.
    let mut text_only = Scheduler::new(session(subject, family, |_| ())?);
    let expected = log_probabilities(&mut text_only, Request::new(tokens(0, 30)))?;
    Ok(differing(count + differences(&expected, &small.logits(&[])?)))
}
