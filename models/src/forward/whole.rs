//! Attention within one run, for networks that remember nothing from one run to the next.

use whipcrack_core::graph::{Attention, Dim, Element, Op, Operand, PAGE, Shape, Value};

/// Attention takes heads whose size is a multiple of this.
const HEAD_STEP: usize = 16;

/// The keys that each row sees. A bound is one for all rows, or one for each.
#[derive(Clone, Copy)]
pub struct Visible<'g> {
    /// The first, if not that of row zero.
    pub first: Option<Value<'g>>,
    /// The last.
    pub last: Value<'g>,
    /// The most keys that a run has.
    pub capacity: usize,
}

impl<'g> Visible<'g> {
    /// Of `[rows, heads, size]`. The keys and values pass through a cache whose names begin with
    /// `cache`, which layers may reuse.
    pub fn attend(
        self,
        cache: &str,
        [queries, keys, values]: [Value<'g>; 3],
        scale: f32,
    ) -> Value<'g> {
        let (g, pages) = (queries.builder, self.capacity.div_ceil(PAGE));
        let table = g.state(format!("{cache}pages"), Element::U32, Shape::fixed(&[1, pages]));
        let table = table.assign(g.iota(Dim::Fixed(pages)).reshape(table.shape()));
        let store = |side: &str, heads: Value<'g>| {
            let heads = heads.padded(HEAD_STEP);
            let cells = heads.shape().with(0, Dim::Fixed(pages * PAGE));
            g.state(format!("{cache}{side}"), Element::F16, cells)
                .scatter(g.iota(heads.rows()), heads)
                .id
        };
        let each = |value: Value<'g>| value.expand(Shape::new(queries.rows(), &[])).id;
        let attention = Attention {
            queries: queries.padded(HEAD_STEP).id,
            keys: store("keys", keys),
            values: store("values", values),
            pages: table.id,
            sequences: each(0_u32.value(g)),
            positions: each(self.last),
            starts: self.first.map(each),
            scale,
            cap: None,
            window: None,
            sinks: None,
        };
        g.push(Op::Attention(attention)).slice(2, 0..queries.width())
    }
}
