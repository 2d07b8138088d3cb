//! The KV cache as a graph sees it: a pool of pages for the layers that see every position, and
//! another for those that see a sliding window.

use whipcrack_core::expr::Prim;
use whipcrack_core::graph::{Attention, Builder, Dim, Element, Op, PAGE, Shape, Value};
use whipcrack_core::plan::Role;

use super::hadamard::{Side, rotated};
use super::{Layout, PageLayout, Rows, Sight, state};

/// A pool of pages, for the rows of a batch.
#[derive(Clone, Copy)]
pub struct Paging<'g> {
    g: &'g Builder,
    layout: &'g PageLayout,
    rows: Rows<'g>,
    table: Value<'g>,
    /// The first position of its sequence that each row sees, if a window does not tell.
    starts: Option<Value<'g>>,
    /// The last.
    lasts: Value<'g>,
    /// The most positions that a row sees.
    window: Option<usize>,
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
    pub(super) fn new(
        session: &Layout,
        layout: &'g PageLayout,
        rows: Rows<'g>,
        role: Role,
    ) -> Self {
        let (g, sequences, entries) = (rows.tokens.builder, session.sequences, session.paged.pages);
        let table = g.state(layout.table, Element::U32, Shape::fixed(&[sequences, entries]));
        let starts = session.packs_texts.then(|| rows.input(state::STARTS));
        let places = starts.map_or(rows.positions, |starts| starts + rows.positions);
        let page = table
            .reshape(Shape::fixed(&[sequences * entries]))
            .gather(rows.sequences * entries + places / PAGE);
        let cells = page * PAGE + places % PAGE;
        let rope = match session.sight.and_then(|sight| sight.sections) {
            Some(sections) => {
                rows.sectioned_rope(g.constant(&layout.rope), sections, (role, sequences))
            }
            None => g.constant(&layout.rope).gather(rows.positions),
        };
        let paging = Self {
            g,
            layout,
            rows,
            table,
            starts,
            lasts: places,
            window: layout.window,
            cells,
            rope,
        };
        session.sight.filter(|_| role == Role::Prompt).map_or(paging, |sight| paging.seeing(sight))
    }

    /// Lets an image's rows see to its end, if they do in these layers. A window still starts where
    /// the row's own would.
    fn seeing(mut self, sight: Sight) -> Self {
        let positions = self.rows.positions;
        match self.window {
            None if sight.is_whole_in_global => {}
            Some(window) if sight.is_whole_in_windowed => {
                self.starts = Some((positions + 1_u32).zip(Prim::Max, window) - window);
                self.window = Some(window + sight.most_tokens);
            }
            _ => return self,
        }
        Self { lasts: positions.zip(Prim::Max, self.rows.input(state::IMAGE_ENDS)), ..self }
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
        self.attend_within(self.paging.window, queries, scale)
    }

    /// The same over all of each row's text, as an encoder has it.
    pub(crate) fn attend_bidirectional(mut self, queries: Value<'g>, scale: f32) -> Value<'g> {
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
