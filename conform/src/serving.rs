//! Cases for the scheduler's promise: a request gets the tokens that it would get alone.

use whipcrack_core::Error;
use whipcrack_runtime::{Event, Options, Request, Sampling, Scheduler, Statistics};

use super::bits::differences;
use super::families::{PREDICTABLE, differing, session, tokens};
use super::offload::is_card;
use super::split::doubled;
use super::{Case, Deviation, Subject};

/// Room for the longest request, and not for two that share nothing.
const CONTEXT: usize = 320;

pub(super) fn cases() -> Vec<Case> {
    let case = |name: &str, family: &'static str, drafter: Drafter| {
        let check = move |subject: &Subject| -> Result<Deviation, Error> {
            Ok(differing(crowd(subject, family, drafter, &requests(0, 7))?.0))
        };
        Case::new(format!("bits/requests alone and in a crowd with {name}, {family}"), check)
            .lengthy()
    };
    let swapping = |family: &'static str| {
        let name = format!("bits/prompts back from host memory, {family}");
        Case::new(name, move |subject: &Subject| alternate(subject, family)).lengthy()
    };
    vec![
        case("lookups", "gemma4", Drafter::Lookup),
        case("a draft model", "llama", Drafter::Model("qwen2")),
        case("its own drafts", PREDICTABLE, Drafter::Lookup),
        swapping("gemma4"),
        swapping(PREDICTABLE),
        Case::new(
            "bits/requests in a crowd over several devices, with its own drafts",
            |subject| {
                Ok(differing(
                    crowd(&doubled(subject), PREDICTABLE, Drafter::Lookup, &requests(1, 7))?.0,
                ))
            },
        )
        .only(Subject::is_hardware),
        Case::new("bits/requests in a crowd with weights in host memory, qwen35moe", |subject| {
            Ok(differing(
                crowd(subject, "qwen35moe", Drafter::LookupWithOffload, &requests(2, 7))?.0,
            ))
        })
        .only(is_card),
    ]
}

#[derive(Clone, Copy)]
enum Drafter {
    Lookup,
    /// The same, with no layer on the device, against a model that is.
    LookupWithOffload,
    Model(&'static str),
}

/// Prompts that begin alike and end anywhere, with every kind of sampling. The biases leave few
/// tokens in the running, so that drafts are often right and often wrong.
fn requests(seed: u64, count: usize) -> Vec<Request> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let few = with!(Sampling::GREEDY, logit_bias = vec![(7, 14.0), (8, 12.0), (9, 11.0)]);
    let warm = with!(few.clone(), temperature = 1.5);
    let samplings = [
        Sampling::GREEDY,
        warm.clone(),
        with!(few, frequency_penalty = 0.5, penalty_window = 9),
        with!(warm.clone(), top_p = 0.9, presence_penalty = 1.0),
        with!(warm, log_probabilities = Some(1)),
    ];
    let request = |sampling: &Sampling| {
        let (shared, own) = (tokens(rng.u64(..2), rng.usize(40..140)), rng.usize(..20));
        let mut request = Request::new([shared, tokens(rng.u64(..), own)].concat());
        request.sampling = with!(sampling.clone(), seed = rng.u32(..));
        request.max_tokens = Some(rng.usize(1..150));
        request
    };
    samplings.iter().cycle().take(count).map(request).collect()
}

fn tight(options: &mut Options) {
    (options.context, options.sequences, options.chunk) = (Some(CONTEXT), 4, 48);
    (options.draft, options.mtp, options.all_logits) = (7, 3, false);
    (options.checkpoints, options.host_cache) = (Some(4), 64 << 20);
}

