//! Cases that run a model with weights in host memory against the same model on the device.

use whipcrack_core::Error;
use whipcrack_core::formats::{self, Q4_0, Q4_K, Q6_K};
use whipcrack_core::graph::{Builder, Counts, Dim, Element, Shape};
use whipcrack_core::plan::{Memory, Role, TRAFFIC};
use whipcrack_core::tensor::Tensor;
use whipcrack_models::random::random_tensor;
use whipcrack_planner::{ExpertCache, Placement, Planner};
use whipcrack_runtime::devices::differing_sums;
use whipcrack_runtime::probes::{Batch, Probe};
use whipcrack_runtime::{Blueprint, Options, Sampling, Session, Traffic};

use super::bits::differences;
use super::families::{all_logits, blueprint, differing, tokens};
use super::{Case, Deviation, Subject};

const STEPS: usize = 12;
pub(super) const SEQUENCES: usize = 4;

pub(super) fn cases() -> Vec<Case> {
    let case = |family: &'static str, limits: &'static [Limit]| {
        Case::new(format!("bits/weights in host memory, {family}"), move |subject| {
            against_resident(subject, family, limits)
        })
    };
    let sums = formats::ALL.iter().filter(|format| format.quantized().is_some()).map(|&format| {
        let check = move |it: &Subject| Ok(differing(differing_sums(&*it.backend, format)?));
        let needs: fn(&Subject) -> bool = match [&Q4_K, &Q6_K].contains(&format) {
            true => |it| it.backend.can_pin() && it.thorough && may_fuse(it),
            false => |it| is_card(it) && may_fuse(it),
        };
        Case::new(format!("bits/the CPU's share of a matvec, {}", format.name), check).only(needs)
    });
    use Limit::{CachedFifths, DeviceLayers};
    let others = [
        Case::new("bits/a cache of experts under random routing", random_routing)
            .only(|subject| subject.backend.can_pin()),
        case("granitemoe", &[CachedFifths(3), DeviceLayers(0)])
            .only(|subject| subject.backend.can_pin() && subject.thorough),
        case("gpt-oss", &[CachedFifths(4), CachedFifths(0)]).only(is_card),
        case("qwen35moe", &[CachedFifths(3), DeviceLayers(1)]).only(is_card),
        case("gemma4moe", &[CachedFifths(3), DeviceLayers(0)]).only(is_card),
        case("llama", &[DeviceLayers(1)]).only(is_card),
        case("qwen35", &[DeviceLayers(1)]).only(is_card),
    ];
    sums.chain(others).collect()
}

pub(super) fn is_card(subject: &Subject) -> bool {
    subject.backend.can_pin() && subject.is_gpu()
}

/// Vulkan lets a driver round an FMA's product, and one that does is given no share of the CPU.
///
/// Here each product is one value or its negative, whose last bit only a true FMA keeps. Without that
/// bit, every sum is exactly zero in any order.
fn may_fuse(subject: &Subject) -> bool {
    const FACTOR: f32 = 1.0 + 1.0 / 4096.0;
    const SHAPE: [usize; 2] = [64, 32];
    let probe = Probe::new("fused", Batch::decode(1), 0.0, |b| {
        let (mut rng, mut weights) = (b.rng(), [FACTOR, -FACTOR].repeat(SHAPE[0] * SHAPE[1] / 2));
        weights.chunks_mut(SHAPE[1]).for_each(|row| rng.shuffle(row));
        let weights = b.g.constant(&Tensor::from_f32("signs", &SHAPE, &weights));
        b.output(b.filled(&SHAPE[1..], |_| FACTOR).linear(weights));
    });
    !probe.run(&*subject.backend, &[]).is_ok_and(|sums| sums[0].iter().all(|&sum| sum == 0.0))
}

#[derive(Clone, Copy)]
enum Limit {
    /// The device may hold so many fifths of the experts.
    CachedFifths(usize),
    DeviceLayers(usize),
}

