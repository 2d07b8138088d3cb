//! Every tensor operator, once.
//!
//! An entry is a description, a signature, a definition in terms of the graph's operations, and
//! examples in JSON. From it come the Rust function, the C function, the Scheme procedure, the
//! entry in the manual and the conformance case. After a change, `scripts/generate` rewrites the
//! files that hold those. A signature that has been released cannot change.

/// Hands the table to a macro.
#[doc(hidden)]
#[macro_export]
macro_rules! tensor_operators { ($expand:ident) => { $expand! { scope;

"Creation" {
    /// Floats that are all zero.
    zeros(shape: Ints) { axes::expand(0.0.value(scope.g), shape)? }
        ([2, 1]) => [[0], [0]];

    /// Floats that are all one.
    ones(shape: Ints) { axes::expand(1.0.value(scope.g), shape)? }
        ([3]) => [1, 1, 1];

    /// Floats that are all `value`.
    full(shape: Ints, value: Float) { axes::expand(value.value(scope.g), shape)? }
        ([1, 2], 2.5) => [[2.5, 2.5]];

    /// The integers from zero up to `end`.
    arange(end: Int) { axes::iota(scope.g, axes::lengths(&[end])?[0]) }
        (4) => [0, 1, 2, 3];

    /// The identity matrix.
    eye(n: Int) {
        let n = axes::lengths(&[n, n])?[0];
        axes::offsets(scope.g, n, n).zip(Prim::Equal, 0.0).float()
    }
        (2) => [[1, 0], [0, 1]];

    /// The elements in another type. Floats truncate and saturate; any nonzero value is true.
    to(x: Tensor, dtype: Type) { x.cast(dtype.ty()) }
        ([2.75, -1], "uint32") => [2, 0];
        ([0, -0.5], "bool") => [false, true];
}

"Arithmetic" {
    /// `a + b`.
    add(a: Tensor, b: Tensor) { math::zip(a, Prim::Add, b) }
        ([[1], [2]], [10, 20]) => [[11, 21], [12, 22]];
        ([true, false], true) => [2, 1];

    /// `a - b`, in floats, as integers are unsigned.
    sub(a: Tensor, b: Tensor) { a.float() - b.float() }
        ([1, 5], 2) => [-1, 3];

    /// `a * b`.
    mul(a: Tensor, b: Tensor) { math::zip(a, Prim::Mul, b) }
        ([1, -2], [3, 4]) => [3, -8];

    /// `a / b`, in floats.
    div(a: Tensor, b: Tensor) { a.float() / b.float() }
        ([1, -6], 4) => [0.25, -1.5];

    /// `base` to the power of `exponent`.
    pow(base: Tensor, exponent: Tensor) { math::pow(base.float(), exponent.float()) }
        ([9, -2, -2, 0, 0], [0.5, 3, -2, 2, 0]) => [3, -8, 0.25, 0, 1];

    /// The elementwise maximum.
    maximum(a: Tensor, b: Tensor) { math::zip(a, Prim::Max, b) }
        ([1, 5], [3, 2]) => [3, 5];

    /// The elementwise minimum.
    minimum(a: Tensor, b: Tensor) { math::zip(a, Prim::Min, b) }
        ([1, 5], [3, 2]) => [1, 2];

    /// `x`, kept between two bounds.
    clamp(x: Tensor, min: Tensor, max: Tensor) {
        math::zip(math::zip(x, Prim::Max, min), Prim::Min, max)
    }
        ([-3, 0.5, 3], -1, 1) => [-1, 0.5, 1];

    /// `-x`.
    neg(x: Tensor) { -x.float() }
        ([1, -2]) => [-1, 2];

    /// The absolute value.
    abs(x: Tensor) { x.float().map(Prim::Abs) }
        ([1, -2]) => [1, 2];

    /// One, zero or minus one.
    sign(x: Tensor) { (-x.float()).below(0.0).float() - x.float().below(0.0).float() }
        ([3, 0, -2]) => [1, 0, -1];

    /// The largest integer that is not above `x`.
    floor(x: Tensor) { math::floor(x.float()) }
        ([2.5, -2.5, -3]) => [2, -3, -3];
        ([-1e10]) => [-1e10];

    /// `x * x`.
    square(x: Tensor) { math::zip(x, Prim::Mul, x) }
        ([3, -2]) => [9, 4];

    /// The square root.
    sqrt(x: Tensor) { math::reciprocal(x.float().map(Prim::Rsqrt)) }
        ([0, 2, 9]) => [0, 1.414214, 3];

    /// `1 / sqrt(x)`.
    rsqrt(x: Tensor) { x.float().map(Prim::Rsqrt) }
        ([4, 0.25]) => [0.5, 2];

    /// `1 / x`.
    reciprocal(x: Tensor) { math::reciprocal(x.float()) }
        ([4, -0.5]) => [0.25, -2];

    /// The exponential.
    exp(x: Tensor) { x.float().map(Prim::Exp) }
        ([0, 1]) => [1, 2.718282];

    /// The natural logarithm.
    log(x: Tensor) { x.float().map(Prim::Log) }
        ([1, 10]) => [0, 2.302585];

    /// The error function.
    erf(x: Tensor) { math::erf(x.float()) }
        ([-1, 0, 0.5, 20]) => [-0.842701, 0, 0.5205, 1];
}

"Activations" {
    /// `max(x, 0)`.
    relu(x: Tensor) { x.float().zip(Prim::Max, 0.0) }
        ([-1, 2]) => [0, 2];

    /// `x`, times a slope where it is negative.
    leaky_relu(x: Tensor, negative_slope: Float = 0.01) {
        let x = x.float();
        x.below(0.0).select(x * negative_slope, x)
    }
        ([-10, 2]) => [-0.1, 2];

    /// `1 / (1 + exp(-x))`.
    sigmoid(x: Tensor) { math::reciprocal((-x.float()).map(Prim::Exp) + 1.0) }
        ([-100, 0, 1]) => [0, 0.5, 0.731059];

    /// The hyperbolic tangent.
    tanh(x: Tensor) { x.float().map(Prim::Tanh) }
        ([-100, 1]) => [-1, 0.761594];

    /// `x * sigmoid(x)`.
    silu(x: Tensor) { x.float().silu() }
        ([-1, 0, 2]) => [-0.268941, 0, 1.761594];

    /// `x` times the standard normal CDF of `x`, or its `tanh` approximation.
    gelu(x: Tensor, approximate: Flag = false) {
        if approximate { x.float().gelu() } else { math::gelu(x.float()) }
    }
        ([-30, -1, 2]) => [0, -0.158655, 1.9545];
        ([-30, -1, 2], true) => [0, -0.158808, 1.954598];

    /// `log(1 + exp(x))`.
    softplus(x: Tensor) { math::softplus(x.float()) }
        ([-4, 0, 100]) => [0.01815, 0.693147, 100];
}

"Comparisons and choices" {
    /// `a == b`.
    eq(a: Tensor, b: Tensor) { math::zip(a, Prim::Equal, b) }
        ([1, 2, 3], 2) => [false, true, false];

    /// `a != b`.
    ne(a: Tensor, b: Tensor) { math::zip(a, Prim::Equal, b).not() }
        ([1, 2, 3], 2) => [true, false, true];

    /// `a < b`.
    lt(a: Tensor, b: Tensor) { math::zip(a, Prim::Less, b) }
        ([1, 2, 3], 2) => [true, false, false];

    /// `a <= b`.
    le(a: Tensor, b: Tensor) { math::at_most(a, b) }
        ([1, 2, 3], 2) => [true, true, false];

    /// `a > b`.
    gt(a: Tensor, b: Tensor) { math::zip(b, Prim::Less, a) }
        ([1, 2, 3], 2) => [false, false, true];

    /// `a >= b`.
    ge(a: Tensor, b: Tensor) { math::at_most(b, a) }
        ([1, 2, 3], 2) => [false, true, true];

    /// Whether both are true.
    logical_and(a: Tensor, b: Tensor) { a.truth().zip(Prim::And, b.truth()) }
        ([true, true, false], [1, 0, 1]) => [true, false, false];

    /// Whether either is true.
    logical_or(a: Tensor, b: Tensor) { a.truth().zip(Prim::Or, b.truth()) }
        ([true, false, false], [0, 1, 0]) => [true, true, false];

    /// Whether `x` is false.
    logical_not(x: Tensor) { x.not() }
        ([true, false]) => [false, true];

    /// `yes` where the condition is true, and else `no`. Both are computed.
    r#where as "where" (condition: Tensor, yes: Tensor, no: Tensor) {
        math::select(condition, yes, no)
    }
        ([true, false], [1, 2], 0) => [1, 0];

    /// `value` where the mask is true, and else `x`.
    masked_fill(x: Tensor, mask: Tensor, value: Tensor) {
        math::select(mask, value.cast(x.ty()), x)
    }
        ([[1, 2], [3, 4]], [false, true], -1) => [[1, -1], [3, -1]];

    /// The last two axes with zeros above a diagonal, which counts to the right of the main one.
    tril(x: Tensor, diagonal: Int = 0) {
        let ((_, rows), (_, columns)) = (axes::fixed(x, -2)?, axes::fixed(x, -1)?);
        let kept = axes::offsets(scope.g, rows, columns).below(diagonal as f32 + 0.5);
        math::select(kept, x, false.value(scope.g))
    }
        ([[1, 2, 3], [4, 5, 6]]) => [[1, 0, 0], [4, 5, 0]];
        ([[1, 2], [3, 4]], -1) => [[0, 0], [3, 0]];
}

"Reductions" {
    /// The sum over some axes, or over all if none is named.
    sum(x: Tensor, dim: Ints = [], keepdim: Flag = false) {
        axes::reduce(x, dim, keepdim, Terms::sum)?
    }
        ([[1, 2], [3, 4]]) => 10;
        ([[1, 2], [3, 4]], [0], true) => [[4, 6]];

    /// The mean, over axes as for `sum`.
    mean(x: Tensor, dim: Ints = [], keepdim: Flag = false) {
        axes::reduce(x, dim, keepdim, Terms::mean)?
    }
        ([[1, 2], [3, 5]], [-1]) => [1.5, 4];

    /// The variance, over axes as for `sum`. It divides by their length minus `correction`.
    var(x: Tensor, dim: Ints = [], correction: Int = 1, keepdim: Flag = false) {
        axes::reduce(x, dim, keepdim, |x| {
            let deviation = math::centered(x);
            (deviation * deviation).sum() / (x.width() as f32 - correction as f32).max(0.0)
        })?
    }
        ([1, 2, 6]) => 7;

    /// The largest, over axes as for `sum`.
    amax(x: Tensor, dim: Ints = [], keepdim: Flag = false) {
        axes::reduce(x, dim, keepdim, Terms::max)?
    }
        ([[[1, 7]], [[3, 4]]], [0, 2]) => [7];

    /// The smallest, over axes as for `sum`.
    amin(x: Tensor, dim: Ints = [], keepdim: Flag = false) {
        -axes::reduce(-x.float(), dim, keepdim, Terms::max)?
    }
        ([[1, 7], [3, 4]], [0]) => [1, 4];

    /// `log(sum(exp(x)))` without overflow, over axes as for `sum`.
    logsumexp(x: Tensor, dim: Ints = [], keepdim: Flag = false) {
        axes::reduce(x, dim, keepdim, |x| {
            let [top, _, rest] = math::log_sum(x);
            top + rest
        })?
    }
        ([100, 100]) => 100.693147;

    /// Whether any is true, over axes as for `sum`.
    any(x: Tensor, dim: Ints = [], keepdim: Flag = false) {
        axes::reduce(x.truth(), dim, keepdim, Terms::max)?.truth()
    }
        ([[0, -1], [0, 0]], [1]) => [true, false];

    /// Whether all are true, over axes as for `sum`.
    all(x: Tensor, dim: Ints = [], keepdim: Flag = false) {
        axes::reduce(x.not(), dim, keepdim, Terms::max)?.not()
    }
        ([[2, -1], [0, 1]], [1]) => [true, false];

    /// The index of the first largest value along an axis.
    argmax(x: Tensor, dim: Int = -1, keepdim: Flag = false) {
        axes::argmax(x.float(), dim, keepdim)?
    }
        ([[1, 7, 7], [5, 0, 2]]) => [1, 0];

    /// The index of the first smallest value along an axis.
    argmin(x: Tensor, dim: Int = -1, keepdim: Flag = false) {
        axes::argmax(-x.float(), dim, keepdim)?
    }
        ([[1, 7, 7], [5, 0, 2]], 0) => [0, 1, 1];

    /// The `k` largest values along an axis, from the largest down, for `k` up to 32.
    topk(x: Tensor, k: Int, dim: Int = -1) {
        indexing::gather(x, dim, experts::argtopk(x, k, dim)?)?
    }
        ([[1, 7, 3], [5, 0, 2]], 2) => [[7, 3], [5, 2]];

    /// The indices of the values that `topk` gives. Values are compared as floats. Of equal ones
    /// the first comes first, and NaN ranks above all others.
    argtopk(x: Tensor, k: Int, dim: Int = -1) { experts::argtopk(x, k, dim)? }
        ([1, 7, 3, 7], 3) => [1, 3, 2];
        ([[1, 7], [5, 0], [2, 9]], 2, 0) => [[1, 2], [2, 0]];
}

"Shapes" {
    /// The same elements in another shape. One length may be -1, for whatever is left.
    reshape(x: Tensor, shape: Ints) { axes::reshape(x, shape)? }
        ([1, 2, 3, 4], [-1, 2]) => [[1, 2], [3, 4]];

    /// `x` with the axes from `start_dim` to `end_dim`, inclusive, merged into one.
    flatten(x: Tensor, start_dim: Int = 0, end_dim: Int = -1) {
        axes::flatten(x, start_dim, end_dim)?
    }
        ([[[1], [2]], [[3], [4]]], 1) => [[1, 2], [3, 4]];

    /// `x` with a new axis of length one.
    unsqueeze(x: Tensor, dim: Int) { axes::unsqueeze(x, dim)? }
        ([1, 2], -1) => [[1], [2]];

    /// `x` without an axis, if its length is one.
    squeeze(x: Tensor, dim: Int) { axes::squeeze(x, dim)? }
        ([[1, 2]], 0) => [1, 2];

    /// `x` broadcast to a shape, in which -1 keeps a length.
    expand(x: Tensor, shape: Ints) { axes::expand(x, shape)? }
        ([[1], [2]], [-1, 3]) => [[1, 1, 1], [2, 2, 2]];

    /// `x` with two axes exchanged.
    transpose(x: Tensor, dim0: Int, dim1: Int) { axes::transpose(x, dim0, dim1)? }
        ([[1, 2, 3], [4, 5, 6]], 0, 1) => [[1, 4], [2, 5], [3, 6]];

    /// `x` with its axes in another order.
    permute(x: Tensor, dims: Ints) { axes::permute(x, dims)? }
        ([[[1, 2], [3, 4]]], [2, 0, 1]) => [[[1, 3]], [[2, 4]]];

    /// The entries of an axis from `start` up to `end`. As in Python, a negative bound counts from
    /// the end, and one beyond the axis stops there.
    slice(x: Tensor, dim: Int, start: Int, end: Int) { axes::slice(x, dim, start, end)? }
        ([[1, 2, 3], [4, 5, 6]], 1, -2, 9) => [[2, 3], [5, 6]];

    /// Tensors concatenated along an axis.
    cat(tensors: Tensors, dim: Int = 0) { axes::cat(&tensors, dim)? }
        ([[1], [2, 3], [4]]) => [1, 2, 3, 4];

    /// Tensors of one shape, joined along a new axis.
    stack(tensors: Tensors, dim: Int = 0) {
        let parts = tensors.into_iter().map(|x| axes::unsqueeze(x, dim));
        axes::cat(&parts.collect::<Checked<Vec<_>>>()?, dim)?
    }
        ([[1, 2], [3, 4]], 1) => [[1, 3], [2, 4]];
}

"Indexing" {
    /// The entries of an axis at a vector of indices. An index past the end is clamped.
    index_select(x: Tensor, dim: Int, index: Tensor) { indexing::index_select(x, dim, index)? }
        ([[1, 2, 3], [4, 5, 6]], 1, [9, 0]) => [[3, 1], [6, 4]];

    /// For each element of `index`, the element of `x` at the same coordinates, except that the
    /// index replaces the one along `dim`. The other axes must be equal. An index past the end is
    /// clamped.
    gather(x: Tensor, dim: Int, index: Tensor) { indexing::gather(x, dim, index)? }
        ([[1, 2], [3, 4]], 1, [[9], [0]]) => [[2], [3]];
        ([[1, 2], [3, 4]], 0, [[1, 0]]) => [[3, 2]];

    /// `gather`, with the other axes broadcast.
    take_along_dim(x: Tensor, indices: Tensor, dim: Int = -1) {
        indexing::take_along_dim(x, indices, dim)?
    }
        ([[1, 2, 3], [4, 5, 6]], [[2, 0]]) => [[3, 1], [6, 4]];
        ([[1, 2, 3]], [[2], [1]]) => [[3], [2]];

    /// The row of a table for each id. Only those rows of quantized weights are dequantized.
    embedding(ids: Tensor, table: Tensor) { indexing::embedding(ids, table)? }
        ([[1], [0]], [[1, 2], [3, 4]]) => [[[3, 4]], [[1, 2]]];

    /// `x` with the entries of an axis at a vector of indices replaced by those of `source`, as
    /// when appending to a KV cache. An index past the end is ignored, and of two equal ones the
    /// last wins.
    index_copy(x: Tensor, dim: Int, index: Tensor, source: Tensor) {
        indexing::index_copy(x, dim, index, source)?
    }
        ([[0], [0], [0]], 0, [2, 0], [[5], [7]]) => [[7], [0], [5]];
}

"Layers" {
    /// The exponentials along an axis, scaled to add up to one.
    softmax(x: Tensor, dim: Int = -1) { axes::along(x, dim, Value::softmax)? }
        ([[100, 101], [0, 0]]) => [[0.268941, 0.731059], [0.5, 0.5]];

    /// The logarithm of the softmax.
    log_softmax(x: Tensor, dim: Int = -1) {
        axes::along(x, dim, |x| {
            let [_, shifted, total] = math::log_sum(x);
            shifted - total
        })?
    }
        ([[0, 0], [0, 200]], 0) => [[-0.693147, -200], [-0.693147, 0]];

    /// The last axis scaled to a root mean square of one, times a weight.
    rms_norm(x: Tensor, weight: Optional = null, eps: Float = 1e-6) {
        layers::affine(x.float().rms_norm(eps), weight, None)
    }
        ([1, -7], [10, 1]) => [2, -1.4];

    /// The last axis with a mean of zero and a variance of one, times a weight, plus a bias.
    layer_norm(x: Tensor, weight: Optional = null, bias: Optional = null, eps: Float = 1e-5) {
        layers::affine(math::centered(x).rms_norm(eps), weight, bias)
    }
        ([10, 30], [2, 3], [0.5, 0]) => [-1.5, 3];

    /// The matrix product of the last two axes. Those before them are broadcast, and a vector
    /// counts as a row or a column. With the transpose of a file's weights it is `linear`.
    matmul(a: Tensor, b: Tensor) { layers::matmul(a, b)? }
        ([[1, 2], [3, 4]], [[1, 0, 2], [0, 1, 3]]) => [[1, 2, 8], [3, 4, 18]];
        ([1, 2], [3, 4]) => 11;

    /// `x` times the transpose of a weight, plus a bias. A file's weights stay quantized, and `x`
    /// may be quantized to int8 for the matmul, as in a model.
    linear(x: Tensor, weight: Tensor, bias: Optional = null) {
        layers::affine(layers::linear(x, weight)?, None, bias)
    }
        ([1, 2], [[1, 1], [0, 3]], [10, 20]) => [13, 26];

    /// `linear` by the experts that each row chooses from a `[experts, outputs, inputs]` weight.
    /// `indices` is `[.., slots]`, for up to 32 slots, and one past the end is clamped. `x` is
    /// `[.., slots, inputs]`, or `[.., inputs]` if the slots share it. The result is
    /// `[.., slots, outputs]`, or its sum over the slots if `summed`. A file's weights stay
    /// quantized, as does a `slice` of their outputs, and only the chosen experts are read.
    switch_linear(x: Tensor, weight: Tensor, indices: Tensor, summed: Flag = false) {
        experts::switch_linear(x, weight, indices, summed)?
    }
        ([[1, 2], [3, 4]], [[[1, 0]], [[0, 10]]], [[1, 0], [9, 1]]) => [[[20], [1]], [[40], [40]]];
        ([[1, 2], [3, 4]], [[[1, 0]], [[0, 10]]], [1, 0], true) => [23];

    /// A table for `rope`: for each position up to `length`, the cosine and the sine of each pair
    /// of a head. Pair `i` rotates by `base^(-2i / size)` radians per position.
    rope_turns(length: Int, size: Int, base: Float = 10000) {
        layers::rope_table(scope.g, length, size, base)?
    }
        (2, 4, 100) => [[1, 0, 1, 0], [0.540302, 0.841471, 0.995004, 0.099833]];

    /// Applies RoPE to `[rows, heads, size]`. `turns` is `[rows, size]` cosines and sines, as from
    /// `rope_turns`. Pairs are NeoX style, one element from each half of the head, or adjacent
    /// elements if `interleaved`.
    rope(x: Tensor, turns: Tensor, interleaved: Flag = false) {
        x.float().rope(turns.float(), if interleaved { Pairing::Adjacent } else { Pairing::Neox })
    }
        ([[[1, 2, 3, 4]]], [[0, 1, 1, 0]]) => [[[-3, 2, 1, 4]]];
        ([[[1, 2, 3, 4]]], [[0, 1, 1, 0]], true) => [[[-2, 1, 3, 4]]];

    /// `softmax(scale * query key^T) value` on the last two axes. A boolean mask selects the keys
    /// to attend to, and any other mask is added to the scores. A scale of zero stands for
    /// `1 / sqrt(size)`.
    scaled_dot_product_attention(
        query: Tensor, key: Tensor, value: Tensor,
        attn_mask: Optional = null, is_causal: Flag = false, scale: Float = 0
    ) {
        layers::dot_product_attention([query, key, value], attn_mask, is_causal, scale, None)?
    }
        ([[1], [1]], [[0], [1]], [[0], [10]], null, true) => [[0], [7.310586]];
        ([[1]], [[0], [1]], [[0], [10]], [1, 0]) => [[5]];

    /// Causal attention over a KV cache. The query is `[rows, heads, size]`, and the keys and
    /// values `[entries, kv_heads, size]`. A row attends to the entries up to its position, or the
    /// last `window` of them. A scale of zero stands for `1 / sqrt(size)`. In a model, the keys and
    /// values are those of the batch's tokens, and the session's paged cache holds the rest.
    attention(
        query: Tensor, key: Tensor, value: Tensor, positions: Tensor,
        scale: Float = 0, window: Int = 0
    ) {
        layers::attention(scope, [query, key, value], positions, None, scale, window)?
    }
        ([[[1], [0]]], [[[0]], [[1]], [[9]]], [[[0]], [[10]], [[99]]], [1]) => [[[7.310586], [5]]];
        ([[[0]]], [[[0]], [[0]], [[0]]], [[[99]], [[2]], [[4]]], [2], 1, 2) => [[[3]]];

    /// `attention` with a sink for each head, as in gpt-oss: one more score, which is not scaled
    /// and whose value is zero.
    attention_with_sinks(
        query: Tensor, key: Tensor, value: Tensor, positions: Tensor, sinks: Tensor,
        scale: Float = 0, window: Int = 0
    ) {
        layers::attention(scope, [query, key, value], positions, Some(sinks), scale, window)?
    }
        ([[[1], [1]]], [[[0]]], [[[10]]], [0], [0, 1]) => [[[5], [2.689414]]];

    /// Convolves each channel of `[rows, channels]` with its row of a `[channels, taps]` weight,
    /// for up to 4 taps. The last tap meets the row itself, and rows before the first are zero. In a
    /// model, the session holds the earlier rows.
    causal_conv1d(x: Tensor, weight: Tensor) { recurrent::causal_conv1d(scope, x, weight)? }
        ([[1, 1], [2, 0], [3, 0]], [[10, 1], [5, 2]]) => [[1, 2], [12, 5], [23, 0]];

    /// Linear attention by the gated delta rule. Queries and keys are `[rows, key_heads, size]`, and
    /// are scaled to unit length. Values are `[rows, heads, value_size]`, and head `n` uses key head
    /// `n % key_heads`. With a decay and a beta for each row and head, a head's state goes from zero
    /// by `S = exp(decay) S`, then `S += beta (value - S key) key^T`; the result is
    /// `S query / sqrt(size)`. Heads are up to 128 wide. In a model, the session holds the state.
    gated_delta_rule(
        query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor,
        eps: Float = 1e-6
    ) {
        recurrent::gated_delta_rule(scope, [query, key, value, decay, beta], eps)?
    }
        ([[[1]], [[2]]], [[[3]], [[1]]], [[[8]], [[2]]], [[0], [0]], [[0.5], [0.5]], 0)
            => [[[4]], [[3]]];
}

"Encoders" {
    /// `matmul` in tiles, for large matrices. A GPU rounds both to f16, clamped at 65,504, and
    /// multiplies on its tensor cores; sums are f32. `b` may hold up to 2,048 matrices.
    matmul_f16(a: Tensor, b: Tensor) { encoders::matmul_f16(a, b)? }
        ([[1, 2], [3, 4]], [[1, 0, 2], [0, 1, 3]]) => [[1, 2, 8], [3, 4, 18]];
        ([[1, 2]], [[[1], [0]], [[0], [10]]]) => [[[1]], [[20]]];

    /// Convolves `[images, channels, height, width]` with a weight of
    /// `[outputs, channels / groups, height, width]`, as `matmul_f16` multiplies. The padding is
    /// zeros. It, the stride and the dilation are one number, or one for each axis.
    conv2d(
        x: Tensor, weight: Tensor, bias: Optional = null,
        stride: Ints = [1], padding: Ints = [0], dilation: Ints = [1], groups: Int = 1
    ) {
        encoders::conv2d([x, weight], bias, [stride, padding, dilation], groups)?
    }
        ([[[[1, 2, 3], [4, 5, 6]]]], [[[[10, 1]]]], [100], [1, 2], [0, 1])
            => [[[[101, 123], [104, 156]]]];

    /// `[images, channels, ..]` with a mean of zero and a variance of one in each image's groups of
    /// channels, times a weight and plus a bias for each channel.
    group_norm(
        x: Tensor, num_groups: Int,
        weight: Optional = null, bias: Optional = null, eps: Float = 1e-5
    ) {
        encoders::group_norm(x, num_groups, [weight, bias], eps)?
    }
        ([[[10, 30], [-5, -45]]], 2, [2, 3], [0.5, 0]) => [[[-1.5, 2.5], [3, -3]]];

    /// Attention that never stores its scores, with keys and values in f16. The query is
    /// `[rows, heads, size]`, and the keys and values `[entries, kv_heads, size]`, for heads of up to
    /// 576. With `lengths`, both are sequences of those lengths end to end, and a row sees only its
    /// own. If `is_causal`, the last row sees the last entry, and each before it one fewer. A scale of
    /// zero stands for `1 / sqrt(size)`.
    flash_attention(
        query: Tensor, key: Tensor, value: Tensor,
        lengths: Ints = [], is_causal: Flag = false, scale: Float = 0
    ) {
        encoders::flash_attention(scope, [query, key, value], lengths, is_causal, scale)?
    }
        ([[[1]]], [[[0]], [[1]]], [[[0]], [[10]]]) => [[[7.310586]]];
        ([[[0]], [[0]], [[0]]], [[[0]], [[0]], [[0]]], [[[9]], [[2]], [[4]]], [1, 2])
            => [[[9]], [[3]], [[3]]];
}

}}}
