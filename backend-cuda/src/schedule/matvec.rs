//! Schedules for a decode step's matmuls: `mmvq` for one row, and on tensor cores `multistage` for
//! a few and `batch` for more.

use whipcrack_core::graph::Element;
use whipcrack_core::packing::{Stream, UNIT};
use whipcrack_core::plan::{Matmul, Operand};
use whipcrack_lowering::{
    Device, Grid, Lowering, Matvec, routing_constants, segment_workgroups, unsplit_workgroups,
};

use super::{Job, Schedule, WARP, epilogue_run, reduction_bytes};

/// The most tiles that a block takes. With more waves than this, the last hardly counts.
const MAX_ROUNDS: usize = 5;
/// The threads that a multiprocessor has registers for: in `mmvq` without a prologue and with one,
/// and in `multistage`.
const MMVQ_THREADS: usize = 1024;
const PROLOGUE_THREADS: usize = 512;
const MULTISTAGE_THREADS: usize = 768;
/// The stages in a ring of `multistage`. It needs two.
const STAGES: usize = 3;
/// A word of each bank. Copies into a stage that starts elsewhere have bank conflicts.
const BANK_ROW_BYTES: usize = 128;
/// The shared memory that the driver takes for each block after the first.
const RESERVED_BYTES: usize = 1024;
/// The columns that a block of `batch` computes: one for each lane to decode.
const BATCH_COLUMNS: usize = WARP;
/// An MMA's N dimension. A block of `batch` has this many rows, or twice as many.
const MMA_N: usize = 8;
/// The prefetched units that a multiprocessor has registers for in `batch`: 512 threads with two
/// each, or 256 with four.
const UNITS_IN_REGISTERS: usize = 1024;

/// A skeleton, and the units that each of its threads keeps in flight.
#[derive(Clone, Copy)]
enum Candidate {
    Mmvq(usize),
    Multistage,
    Batch(usize),
}