/// A limit that took nothing over the bus counts as a difference.
fn against_resident(subject: &Subject, family: &str, limits: &[Limit]) -> Result<Deviation, Error> {
    let planned = |change: &dyn Fn(&mut Options)| {
        blueprint(subject, family, |options| {
            (options.sequences, options.context) = (SEQUENCES, Some(512));
            change(options);
        })
    };
    let resident = planned(&|_| ())?;
    let expert_bytes: usize = (Memory::of(resident.plans()).0.values())
        .filter(|(_, home)| home.packed().is_some_and(|(tensor, _)| tensor.shape.len() == 3))
        .map(|(bytes, _)| bytes)
        .sum();
    let (expected, mut count) = (logits(resident)?.0, 0);
    // A measured share begins with a trial, whose runs take turns with and without the CPU.
    let shares = if is_card(subject) { &[None, Some(0.0), Some(0.8)][..] } else { &[None] };
    for (&limit, &share) in limits.iter().flat_map(|it| shares.iter().map(move |share| (it, share)))
    {
        let blueprint = planned(&|Options { offload, .. }| {
            offload.cpu_share = share;
            match limit {
                Limit::CachedFifths(fifths) => {
                    offload.host_expert_layers = usize::MAX;
                    offload.expert_cache = expert_bytes * fifths / 5;
                }
                Limit::DeviceLayers(layers) => offload.device_layers = Some(layers),
            }
        })?;
        let (actual, traffic) = logits(blueprint)?;
        count += differences(&expected, &actual) + usize::from(traffic.bytes == 0);
    }
    Ok(differing(count))
}

/// Of a long prompt and the steps after it, then of short prompts and batches of each size.
pub(super) fn logits(blueprint: Blueprint) -> Result<(Vec<f32>, Traffic), Error> {
    let mut session = Session::load(blueprint)?;
    let mut logits = all_logits(&mut session, STEPS)?;
    let mut sequences = Vec::new();
    for n in 0..SEQUENCES {
        sequences.push(session.admit(64, Sampling::GREEDY)?);
        session.prefill(&sequences[n], &tokens(n as u64, 1 + 3 * n))?;
        logits.extend(session.logits()?);
        session.decode(&Vec::from_iter(sequences.iter().zip(tokens(9, n + 1))))?;
        logits.extend(session.logits()?);
    }
    Ok((logits, session.traffic()?.unwrap_or_default()))
}

/// Batches choose among more experts than a workgroup has threads, from a cache that they can just
/// fill. Each runs twice, and a miss in its second run counts as a difference.
fn random_routing(subject: &Subject) -> Result<Deviation, Error> {
    const SHAPE: [usize; 3] = [300, 64, 32];
    const ROWS: usize = 5;
    const SLOTS: usize = 3;
    let ([experts, columns, width], g) = (SHAPE, Builder::default());
    let mut rng = fastrand::Rng::with_seed(0);
    let stack = g.constant(&random_tensor("stack", &Q4_0, &SHAPE, 1.0, &mut rng));
    let ids = g.state("ids", Element::U32, Shape::new(Dim::TOKENS, &[SLOTS]));
    let x = g.state("x", Element::F32, Shape::new(Dim::TOKENS, &[width]));
    let y = x.indexed_linear(stack, ids, 0..columns);
    g.state("y", Element::F32, y.shape()).assign(y);
    let planner = Planner::new(subject.backend.capabilities().clone(), &subject.disabled);
    let resident = planner.plan(g.finish(None)?, Role::Decode, Counts::all(ROWS))?;
    let cache = ExpertCache { stacks: vec!["stack".into()], slots: ROWS * SLOTS };
    let cached =
        Placement { pinned: ["stack".into()].into(), caches: vec![cache], ..Placement::default() }
            .apply(&resident)?;

    let mut executor = subject.backend.load(&[resident, cached], &|_| ())?;
    let x = Vec::from_iter((0..ROWS * width).map(|_| rng.f32().to_bits()));
    executor.write("x", 0, &x)?;
    let mut count = 0;
    for _ in 0..40 {
        // Low numbers come often, so that some hit and some are chosen twice.
        let (rows, most) = (rng.usize(1..=ROWS), rng.u32(1..=experts as u32));
        let ids = Vec::from_iter((0..ROWS * SLOTS).map(|_| rng.u32(..most)));
        executor.write("ids", 0, &ids)?;
        let mut run = |plan: usize| -> Result<(Vec<f32>, u32), Error> {
            let (mut y, mut counts) = (vec![0; rows * SLOTS * columns], [0; 3]);
            executor.write("y", 0, &y)?;
            executor.submit(plan, Counts::all(rows))?;
            executor.wait()?;
            executor.read("y", 0, &mut y)?;
            executor.read(TRAFFIC, 0, &mut counts)?;
            Ok((y.into_iter().map(f32::from_bits).collect(), counts[2]))
        };
        let [(expected, _), (first, misses), (second, later)] = [run(0)?, run(1)?, run(1)?];
        count += differences(&expected, &first) + differences(&expected, &second);
        count += (later - misses) as usize;
    }
    Ok(differing(count))
}
