//! The gated delta rule: steps for decoding, and for prefill a chunked scan or a serial one.

use whipcrack_core::expr::{Expr, Scalar};
use whipcrack_core::graph::{NO_SLOT, Recurrence, log_width};
use whipcrack_core::plan::DeltaRule;
use whipcrack_lowering::{DeltaChunks, Grid};

use super::Job;
use crate::body::literal;
use crate::source::{Source, skeleton};
use crate::{Binding, Launch, Matrices, hooks};

/// The multiply-adds that a row costs for each element of the state: three matvecs, its decay, and
/// the two norms.
const WORK_PER_ELEMENT: usize = 6;
/// The lines of the state that a workgroup of a chunked scan may take, by schedule number.
const BLOCKS: [usize; 2] = [32, 16];
/// The shared memory that the larger block needs for the largest head.
const LARGE_BLOCK_BYTES: usize = 42 << 10;
/// The skeletons address the workspace in vectors of this size.
const VECTOR_BYTES: usize = 16;

impl<'p> Job<'p> {
    pub(super) fn delta_rule(&self, rule: &DeltaRule) -> Vec<Launch> {
        let matrices = self.target.matrices.filter(|_| !self.target.few_registers);
        let launches = match (&rule.recurrence, matrices) {
            (Recurrence::Scan { .. }, Some(matrices)) => {
                vec![self.delta_chunks(rule, matrices), self.delta_scan(rule, matrices)]
            }
            _ => vec![self.delta_rows(rule)],
        };
        let work = WORK_PER_ELEMENT * rule.value_heads * rule.head_size.pow(2);
        launches.into_iter().map(|launch| Launch { work, ..launch }).collect()
    }

    /// Steps, or a scan without matrices.
    fn delta_rows(&self, rule: &DeltaRule) -> Launch {
        let layout = self.lowering.delta_rows(rule);
        let mut source = with_sizes(self.source(layout.threads), rule);
        // Twice the lanes give a thread two lines, and half as much of a key to hold. The epilogue
        // has a lane for every eight columns.
        let doubles = self.target.few_registers && 2 * layout.lanes <= rule.head_size / 8;
        source.constants(&[("LANES", layout.lanes << usize::from(doubles))]);
        add_inputs(&mut source, rule, |source, name, expr| {
            hooks::value(source, &format!("{name}(row: u32, col: u32) -> f32"), expr);
        });
        add_states(&mut source, rule);
        hooks::epilogues(&mut source, &[&rule.stores], 4);
        source.include(skeleton!("quantize"));
        source.include(skeleton!("delta_rows"));
        let Some((&log, ring)) = rule.recurrence.log().zip(rule.ring(&self.plan.buffers)) else {
            source.include(skeleton!("delta_serial"));
            return source.launch("delta-serial", layout.grid);
        };
        source.constants(&[("RING", ring), ("LOG_WIDTH", log_width(rule.head_size))]);
        source.bind("updates", Binding::Buffer(log), "f32");
        source.include(skeleton!("delta_steps"));
        source.launch("delta-steps", layout.grid)
    }

    /// The parallel phase of a chunked scan. A thread takes four rows of four columns.
    fn delta_chunks(&self, rule: &DeltaRule, matrices: Matrices) -> Launch {
        let chunks = self.lowering.delta_chunks(rule);
        let mut source = self.chunked(rule, matrices, DeltaChunks::ROWS * rule.head_size / 16);
        source.bind("workspace_floats", Binding::Workspace, "f32");
        add_inputs(&mut source, rule, hooks::quad);
        source.include(skeleton!("delta_chunks"));
        Launch { workspace: chunks.workspace_bytes, ..source.launch("delta-chunks", chunks.grid) }
    }

    /// The sequential phase. A thread takes four rows of one line.
    fn delta_scan(&self, rule: &DeltaRule, matrices: Matrices) -> Launch {
        let has_room = self.target.shared_bytes >= LARGE_BLOCK_BYTES;
        let block = self.step.choose(&BLOCKS[usize::from(!has_room)..]);
        let mut source = self.chunked(rule, matrices, block * DeltaChunks::ROWS / 4);
        source.constants(&[("BLOCK", block)]);
        add_states(&mut source, rule);
        hooks::epilogues(&mut source, &[&rule.stores], 1);
        source.include(skeleton!("quantize"));
        source.include(skeleton!("delta_scan"));
        let grid = Grid::by_rows(rule.value_heads, self.lowering.capacity());
        Launch {
            workspace: self.lowering.delta_chunks(rule).workspace_bytes,
            ..source.launch("delta-scan", Grid { z: rule.head_size / block, ..grid })
        }
    }

    /// What both phases start with.
    fn chunked(&self, rule: &DeltaRule, matrices: Matrices, threads: usize) -> Source<'p> {
        let chunks = self.lowering.delta_chunks(rule);
        let mut source =
            with_sizes(self.source_with(threads, self.target.subgroups.matrices), rule);
        source.fragments(matrices);
        source.constants(&[
            ("CHUNK", DeltaChunks::ROWS),
            ("KEY_VECTORS", chunks.key_bytes / VECTOR_BYTES),
            ("MIX_VECTORS", chunks.mix_bytes / VECTOR_BYTES),
            ("VALUE_VECTORS", chunks.value_bytes / VECTOR_BYTES),
            ("RECORD", chunks.record_bytes / VECTOR_BYTES),
        ]);
        source.bind("workspace", Binding::Workspace, "vec4<u32>");
        source.bind("workspace_quads", Binding::Workspace, "vec2<u32>");
        source.include(skeleton!("delta_chunked"));
        source
    }
}

fn with_sizes<'p>(mut source: Source<'p>, rule: &DeltaRule) -> Source<'p> {
    source.constants(&[
        ("KEY_HEADS", rule.key_heads),
        ("VALUE_HEADS", rule.value_heads),
        ("SIZE", rule.head_size),
    ]);
    source.constant("EPSILON", "f32", literal(Scalar::F32(rule.epsilon)));
    source.constant("SCALE", "f32", literal(Scalar::F32((rule.head_size as f32).sqrt().recip())));
    source
}

/// `vector` adds the hook of a query, a key or a value.
fn add_inputs(source: &mut Source, rule: &DeltaRule, vector: impl Fn(&mut Source, &str, &Expr)) {
    for (name, expr) in [("query", &rule.query), ("key", &rule.key), ("value", &rule.value)] {
        vector(source, name, expr);
    }
    hooks::value(source, "decay(row: u32, col: u32) -> f32", &rule.decay);
    hooks::value(source, "beta(row: u32, col: u32) -> f32", &rule.beta);
}

/// Adds the states, and the words that say which of them to use.
fn add_states(source: &mut Source, rule: &DeltaRule) {
    source.bind("states", Binding::Buffer(rule.states), "vec4<f32>");
    source.constants(&[("NO_SLOT", NO_SLOT as usize)]);
    let (names, row): (&[&str], _) = match rule.recurrence {
        Recurrence::Scan { .. } => {
            (&["source_slot", "target_slot", "snapshot_slot", "snapshot_rows"], "")
        }
        Recurrence::Steps { .. } => {
            (&["run_slot", "run_position", "run_applied", "run_settled", "run_rows"], "row: u32")
        }
    };
    for (name, word) in names.iter().zip(rule.recurrence.words()) {
        hooks::value(source, &format!("{name}({row}) -> u32"), word);
    }
}
