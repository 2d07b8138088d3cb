//! What is planned and when, and that general graphs survive the planner.

use super::*;
use crate::{BackendChoice, Error, Options};

type Outcome<T = ()> = Result<T, Error>;

fn options(backend: BackendChoice) -> Options {
    Options { backend, threads: Some(1), all_logits: true, ..Options::default() }
}

fn cpu() -> Runtime {
    Runtime::new(&options(BackendChoice::Cpu)).unwrap()
}

fn vector(values: &[f32]) -> Tensor {
    Tensor::new(&[values.len() as i64], values).unwrap()
}

fn counts(runtime: &Runtime) -> (u64, u64) {
    (runtime.statistics().plans, runtime.statistics().dispatches)
}

#[test]
fn a_read_runs_what_the_value_needs_once() -> Outcome {
    let runtime = cpu();
    for (n, x) in [(1, 1.0), (2, 5.0)] {
        let (x, expected) = (vector(&[x, -x]), [2.0 * x + 1.0, 1.0]);
        let _unread = softmax(&x, 0)?;
        let y = add(mul(relu(&x)?, 2.0)?, 1.0)?;
        assert_eq!(runtime.read::<f32>(&y)?, expected);
        assert_eq!(runtime.read::<f32>(&y)?, expected);
        assert_eq!(counts(&runtime), (1, n));
    }
    Ok(())
}

#[test]
fn a_later_stage_takes_what_an_earlier_one_computed() -> Outcome {
    let (runtime, x) = (cpu(), Tensor::parameter(DataType::Float32, &[2, 2])?);
    let cube = matmul(matmul(&x, &x)?, &x)?;
    let mut trace = Trace::new(&runtime, &[x])?;
    let test = trace.stage(None, &[amax(&cube, &[1], true)?])?;
    let taken = trace.stage(Some(test), &[neg(&cube)?])?;
    trace.stage(Some(test), &[softmax(&cube, 0)?])?;
    for x in [2.0_f32, 3.0] {
        trace.start(&[Tensor::new(&[2, 2], &[x, 0.0, 0.0, 1.0])?])?;
        assert_eq!(runtime.read::<f32>(&trace.run(test)?[0])?, [x.powi(3), 1.0]);
        let before = counts(&runtime).1;
        assert_eq!(runtime.read::<f32>(&trace.run(taken)?[0])?, [-x.powi(3), 0.0, 0.0, -1.0]);
        assert_eq!(counts(&runtime), (2, before + 1));
    }
    Ok(())
}

#[test]
fn long_loops_are_planned_in_bounded_parts() -> Outcome {
    let (runtime, start) = (cpu(), vector(&[0.0]));
    let count = |len: u32| (0..len).try_fold(start.clone(), |x, _| add(x, 1.0));
    drop(count(100_000)?);
    assert_eq!(runtime.read::<u32>(&count(5 * 1024)?)?, [5 * 1024]);
    assert_eq!(counts(&runtime).0, 1);

    // Each turn reads the last at two places, so one fused step would have 2^40 loads.
    let ones = vector(&[1.0; 2000]);
    let blur = |x: Tensor, n: i64| add(slice(&x, 0, 0, -n)?, slice(&x, 0, n, i64::MAX)?);
    assert_eq!(runtime.read::<f32>(&(1..=40).try_fold(ones, blur)?)?, [2.0_f32.powi(40); 1180]);
    Ok(())
}

#[test]
fn two_files_may_name_their_weights_alike() -> Outcome {
    let named = |value| whipcrack_core::tensor::Tensor::from_f32("w", &[1], &[value]);
    let runtime = cpu();
    for (a, b) in [(1.0, 2.0), (5.0, 3.0)] {
        let [x, y] = [a, b].map(named).map(Tensor::weights);
        assert_eq!(runtime.read::<f32>(&sub(x, y)?)?, [a - b]);
    }
    Ok(())
}

