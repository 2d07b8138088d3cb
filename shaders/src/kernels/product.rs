//! Schedules for products.

use whipcrack_core::graph::Element;
use whipcrack_core::packing::UNIT;
use whipcrack_core::plan::{Product, Role, Segment, Store};

use super::{Job, THREADS};
use crate::source::{Source, skeleton};
use crate::weights::{self, Matrix};
use crate::{Binding, Grid, Launch, hooks, knob};

/// The most rows for which a matrix-vector workgroup reads its weights once.
const MOST_BATCH: usize = 8;

impl Job<'_> {
    pub(super) fn product(&self, product: &Product) -> Launch {
        match (self.plan.role, self.plan[product.input].element, self.target.matrix_side) {
            (Role::Prompt, Element::F16, Some(side)) => self.mmq_matrix(product, side),
            (Role::Prompt, Element::Q8, _) => self.mmq_dot(product),
            _ => self.mmvq(product),
        }
    }

    /// The columns of a workgroup fix the order of its sums, so they must not follow the batch.
    fn mmvq(&self, product: &Product) -> Launch {
        let threads = knob("THREADS", THREADS);
        let mut source = self.source(threads);
        let parts = Parts::of(product, &mut source);
        let quantizes =
            parts.epilogues.iter().any(|stores| hooks::quantizing(&source, stores).is_some());
        let fills_device =
            |&columns: &usize| parts.blocks(|_| columns) >= 3 * self.target.processors;
        let columns = if quantizes {
            UNIT
        } else {
            knob("COLUMNS", [32, 16].into_iter().find(fills_device).unwrap_or(8))
        };
        let operands =
            product.segments.iter().map(|segment| segment.operands.len()).max().unwrap_or(1);
        let batch = self.capacity().min(MOST_BATCH);
        let floats = self.plan[product.input].element == Element::F32;
        let depth = if floats || batch > 2 { 1 } else { (knob("DEPTH", 2) / operands).max(1) };
        let depth = depth.min(parts.units.div_ceil(threads / columns));
        source.constants(&[
            ("COLUMNS", columns),
            ("OPERANDS", operands),
            ("BATCH", batch),
            ("DEPTH", depth),
        ]);

        let piece = if floats { "vec4<f32>" } else { "vec4<u32>" };
        if let Some(prologue) = &product.prologue {
            let bytes = self.plan[product.input].element.size_of(prologue.width);
            source.alias("Input", format!("array<{piece}, {}>", bytes / 16));
            hooks::row_loop(&mut source, prologue, prologue.width, threads, true);
            source.include(skeleton!("prologue"));
        } else {
            source.bind("input", Binding::Buffer(product.input), piece);
            source.function("start_prologue()", "");
            source.function("finish_prologue()", "");
        }
        if floats {
            weights::floats(&mut source, &parts.matrices);
            source.include(skeleton!("input_floats"));
        } else {
            weights::codes(&mut source, &parts.matrices);
            source.include(skeleton!("input_rounded"));
        }
        hooks::segment_widths(&mut source, &parts.widths);
        hooks::column_epilogues(&mut source, &parts.epilogues, batch);
        source.include(skeleton!("mmvq"));
        parts.launch(source, "mmvq", |_| columns, batch)
    }

    fn mmq_matrix(&self, product: &Product, side: usize) -> Launch {
        let tile = match knob("MMQ", 0) {
            n if n > 0 && self.capacity() > 64 => {
                Tile { down: n / 10000, across: n / 100 % 100, subgroups: [n / 10 % 10, n % 10] }
            }
            _ => self.matrix_tile(product, side),
        };
        let (tokens, lines) = (tile.down * side, tile.across * side);
        let mut source = self.source(tile.subgroups[0] * tile.subgroups[1] * self.target.subgroup);
        let parts = Parts::of(product, &mut source);
        let staging = tile.subgroups[0] * tile.subgroups[1] * side * side * 4;
        let fits = |depth: usize| {
            (tokens + lines) * (depth * UNIT + 8) * 2 + staging <= self.target.shared_bytes
        };
        let depth = if parts.units.is_multiple_of(2) && fits(2) { knob("MMQDEPTH", 2) } else { 1 };
        source.matrices(side);
        source.constants(&[
            ("TOKENS", tokens),
            ("LINES", lines),
            ("ACROSS", tile.subgroups[1]),
            ("DEPTH", depth),
            ("BUFFERS", if self.capacity() > 64 { knob("BUFFERS", 1) } else { 1 }),
        ]);
        source.bind("input", Binding::Buffer(product.input), "vec4<u32>");
        weights::halves(&mut source, &parts.matrices);
        hooks::quad_epilogues(&mut source, &parts.epilogues, &parts.widths);
        source.include(skeleton!("mmq_lines"));
        source.include(skeleton!("mmq_matrix"));
        parts.launch(source, "mmq", |segment| lines / segment.operands.len(), tokens)
    }

    /// The largest tile that the batch fills and that still gives every processor some work.
    fn matrix_tile(&self, product: &Product, side: usize) -> Tile {
        let [large, tall, square, flat] =
            [(8, 8, [2, 2]), (8, 4, [2, 2]), (4, 4, [2, 2]), (1, 4, [1, 4])]
                .map(|(down, across, subgroups)| Tile { down, across, subgroups });
        let lines: usize =
            product.segments.iter().map(|segment| segment.width * segment.operands.len()).sum();
        let filled = |tile: &Tile| 2 * self.capacity() > tile.down * side;
        let groups = |tile: &Tile| {
            self.capacity().div_ceil(tile.down * side) * lines.div_ceil(tile.across * side)
        };
        let busy = |tile: &Tile| filled(tile) && 4 * groups(tile) >= 5 * self.target.processors;
        [large, tall].into_iter().find(busy).unwrap_or(if filled(&square) { square } else { flat })
    }

    fn mmq_dot(&self, product: &Product) -> Launch {
        let (lines, tokens) = (64, self.capacity().next_power_of_two().clamp(16, 64));
        let mut source = self.source(THREADS);
        let parts = Parts::of(product, &mut source);
        source.constants(&[("TOKENS", tokens), ("LINES", lines), ("DEPTH", THREADS / lines)]);
        source.bind("input", Binding::Buffer(product.input), "vec4<u32>");
        weights::codes(&mut source, &parts.matrices);
        hooks::segment_widths(&mut source, &parts.widths);
        hooks::epilogues(&mut source, &parts.epilogues, 1);
        source.include(skeleton!("mmq_lines"));
        source.include(skeleton!("mmq_dot"));
        parts.launch(source, "mmq-dot", |segment| lines / segment.operands.len(), tokens)
    }
}

