//! The rules that every node must meet, and the type and shape that follow from them.

use super::{
    Attention, DeltaRule, Dim, Element, Graph, HEAD_STEP, IndexedLinear, LONGEST_RANKING,
    MAX_EXPERTS, MAX_HADAMARD, MAX_HEAD, MAX_SLOTS, MOST_LARGEST, NodeId, Op, PAGE, Shape,
    log_width,
};
use crate::expr::Type;
use crate::formats::{Q4_0, Q8_0};
use crate::packing::UNIT;

/// An operation whose operands do not suit it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{op} cannot take {operands}: {rule}")]
pub struct Error {
    op: String,
    operands: String,
    /// What is wrong with them.
    pub rule: &'static str,
}

/// A result, or the rule that was broken.
type Checked<T> = Result<T, &'static str>;

fn require(holds: bool, rule: &'static str) -> Checked<()> {
    if holds { Ok(()) } else { Err(rule) }
}

/// The product of the constant lengths and factors, or `usize::MAX` if it is more.
fn fixed_len<'a>(dims: impl Iterator<Item = &'a Dim>) -> usize {
    dims.map(|dim| dim.factor()).fold(1, usize::saturating_mul)
}

pub(super) fn infer(g: &Graph, op: &Op) -> Result<(Type, Shape), Error> {
    let checked = result(g, op).and_then(|(ty, shape)| {
        let quantized = |id: &NodeId| g.state(*id).is_some_and(|(_, e)| e.is_quantized());
        let caches = match *op {
            Op::Attention(Attention { keys, values, .. }) => vec![keys, values],
            Op::Scatter([state, ..]) => vec![state],
            _ => Vec::new(),
        };
        let plain = op.inputs().iter().all(|id| !quantized(id) || caches.contains(id));
        require(plain, "quantized state is written by scatter and read by attention")?;
        let symbolic = shape.iter().skip(1).any(|dim| dim.fixed().is_none());
        require(!symbolic, "only the first axis can be symbolic")?;
        let len = fixed_len(shape.iter());
        require(len > 0, "an axis is empty")?;
        let addressed_by_row = matches!(op, Op::Constant(_)) && matches!(shape.len(), 2 | 3);
        require(u32::try_from(len).is_ok() || addressed_by_row, "there are too many elements")?;
        Ok((ty, shape))
    });
    checked.map_err(|rule| {
        let describe = |id: &NodeId| match &g[*id].op {
            Op::Constant(tensor) => format!("{tensor:?}"),
            _ => format!("{}{}", g[*id].ty, g[*id].shape),
        };
        let operands: Vec<String> = op.inputs().iter().map(describe).collect();
        Error { op: op.name(), operands: format!("({})", operands.join(", ")), rule }
    })
}