impl Job<'_> {
    /// All skeletons keep the matvec's order, so the choice between them changes no bit.
    pub(super) fn matvec(&self, matmul: &Matmul) -> (Schedule, Grid) {
        use Candidate::{Batch, Mmvq, Multistage};
        let matvec = self.matvec_geometry(matmul);
        let can_batch = !matvec.f32_input && matmul.prologue.is_none() && matmul.routing.is_none();
        let can_stage = can_batch && self.arch.copies_asynchronously();
        let batch_blocks = segment_workgroups(matmul, |_| BATCH_COLUMNS);
        let is_crowded = batch_blocks.iter().sum::<usize>() > 2 * self.arch.processors;
        // `multistage` has half as many threads, with two lines of weights each.
        let mmvq_threads = (matvec.grid().x * matvec.threads()).div_ceil(self.arch.processors);
        let spares_a_wave = mmvq_threads > MMVQ_THREADS && mmvq_threads / 2 <= MULTISTAGE_THREADS;
        // By schedule number. One row repays the trip through shared memory only if that spares it
        // a second wave. Where `batch` has many blocks, fewer registers let two be resident.
        let candidates: &[Candidate] = match self.lowering.capacity() {
            _ if matmul.routing.is_some() => &[Mmvq(4), Mmvq(2), Mmvq(8), Mmvq(1)],
            rows @ ..=2 if can_stage && (rows == 2 || spares_a_wave) => {
                &[Multistage, Mmvq(2), Mmvq(8), Mmvq(1)]
            }
            ..=2 => &[Mmvq(4), Mmvq(2), Mmvq(8), Mmvq(1)],
            _ if !can_batch => &[Mmvq(1)],
            3..=4 if can_stage => &[Multistage, Mmvq(2), Batch(4), Batch(2)],
            3..=4 => &[Mmvq(1), Mmvq(2), Batch(4), Batch(2)],
            _ if is_crowded => &[Batch(2), Batch(4), Batch(1), Mmvq(1)],
            _ => &[Batch(4), Batch(2), Batch(1), Mmvq(1)],
        };
        match self.step.choose(candidates) {
            Mmvq(in_flight) => self.mmvq(matmul, &matvec, in_flight),
            Multistage => {
                self.multistage(matmul, &matvec).unwrap_or_else(|| self.mmvq(matmul, &matvec, 1))
            }
            Batch(in_flight) => self.batch(matmul, &matvec, in_flight, batch_blocks),
        }
    }

    /// A step lasts as long as its busiest multiprocessor. Where that has an odd number of
    /// full-width tiles, two blocks cannot halve them, so one wide block takes them all.
    pub(super) fn matvec_geometry(&self, matmul: &Matmul) -> Matvec {
        let matvec = self.lowering.matvec(matmul);
        let busiest = unsplit_workgroups(matmul, matvec.columns).div_ceil(self.arch.processors);
        if matvec.columns < WARP || busiest.is_multiple_of(2) || busiest > MAX_ROUNDS {
            return matvec;
        }
        let device = Device { wide_matvec_below: f32::INFINITY, ..self.lowering.device };
        Lowering { device, ..self.lowering }.matvec(matmul)
    }

    /// The fewest tiles for each block with which the blocks of all `results` are resident at once,
    /// if that takes only a few, and the blocks that each segment then has.
    fn rounds(&self, tiles: &[usize], results: usize, resident: usize) -> (usize, Vec<usize>) {
        let blocks = |rounds: usize| tiles.iter().map(move |tiles| tiles.div_ceil(rounds));
        let fits = |&rounds: &usize| {
            results * blocks(rounds).sum::<usize>() <= resident * self.arch.processors
        };
        let rounds = (1..=MAX_ROUNDS).find(fits).unwrap_or(1);
        (rounds, blocks(rounds).collect())
    }

    fn mmvq(&self, matmul: &Matmul, matvec: &Matvec, in_flight: usize) -> (Schedule, Grid) {
        let (input, prologue) = (&self.plan[matmul.input], matmul.prologue.as_ref());
        let prologue_bytes =
            prologue.map_or(0, |rows| reduction_bytes(rows) + input.element.size_of(rows.width));
        // Rounds pay where they also share a prologue. A full-width tile shares it enough, unless a
        // resident grid can start early. Float weights need too many registers.
        let rounds_pay = matvec.columns < WARP || self.arch.overlaps_launches();
        let resident = PROLOGUE_THREADS / matvec.threads();
        let (rounds, segments) = match prologue {
            Some(_) if rounds_pay && !matvec.f32_input => {
                self.rounds(&matvec.workgroups, matvec.results, resident)
            }
            _ => (1, matvec.workgroups.clone()),
        };
        let grid = Grid { x: segments.iter().sum(), ..matvec.grid() };
        // A branch saves arithmetic, but holds back the loads behind it. That pays from three waves.
        let threads = grid.x * matvec.results * matvec.threads();
        let own = [
            ("COLUMNS", matvec.columns),
            ("ROUNDS", rounds),
            ("BATCH", matvec.rows),
            ("DEPTH", matvec.prefetch_depth(in_flight)),
            ("F32_INPUT", matvec.f32_input.into()),
            ("PROLOGUE", prologue.is_some().into()),
            ("SKIPS_TAIL", (threads > 2 * MMVQ_THREADS * self.arch.processors).into()),
        ];
        let schedule = Schedule {
            min_resident_blocks: (rounds > 1).then_some(resident),
            shared_bytes: warp_sum_bytes(matvec, matvec.rows) + prologue_bytes,
            constants: [&order_constants(matvec)[..], &routing_constants(matmul), &own].concat(),
            segments,
            row_loop: prologue.map(|rows| self.lowering.row_loop(rows)),
            ..Schedule::new("mmvq", matvec.threads())
        };
        (schedule, grid)
    }

    /// There is none if shared memory cannot hold two stages.
    fn multistage(&self, matmul: &Matmul, matvec: &Matvec) -> Option<(Schedule, Grid)> {
        let (threads, rows) = (matvec.threads(), self.lowering.capacity().next_power_of_two());
        let words = |operand: &Operand| -> usize {
            self.plan[operand.weights].packing().streams.iter().map(Stream::words).sum()
        };
        let operands = matmul.segments.iter().flat_map(|segment| &segment.operands);
        let line_bytes = WARP * operands.map(words).max()? * size_of::<u32>();
        let input_bytes = rows * matvec.order.group_size() * Element::Q8.size_of(UNIT);
        let stage_bytes = (2 * line_bytes + input_bytes).next_multiple_of(BANK_ROW_BYTES);
        let (sum_bytes, warps) = (warp_sum_bytes(matvec, rows), threads / WARP);
        let stages_that_fit = |resident: usize| {
            let room = (self.arch.shared_bytes + RESERVED_BYTES) / resident - RESERVED_BYTES;
            room.saturating_sub(sum_bytes) / (warps * stage_bytes)
        };
        let max_resident =
            (1..=MULTISTAGE_THREADS / threads).rfind(|&n| stages_that_fit(n) >= 2)?;

        let tiles = segment_workgroups(matmul, |s| 2 * matvec.columns / s.operands.len());
        let (rounds, segments) = self.rounds(&tiles, matvec.results, max_resident);
        let grid = Grid::by_rows(segments.iter().sum(), rows);
        let resident = grid.x.div_ceil(self.arch.processors).min(max_resident);
        let iterations = rounds * matvec.units_per_partial();
        let depth = STAGES.min(stages_that_fit(resident)).min(iterations);
        let own = [
            ("COLUMNS", matvec.columns),
            ("ROUNDS", rounds),
            ("BATCH", rows),
            ("DEPTH", depth),
            ("STAGE_BYTES", stage_bytes),
            ("LINE_BYTES", line_bytes),
        ];
        let schedule = Schedule {
            min_resident_blocks: Some(resident),
            shared_bytes: sum_bytes + warps * depth * stage_bytes,
            constants: [&order_constants(matvec)[..], &own].concat(),
            segments,
            ..Schedule::new("multistage", threads)
        };
        Some((schedule, grid))
    }

    fn batch(
        &self,
        matmul: &Matmul,
        matvec: &Matvec,
        in_flight: usize,
        blocks: Vec<usize>,
    ) -> (Schedule, Grid) {
        // A warp computes a group of partial sums, one after another.
        let warps = matvec.order.groups();
        let units_per_warp = matvec.order.group_size() * matvec.units_per_partial();
        let threads = warps * WARP;
        let rows = if self.lowering.capacity() > MMA_N { 2 * MMA_N } else { MMA_N };
        let in_flight = in_flight.min(UNITS_IN_REGISTERS / threads);
        let depth = in_flight.div_ceil(matvec.operands).min(units_per_warp);
        // A `StagingTile` has a unit for each column and row. Decoded weights are as large as Q8.
        let staging_bytes = (BATCH_COLUMNS + 2 * MMA_N) * Element::Q8.size_of(UNIT);
        let grid = Grid::by_rows(blocks.iter().sum(), rows);
        let schedule = Schedule {
            min_resident_blocks: Some(UNITS_IN_REGISTERS / threads / in_flight.max(2)),
            shared_bytes: warps * staging_bytes,
            epilogue_run: epilogue_run(matmul),
            constants: [&order_constants(matvec)[..], &[("BATCH", rows), ("DEPTH", depth)]]
                .concat(),
            segments: blocks,
            ..Schedule::new("batch", threads)
        };
        (schedule, grid)
    }
}

/// The `warp_sums` of `columns.cuh`: a float from each thread, for each row and both operands.
fn warp_sum_bytes(matvec: &Matvec, rows: usize) -> usize {
    matvec.threads() * rows * size_of::<[f32; 2]>()
}

/// The constants of `matvec.cuh`.
fn order_constants(matvec: &Matvec) -> [(&'static str, usize); 3] {
    [
        ("UNITS", matvec.units),
        ("PARTIALS", matvec.order.partials),
        ("WARP_PARTIALS", matvec.order.group_size()),
    ]
}
