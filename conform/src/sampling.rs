//! Cases for the sampler: the device against the host, and both against the distribution.

use whipcrack_core::Error;
use whipcrack_core::graph::{Builder, Counts, Dim, Element, Shape};
use whipcrack_core::plan::Role;
use whipcrack_planner::Planner;
use whipcrack_runtime::Sampling;
use whipcrack_runtime::sampling::device::{self, Sampler, Stage};

use super::families::{differing, session, tokens};
use super::{Case, Deviation, Subject};

const GREEDY: Sampling = Sampling::GREEDY;

pub(super) fn cases() -> Vec<Case> {
    let mut cases = vec![
        Case::new("sampling/the host's picks, alone and together", agreement).lengthy(),
        Case::new("sampling/cutoffs", cutoffs),
        Case::new("sampling/log-probabilities", log_probabilities),
    ];
    // Token n is 0.8 times as likely as token n - 1. Each filter comes with the tokens it keeps.
    let warm = with!(GREEDY, temperature = 1.0);
    let filters = [
        ("temperature", with!(GREEDY, temperature = 3.0), WIDTH),
        ("top-k", with!(GREEDY, top_k = 7, temperature = 0.7), 7),
        ("top-k and top-p", with!(warm.clone(), top_k = 10, top_p = 0.8), 6),
        ("top-p", with!(warm.clone(), top_p = 0.9), 11),
        ("a large top-k", with!(GREEDY, top_k = 66, temperature = 30.0), 66),
        ("min-p", with!(warm, min_p = 0.1), 11),
    ];
    cases.extend(filters.map(|(name, sampling, kept)| {
        let name = format!("sampling/distribution under {name}");
        Case::new(name, move |subject| distribution(subject, &sampling, kept))
    }));
    cases
}

/// Sequences with all kinds of settings are generated one by one, and then decoded in one batch,
/// where each pick is compared with the host's from the same logits.
fn agreement(subject: &Subject) -> Result<Deviation, Error> {
    const STEPS: usize = 24;
    let warm = with!(GREEDY, temperature = 1.5, seed = 3);
    let bias = vec![(7, 9.0), (8, 9.0), (9, 50.0), (9, f32::NEG_INFINITY)];
    let settings = [
        with!(warm.clone(), top_k = 64, top_p = 0.7, min_p = 0.02),
        GREEDY,
        with!(
            warm.clone(),
            top_p = 0.9,
            xtc_probability = 0.5,
            xtc_threshold = 0.01,
            log_probabilities = Some(1)
        ),
        with!(GREEDY, repetition_penalty = 1.5, presence_penalty = 0.5, penalty_window = 30),
        with!(warm.clone(), frequency_penalty = 2.0, penalty_window = 5, logit_bias = bias),
        with!(warm.clone(), top_k = 100, presence_penalty = -3.0, dry_multiplier = 2.0),
        with!(warm, min_p = 0.2, log_probabilities = Some(0)),
    ];
    let mut session = session(subject, "qwen2", |options| options.sequences = settings.len())?;
    let (prompt, mut count) = (tokens(0, 20), 0);
    let (mut sequences, mut texts) = (Vec::new(), Vec::new());
    for sampling in &settings {
        let sequence = session.admit(prompt.len() + STEPS, sampling.clone())?;
        let answer: Vec<u32> = session.generate(&sequence, &prompt)?.collect::<Result<_, _>>()?;
        session.truncate(&sequence, 0)?;
        session.prefill(&sequence, &prompt)?;
        count += usize::from(sampling.draw(&session.logits()?, &prompt) != answer[0]);
        sequences.push(sequence);
        texts.push([&prompt[..], &answer].concat());
    }
    for at in prompt.len()..prompt.len() + STEPS {
        let batch = Vec::from_iter(sequences.iter().zip(texts.iter().map(|text| text[at])));
        let (picks, logits) = (session.decode(&batch)?, session.logits()?);
        for (row, logits) in logits.chunks(logits.len() / batch.len()).enumerate() {
            let expected = settings[row].draw(logits, &texts[row][..=at]);
            count += usize::from([picks[row], texts[row][at + 1]] != [expected; 2]);
        }
    }
    Ok(differing(count))
}

/// Rows of a vocabulary's width, with ties and with both signs, against a sort.
fn cutoffs(subject: &Subject) -> Result<Deviation, Error> {
    const COLUMNS: usize = 70_011;
    let goals = [0, 1, 2, 700, 1 << 20, 9 << 20, u32::MAX];
    let g = &Builder::default();
    let rows =
        |name: &str, element, width| g.state(name, element, Shape::new(Dim::TOKENS, &[width]));
    let found = rows("values", Element::F32, COLUMNS)
        .cutoff(rows("weights", Element::U32, COLUMNS), rows("goals", Element::U32, 1));
    let graph = g.finish(Some(rows("found", Element::F32, 1).assign(found)))?;
    let (planner, counts) = (
        Planner::new(subject.backend.capabilities().clone(), &subject.disabled),
        Counts::all(goals.len()),
    );
    let mut executor =
        subject.backend.load(&[planner.plan(graph, Role::Decode, counts)?], &|_| ())?;

    let rng = &mut fastrand::Rng::with_seed(0);
    let mut row = Vec::from_iter(
        (0..COLUMNS).map(|_| (rng.i32(-9000..9000) as f32 / 700.0, rng.u32(..1000))),
    );
    let (values, weights): (Vec<u32>, Vec<u32>) =
        row.iter().map(|&(x, w)| (x.to_bits(), w)).unzip();
    executor.write("values", 0, &values.repeat(goals.len()))?;
    executor.write("weights", 0, &weights.repeat(goals.len()))?;
    executor.write("goals", 0, &goals)?;
    executor.submit(0, counts)?;

    row.sort_by(|a, b| b.0.total_cmp(&a.0));
    let expected = goals.map(|goal| {
        let mut sums =
            row.iter().scan(0, |sum, &(value, weight)| (*sum += weight, Some((value, *sum))).1);
        sums.find(|&(_, sum)| goal > 0 && sum >= goal)
            .map_or(f32::MIN, |(value, _)| value)
            .to_bits()
    });
    Ok(differing(executor.wait()?.into_iter().zip(expected).filter(|(a, b)| a != b).count()))
}