fn result(g: &Graph, op: &Op) -> Checked<(Type, Shape)> {
    use Dim::Fixed;
    let floats =
        |id: &NodeId| require(g[*id].ty == Type::F32, "it needs floats").map(|()| &g[*id].shape);
    let fixed = |shape: &Shape, axis: usize| {
        shape.get(axis).and_then(|dim| dim.fixed()).ok_or("the axis is missing or symbolic")
    };
    let ids = |id: &NodeId| match (g[*id].ty, &g[*id].shape[..]) {
        (Type::U32, &[len]) => Ok(len),
        _ => Err("ids are a vector of integers"),
    };
    Ok(match op {
        Op::State(_, element, shape) => {
            // Every backend's kernels rely on this, the one check of a cache's format.
            let unsupported =
                matches!(element, Element::Blocks(format) if ![&Q8_0, &Q4_0].contains(format));
            require(!unsupported, "a quantized cache is q8_0 or q4_0")?;
            require(*element != Element::Q8, "state cannot hold a matmul's activations")?;
            let width = fixed_len(shape.iter().skip(1));
            let whole = !element.is_quantized() || width.is_multiple_of(UNIT);
            require(whole, "a quantized row must be a multiple of 32 wide")?;
            (element.ty(), shape.clone())
        }
        Op::Constant(tensor) => (Type::F32, Shape::fixed(&tensor.shape)),
        Op::Scalar(value) => (value.ty(), Shape::default()),
        Op::Iota(len) => (Type::U32, Shape(vec![*len])),
        Op::Map(prim, args) => {
            let types: Vec<Type> = args.iter().map(|&id| g[id].ty).collect();
            let shape =
                args.iter().try_fold(Shape::default(), |all, &id| all.broadcast(&g[id].shape));
            (prim.result(&types).ok_or("the types do not suit")?, shape.ok_or("the shapes differ")?)
        }
        Op::Reshape(x, shape) => {
            let measure = |shape: &Shape| {
                (shape.first().and_then(|dim| dim.symbol()), fixed_len(shape.iter()))
            };
            require(measure(&g[*x].shape) == measure(shape), "the element counts differ")?;
            (g[*x].ty, shape.clone())
        }
        Op::Expand(x, shape) => {
            let reached = g[*x].shape.broadcast(shape).is_some_and(|both| both == *shape);
            require(reached, "only an axis of length one can stretch")?;
            (g[*x].ty, shape.clone())
        }
        Op::Permute(x, axes) => {
            let shape = &g[*x].shape;
            let complete = (0..shape.len()).all(|axis| axes.contains(&axis));
            require(complete && axes.len() == shape.len(), "each axis must be named once")?;
            (g[*x].ty, Shape(axes.iter().map(|&axis| shape[axis]).collect()))
        }
        Op::Slice(x, axis, range) => {
            require(range.end <= fixed(&g[*x].shape, *axis)?, "the range is out of bounds")?;
            (g[*x].ty, g[*x].shape.with(*axis, Fixed(range.len())))
        }
        Op::Concat([a, b], axis) => {
            let (a, b) = (&g[*a], &g[*b]);
            let len = Fixed(fixed(&a.shape, *axis)? + fixed(&b.shape, *axis)?);
            let shape = a.shape.with(*axis, len);
            require(a.ty == b.ty && shape == b.shape.with(*axis, len), "the other axes differ")?;
            (a.ty, shape)
        }
        Op::Reduce(_, x) => {
            let last = floats(x)?.len().saturating_sub(1);
            fixed(&g[*x].shape, last)?;
            (Type::F32, g[*x].shape.with(last, Fixed(1)))
        }
        Op::Gather([table, index]) => {
            require(!g[*table].shape.is_empty(), "the table needs an axis")?;
            let index = &g[*index];
            require(
                index.ty == Type::U32 && !index.shape.is_empty(),
                "ids are a list of integers",
            )?;
            (g[*table].ty, Shape([&index.shape[..], &g[*table].shape[1..]].concat()))
        }
        Op::TakeAlong([x, index]) => {
            let (x, index) = (&g[*x], &g[*index]);
            let (&[rows, _], &[same, _]) = (&x.shape[..], &index.shape[..]) else {
                return Err("it needs two matrices");
            };
            require(rows == same && index.ty == Type::U32, "each row needs a row of integers")?;
            (x.ty, index.shape.clone())
        }
        Op::IndexedLinear(linear) => (Type::F32, indexed_shape(g, linear)?),
        Op::Linear([x, weights]) => {
            let (&[rows, Fixed(k)], &[n @ Fixed(_), width]) =
                (&floats(x)?[..], &floats(weights)?[..])
            else {
                return Err("it needs two matrices");
            };
            require(width == Fixed(k), "the widths differ")?;
            require(k.is_multiple_of(UNIT), "the width must be a multiple of 32")?;
            (Type::F32, Shape(vec![rows, n]))
        }
        Op::MatMul([a, b]) => {
            let ([batch @ .., m, k], [other @ .., inner, n]) = (&floats(a)?[..], &floats(b)?[..])
            else {
                return Err("it needs two matrices");
            };
            require(k == inner && k.fixed().is_some(), "the inner lengths differ")?;
            let batch = Shape(batch.to_vec()).broadcast(other).ok_or("the leading axes differ")?;
            let shape = Shape([&batch[..], &[*m, *n]].concat());
            let terms = fixed_len(shape[1..].iter().chain([k]));
            require(u32::try_from(terms).is_ok(), "there are too many terms")?;
            (Type::F32, shape)
        }
        Op::Rope([x, table], _) => {
            let &[rows, _, Fixed(size)] = &floats(x)?[..] else { return Err("it needs heads") };
            let rotated = fixed(floats(table)?, 1)?;
            let suits = rotated <= size && g[*table].shape == Shape::new(rows, &[rotated]);
            require(suits && rotated.is_multiple_of(2), "each pair needs a cosine and a sine")?;
            (Type::F32, g[*x].shape.clone())
        }
        Op::Hadamard(x, size) => {
            let width = fixed(floats(x)?, g[*x].shape.len().saturating_sub(1))?;
            let suits = size.is_power_of_two() && *size <= MAX_HADAMARD;
            require(suits && width.is_multiple_of(*size), "its runs must be whole powers of two")?;
            (Type::F32, g[*x].shape.clone())
        }
        Op::Attention(attention) => {
            let rows = floats(&attention.queries)?.first().copied();
            let (sequences, positions) = (ids(&attention.sequences)?, ids(&attention.positions)?);
            require(rows == Some(sequences) && rows == Some(positions), "the row counts differ")?;
            let starts = attention.starts.as_ref().map(ids).transpose()?;
            require(starts.is_none_or(|starts| starts == positions), "each row needs a start")?;
            check_cache(g, attention)?;
            let sinks = attention.sinks.as_ref().map(floats).transpose()?;
            let heads = &g[attention.queries].shape[1..2];
            require(sinks.is_none_or(|sinks| sinks[..] == *heads), "each head needs a sink")?;
            (Type::F32, g[attention.queries].shape.clone())
        }
        Op::DeltaRule(rule) => {
            check_delta_rule(g, rule)?;
            (Type::F32, g[rule.values].shape.clone())
        }
        Op::ArgMax(x) => {
            let &[rows, _] = &floats(x)?[..] else { return Err("it needs a matrix") };
            (Type::U32, Shape(vec![rows]))
        }
        Op::Largest(x, count) => {
            let &[rows, Fixed(width)] = &floats(x)?[..] else { return Err("it needs a matrix") };
            require(*count <= width.min(MOST_LARGEST), "it finds up to 64 of a row's values")?;
            require(width <= LONGEST_RANKING, "a row holds up to 524288 values")?;
            (Type::F32, Shape::new(rows, &[*count]))
        }
        Op::Cutoff([x, weights, goals]) => {
            let &[rows, Fixed(_)] = &floats(x)?[..] else { return Err("it needs a matrix") };
            let has = |id: NodeId, shape: &Shape| g[id].ty == Type::U32 && g[id].shape == *shape;
            let column = Shape::new(rows, &[1]);
            require(has(*weights, &g[*x].shape), "each value needs an integer weight")?;
            require(has(*goals, &column), "each row needs an integer goal")?;
            (Type::F32, column)
        }
        Op::TopK(x, count) => {
            let &[rows, Fixed(width)] = &floats(x)?[..] else { return Err("it needs a matrix") };
            require(*count <= width.min(MAX_SLOTS), "it picks up to 32 of a row's columns")?;
            require(width <= MAX_EXPERTS, "a row holds up to 2048 values")?;
            (Type::U32, Shape::new(rows, &[*count]))
        }
        Op::Assign([state, value]) => stored(g, *state, *value, g[*state].shape.clone())?,
        Op::Scatter([state, index, value]) => {
            require(!g[*state].shape.is_empty(), "the state needs an axis")?;
            stored(g, *state, *value, g[*state].shape.with(0, ids(index)?))?
        }
    })
}

