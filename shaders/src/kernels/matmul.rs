//! Matvecs (`mmvq`) and matmuls (`mmq_*`).

use whipcrack_core::formats::Format;
use whipcrack_core::graph::Element;
use whipcrack_core::packing::{Decoder, UNIT};
use whipcrack_core::plan::{Matmul, Role, Routing, Store};
use whipcrack_lowering::{
    MAX_MATVEC_ROWS, Matrix, THREADS, has_sub_blocks, results_per_row, routing_constants,
    segment_workgroups,
};

use super::Job;
use super::tiles::{Footprint, Tile};
use crate::source::{Source, skeleton};
use crate::{Binding, Launch, Matrices, MatrixTypes, Shape, hooks, weights};

/// With few rows, reading a weight costs about as much as this many multiply-adds.
const WEIGHT_READ_COST: usize = 4;
/// The bytes of the vectors in which kernels load activations.
const VECTOR_BYTES: usize = 16;
/// Without matrices: the rows of weights in a tile, and the fewest rows of activations.
const TILE_N: usize = 64;
const MIN_TILE_M: usize = 16;
/// The most rows of activations in a tile of `mmq_dot`, and in one of `mmq_f32`.
const DOT_TILE_M: usize = 64;
const F32_TILE_M: usize = 128;

impl Job<'_> {
    pub(super) fn matmul(&self, matmul: &Matmul) -> Vec<Launch> {
        let (input, matrices) = (&self.plan[matmul.input], self.target.matrices);
        let mut launches = match (self.step.role, input.element, matrices) {
            (Role::Prompt, Element::F16, Some(matrices)) => self.mmq_f16(matmul, matrices),
            (Role::Prompt, Element::Q8, Some(matrices @ Matrices { int8: Some(shape), .. })) => {
                self.mmq_int8(matmul, matrices, shape)
            }
            (Role::Prompt, Element::Q8, _) => self.mmq_dot(matmul),
            (Role::Prompt, ..) => self.mmq_f32(matmul),
            (Role::Decode, ..) => vec![self.mmvq(matmul)],
        };
        let is_few = self.lowering.rows_per_matrix(matmul) <= MAX_MATVEC_ROWS;
        let products =
            results_per_row(matmul) * weight_rows(matmul) * self.lowering.units(matmul) * UNIT;
        let last = launches.last_mut().expect("a matmul has a launch");
        last.work = products * if is_few { WEIGHT_READ_COST } else { 1 };
        launches
    }

    fn mmvq(&self, matmul: &Matmul) -> Launch {
        let tiling = self.matvec_tiling(matmul);
        let matvec = &tiling.matvec;
        let mut source = self.source(tiling.threads);
        let segments = self.segments(matmul, &mut source);
        tiling.declare(&mut source);

        let vector = if matvec.f32_input { "vec4<f32>" } else { "vec4<u32>" };
        source.alias("InputVector", vector);
        if let Some(prologue) = &matmul.prologue {
            let bytes = self.plan[matmul.input].element.size_of(prologue.width);
            source.alias("Input", format!("array<{vector}, {}>", bytes / VECTOR_BYTES));
            // It must sum as it does in a batch, where it is a step of its own.
            let mut order = self.lowering.row_loop(prologue).order;
            if prologue.reductions.is_empty() {
                order.partials = tiling.threads;
            }
            hooks::row_loop(&mut source, prologue, prologue.width, order, true);
            source.include(skeleton!("prologue"));
        } else {
            source.bind("input", Binding::Buffer(matmul.input), vector);
            source.function("start_prologue()", "");
            source.function("finish_prologue()", "");
        }
        if matvec.f32_input {
            weights::as_f32(&mut source, &segments.matrices);
            source.include(skeleton!("input_f32"));
        } else {
            weights::as_int8(&mut source, &segments.matrices);
            source.include(skeleton!("input_q8"));
        }
        hooks::segment_widths(&mut source, &segments.widths);
        hooks::column_epilogues(&mut source, &segments.epilogues);
        source.include(skeleton!("mmvq"));
        if let Some(routing) = &matmul.routing {
            declare_routing(&mut source, matmul, routing);
            source.include(skeleton!("mmvq_routed"));
        } else {
            source.include(skeleton!("mmvq_dense"));
            dispatch_segments(&mut source, "kernel()", &matvec.workgroups);
        }
        source.launch(if matvec.f32_input { "mmvq-f32" } else { "mmvq" }, matvec.grid())
    }

    fn mmq_f16(&self, matmul: &Matmul, matrices: Matrices) -> Vec<Launch> {
        let unit = Element::F16.size_of(UNIT);
        let footprint = Footprint {
            input_unit: unit,
            weight_unit: unit,
            fragments: matrices.fragments,
            may_pair: true,
        };
        self.on_matrices(matmul, matrices, footprint, "mmq-f16", |source, segments| {
            source.fragments(matrices);
            let row = matmul.gathered_row.clone().unwrap_or(0_u32.into());
            hooks::value(source, "gathered_row(row: u32, col: u32) -> u32", &row);
            weights::as_f16(source, &segments.matrices);
            source.include(skeleton!("mmq_f16"));
        })
    }

    fn mmq_int8(&self, matmul: &Matmul, matrices: Matrices, shape: Shape) -> Vec<Launch> {
        let sub_blocks = self.formats(matmul).any(|format| has_sub_blocks(&Decoder::of(format)));
        // An instruction that spans a whole unit takes one sub-block at a time, padded with zeros.
        let code_bytes = if sub_blocks && shape.k == UNIT { UNIT + UNIT / 2 } else { UNIT };
        let footprint = Footprint {
            input_unit: Element::Q8.size_of(UNIT),
            // The codes, then two scales and two minimums.
            weight_unit: code_bytes + size_of::<[f32; 4]>(),
            // Scales take as many registers as the accumulators.
            fragments: matrices.fragments / 2,
            may_pair: false,
        };
        self.on_matrices(matmul, matrices, footprint, "mmq-int8", |source, segments| {
            source.sums(matrices.side, MatrixTypes { shape, is_int8: true });
            source.include(skeleton!("elements"));
            source.constants(&[("WEIGHT_UNIT", code_bytes / size_of::<[u32; 2]>())]);
            weights::as_int8(source, &segments.matrices);
            source.include(skeleton!("mmq_codes"));
            source.include(skeleton!("mmq_int8"));
        })
    }

    /// What the matmuls on cooperative matrices share. `main_loop` adds the rest.
    fn on_matrices(
        &self,
        matmul: &Matmul,
        matrices: Matrices,
        footprint: Footprint,
        name: &'static str,
        main_loop: impl FnOnce(&mut Source, &Segments),
    ) -> Vec<Launch> {
        let (side, lanes) = (matrices.side, self.target.subgroups.matrices);
        let tiles = self.tiles_for(matmul, side, footprint);
        let tile: Tile = self.step.choose(&tiles);
        let (tile_m, tile_n) = (tile.fragments_m * side, tile.fragments_n * side);
        let mut source = self.source_with(tile.subgroups() * lanes, lanes);
        source.pin(self.step.kernel.operands());
        let segments = self.segments(matmul, &mut source);
        source.constants(&[
            ("TILE_M", tile_m),
            ("TILE_N", tile_n),
            ("SUBGROUPS_N", tile.subgroups_n),
            ("DEPTH", tile.depth),
        ]);
        // A unit of floats takes too many registers to be fetched in vain.
        let is_quantized = |format: &Format| format.quantized().is_some();
        source.constant("FETCH_BOTH", "bool", self.formats(matmul).all(is_quantized));
        source.bind("input", Binding::Buffer(matmul.input), "vec4<u32>");
        main_loop(&mut source, &segments);
        hooks::quad_epilogues(&mut source, &segments.epilogues, &segments.widths);
        source.include(skeleton!("mmq_weight_rows"));
        source.include(skeleton!("mmq_sums"));
        self.launch_tiles(source, name, matmul, tile_m, tile_n)
    }

    fn mmq_dot(&self, matmul: &Matmul) -> Vec<Launch> {
        self.on_threads(matmul, DOT_TILE_M, "mmq-dot", |source, segments| {
            // Each thread brings in one unit of weights.
            source.constants(&[("DEPTH", THREADS / TILE_N)]);
            source.bind("input", Binding::Buffer(matmul.input), "vec4<u32>");
            weights::as_int8(source, &segments.matrices);
            source.include(skeleton!("mmq_codes"));
            source.include(skeleton!("mmq_dot"));
        })
    }

    /// Float weights are often narrow, as a router's are, so the tile shrinks to keep the device busy.
    fn mmq_f32(&self, matmul: &Matmul) -> Vec<Launch> {
        let columns = weight_rows(matmul).div_ceil(TILE_N);
        let is_idle = |m| self.lowering.row_tiles(matmul, m) * columns < self.target.processors;
        let mut tile_m = F32_TILE_M;
        while tile_m > MIN_TILE_M && is_idle(tile_m) {
            tile_m /= 2;
        }
        self.on_threads(matmul, tile_m, "mmq-f32", |source, segments| {
            source.bind("input", Binding::Buffer(matmul.input), "vec4<f32>");
            weights::as_f32(source, &segments.matrices);
            source.include(skeleton!("mmq_f32"));
        })
    }

    /// What the matmuls without cooperative matrices share. `main_loop` adds the rest.
    fn on_threads(
        &self,
        matmul: &Matmul,
        max_tile_m: usize,
        name: &'static str,
        main_loop: impl FnOnce(&mut Source, &Segments),
    ) -> Vec<Launch> {
        let rows = self.lowering.rows_per_matrix(matmul);
        let tile_m = rows.next_power_of_two().clamp(MIN_TILE_M, max_tile_m);
        let mut source = self.source_with(THREADS, self.target.subgroups.tiles);
        let segments = self.segments(matmul, &mut source);
        source.constants(&[("TILE_M", tile_m), ("TILE_N", TILE_N)]);
        main_loop(&mut source, &segments);
        hooks::segment_widths(&mut source, &segments.widths);
        hooks::epilogues(&mut source, &segments.epilogues, 1);
        source.include(skeleton!("mmq_weight_rows"));
        source.include(skeleton!("mmq_threads"));
        self.launch_tiles(source, name, matmul, tile_m, TILE_N)
    }

    /// A segment's operands share a tile's `tile_n` rows of weights.
    fn launch_tiles(
        &self,
        mut source: Source,
        name: &'static str,
        matmul: &Matmul,
        tile_m: usize,
        tile_n: usize,
    ) -> Vec<Launch> {
        let workgroups = segment_workgroups(matmul, |segment| tile_n / segment.operands.len());
        let grid = self.lowering.tile_grid(matmul, workgroups.iter().sum(), tile_m);
        let Some((routing, tiles)) =
            matmul.routing.as_ref().zip(self.lowering.expert_tiles(matmul, tile_m))
        else {
            source.include(skeleton!("mmq_dense"));
            source.constants(&[("COLUMN_BLOCKS", grid.x)]);
            dispatch_segments(&mut source, "run_segment()", &workgroups);
            return vec![source.launch(name, grid)];
        };
        let mut grouping = self.source(THREADS);
        grouping.constants(&[("TILE_M", tile_m)]);
        let launches = [
            (grouping, skeleton!("group_pairs"), "group-pairs", tiles.grid),
            (source, skeleton!("mmq_routed"), name, grid),
        ];
        let launches = launches.map(|(mut source, skeleton, name, grid)| {
            declare_routing(&mut source, matmul, routing);
            source.constants(&[("RECORD", tiles.record_words)]);
            source.bind("workspace", Binding::Workspace, "u32");
            source.include(skeleton);
            Launch { workspace: tiles.workspace_bytes, ..source.launch(name, grid) }
        });
        launches.into()
    }

    /// The format of each operand's weights.
    pub(super) fn formats(&self, matmul: &Matmul) -> impl Iterator<Item = &'static Format> {
        let operands = matmul.segments.iter().flat_map(|segment| &segment.operands);
        operands.map(|operand| self.plan[operand.weights].packing().format)
    }

    /// Declares a matmul's sizes, and takes it apart for the hooks.
    fn segments<'a>(&self, matmul: &'a Matmul, source: &mut Source) -> Segments<'a> {
        let segments = || matmul.segments.iter();
        source.constants(&self.lowering.tile_constants(matmul));
        source.table("segment_operands", "u32", segments().map(|s| s.operands.len()).enumerate());
        Segments {
            matrices: Matrix::of_matmul(matmul),
            epilogues: segments().map(|segment| &segment.stores[..]).collect(),
            widths: segments().map(|segment| segment.width).collect(),
        }
    }
}

struct Segments<'a> {
    matrices: Vec<Matrix>,
    epilogues: Vec<&'a [Store]>,
    widths: Vec<usize>,
}

/// The rows of weights that a matmul reads: its N.
pub(super) fn weight_rows(matmul: &Matmul) -> usize {
    matmul.segments.iter().map(|segment| segment.width * segment.operands.len()).sum()
}

fn declare_routing(source: &mut Source, matmul: &Matmul, routing: &Routing) {
    source.constants(&routing_constants(matmul));
    hooks::value(source, "expert_of(row: u32) -> u32", &routing.expert);
}

/// Adds a function in which each segment's workgroups call their own copy of `run`.
fn dispatch_segments(source: &mut Source, signature: &str, workgroups: &[usize]) {
    let (mut body, mut start) = (String::new(), 0);
    for (n, count) in workgroups.iter().enumerate() {
        let end = start + count;
        body +=
            &format!("if group_id.x < {end}u {{ run({n}u, group_id.x - {start}u); return; }}\n");
        start = end;
    }
    source.function(signature, &body);
}
