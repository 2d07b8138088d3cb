//! Cases for the tensor operators: the examples of their table, and what is too large for one.

use whipcrack_core::Error;
use whipcrack_core::formats::{F16, Q4_K, Q8_0};
use whipcrack_models::random::{noise, random_tensor};
use whipcrack_runtime::probes::{F16_ERROR, F32_ERROR, INT8_ERROR, relative_error};
use whipcrack_runtime::tensor::{self, DataType, OPERATORS, Operator, Runtime, Tensor};

use super::{Case, Deviation, Subject};

/// Tensors, each with what it should be.
type Pairs = Result<Vec<[Tensor; 2]>, Error>;

pub(super) fn cases() -> Vec<Case> {
    let examples = |operator: &'static Operator| {
        let pairs = move || operator.examples.iter().map(|it| operator.try_out(it)).collect();
        // On tensor cores these pass through f16.
        let is_narrowed = matches!(operator.name, "gated_delta_rule" | "flash_attention");
        case(operator.name, if is_narrowed { F16_ERROR } else { F32_ERROR }, pairs)
    };
    let others = [
        case("packed weights", INT8_ERROR, packed),
        case("beyond a grid", 0.0, beyond_a_grid),
        case("packed experts", INT8_ERROR, packed_experts).lengthy(),
        case("top-k of any size", 0.0, top_k_of_any_size).lengthy(),
        case("tiled matmuls", F16_ERROR, tiled_matmuls).lengthy(),
        case("convolutions", F16_ERROR, convolutions).lengthy(),
        case("norms of large groups", F32_ERROR, large_groups).lengthy(),
        case("attention over ranges", F16_ERROR, ranges).lengthy(),
    ];
    OPERATORS.iter().map(examples).map(Case::lengthy).chain(others).collect()
}

