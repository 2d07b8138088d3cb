//! What a mixture of experts is made of: top-k, and a matmul by the weights that each row chooses.

use std::ops::Range;

use whipcrack_core::expr::Type;
use whipcrack_core::graph::{Dim, IndexedLinear, MAX_EXPERTS, MAX_SLOTS, Op, Operand, Value};
use whipcrack_core::packing::UNIT;
use whipcrack_core::plan::MAX_WORKGROUPS;

use super::axes::{self, as_rows, fixed, iota, shaped, swapped};
use super::math::Terms;
use super::{Checked, require};

/// Runs `kernel` on at most `max` rows of the operands at a time, as it takes a workgroup for each.
/// A model's batch is never so tall.
pub fn in_batches<'g, const N: usize>(
    operands: [Value<'g>; N],
    max: usize,
    kernel: impl Fn([Value<'g>; N]) -> Value<'g>,
) -> Checked<Value<'g>> {
    let Some(rows) = operands[0].rows().fixed().filter(|&rows| rows > max) else {
        return Ok(kernel(operands));
    };
    let batch = |start: usize| kernel(operands.map(|x| x.slice(0, start..rows.min(start + max))));
    axes::cat(&Vec::from_iter((0..rows).step_by(max).map(batch)), 0)
}

pub fn argtopk(x: Value, k: i64, dim: i64) -> Checked<Value> {
    let ((axis, len), last) = (fixed(x, dim)?, x.shape().len() - 1);
    let k = usize::try_from(k).ok().filter(|k| (1..=len.min(MAX_SLOTS)).contains(k));
    let k = k.ok_or("k is from 1 to 32, and at most the length of the axis")?;
    let x = swapped(x.float(), axis, last);
    let ids = top_columns(as_rows(x, 1), k)?;
    Ok(swapped(shaped(ids, &x.shape().with(last, Dim::Fixed(k))), axis, last))
}

/// A row that is too long for the kernel is cut into parts, whose winners then compete. The padding
/// comes last, and so loses every tie.
fn top_columns(x: Value, k: usize) -> Checked<Value> {
    let parts = x.width().div_ceil(MAX_EXPERTS);
    if parts == 1 {
        return in_batches([x], MAX_WORKGROUPS, |[x]| x.top_k(k));
    }
    let len = x.width().div_ceil(parts);
    let padded = match parts * len - x.width() {
        0 => x,
        missing => {
            let padding = x.shape().with(1, Dim::Fixed(missing));
            x.concat(f32::NEG_INFINITY.value(x.builder).expand(padding), 1)
        }
    };
    let within = top_columns(as_rows(padded.reshape_rows(&[parts, len]), 1), k)?;
    let starts = iota(x.builder, parts * k) / k * len;
    let winners = shaped(within, &[x.rows(), Dim::Fixed(parts * k)]) + starts;
    Ok(winners.take_along(top_columns(padded.take_along(winners), k)?))
}

/// The constant stack and the rows of its matrices that `weight` is, if the kernels can take it.
fn packed(weight: Value) -> Option<(Value, Range<usize>)> {
    let (stack, columns) = match weight.op()? {
        Op::Slice(id, 1, columns) => (Value { id, ..weight }, columns),
        _ => (weight, 0..weight.shape().at(1)),
    };
    let suits = stack.shape().at(0) <= MAX_EXPERTS && stack.width().is_multiple_of(UNIT);
    (suits && matches!(stack.op()?, Op::Constant(_))).then_some((stack, columns))
}

pub fn switch_linear<'g>(
    x: Value<'g>,
    weight: Value<'g>,
    indices: Value<'g>,
    summed: bool,
) -> Checked<Value<'g>> {
    use Dim::Fixed;
    let (x, weight, ids) = (x.float(), weight.float(), indices.cast(Type::U32));
    let &[Fixed(_), outputs @ Fixed(_), inputs] = &weight.shape()[..] else {
        return Err("the weight must be a stack of matrices");
    };
    let (pairs, (last, slots)) = (ids.shape(), fixed(ids, -1)?);
    require(slots <= MAX_SLOTS, "a row chooses up to 32 matrices")?;
    require(x.shape().last() == Some(&inputs), "the widths differ")?;
    let (batch, own) = (&pairs[..last], &x.shape()[..x.shape().len() - 1]);
    let is_shared = own == batch;
    require(is_shared || *own == *pairs, "x needs a row for each index, or for each row of them")?;
    let result = [if summed { batch } else { &pairs }, &[outputs]].concat();

    let (x, ids) = (as_rows(x, if is_shared { 1 } else { 2 }), as_rows(ids, 1));
    let by_slot = |x: Value<'g>| if is_shared { axes::unsqueeze(x, 1) } else { Ok(x) };
    let Some((stack, columns)) = packed(weight) else {
        let each = weight.gather(ids).matmul(axes::unsqueeze(by_slot(x)?, -1)?);
        let all = if summed { axes::reduce(each, &[1], false, Terms::sum)? } else { each };
        return Ok(shaped(all, &result));
    };
    let x = match is_shared && summed {
        true => axes::expand(by_slot(x)?, &[-1, slots as i64, -1])?,
        false => x,
    };
    let product = in_batches([x, ids], MAX_WORKGROUPS / slots, |[x, ids]| {
        let (weights, columns) = (stack.id, columns.clone());
        let linear = IndexedLinear { x: x.id, weights, ids: ids.id, columns, summed };
        x.builder.push(Op::IndexedLinear(linear))
    })?;
    Ok(shaped(product, &result))
}