fn stored(g: &Graph, state: NodeId, value: NodeId, expected: Shape) -> Checked<(Type, Shape)> {
    require(g.state(state).is_some(), "only state can be written")?;
    require(g[value].ty == g[state].ty && g[value].shape == expected, "the value does not fit")?;
    Ok((g[state].ty, g[state].shape.clone()))
}

fn indexed_shape(g: &Graph, linear: &IndexedLinear) -> Checked<Shape> {
    use Dim::Fixed;
    let (x, weights, ids) = (&g[linear.x], &g[linear.weights], &g[linear.ids]);
    let (Type::F32, &[Fixed(experts), Fixed(n), Fixed(k)]) = (weights.ty, &weights.shape[..])
    else {
        return Err("the weights must be a stack of matrices");
    };
    let (Type::U32, &[rows, Fixed(slots)]) = (ids.ty, &ids.shape[..]) else {
        return Err("ids are a matrix of integers");
    };
    require(slots <= MAX_SLOTS, "a row chooses up to 32 matrices")?;
    require(experts <= MAX_EXPERTS, "a stack holds up to 2048 matrices")?;
    require(u32::try_from(experts * n).is_ok(), "there are too many elements")?;
    require(k.is_multiple_of(UNIT), "the width must be a multiple of 32")?;
    require(linear.columns.end <= n, "the range is out of bounds")?;
    let shared = !linear.summed && x.shape == Shape::new(rows, &[k]);
    let suits = shared || x.shape == Shape::new(rows, &[slots, k]);
    require(x.ty == Type::F32 && suits, "the input does not suit the weights and the ids")?;
    let inner = [slots, linear.columns.len()];
    Ok(Shape::new(rows, &inner[usize::from(linear.summed)..]))
}

