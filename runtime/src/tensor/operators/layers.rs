//! Matmuls, RoPE and attention.

use whipcrack_core::expr::{Prim, Type};
use whipcrack_core::graph::{Builder, Dim, Op, Shape, Value};
use whipcrack_core::packing::UNIT;

use super::axes::{self, count, iota, offsets, shaped};
use super::math::Terms;
use super::{Checked, require};
use crate::tensor::{Heads, Scope};
use whipcrack_models::forward::Rope;

/// The elements of the largest RoPE table.
pub const LARGEST_ROPE_TABLE: usize = 1 << 27;

/// `x` times the transpose of `weights` by the kernels for weights, if those can take the two.
fn packed<'g>(x: Value<'g>, weights: Value<'g>) -> Option<Value<'g>> {
    let (Some(Op::Constant(tensor)), shape) = (weights.op(), x.shape()) else { return None };
    let (&[outputs, inputs], (_, batch)) = (&tensor.shape[..], shape.split_last()?) else {
        return None;
    };
    let rows = match batch {
        [rows] => *rows,
        _ => x.rows().fixed().map(|_| Dim::Fixed(count(batch)))?,
    };
    (inputs.is_multiple_of(UNIT) && x.width() == inputs).then(|| {
        let result = shaped(x, &Shape::new(rows, &[inputs])).linear(weights);
        shaped(result, &[batch, &[Dim::Fixed(outputs)]].concat())
    })
}

pub fn matmul<'g>(a: Value<'g>, b: Value<'g>) -> Checked<Value<'g>> {
    let (a, b) = (a.float(), b.float());
    if let Some(Op::Permute(weights, _)) = b.op()
        && let Some(result) = packed(a, Value { id: weights, ..b })
    {
        return Ok(result);
    }
    match (a.shape().len(), b.shape().len()) {
        (0, _) | (_, 0) => Err("each needs an axis"),
        (_, 1) => axes::squeeze(matmul(a, axes::unsqueeze(b, 1)?)?, -1),
        (1, _) => axes::squeeze(axes::unsqueeze(a, 0)?.matmul(b), -2),
        _ => Ok(a.matmul(b)),
    }
}

pub fn linear<'g>(x: Value<'g>, weight: Value<'g>) -> Checked<Value<'g>> {
    require(weight.shape().len() == 2, "the weight must be a matrix")?;
    packed(x.float(), weight).map_or_else(|| matmul(x, weight.permute(&[1, 0])), Ok)
}

/// Scales and shifts, by what is there.
pub fn affine<'g>(x: Value<'g>, weight: Option<Value<'g>>, bias: Option<Value<'g>>) -> Value<'g> {
    let scaled = weight.map_or(x, |weight| x * weight.float());
    bias.map_or(scaled, |bias| scaled + bias.float())
}

pub fn rope_table(g: &Builder, length: i64, size: i64, base: f32) -> Checked<Value<'_>> {
    let lens = axes::lengths(&[length, size])?;
    require(lens[0] * lens[1] <= LARGEST_ROPE_TABLE, "there are too many elements")?;
    require(base > 0.0, "the base must be positive")?;
    let rope =
        Rope::plain(base.into(), lens[1]).map_err(|_| "a head is of even size, up to 512")?;
    Ok(g.constant(
        &rope.table(&format!("rope table of {length} by {size} with base {base}"), lens[0]),
    ))
}

pub fn scale_for(query: Value, scale: f32) -> f32 {
    if scale == 0.0 { (query.width() as f32).sqrt().recip() } else { scale }
}

/// Attention written out, on `[.., rows, size]`.
pub fn dot_product_attention<'g>(
    [query, key, value]: [Value<'g>; 3],
    mask: Option<Value<'g>>,
    is_causal: bool,
    scale: f32,
    sinks: Option<Value<'g>>,
) -> Checked<Value<'g>> {
    let ((_, rows), (_, entries)) = (axes::fixed(query, -2)?, axes::fixed(key, -2)?);
    let scores = matmul(query, axes::transpose(key, -2, -1)?)? * scale_for(query, scale);
    let causal = is_causal.then(|| offsets(query.builder, rows, entries).below(1.0));
    let masked = mask.into_iter().chain(causal).fold(scores, |scores, mask| match mask.ty() {
        Type::Bool => mask.select(scores, f32::MIN),
        _ => scores + mask.float(),
    });
    let Some(sinks) = sinks else { return matmul(masked.softmax(), value) };
    let last = masked.shape().len().saturating_sub(1);
    let sinks = sinks.expand(masked.shape().with(last, Dim::Fixed(1)));
    matmul(masked.concat(sinks, last).softmax().slice(last, 0..entries), value)
}

pub fn attention<'g>(
    scope: &Scope<'g>,
    heads: [Value<'g>; 3],
    positions: Value<'g>,
    sinks: Option<Value<'g>>,
    scale: f32,
    window: i64,
) -> Checked<Value<'g>> {
    use Dim::Fixed;
    let ([queries, keys, values], positions) = (heads.map(Terms::float), positions.cast(Type::U32));
    let (&[rows, Fixed(heads), Fixed(size)], &[entries, Fixed(kv_heads), key_size]) =
        (&queries.shape()[..], &keys.shape()[..])
    else {
        return Err("it needs rows of heads");
    };
    require(keys.shape() == values.shape() && key_size == Fixed(size), "the head sizes differ")?;
    require(heads.is_multiple_of(kv_heads), "KV heads must divide the query heads")?;
    require(*positions.shape() == [rows], "each row needs a position")?;
    let sinks = sinks.map(Terms::float);
    let suits = |sinks: Value| *sinks.shape() == [Fixed(heads)];
    require(sinks.is_none_or(suits), "each head needs a sink")?;
    let window = u32::try_from(window).map_err(|_| "the window is out of range")?;
    let (window, scale) = ((window > 0).then_some(window as usize), scale_for(queries, scale));
    let (Fixed(rows), Fixed(entries)) = (rows, entries) else {
        require(rows == entries, "in a model, each token brings a query, a key and a value")?;
        return (scope.attend)(Heads { queries, keys, values, positions, sinks, scale, window });
    };

    // The distance to an entry that lies ahead wraps round, and so is never within reach.
    let (own, entry) = (positions.reshape(Shape::fixed(&[rows, 1])), iota(scope.g, entries));
    let reach = window.map_or(own + 1_u32, |window| (own + 1_u32).zip(Prim::Min, window));
    let seen = (own - entry).below(reach);
    // A weight of zero would not hide a NaN in the unused end of a cache.
    let used = entry.float().reshape(Shape::fixed(&[entries, 1, 1])).below(positions.max() + 1.0);
    let by_head = |x: Value<'g>, len: usize, group: usize| {
        x.reshape(Shape::fixed(&[len, kv_heads, group, size])).permute(&[1, 2, 0, 3])
    };
    let operands = [
        by_head(queries, rows, heads / kv_heads),
        by_head(keys, entries, 1),
        by_head(used.select(values, 0.0), entries, 1),
    ];
    let sinks = sinks.map(|x| x.reshape(Shape::fixed(&[kv_heads, heads / kv_heads, 1, 1])));
    let mixed = dot_product_attention(operands, Some(seen), false, scale, sinks)?;
    Ok(mixed.permute(&[2, 0, 1, 3]).reshape(queries.shape()))
}
