//! Schedules for products.

use whipcrack_core::graph::Element;
use whipcrack_core::packing::UNIT;
use whipcrack_core::plan::{Product, Role, Segment, Store};

use super::{Job, THREADS, largest_part};
use crate::source::{Source, skeleton};
use crate::weights::{self, Matrix};
use crate::{Binding, Grid, Launch, hooks};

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
        let mut stores = product.segments.iter().flat_map(|segment| &segment.stores);
        let quantizes = stores.any(|store| self.plan[store.buffer].element.is_quantized());
        let fills_device = |&columns: &usize| {
            let groups = product.segments.iter().map(|segment| segment.width.div_ceil(columns));
            groups.sum::<usize>() >= 3 * self.target.processors
        };
        let columns = [32, 16].into_iter().find(fills_device).unwrap_or(8);
        let columns = if quantizes { UNIT } else { columns };
        let long = self.plan[product.input].width / UNIT * columns >= 4 * THREADS;
        let threads = if long && !fills_device(&columns) { self.wide() } else { THREADS };
        let mut source = self.source(threads);
        let parts = Parts::of(product, &mut source);
        let operands =
            product.segments.iter().map(|segment| segment.operands.len()).max().unwrap_or(1);
        let batch = self.capacity().min(MOST_BATCH);
        let floats = self.plan[product.input].element == Element::F32;
        let in_flight = self.step.choose(if batch > 2 { &[1, 2, 4] } else { &[2, 4, 1, 8] });
        let depth = if floats { 1 } else { (in_flight / operands).max(1) };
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
        let tile = self.step.choose(&self.matrix_tiles(product, side));
        let (tokens, lines) = (tile.down * side, tile.across * side);
        let mut source = self.source(tile.subgroups[0] * tile.subgroups[1] * self.target.subgroup);
        let parts = Parts::of(product, &mut source);
        let staging = tile.subgroups[0] * tile.subgroups[1] * side * side * 4;
        let room = ((self.target.shared_bytes - staging) / (2 * (tokens + lines)) - 8) / UNIT;
        let depth = largest_part(parts.units, 1, tile.depth.min(room));
        source.matrices(side);
        source.constants(&[
            ("TOKENS", tokens),
            ("LINES", lines),
            ("ACROSS", tile.subgroups[1]),
            ("DEPTH", depth),
        ]);
        source.bind("input", Binding::Buffer(product.input), "vec4<u32>");
        weights::halves(&mut source, &parts.matrices);
        hooks::quad_epilogues(&mut source, &parts.epilogues, &parts.widths);
        source.include(skeleton!("mmq_lines"));
        source.include(skeleton!("mmq_matrix"));
        parts.launch(source, "mmq", |segment| lines / segment.operands.len(), tokens)
    }

    /// The tiles that the batch fills. The first is the largest that keeps the device busy.
    fn matrix_tiles(&self, product: &Product, side: usize) -> Vec<Tile> {
        let lines: usize =
            product.segments.iter().map(|segment| segment.width * segment.operands.len()).sum();
        let filled = |tile: &Tile| tile.down == 1 || 2 * self.capacity() > tile.down * side;
        let fits = |tile: &Tile| {
            tile.subgroups[0] * tile.subgroups[1] * self.target.subgroup <= self.target.threads
        };
        let busy = |tile: &Tile| {
            let groups =
                self.capacity().div_ceil(tile.down * side) * lines.div_ceil(tile.across * side);
            4 * groups >= tile.quarters * self.target.processors
        };
        let mut tiles: Vec<Tile> = TILES.into_iter().filter(filled).filter(fits).collect();
        let guess = tiles.iter().position(busy).unwrap_or(0);
        tiles[..=guess].rotate_right(1);
        tiles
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
    /// The most units that it takes at a time.
    depth: usize,
    /// The workgroups that make it worthwhile, in quarters of the device's processors.
    quarters: usize,
}

/// Workgroups that share a processor hide each other's waits, and must be small in shared memory.
/// One that has a processor to itself needs more subgroups and longer turns.
const TILES: [Tile; 7] = [
    Tile { down: 8, across: 8, subgroups: [2, 2], depth: 1, quarters: 5 },
    Tile { down: 8, across: 8, subgroups: [4, 2], depth: 2, quarters: 3 },
    Tile { down: 8, across: 4, subgroups: [2, 2], depth: 2, quarters: 4 },
    Tile { down: 4, across: 4, subgroups: [2, 2], depth: 2, quarters: 0 },
    Tile { down: 1, across: 4, subgroups: [1, 4], depth: 2, quarters: 8 },
    Tile { down: 1, across: 4, subgroups: [1, 4], depth: 4, quarters: 0 },
    Tile { down: 1, across: 2, subgroups: [1, 2], depth: 4, quarters: 0 },
];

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
