//! The layers of large encoders, on the kernels that run the models.

use whipcrack_core::expr::{Prim, Type};
use whipcrack_core::graph::{Dim, MAX_EXPERTS, Op, Operand, Shape, Value};
use whipcrack_core::packing::UNIT;
use whipcrack_core::plan::MAX_WORKGROUPS;
use whipcrack_core::tensor::Tensor as Constant;
use whipcrack_models::forward::Visible;

use super::axes::{self, as_rows, count, iota, shaped};
use super::experts::in_batches;
use super::layers::{affine, scale_for};
use super::math::Terms;
use super::{Checked, require};
use crate::tensor::Scope;

/// The most rows of attention, whose numbers pass through floats.
const MAX_ROWS: usize = 1 << 24;

/// The lengths of a tensor that has so many axes, none of them a model's tokens.
fn lengths<const N: usize>(x: Value) -> Option<[usize; N]> {
    let lens: Option<Vec<usize>> = x.shape().iter().map(|dim| dim.fixed()).collect();
    lens?.try_into().ok()
}

fn reshaped<'g>(x: Value<'g>, lens: &[usize]) -> Value<'g> {
    shaped(x, &Shape::fixed(lens))
}

pub fn matmul_f16<'g>(a: Value<'g>, b: Value<'g>) -> Checked<Value<'g>> {
    require(a.shape().len().min(b.shape().len()) >= 2, "it needs two matrices")?;
    let weights = match b.op() {
        Some(Op::Permute(id, axes)) if axes == [1, 0] => Value { id, ..b },
        _ => axes::transpose(b, -2, -1)?,
    };
    tiled(a.float(), weights.float())
}

/// `[.., m, k]` times the transpose of `[.., n, k]`. A batch of weights is a stack of experts, of
/// which each row takes its own.
fn tiled<'g>(x: Value<'g>, weights: Value<'g>) -> Checked<Value<'g>> {
    require(x.width() == weights.width(), "the inner lengths differ")?;
    let (x, weights) = (x.padded(UNIT), weights.padded(UNIT));
    let (left, right, (_, n)) = (x.shape(), weights.shape(), axes::fixed(weights, -2)?);
    let ([batch @ .., m, k], [stack @ .., _, _]) = (&left[..], &right[..]) else {
        return Err("it needs two matrices");
    };
    let batch = Shape(batch.to_vec()).broadcast(stack).ok_or("the leading axes differ")?;
    let [inputs, outputs] =
        [*k, Dim::Fixed(n)].map(|last| Shape([&batch[..], &[*m, last]].concat()));
    let (rows, matrices) = (as_rows(x.expand(inputs), 1), count(stack));
    axes::fixed(weights, 0)?;
    if matrices == 1 {
        return Ok(shaped(rows.linear(as_rows(weights, 1)), &outputs));
    }
    require(matrices <= MAX_EXPERTS, "the second holds up to 2048 matrices")?;
    let own = shaped(iota(x.builder, matrices), &[stack, &[Dim::Fixed(1); 2]].concat());
    let ids = as_rows(own.expand(outputs.with(outputs.len() - 1, Dim::Fixed(1))), 1);
    let stack = reshaped(weights, &[matrices, n, x.width()]);
    let product =
        in_batches([rows, ids], MAX_WORKGROUPS, |[x, ids]| x.indexed_linear(stack, ids, 0..n))?;
    Ok(shaped(product, &outputs))
}

/// An implicit GEMM: the matrix of patches (im2col) exists only as that matmul's tiles.
pub fn conv2d<'g>(
    [x, weight]: [Value<'g>; 2],
    bias: Option<Value<'g>>,
    [stride, padding, dilation]: [&[i64]; 3],
    groups: i64,
) -> Checked<Value<'g>> {
    let (Some([images, channels, height, width]), Some([outputs, inputs, taps @ ..])) =
        (lengths(x), lengths::<4>(weight))
    else {
        return Err("each needs four axes");
    };
    let groups = axes::lengths(&[groups])?[0];
    let suits = inputs * groups == channels && outputs.is_multiple_of(groups);
    require(suits, "the weight does not suit the channels and the groups")?;

    // The axes of the patches: group, image, row, column, channel, and the tap's row and column.
    let along = |axis: usize, len: usize| {
        iota(x.builder, len).reshape(Shape::fixed(&[1; 7]).with(axis, Dim::Fixed(len)))
    };
    // The positions along the rows or the columns, and the pixel of each tap, which wraps round if
    // it lies before the first.
    let side = |axis: usize, len: usize| {
        let setting = |values: &[i64], least: i64| {
            let value = match *values {
                [both] => both,
                [_, _] => values[axis],
                _ => return Err("a stride, a padding or a dilation is one number or two"),
            };
            require(
                (least..1 << 15).contains(&value),
                "a stride, a padding or a dilation is out of range",
            )?;
            Ok(value as usize)
        };
        let (stride, padding, dilation) =
            (setting(stride, 1)?, setting(padding, 0)?, setting(dilation, 1)?);
        let slack = (len + 2 * padding).checked_sub((taps[axis] - 1) * dilation + 1);
        let positions = slack.ok_or("the filter is larger than the image")? / stride + 1;
        let pixel = along(2 + axis, positions) * stride + along(5 + axis, taps[axis]) * dilation;
        Checked::Ok((positions, pixel - padding))
    };
    let ((rows, row), (columns, column)) = (side(0, height)?, side(1, width)?);
    let plane = (along(1, images) * groups + along(0, groups)) * inputs + along(4, inputs);
    let pixels =
        reshaped(x.float(), &[count(&x.shape())]).gather((plane * height + row) * width + column);
    let patches = row.below(height).zip(Prim::And, column.below(width)).select(pixels, 0.0);
    x.builder.check().map_err(|error| error.rule)?;

    let size = inputs * taps[0] * taps[1];
    let filters = reshaped(weight.float(), &[groups, outputs / groups, size]);
    let product = tiled(filters, reshaped(patches, &[groups, images * rows * columns, size]))?;
    let planes = reshaped(product, &[outputs, images, rows, columns]).permute(&[1, 0, 2, 3]);
    by_channel(planes, None, bias)
}

