//! A user's model on several backends, each against the first.
//!
//! Where scores nearly tie, rounding decides which expert a router picks, and all that follows then
//! differs. So the other backends use the first one's experts, and their own picks are judged apart.

use rayon::prelude::*;
use whipcrack_core::Error;
use whipcrack_core::backend::Device;
use whipcrack_core::plan::Role;
use whipcrack_runtime::probes::{divergence, relative_error};
use whipcrack_runtime::{
    BackendChoice, Blueprint, Model, Options, Routes, Sampling, Session, devices,
};

use super::Routing;

/// The mean KL divergence that two sound backends stay within.
const LIMIT: f64 = 0.01;
/// The relative error in a cache that rounding does not explain.
const CACHE_LIMIT: f64 = 0.1;

/// How one backend's logits differ from the first backend's, by prefill or by decode.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Comparison {
    /// The first backend.
    pub baseline: Device,
    /// The other.
    pub device: Device,
    /// How the compared tokens were run.
    pub role: Role,
    /// The mean KL divergence.
    pub divergence: f64,
    /// The most that passes.
    pub limit: f64,
    /// The share of positions at which both find the same token likeliest.
    pub top_agreement: f64,
    /// The first position whose own divergence is over the limit.
    pub first_position: Option<usize>,
    /// The relative error of each layer's keys and values at the compared positions, in order.
    pub caches: Vec<(String, f64)>,
    /// How its routers' picks differ, if the model has experts.
    pub routing: Option<Routing>,
}

impl Comparison {
    /// Whether the divergence is within its limit, and routers differ only in near-ties.
    pub fn passed(&self) -> bool {
        self.divergence <= self.limit && self.routing.iter().all(|it| it.first_fault.is_none())
    }

    /// The first of the [caches](Self::caches) that differs by more than a tenth. A fault lies
    /// between the cache before it and this one.
    pub fn first_cache(&self) -> Option<&(String, f64)> {
        self.caches.iter().find(|(_, error)| *error > CACHE_LIMIT)
    }
}

/// Prefills `context`, then runs `tokens` by prefill and again by decode, on each of `choices` in
/// turn. With no choices, the CPU is compared with each kind of GPU, or else with the reference.
pub fn compare(
    model: &Model,
    options: &Options,
    choices: &[BackendChoice],
    (context, tokens): (&[u32], &[u32]),
    mut report: impl FnMut(Comparison),
) -> Result<(), Error> {
    let choices = if choices.is_empty() { devices::present() } else { choices.to_vec() };
    if choices.len() < 2 {
        return Err(Error::Invalid(
            "name two backends or more, as in --backends cpu,vulkan".into(),
        ));
    }
    let needed = context.len() + tokens.len();
    let plan = |&backend: &BackendChoice| {
        let context = Some(options.context.unwrap_or(needed));
        Blueprint::new(
            model,
            &with!(
                options.clone(),
                backend = backend,
                context = context,
                all_logits = true,
                trace_routes = true
            ),
        )
    };
    // A backend that is missing is noticed before a slow one has run.
    let blueprints: Vec<Blueprint> = choices.iter().map(plan).collect::<Result<_, _>>()?;
    let mut first: Option<[Record; 2]> = None;
    for blueprint in blueprints {
        let records = record(Session::load(blueprint)?, context, tokens, first.as_ref())?;
        match &first {
            Some(first) => first.iter().zip(&records).for_each(|(a, b)| report(b.against(a))),
            None => first = Some(records),
        }
    }
    Ok(())
}

/// What a backend made of the compared tokens.
struct Record {
    device: Device,
    role: Role,
    start: usize,
    logits: Vec<Vec<f32>>,
    caches: Vec<(String, Vec<f32>)>,
    routes: Vec<Routes>,
}

fn record(
    mut session: Session,
    context: &[u32],
    tokens: &[u32],
    baseline: Option<&[Record; 2]>,
) -> Result<[Record; 2], Error> {
    let positions = context.len()..context.len() + tokens.len();
    let sequence = session.admit(positions.end, Sampling::GREEDY)?;
    let routes_of = |role: Role| {
        baseline
            .into_iter()
            .flatten()
            .find(|record| record.role == role)
            .map_or(&[][..], |it| &it.routes)
    };
    session.impose_routes(routes_of(Role::Prompt))?;
    if !context.is_empty() {
        session.prefill(&sequence, context)?;
    }
    let mut run = |role: Role| -> Result<Record, Error> {
        let mut logits: Vec<Vec<f32>> = Vec::new();
        session.truncate(&sequence, positions.start)?;
        session.impose_routes(routes_of(role))?;
        if role == Role::Prompt {
            session.prefill_logits(&sequence, tokens, 0, |row| logits.push(row.to_vec()))?;
        }
        for &token in &tokens[logits.len()..] {
            session.decode(&[(&sequence, token)])?;
            logits.push(session.logits()?);
        }
        let caches = session.cached(&sequence, positions.clone())?;
        let device = session.blueprint().device().clone();
        let routes = session.routes(positions.end)?;
        Ok(Record { device, role, start: positions.start, logits, caches, routes })
    };
    Ok([run(Role::Prompt)?, run(Role::Decode)?])
}

