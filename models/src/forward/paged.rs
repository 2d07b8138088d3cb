//! The KV cache as a graph sees it: a pool of pages for the layers that see every position, and
//! another for those that see a sliding window.

use whipcrack_core::graph::{Attention, Builder, Dim, Element, Op, PAGE, Shape, Value};

use super::hadamard::{Side, rotated};
use super::{Layout, PageLayout, Rows, state};

/// A pool of pages, for the rows of a batch.
#[derive(Clone, Copy)]
pub struct Paging<'g> {
    g: &'g Builder,
    layout: &'g PageLayout,
    rows: Rows<'g>,
    table: Value<'g>,
    /// Where each row's text starts in its sequence, if that holds several.
    starts: Option<Value<'g>>,
    /// The last position of its sequence that each row sees.
    lasts: Value<'g>,
    /// Where each row's keys and values go.
    cells: Value<'g>,
    /// Each row's entry of the RoPE table.
    pub rope: Value<'g>,
}

/// A layer's keys and values, the batch's own included.
#[derive(Clone, Copy)]
pub struct Cache<'g> {
    /// Where they lie.
    pub paging: Paging<'g>,
    /// What [`Paging::store`] made of the keys.
    pub keys: Value<'g>,
    /// The same for the values.
    pub values: Value<'g>,
    /// `[heads]`: attention sinks, which every query sees beside them.
    pub sinks: Option<Value<'g>>,
    /// The soft cap of the scores.
    pub cap: Option<f32>,
}

impl<'g> Paging<'g> {
    /// Every table has an entry for each page of the context, whatever the size of its pool.
    pub(super) fn new(session: &Layout, layout: &'g PageLayout, rows: Rows<'g>) -> Self {
        let (g, sequences, entries) = (rows.tokens.builder, session.sequences, session.paged.pages);
        let table = g.state(layout.table, Element::U32, Shape::fixed(&[sequences, entries]));
        let starts = session.packs_texts.then(|| rows.input(state::STARTS));
        let places = starts.map_or(rows.positions, |starts| starts + rows.positions);
        let page = table
            .reshape(Shape::fixed(&[sequences * entries]))
            .gather(rows.sequences * entries + places / PAGE);
        let cells = page * PAGE + places % PAGE;
        let rope = g.constant(&layout.rope).gather(rows.positions);
        Self { g, layout, rows, table, starts, lasts: places, cells, rope }
    }

    /// Adds the batch's `[tokens, heads, size]` to the cache of this name.
    pub fn store(
        self,
        name: String,
        side: Side,
        element: Element,
        heads: usize,
        new: Value<'g>,
    ) -> Value<'g> {
        let shape = Shape::new(Dim::Fixed(self.layout.pages * PAGE), &[heads, new.width()]);
        self.g.state(name, element, shape).scatter(self.cells, rotated(new, side, Some(element)))
    }
}

impl<'g> Cache<'g> {
    /// `softmax(scale * q k^T) v` for each head, over the positions that the cache's layer sees.
    pub fn attend(self, queries: Value<'g>, scale: f32) -> Value<'g> {
        self.attend_within(self.paging.layout.window, queries, scale)
    }

    /// The same over all of each row's text, as an encoder has it.
    pub fn attend_both_ways(mut self, queries: Value<'g>, scale: f32) -> Value<'g> {
        self.paging.lasts = self.paging.rows.input(state::ENDS);
        self.attend(queries, scale)
    }

    /// The same over a window, whose positions the cache must hold.
    pub fn attend_within(self, window: Option<usize>, queries: Value<'g>, scale: f32) -> Value<'g> {
        let Paging { g, rows, table, starts, lasts, .. } = self.paging;
        let attention = Attention {
            queries: rotated(queries, Side::Keys, self.keys.element()).id,
            keys: self.keys.id,
            values: self.values.id,
            pages: table.id,
            sequences: rows.sequences.id,
            positions: lasts.id,
            starts: starts.map(|starts| starts.id),
            scale,
            cap: self.cap,
            window,
            sinks: self.sinks.map(|sinks| sinks.id),
        };
        let side = if self.values.id == self.keys.id { Side::Keys } else { Side::Values };
        rotated(g.push(Op::Attention(attention)), side, self.values.element())
    }
}