fn case(name: &str, limit: f64, pairs: impl Fn() -> Pairs + Send + Sync + 'static) -> Case {
    Case::new(format!("tensor/{name}"), move |subject: &Subject| {
        let (runtime, pairs) = (Runtime::on(subject.backend.clone(), &subject.disabled), pairs()?);
        let mut value = 0.0_f64;
        for [actual, expected] in &pairs {
            let form = |x: &Tensor| (x.shape().to_vec(), x.data_type() == DataType::Bool);
            let error = match form(actual) == form(expected) {
                true => relative_error(&runtime.read(expected)?, &runtime.read(actual)?),
                false => f64::INFINITY,
            };
            value = value.max(error);
        }
        Ok(Deviation { measure: "relative error", value, limit })
    })
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Matmuls and gathers of weights in their formats, against the same on the host.
fn packed() -> Pairs {
    let (rng, mut pairs) = (&mut fastrand::Rng::with_seed(1), Vec::new());
    for (format, rows) in [(&Q4_K, 1), (&F16, 35)] {
        let weights = random_tensor("weights", format, &[40, 256], 1.0, rng);
        let (decoded, weights) = (weights.to_f32(), Tensor::weights(weights));
        let x = noise(rng, rows as usize * 256, 1.0);
        let dots = x.chunks(256).flat_map(|x| decoded.chunks(256).map(|row| dot(x, row)));
        pairs.push([
            tensor::linear(Tensor::new(&[1, rows, 256], &x)?, &weights, None)?,
            Tensor::new::<f32>(&[1, rows, 40], &Vec::from_iter(dots))?,
        ]);
        let row = Tensor::new(&[256], &decoded[3 * 256..][..256])?;
        pairs.push([tensor::embedding(3_u32, &weights)?, row]);
    }
    Ok(pairs)
}

/// The same for a slice of each expert's matrix. A row may name an expert twice, or one past the end.
fn packed_experts() -> Pairs {
    const EXPERTS: usize = 5;
    const SLOTS: usize = 3;
    const STRIDE: usize = 24;
    let (rng, mut pairs) = (&mut fastrand::Rng::with_seed(2), Vec::new());
    for (format, rows, width, columns, shared, summed) in [
        (&Q4_K, 1, 256, 0..STRIDE, true, false),
        (&F16, 35, 64, 8..STRIDE, false, true),
        (&Q8_0, 22_000, 32, 3..5, true, true),
    ] {
        let stack = random_tensor("stack", format, &[EXPERTS, STRIDE, width], 1.0, rng);
        let (decoded, inputs) = (stack.to_f32(), if shared { 1 } else { SLOTS });
        let x = noise(rng, rows * inputs * width, 1.0);
        let ids = Vec::from_iter((0..rows * SLOTS).map(|_| rng.u32(..=EXPERTS as u32)));
        let terms = if summed { SLOTS } else { 1 };
        let mut expected = vec![0.0; ids.len() / terms * columns.len()];
        for (pair, &id) in ids.iter().enumerate() {
            let first = (id as usize).min(EXPERTS - 1) * STRIDE + columns.start;
            let x = &x[pair * inputs / SLOTS * width..][..width];
            let sums = &mut expected[pair / terms * columns.len()..][..columns.len()];
            let matrix = decoded[first * width..].chunks(width);
            sums.iter_mut().zip(matrix).for_each(|(sum, row)| *sum += dot(x, row));
        }

        let shape = |by_slot: bool, last: usize| {
            let lens = [rows].into_iter().chain(by_slot.then_some(SLOTS)).chain([last]);
            Vec::from_iter(lens.map(|len| len as i64))
        };
        let x = Tensor::new(&shape(!shared, width), &x)?;
        let ids = Tensor::new(&shape(false, SLOTS), &ids)?;
        let (start, end) = (columns.start as i64, columns.end as i64);
        let weight = tensor::slice(Tensor::weights(stack), 1, start, end)?;
        pairs.push([
            tensor::switch_linear(x, weight, ids, summed)?,
            Tensor::new(&shape(!summed, columns.len()), &expected)?,
        ]);
    }
    Ok(pairs)
}

/// More rows and longer ones than one launch takes, with many ties, and a row that is all masked.
fn top_k_of_any_size() -> Pairs {
    let (rng, mut pairs) = (&mut fastrand::Rng::with_seed(3), Vec::new());
    for (rows, len, k) in [(66_000, 3, 2), (3, 4099, 32)] {
        let mut x = Vec::from_iter((0..rows * len).map(|_| f32::from(rng.u8(..))));
        x[..len].fill(f32::NEG_INFINITY);
        let top = x.chunks(len).flat_map(|row| {
            let mut order = Vec::from_iter(0..len as u32);
            order.sort_by(|&a, &b| row[b as usize].total_cmp(&row[a as usize]));
            order.into_iter().take(k)
        });
        let [rows, len, k] = [rows, len, k].map(|len| len as i64);
        pairs.push([
            tensor::argtopk(Tensor::new(&[rows, len], &x)?, k, -1)?,
            Tensor::new(&[rows, k], &Vec::from_iter(top))?,
        ]);
    }
    Ok(pairs)
}

/// More rows, and more sums in a row, than a GPU has workgroups along an axis.
fn beyond_a_grid() -> Pairs {
    const LEN: i64 = 66_000;
    let numbers = |shape: &[i64], number: fn(u32) -> u32| {
        let len = shape.iter().product::<i64>() as u32;
        Tensor::new(shape, &Vec::from_iter((0..len).map(number)))
    };
    Ok(vec![
        [tensor::add(numbers(&[LEN, 3], |n| n)?, 5_u32)?, numbers(&[LEN, 3], |n| n + 5)?],
        [
            tensor::sum(numbers(&[1, LEN, 2], |n| n)?, &[2], false)?,
            numbers(&[1, LEN], |n| 4 * n + 1)?,
        ],
    ])
}

fn random(shape: &[i64], rng: &mut fastrand::Rng) -> Result<Tensor, Error> {
    Tensor::new(shape, &noise(rng, shape.iter().product::<i64>() as usize, 1.0))
}

/// Sizes that fill no tile, and batches that broadcast, against the untiled matmul.
fn tiled_matmuls() -> Pairs {
    let rng = &mut fastrand::Rng::with_seed(4);
    let pair = |[a, b]: [&[i64]; 2]| {
        let (a, b) = (random(a, rng)?, random(b, rng)?);
        Ok([tensor::matmul_f16(&a, &b)?, tensor::matmul(a, b)?])
    };
    let shapes: [[&[i64]; 2]; 2] = [[&[2, 67, 100], &[100, 141]], [&[2, 1, 35, 64], &[3, 64, 13]]];
    shapes.into_iter().map(pair).collect()
}

/// Two images in two groups, with every setting different along the two axes, against the sums.
fn convolutions() -> Pairs {
    let rng = &mut fastrand::Rng::with_seed(5);
    let (x, weight) = (noise(rng, 2 * 10 * 9 * 11, 1.0), noise(rng, 6 * 5 * 3 * 4, 1.0));
    let output = |n: usize| {
        let (image, filter, row, col) = (n / (6 * 5 * 9), n / (5 * 9) % 6, n / 9 % 5, n % 9);
        let term = |tap: usize| {
            let plane = image * 10 + filter / 3 * 5 + tap / 12;
            let y = (2 * row + tap / 4 % 3).checked_sub(1).filter(|&y| y < 9)?;
            let across = (col + 2 * (tap % 4)).checked_sub(2).filter(|&across| across < 11)?;
            Some(x[(plane * 9 + y) * 11 + across] * weight[filter * 60 + tap])
        };
        (0..60).filter_map(term).sum::<f32>()
    };
    let expected = Tensor::new(&[2, 6, 5, 9], &Vec::from_iter((0..2 * 6 * 5 * 9).map(output)))?;
    let (x, weight) = (Tensor::new(&[2, 10, 9, 11], &x)?, Tensor::new(&[6, 5, 3, 4], &weight)?);
    Ok(vec![[tensor::conv2d(x, weight, None, &[2, 1], &[1, 2], &[1, 2], 2)?, expected]])
}

fn large_groups() -> Pairs {
    let x = tensor::add(random(&[2, 6, 7, 45], &mut fastrand::Rng::with_seed(6))?, 3.0)?;
    let each = tensor::layer_norm(tensor::reshape(&x, &[2, 3, -1])?, None, None, 1e-5)?;
    Ok(vec![[tensor::group_norm(&x, 3, None, None, 1e-5)?, tensor::reshape(each, x.shape())?]])
}

/// Sequences that start inside a page, against attention that is written out for each.
fn ranges() -> Pairs {
    let (rng, mut pairs) = (&mut fastrand::Rng::with_seed(7), Vec::new());
    let [query, key, value] = [2, 1, 1].map(|heads| random(&[150, heads, 24], rng));
    let all = [query?, key?, value?];
    for is_causal in [false, true] {
        let alone = |[start, end]: [i64; 2]| {
            let own = |x: &Tensor| tensor::transpose(tensor::slice(x, 0, start, end)?, 0, 1);
            let [query, key, value] = all.each_ref().map(own);
            tensor::scaled_dot_product_attention(query?, key?, value?, None, is_causal, 0.0)
        };
        let ([query, key, value], each) = (&all, [alone([0, 71])?, alone([71, 150])?]);
        pairs.push([
            tensor::flash_attention(query, key, value, &[71, 79], is_causal, 0.0)?,
            tensor::transpose(tensor::cat(&each, 1)?, 0, 1)?,
        ]);
    }
    Ok(pairs)
}