#[test]
fn mistakes_name_the_operator_and_its_operands() -> Outcome {
    let (x, tokens) = (zeros(&[2, 3])?, Tensor::tokens());
    let image = ones(&[1, 3, 4096, 4096])?;
    let (long, gates) = (ones(&[1 << 27, 1, 1])?, ones(&[1 << 27, 1])?);
    let cases = [
        (matmul(&x, &x), "matmul cannot take (f32[2, 3], f32[2, 3]): the inner lengths differ"),
        (sum(&x, &[2], false), "sum cannot take (f32[2, 3], [2], false): there is no such axis"),
        (sum(&x, &[0, -2], false), "an axis is named twice"),
        (reshape(&x, &[-1, 4]), "the element counts differ"),
        (reshape(&x, &[-1, -1]), "a length must be positive"),
        (slice(&x, 1, 2, 1), "an axis is empty"),
        (zeros(&[i64::MAX, 4]), "there are too many elements"),
        (conv2d(image, ones(&[256, 3, 3, 3])?, None, &[1], &[1], &[1], 1), "too many elements"),
        (argtopk(ones(&[u32::MAX.into()])?, 1, -1), "too many elements"),
        (gated_delta_rule(&long, &long, &long, &gates, &gates, 1e-6), "too many elements"),
        (topk(&x, 4, -1), "k is from 1 to 32, and at most the length of the axis"),
        (argtopk(&tokens, 1, 0), "only attention can look across a model's tokens"),
        (index_select(&x, 1, &x), "ids are a vector of integers"),
        (take_along_dim(&x, zeros(&[3, 1])?, 1), "the other axes differ"),
        (switch_linear(&x, &x, &x, false), "the weight must be a stack of matrices"),
        (switch_linear(&x, zeros(&[4, 3, 2])?, &x, false), "the widths differ"),
        (switch_linear(&x, zeros(&[4, 2, 3])?, zeros(&[5, 2])?, true), "for each row of them"),
        (cat(&[], 0), "there is nothing to join"),
        (mean(&tokens, &[], false), "only attention can look across a model's tokens"),
        (Tensor::new(&[3], &[true]), "the shape [3] has 3 elements, not 1"),
        (cpu().read::<u32>(&tokens).map(|_| x.clone()), "only inside its trace or model"),
    ];
    for (result, part) in cases {
        let message = result.unwrap_err().to_string();
        assert!(message.ends_with(part), "{message}");
    }
    Ok(())
}

/// Any operator, with operands from a pool and numbers that may or may not suit them.
fn random_call(rng: &mut fastrand::Rng, pool: &[Tensor]) -> Outcome<Tensor> {
    let operator = &OPERATORS[rng.usize(..OPERATORS.len())];
    let pick = |rng: &mut fastrand::Rng| {
        let recent = if rng.bool() { pool.len() - 2 } else { 0 };
        pool[rng.usize(recent..pool.len())].clone()
    };
    let argument = |parameter: &Parameter| {
        use operators::Argument;
        let count = rng.usize(..4);
        match parameter.kind {
            Kind::Tensor => Argument::Tensors(vec![pick(rng)]),
            Kind::Optional => Argument::Tensors((0..count % 2).map(|_| pick(rng)).collect()),
            Kind::Tensors => Argument::Tensors((0..count).map(|_| pick(rng)).collect()),
            Kind::Int if rng.u8(..20) == 0 => Argument::Int([i64::MIN, i64::MAX][count % 2]),
            Kind::Int => Argument::Int(rng.i64(-2..3)),
            Kind::Ints => Argument::Ints((0..count).map(|_| rng.i64(-1..5)).collect()),
            Kind::Float => Argument::Float(0.5),
            Kind::Flag => Argument::Flag(rng.bool()),
            Kind::Type => Argument::Type([DataType::Uint32, DataType::Bool][count % 2]),
        }
    };
    operator.call(operator.parameters.iter().map(argument).collect())
}

/// The CPU's fused plans must do just what its unfused ones do, and those what the reference does.
#[test]
fn random_programs_agree_with_the_reference() -> Outcome {
    let reference = Runtime::new(&options(BackendChoice::Reference))?;
    let (fused, mut compared) = (cpu(), 0);
    for seed in 0..300 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let shapes: [&[i64]; 8] = [&[], &[1], &[2], &[4], &[2, 4], &[4, 4], &[2, 1], &[2, 2, 4]];
        let data = shapes.map(|shape| {
            let values = (0..shape.iter().product()).map(|_: i64| rng.f32() * 3.0 + 0.1);
            Tensor::new(shape, &Vec::from_iter(values)).unwrap()
        });
        let mut pool = [&data[..], &[2.0.into(), 1_u32.into()]].concat();
        while pool.len() < 24 {
            pool.extend(random_call(rng, &pool));
        }
        let run = |runtime: &Runtime, results: &[Tensor]| -> Outcome<Vec<Vec<f32>>> {
            let mut trace = Trace::new(runtime, &[])?;
            let stage = trace.stage(None, results)?;
            trace.start(&[])?;
            trace.run(stage)?.iter().map(|result| runtime.read(result)).collect()
        };
        let (expected, each) = (run(&reference, &pool)?, run(&fused, &pool)?);
        let same = |a: &f32, b: &f32| a == b || (a.is_nan() && b.is_nan());
        let last = run(&fused, &pool[21..])?.concat();
        assert!(last.iter().zip(&each[21..].concat()).all(|(a, b)| same(a, b)), "seed {seed}");
        // A comparison or a cast can turn a difference in the last bit into any other.
        for (expected, actual) in expected.iter().zip(&each) {
            let near = |(a, b): (&f32, &f32)| (a - b).abs() <= 1e-5 * a.abs().max(1.0);
            assert!(
                expected.iter().zip(actual).all(near) || !expected.iter().all(|x| x.is_finite()),
                "seed {seed}: {expected:?} {actual:?}"
            );
            compared += 1;
            if !expected.iter().zip(actual).all(|(a, b)| a == b) {
                break;
            }
        }
    }
    assert!(compared > 4000, "{compared}");
    Ok(())
}
