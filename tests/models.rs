//! Whole models, through the engine's API.

use libtest_mimic::Trial;
use whipcrack_core::formats::Q8_0;
use whipcrack_core::gguf::Gguf;
use whipcrack_core::graph::LONGEST_RANKING;
use whipcrack_core::tensor::{Bytes, Tensor};
use whipcrack_engine::conform::{mean_divergence, tiny_model};
use whipcrack_engine::{BackendChoice, Model, Options, Sampling, Session};
use whipcrack_planner::PASSES;

use crate::support::{Outcome, VOCABULARY, always, devices_of, gguf_file, tiny_file, trial};

/// The mean KL divergence that conformance allows a family.
const LIMIT: f64 = 0.005;

pub fn trials() -> Vec<Trial> {
    let all = Vec::from_iter(PASSES.iter().map(|pass| pass.name));
    let mut trials = vec![
        trial("models::tensors_beyond_the_buffer_limit", tensors_beyond_the_buffer_limit),
        always("models::samples_follow_the_softmax", samples_follow_the_softmax),
        always("models::agree_without::any_pass", move || agree_without(&all)),
    ];
    trials.extend(PASSES.iter().map(|pass| {
        always(format!("models::agree_without::{}", pass.name), || agree_without(&[pass.name]))
    }));
    trials
}

fn session(model: &Model, backend: BackendChoice, disabled: &[&str]) -> Session {
    let mut options = Options::default();
    (options.backend, options.threads) = (backend, Some(2));
    (options.context, options.chunk) = (Some(128), 32);
    options.disabled = disabled.iter().map(|name| name.to_string()).collect();
    Session::new(model, &options).unwrap()
}

/// The logits at the end of a prompt that spans the vocabulary, and after some decoded tokens.
fn logits(model: &Model, backend: BackendChoice, disabled: &[&str]) -> [Vec<f32>; 2] {
    let mut session = session(model, backend, disabled);
    let tokens = Vec::from_iter((1..=70).map(|n| (n * model.vocabulary() / 70 - 1) as u32));
    let sequence = session.admit(128, Sampling::GREEDY).unwrap();
    let (mut prompt, mut decoded) = (Vec::new(), Vec::new());
    session.prefill_logits(&sequence, &tokens, 67, |row| prompt.extend(row)).unwrap();
    for &token in tokens.iter().rev().step_by(30) {
        session.decode(&[(&sequence, token)]).unwrap();
        decoded.extend(session.logits().unwrap());
    }
    [prompt, decoded]
}

fn assert_agree(model: &Model, expected: [Vec<f32>; 2], actual: [Vec<f32>; 2]) {
    for (expected, actual) in expected.iter().zip(&actual) {
        let divergence = mean_divergence(expected, actual, model.vocabulary());
        assert!(divergence <= LIMIT, "the mean KL divergence is {divergence}");
    }
}

fn agree_without(disabled: &[&str]) {
    for architecture in ["llama", "qwen2", "gemma4"] {
        let model = Model::open(tiny_file(architecture).path()).unwrap();
        let expected = logits(&model, BackendChoice::Reference, &[]);
        assert_agree(&model, expected, logits(&model, BackendChoice::Cpu, disabled));
    }
}

/// Lavapipe binds at most 128 MiB, which is the least that Vulkan allows.
fn tensors_beyond_the_buffer_limit() -> Outcome {
    devices_of("vulkan")?;
    let tiny = Gguf::from_bytes(Bytes::new(tiny_model("llama", LONGEST_RANKING))).unwrap();
    let mut tensors = tiny.tensors().to_vec();
    for name in ["token_embd.weight", "output.weight"] {
        let tensor = tensors.iter_mut().find(|tensor| tensor.name == name).unwrap();
        widen(tensor);
        assert!(tensor.data.len() > 128 << 20);
    }
    let file = gguf_file(&tiny.metadata, &tensors);
    let model = Model::open(file.path()).unwrap();
    let expected = logits(&model, BackendChoice::Cpu, &[]);
    assert_agree(&model, expected, logits(&model, BackendChoice::Vulkan, &[]));
    Ok(())
}

/// Repeats a prime number of a matrix's rows as Q8_0, so that a misplaced shard shows.
fn widen(tensor: &mut Tensor) {
    let values = tensor.shard(0..1021).to_f32();
    let mut rows = vec![0; Q8_0.size_of(values.len())];
    Q8_0.encode(&values, &mut rows);
    let size = Q8_0.size_of(tensor.rows() * tensor.width());
    tensor.data = Bytes::new(Vec::from_iter(rows.into_iter().cycle().take(size)));
    tensor.format = &Q8_0;
}

/// Pearson's test over consecutive seeds, with the rare tokens pooled.
fn samples_follow_the_softmax() {
    const DRAWS: u32 = 8000;
    let model = Model::open(tiny_file("llama").path()).unwrap();
    let mut session = session(&model, BackendChoice::Cpu, &[]);
    for temperature in [0.7, 1.5] {
        let mut counts = [0.0; VOCABULARY];
        for seed in 0..DRAWS {
            let mut sampling = Sampling::GREEDY;
            (sampling.temperature, sampling.seed) = (temperature, seed);
            let sequence = session.admit(1, sampling).unwrap();
            counts[session.decode(&[(&sequence, 5)]).unwrap()[0] as usize] += 1.0;
            session.release(sequence);
        }
        let logits = session.logits().unwrap();
        let weights = logits.iter().map(|logit| f64::from(logit / temperature).exp());
        let unit = f64::from(DRAWS) / weights.clone().sum::<f64>();
        let (mut bins, rare): (Vec<_>, Vec<_>) =
            weights.map(|weight| weight * unit).zip(counts).partition(|bin| bin.0 >= 10.0);
        bins.push(rare.into_iter().fold((0.0, 0.0), |sum, bin| (sum.0 + bin.0, sum.1 + bin.1)));

        let statistic: f64 = bins.iter().map(|(due, seen)| (seen - due).powi(2) / due).sum();
        let freedom = bins.len() as f64 - 1.0;
        assert!(freedom >= 20.0, "only {freedom} tokens are likely");
        let deviations = (statistic - freedom) / (2.0 * freedom).sqrt();
        assert!(deviations.abs() < 4.0, "{statistic} for {freedom} degrees of freedom");
    }
}