/// Each mean is taken in two stages, so that a large group is not left to one workgroup.
pub fn group_norm<'g>(
    x: Value<'g>,
    groups: i64,
    [weight, bias]: [Option<Value<'g>>; 2],
    epsilon: f32,
) -> Checked<Value<'g>> {
    let (groups, (_, channels)) = (axes::lengths(&[groups])?[0], axes::fixed(x, 1)?);
    require(channels.is_multiple_of(groups), "the groups must divide the channels")?;
    let run = if x.shape().len() > 2 { x.width() } else { channels / groups };
    let runs = count(&x.shape()[1..]) / groups / run;
    let mean = |x: Value<'g>| x.mean().reshape_rows(&[groups, 1, runs]).mean();
    let grouped = x.float().reshape_rows(&[groups, runs, run]);
    let centered = grouped - mean(grouped);
    let normal = centered * (mean(centered * centered) + epsilon).map(Prim::Rsqrt);
    by_channel(normal.reshape(x.shape()), weight, bias)
}

/// Scales and shifts the second axis, by what is there.
fn by_channel<'g>(
    x: Value<'g>,
    weight: Option<Value<'g>>,
    bias: Option<Value<'g>>,
) -> Checked<Value<'g>> {
    x.builder.check().map_err(|error| error.rule)?;
    let (channels, ones) = (x.shape()[1], Shape::fixed(&vec![1; x.shape().len()]));
    let suits = weight.iter().chain(&bias).all(|it| *it.shape() == [channels]);
    require(suits, "a weight or a bias has a value for each channel")?;
    let [weight, bias] = [weight, bias].map(|it| Some(it?.reshape(ones.with(1, channels))));
    Ok(affine(x, weight, bias))
}

/// The keys and values go to a cache of the call's own, and each row sees a range of it.
pub fn flash_attention<'g>(
    scope: &Scope<'g>,
    [queries, keys, values]: [Value<'g>; 3],
    sequences: &[i64],
    is_causal: bool,
    scale: f32,
) -> Checked<Value<'g>> {
    let (Some([rows, _, size]), Some([entries, _, key_size])) = (lengths(queries), lengths(keys))
    else {
        return Err("it needs rows of heads, which are not a model's tokens");
    };
    require(keys.shape() == values.shape() && key_size == size, "the head sizes differ")?;
    require(rows.max(entries) <= MAX_ROWS, "it takes up to 16777216 rows")?;
    require(rows <= entries || !is_causal, "a causal row needs a key of its own")?;
    let g = scope.g;
    let mut visible = Visible { first: None, last: (entries - 1).value(g), capacity: entries };
    if !sequences.is_empty() {
        let lens = sequences.iter().map(|&len| axes::lengths(&[len]).map(|len| len[0]));
        let (lens, mut ranges) = (lens.collect::<Checked<Vec<_>>>()?, Vec::new());
        require(
            [rows, entries] == [lens.iter().sum::<usize>(); 2],
            "the lengths must add up to the rows and to the keys",
        )?;
        for len in lens {
            let start = ranges.len();
            ranges.resize(start + len, [start as f32, (start + len - 1) as f32]);
        }
        let name = format!("ranges of {sequences:?}");
        let ranges = g.constant(&Constant::from_f32(name, &[rows, 2], ranges.as_flattened()));
        let column = |n: usize| reshaped(ranges.slice(1, n..n + 1), &[rows]).cast(Type::U32);
        (visible.first, visible.last) = (Some(column(0)), column(1));
    }
    if is_causal {
        visible.last = iota(g, rows) + (entries - rows);
    }
    let heads = [queries, keys, values].map(Terms::float);
    Ok(visible.attend(&scope.next_state_prefix(), heads, scale_for(queries, scale)))
}