/// Runs two prompts that evict each other, and then the first again. That it is not found counts as
/// a difference.
fn alternate(subject: &Subject, family: &str) -> Result<Deviation, Error> {
    let mut scheduler = Scheduler::new(session(subject, family, tight)?);
    let mut run = |seed: u64| -> Result<(usize, Vec<f32>), Error> {
        let sampling = with!(Sampling::GREEDY, log_probabilities = Some(8));
        let request = Request::new(tokens(seed, CONTEXT - 20));
        scheduler.submit(with!(request, sampling = sampling, max_tokens = Some(4)), ())?;
        let (mut found, mut values) = (0, Vec::new());
        while !scheduler.is_idle() {
            scheduler.step(|(), event| match event {
                Event::Started { cached } => found = cached,
                Event::Token { log_probabilities: Some(it), .. } => {
                    values.extend(it.likeliest.iter().map(|&(_, value)| value));
                }
                _ => {}
            })?;
        }
        Ok((found, values))
    };
    let [(_, expected), _, (found, actual)] = [run(0)?, run(1)?, run(0)?];
    Ok(differing(differences(&expected, &actual) + usize::from(found < CONTEXT - 64)))
}

/// Runs requests in a cache too small for them, and cancels every seventh on its way. Returns how
/// many had other tokens than a cold sequence of their own gives.
fn crowd(
    subject: &Subject,
    family: &str,
    drafter: Drafter,
    requests: &[Request],
) -> Result<(usize, Statistics), Error> {
    let (mut model, mut expected) = (session(subject, family, tight)?, Vec::new());
    for Request { prompt, max_tokens, sampling, .. } in requests {
        let sequence = model.admit(CONTEXT, sampling.clone())?;
        let mut alone = vec![model.prefill(&sequence, prompt)?];
        while Some(alone.len()) < *max_tokens {
            alone.extend(model.decode(&[(&sequence, alone[alone.len() - 1])])?);
        }
        expected.push(alone);
        model.release(sequence);
    }

    let mut scheduler = match drafter {
        Drafter::Lookup => Scheduler::new(model),
        Drafter::LookupWithOffload => Scheduler::new(session(subject, family, |options| {
            tight(options);
            (options.offload.device_layers, options.offload.cpu_share) = (Some(1), Some(0.5));
        })?),
        Drafter::Model(draft) => {
            Scheduler::with_draft_model(model, session(subject, draft, tight)?)
        }
    };
    let mut actual = vec![Vec::new(); requests.len()];
    let is_cancelled = |index: usize, tokens: &[u32]| index % 7 == 6 && tokens.len() >= index % 5;
    for (index, request) in requests.iter().enumerate() {
        scheduler.submit(request.clone(), index)?;
    }
    while !scheduler.is_idle() {
        scheduler.step(|&index, event| {
            if let Event::Token { token, .. } = event {
                actual[index].push(token);
            }
        })?;
        scheduler.retain(|&index| !is_cancelled(index, &actual[index]));
    }
    let differs = |&index: &usize| match is_cancelled(index, &actual[index]) {
        true => !expected[index].starts_with(&actual[index]),
        false => expected[index] != actual[index],
    };
    Ok(((0..requests.len()).filter(differs).count(), scheduler.statistics()))
}

#[cfg(test)]
mod tests {
    use whipcrack_backend_cpu::Cpu;

    use super::*;

    #[test]
    fn tokens_survive_sharing_eviction_preemption_and_drafts() {
        let subject = Subject::new(Cpu::new(Some(1)));
        let drafters = [Drafter::Lookup, Drafter::Model("gemma3"), Drafter::Model("llama")];
        let runs = ["llama", "gemma3", "gemma4"].map(|family| drafters.map(|it| (family, it)));
        let recurrent = [Drafter::Lookup, Drafter::Model(PREDICTABLE)].map(|it| (PREDICTABLE, it));
        let recurrent =
            [recurrent, [("qwen35", Drafter::Lookup), ("llama", Drafter::Model("qwen35"))]];
        let runs =
            runs.as_flattened().iter().chain(recurrent.as_flattened().iter().cycle().take(8));
        for (seed, &(family, drafter)) in (1..).zip(runs) {
            let (differences, work) =
                crowd(&subject, family, drafter, &requests(seed, 20)).unwrap();
            assert_eq!(differences, 0, "{family} with seed {seed}");
            let happened = [work.cached, work.preemptions, work.accepted];
            assert!(!happened.contains(&0) && work.accepted <= work.drafted, "{work:?}");
        }
    }
}