/// The device's, before and after the sampler's settings, against those that the host computes when
/// it is asked for more tokens than the device lists.
fn log_probabilities(subject: &Subject) -> Result<Deviation, Error> {
    let mut session = session(subject, "qwen2", |_| ())?;
    let (prompt, mut value) = (tokens(0, 20), 0.0_f64);
    let warm = with!(GREEDY, temperature = 1.5, top_k = 12, post_sampling = true);
    for sampling in [GREEDY, with!(warm.clone(), xtc_probability = 0.5, xtc_threshold = 0.05), warm]
    {
        let mut rate = |count: usize| -> Result<Vec<_>, Error> {
            let sampling = with!(sampling.clone(), log_probabilities = Some(count));
            let (sequence, mut rated) = (session.admit(prompt.len() + 4, sampling)?, Vec::new());
            let mut generation = session.generate(&sequence, &prompt)?;
            while generation.next().transpose()?.is_some() {
                rated.extend(generation.log_probabilities().cloned());
            }
            drop(generation);
            session.release(sequence);
            Ok(rated)
        };
        for (own, host) in rate(20)?.into_iter().zip(rate(21)?) {
            let pairs = own.likeliest.iter().zip(&host.likeliest);
            let errors = pairs.map(|(a, b)| if a.0 == b.0 { a.1 - b.1 } else { f32::INFINITY });
            let missing = own.likeliest.len().abs_diff(host.likeliest.len().min(20)) as f32;
            let errors = errors.chain([own.chosen - host.chosen, missing]);
            value = errors.fold(value, |worst, error| worst.max(error.abs().into()));
        }
    }
    Ok(Deviation { measure: "largest error", value, limit: 1e-4 })
}

/// The vocabulary that [`distribution`] draws from.
const WIDTH: usize = 70;

/// Pearson's test on draws at 64 positions with each of 48 seeds. A token that the filters rule out
/// must never come, and the limit is passed by chance about once in 10,000 times.
fn distribution(subject: &Subject, sampling: &Sampling, kept: usize) -> Result<Deviation, Error> {
    const ROWS: usize = 64;
    const SEEDS: u32 = 48;
    // What a normal variable exceeds once in 10,000 times.
    const Z_SCORE: f64 = 3.72;
    let g = &Builder::default();
    let ids = |name: &str, rows: Dim| g.state(name, Element::U32, Shape::new(rows, &[]));
    let scores = g.state("scores", Element::F32, Shape::new(Dim::SAMPLED, &[WIDTH]));
    let picks = Sampler::new(g, 1).draw(scores, ids("positions", Dim::OUTPUTS));
    let graph = g.finish(Some(ids("picks", Dim::SAMPLED).assign(picks)))?;
    let planner = Planner::new(subject.backend.capabilities().clone(), &subject.disabled);
    let plans = [planner.plan(graph, Role::Decode, Counts::all(ROWS))?];
    let mut executor = subject.backend.load(&plans, &|_| ())?;

    let score = |token: usize| token as f32 * 0.8_f32.ln();
    let scores: Vec<u32> = (0..ROWS * WIDTH).map(|at| score(at % WIDTH).to_bits()).collect();
    executor.write("scores", 0, &scores)?;
    executor.write("positions", 0, &Vec::from_iter(0..ROWS as u32))?;
    let mut seen = [0.0_f64; WIDTH];
    for seed in 0..SEEDS {
        let sampling = with!(sampling.clone(), seed = seed);
        let settings =
            Vec::from_iter((0..ROWS).flat_map(|row| device::settings([row; 2], 0, &sampling)));
        Stage::ALL.iter().try_for_each(|stage| executor.write(stage.state(), 0, &settings))?;
        executor.submit(0, Counts::all(ROWS))?;
        for pick in executor.wait()? {
            *seen.get_mut(pick as usize).ok_or(Error::NotFinite)? += 1.0;
        }
    }

    let weight = |token: usize| f64::from(score(token) / sampling.temperature).exp();
    let scale = seen.iter().sum::<f64>() / (0..kept).map(weight).sum::<f64>();
    let term =
        |token: usize| (seen[token] - scale * weight(token)).powi(2) / (scale * weight(token));
    let strays = seen[kept..].iter().any(|&count| count > 0.0);
    let value = if strays { f64::INFINITY } else { (0..kept).map(term).sum() };
    // Wilson and Hilferty's approximation of the quantile.
    let freedom = (kept - 1) as f64;
    let spread = 2.0 / (9.0 * freedom);
    let limit = freedom * (1.0 - spread + Z_SCORE * spread.sqrt()).powi(3);
    Ok(Deviation { measure: "chi-squared", value, limit })
}