fn check_cache(g: &Graph, attention: &Attention) -> Checked<()> {
    use Dim::Fixed;
    let &Attention { queries, keys, values, pages, .. } = attention;
    let (&[_, Fixed(heads), Fixed(size)], &[Fixed(cells), Fixed(kv_heads), key_size]) =
        (&g[queries].shape[..], &g[keys].shape[..])
    else {
        return Err("it needs heads");
    };
    let element = |id: NodeId| g.state(id).map(|(_, element)| element);
    let is_cache = |id: NodeId| matches!(element(id), Some(Element::F16 | Element::Blocks(_)));
    require(is_cache(keys) && is_cache(values), "keys and values must be f16 or quantized state")?;
    require(attention.window != Some(0), "the window is empty")?;
    require(g[keys].shape == g[values].shape && key_size == Fixed(size), "the head sizes differ")?;
    let is_head = size.is_multiple_of(HEAD_STEP) && size <= MAX_HEAD;
    require(is_head, "a head is a multiple of 16 wide, up to 576")?;
    require(heads.is_multiple_of(kv_heads), "KV heads must divide the query heads")?;
    let paged = element(pages) == Some(Element::U32) && g[pages].shape.len() == 2;
    require(paged && cells.is_multiple_of(PAGE), "the cache needs whole pages and a table of them")
}

fn check_delta_rule(g: &Graph, rule: &DeltaRule) -> Checked<()> {
    use Dim::Fixed;
    let (&[rows, Fixed(key_heads), Fixed(size)], &[_, Fixed(heads), _]) =
        (&g[rule.keys].shape[..], &g[rule.values].shape[..])
    else {
        return Err("it needs heads");
    };
    require(matches!(size, 32 | 64 | 128), "a head is 32, 64 or 128 wide")?;
    require(heads.is_multiple_of(key_heads), "key heads must divide the value heads")?;
    let is = |id: NodeId, ty: Type, shape: Shape| g[id].ty == ty && g[id].shape == shape;
    let has = |id: NodeId, inner: &[usize]| is(id, Type::F32, Shape::new(rows, inner));
    let keys = has(rule.queries, &[key_heads, size]) && has(rule.keys, &[key_heads, size]);
    require(keys && has(rule.values, &[heads, size]), "the head sizes differ")?;
    let gates = has(rule.decays, &[heads]) && has(rule.betas, &[heads]);
    require(gates, "each value head needs a decay and a beta")?;

    let holds = |id: NodeId, rank: usize, width: usize| {
        g.state(id).is_some_and(|(_, element)| element == Element::F32)
            && g[id].shape.len() == rank
            && g[id].shape.ends_with(&[Fixed(heads), Fixed(width)])
    };
    let log = rule.recurrence.log();
    let logs = log.is_none_or(|&log| holds(log, 4, log_width(size)));
    require(holds(rule.states, 3, size * size) && logs, "the state does not suit the heads")?;
    let len = if log.is_some() { rows } else { Fixed(1) };
    let is_word = |&&word: &&NodeId| is(word, Type::U32, Shape(vec![len]));
    require(rule.recurrence.words().iter().all(is_word), "the slots and counts must be integers")
}
