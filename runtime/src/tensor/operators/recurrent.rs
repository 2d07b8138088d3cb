//! Causal convolution and the gated delta rule. On a model's tokens they keep state in the session.

use whipcrack_core::graph::{Dim, Element, NO_SLOT, Operand, Recurrence, Shape, Value};
use whipcrack_models::forward::{DeltaInputs, TAPS};

use super::math::Terms;
use super::{Checked, require};
use crate::tensor::Scope;

/// The sizes of a head that the kernels take.
const HEAD_SIZES: [usize; 3] = [32, 64, 128];

fn zeros(like: Value<'_>, axis: usize, len: usize) -> Value<'_> {
    0.0.value(like.builder).expand(like.shape().with(axis, Dim::Fixed(len)))
}

pub fn causal_conv1d<'g>(scope: &Scope<'g>, x: Value<'g>, weight: Value<'g>) -> Checked<Value<'g>> {
    let (x, weight) = (x.float(), weight.float());
    let (&[rows, channels], &[own, Dim::Fixed(taps)]) = (&x.shape()[..], &weight.shape()[..])
    else {
        return Err("it needs two matrices");
    };
    require(channels == own, "each channel needs a row of weights")?;
    require(taps <= TAPS, "a channel has up to 4 weights")?;
    let Dim::Fixed(rows) = rows else {
        return Ok(scope
            .recurrent
            .map_or(x, |state| state.convolve(&scope.next_state_prefix(), x, weight)));
    };
    let padded = zeros(x, 0, taps).concat(x, 0);
    let term = |tap: usize| {
        padded.slice(0, tap + 1..tap + 1 + rows) * weight.permute(&[1, 0]).slice(0, tap..tap + 1)
    };
    Ok((1..taps).fold(term(0), |sum, tap| sum + term(tap)))
}

/// Heads are padded with zeros to a size that the kernels take, which changes only the queries' scale.
pub fn gated_delta_rule<'g>(
    scope: &Scope<'g>,
    operands: [Value<'g>; 5],
    epsilon: f32,
) -> Checked<Value<'g>> {
    let [queries, keys, values, decays, betas] = operands.map(Terms::float);
    let (&[_, _, Dim::Fixed(key_size)], &[rows, Dim::Fixed(heads), Dim::Fixed(value_size)]) =
        (&keys.shape()[..], &values.shape()[..])
    else {
        return Err("it needs rows of heads");
    };
    require(queries.shape() == keys.shape(), "the head sizes differ")?;
    let size = HEAD_SIZES.into_iter().find(|&size| size >= key_size.max(value_size));
    let size = size.ok_or("a head is up to 128 wide")?;
    let [queries, keys, values] = [queries, keys, values].map(|x| match size - x.width() {
        0 => x,
        missing => x.concat(zeros(x, 2, missing), 2),
    });
    let inputs = DeltaInputs { queries, keys, values, decays, betas, epsilon };
    let result = match scope.recurrent.filter(|_| rows.symbol().is_some()) {
        Some(state) => state.delta_rule(&scope.next_state_prefix(), inputs),
        None => {
            let shape = Shape::fixed(&[1, heads, size * size]);
            let states = scope.g.state(scope.next_state_prefix(), Element::F32, shape);
            let word =
                |n: usize| [NO_SLOT, 0, 0, 0][n].value(scope.g).expand(Shape::fixed(&[1])).id;
            inputs.apply(states, Recurrence::from_fn(None, word))
        }
    };
    Ok(match (key_size, value_size) == (size, size) {
        true => result,
        false => result.slice(2, 0..value_size) * (size as f32 / key_size as f32).sqrt(),
    })
}