impl Record {
    fn against(&self, baseline: &Self) -> Comparison {
        let (rows, count) =
            (baseline.logits.par_iter().zip(&self.logits), self.logits.len() as f64);
        let divergences: Vec<f64> = rows.clone().map(|(a, b)| divergence(a, b)).collect();
        let top = |row: &[f32]| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b]));
        let caches = baseline.caches.iter().zip(&self.caches);
        Comparison {
            baseline: baseline.device.clone(),
            device: self.device.clone(),
            role: self.role,
            divergence: divergences.iter().sum::<f64>() / count,
            limit: LIMIT,
            top_agreement: rows.filter(|(a, b)| top(a) == top(b)).count() as f64 / count,
            first_position: divergences.iter().position(|&kl| kl > LIMIT).map(|n| self.start + n),
            caches: caches
                .map(|((name, a), (_, b))| (name.clone(), relative_error(a, b)))
                .collect(),
            routing: Routing::compare(&baseline.routes, &self.routes),
        }
    }
}

#[cfg(test)]
mod tests {
    use whipcrack_core::gguf::{self, Gguf};
    use whipcrack_core::tensor::{Bytes, Tensor};

    use super::*;
    use crate::families::tokens;
    use whipcrack_models::tiny::tiny_model;
    use whipcrack_runtime::CacheType;

    /// The records of a model with a change to one tensor: the reference's, or else the CPU's.
    fn records(
        family: &str,
        (name, change): (&str, fn(&mut [f32])),
        baseline: Option<&[Record; 2]>,
    ) -> [Record; 2] {
        let whole = Gguf::from_bytes(Bytes::new(tiny_model(family, 300))).unwrap();
        let change = |tensor: &Tensor| {
            if tensor.name != name {
                return tensor.clone();
            }
            let mut values = tensor.to_f32();
            change(&mut values);
            Tensor::from_f32(name, &tensor.shape, &values)
        };
        let mut file = Vec::new();
        gguf::write(
            &mut file,
            &whole.metadata,
            &Vec::from_iter(whole.tensors().iter().map(change)),
        )
        .unwrap();
        let model = Model::new(Gguf::from_bytes(Bytes::new(file)).unwrap()).unwrap();
        let backend = baseline.map_or(BackendChoice::Reference, |_| BackendChoice::Cpu);
        let options = with!(
            Options::default(),
            backend = backend,
            key_type = CacheType::Q8_0,
            trace_routes = true
        );
        record(Session::new(&model, &options).unwrap(), &tokens(0, 62), &[5, 6, 7, 8], baseline)
            .unwrap()
    }

    const SOUND: (&str, fn(&mut [f32])) = ("", |_| ());

    #[test]
    fn near_ties_pass_and_a_faulty_router_is_named() {
        let baseline = records("qwen3moe", SOUND, None);
        let sound = records("qwen3moe", SOUND, Some(&baseline));
        let faulty =
            records("qwen3moe", ("blk.1.ffn_gate_inp.weight", <[f32]>::reverse), Some(&baseline));
        for role in 0..2 {
            let [sound, faulty] = [&sound, &faulty].map(|of| of[role].against(&baseline[role]));
            assert!(sound.passed() && sound.routing.as_ref().unwrap().differing > 0, "{sound:?}");
            assert!(!faulty.passed());
            assert_eq!(faulty.routing.unwrap().first_fault.unwrap().0, "blk.1");
        }
    }

    #[test]
    fn a_fault_is_traced_to_its_layer() {
        let baseline = records("gemma3", SOUND, None);
        let sound = records("gemma3", SOUND, Some(&baseline));
        let faulty =
            records("gemma3", ("blk.1.attn_norm.weight", |gains| gains.fill(1.0)), Some(&baseline));
        for role in 0..2 {
            let [sound, faulty] = [&sound, &faulty].map(|of| of[role].against(&baseline[role]));
            assert!(sound.passed() && sound.first_cache().is_none(), "{sound:?}");
            assert_eq!((faulty.passed(), faulty.first_position), (false, Some(62)));
            assert_eq!(faulty.first_cache().unwrap().0, "blk.1.keys");
        }
    }
}