/// A workgroup's share of a product, in matrices, and how its subgroups are arranged over it.
#[derive(Clone, Copy)]
struct Tile {
    down: usize,
    across: usize,
    subgroups: [usize; 2],
}

/// A product, taken apart for the hooks.
struct Parts<'a> {
    segments: &'a [Segment],
    units: usize,
    matrices: Vec<Matrix>,
    epilogues: Vec<&'a [Store]>,
    widths: Vec<usize>,
}

impl<'a> Parts<'a> {
    fn of(product: &'a Product, source: &mut Source) -> Self {
        let (segments, units) = (&product.segments[..], source.plan[product.input].width / UNIT);
        source.constants(&[("UNITS", units)]);
        source.table(
            "segment_operands",
            "u32",
            segments.iter().map(|s| s.operands.len()).enumerate(),
        );
        let matrices = segments.iter().enumerate().flat_map(|(n, segment)| {
            let numbered = (2 * n..).zip(&segment.operands);
            numbered.map(|(number, operand)| Matrix {
                number,
                buffer: operand.weights,
                row: operand.row.clone(),
            })
        });
        Self {
            segments,
            units,
            matrices: matrices.collect(),
            epilogues: segments.iter().map(|segment| &segment.stores[..]).collect(),
            widths: segments.iter().map(|segment| segment.width).collect(),
        }
    }

    fn blocks(&self, columns: impl Fn(&Segment) -> usize) -> usize {
        self.segments.iter().map(|segment| segment.width.div_ceil(columns(segment))).sum()
    }

    /// Deals the workgroups out to the segments, each of which gets its own copy of `run`.
    fn launch(
        &self,
        mut source: Source,
        name: &'static str,
        columns: impl Fn(&Segment) -> usize,
        rows: usize,
    ) -> Launch {
        let (mut body, mut start) = (String::new(), 0);
        for (n, segment) in self.segments.iter().enumerate() {
            let end = start + segment.width.div_ceil(columns(segment));
            body += &format!(
                "if group_id.x < {end}u {{ run({n}u, group_id.x - {start}u); return; }}\n"
            );
            start = end;
        }
        source.function("kernel()", &body);
        source.launch(name, Grid::by_rows(start, rows))
    }
}
