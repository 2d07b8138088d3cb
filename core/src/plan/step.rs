//! Steps: a skeleton, and the expressions that are spliced into it.
//!
//! Every skeleton computes some results ([`Var::Acc`], [`Var::Pick`]) for each [`Var::Row`] and
//! [`Var::Col`], and hands them to a list of [stores](Store): its epilogue.

use super::{Admit, Buffer, Fetch, Role, Routing, TopK};
use crate::expr::{BufferId, Expr, Var};
use crate::graph::{Dim, Recurrence, Reduction, log_width};

/// One launch of a kernel, as far as the planner is concerned.
#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    /// The range of [`Var::Row`]. A step of no rows is skipped, but its barrier still holds.
    pub rows: Dim,
    /// What those rows are, which picks the arithmetic.
    pub role: Role,
    /// What is done.
    pub kernel: Kernel,
    /// Whether all earlier steps must finish first. Steps between two barriers are independent.
    pub barrier: bool,
    /// Which of the backend's [schedules](crate::backend::Capabilities::schedules) runs it.
    pub schedule: usize,
}

impl Step {
    /// The step's choice among a backend's candidates, whose first is the default.
    pub fn choose<T: Copy>(&self, candidates: &[T]) -> T {
        *candidates.get(self.schedule).unwrap_or(&candidates[0])
    }
}

/// A skeleton with its hooks.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "each variant's type explains it")]
pub enum Kernel {
    Rows(RowLoop),
    Matmul(Matmul),
    Gather(Gather),
    Attention(Attention),
    DeltaRule(DeltaRule),
    ArgMax(ArgMax),
    Largest(Largest),
    Cutoff(Cutoff),
    TopK(TopK),
    Fetch(Fetch),
    Admit(Admit),
}

/// `if when { buffer[row, col] = value }`. All loads happen whatever `when` is.
///
/// An epilogue has at most one store into a [quantized](crate::graph::Element::is_quantized)
/// buffer, which is unconditional and goes to the skeleton's own column. One into `Q8` goes to the
/// skeleton's own row too. One into `Blocks` is a row loop's, and its row is in terms of
/// [`Var::Row`].
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "the fields are those of the formula")]
pub struct Store {
    pub buffer: BufferId,
    pub row: Expr,
    pub col: Expr,
    pub value: Expr,
    pub when: Expr,
}

/// Visits each column of each row, after reducing over the span of columns that it lies in.
#[derive(Clone, Debug, PartialEq)]
pub struct RowLoop {
    /// The range of [`Var::Col`].
    pub width: usize,
    /// Columns that are reduced together; it divides the width.
    pub span: usize,
    /// The n-th of these gives `Acc(n)`, and may use those before it.
    pub reductions: Vec<(Reduction, Expr)>,
    /// What is done at each column.
    pub stores: Vec<Store>,
}

/// Multiplies each row of one input by the rows of some weight matrices.
#[derive(Clone, Debug, PartialEq)]
pub struct Matmul {
    /// The activations.
    pub input: BufferId,
    /// If present, a row's activations are several rows of an f16 input end to end, as a
    /// convolution's are. This is the one that holds [`Var::Col`] for [`Var::Row`].
    pub gathered_row: Option<Expr>,
    /// If present, this computes the input, a single row of `Q8` or of floats. It has one span,
    /// and must sum and quantize as it would in a step of its own. Its first store is the input, and
    /// never reaches memory. Any others do, and nothing in the step reads them.
    pub prologue: Option<RowLoop>,
    /// Independent sets of columns.
    pub segments: Vec<Segment>,
    /// If present, each row chooses its weights.
    pub routing: Option<Routing>,
}

/// Columns of a [`Matmul`] that share their weights and their epilogue.
#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    /// The range of [`Var::Col`].
    pub width: usize,
    /// The columns that are left to other steps, because the weights are split among buffers.
    pub other_columns: usize,
    /// One or two; the n-th gives `Acc(n)`. Two make a row group: a gate with its value, or the
    /// two elements of a RoPE pair.
    pub operands: Vec<Operand>,
    /// The epilogue.
    pub stores: Vec<Store>,
}

/// One dot product for each column of a [`Segment`].
#[derive(Clone, Debug, PartialEq)]
pub struct Operand {
    /// Packed weights.
    pub weights: BufferId,
    /// Which of their rows, in terms of [`Var::Col`] alone.
    pub row: Expr,
}

/// Decodes a row of a packed table for each row of the step; `Acc(0)` is the weight at `Col`.
#[derive(Clone, Debug, PartialEq)]
pub struct Gather {
    /// Packed weights.
    pub table: BufferId,
    /// Which of their rows, in terms of [`Var::Row`]; always in range.
    pub index: Expr,
    /// The epilogue.
    pub stores: Vec<Store>,
}

/// See [`graph::Attention`](crate::graph::Attention). `Acc(0)` is the output at `Col`, which
/// runs through all heads.
#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    /// Floats, all heads side by side.
    pub queries: BufferId,
    /// `F16` or `Blocks`, a row for each cell.
    pub keys: BufferId,
    /// Like the keys, in either type.
    pub values: BufferId,
    /// The page table, a row for each sequence.
    pub pages: BufferId,
    /// In terms of [`Var::Row`].
    pub sequence: Expr,
    /// In terms of [`Var::Row`].
    pub position: Expr,
    /// In terms of [`Var::Row`].
    pub start: Option<Expr>,
    /// Elements in a head.
    pub head_size: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// Their soft cap.
    pub cap: Option<f32>,
    /// The most positions that a row attends to; below `2^31`.
    pub window: Option<usize>,
    /// The sink of head [`Var::Col`], whatever the row.
    pub sink: Option<Expr>,
    /// The epilogue.
    pub stores: Vec<Store>,
}

/// See [`graph::DeltaRule`](crate::graph::DeltaRule). Its inputs are hooks, in terms of
/// [`Var::Row`] and of a [`Var::Col`] that runs through all their heads.
///
/// `Acc(0)` is the result at `Col`. In [steps](Recurrence::Steps), `Acc(1)` is the sum of the
/// squares of that head's results, and the epilogue may store to `Q8`.
#[derive(Clone, Debug, PartialEq)]
pub struct DeltaRule {
    /// Heads of queries and keys.
    pub key_heads: usize,
    /// Heads of values, decays and betas.
    pub value_heads: usize,
    /// Elements in a head: 32, 64 or 128.
    pub head_size: usize,
    /// Keeps the norms away from zero.
    pub epsilon: f32,
    /// An element of a query, before its norm.
    pub query: Expr,
    /// An element of a key, before its norm.
    pub key: Expr,
    /// An element of a value.
    pub value: Expr,
    /// The logarithm of the decay of head `Col`.
    pub decay: Expr,
    /// The beta of head `Col`.
    pub beta: Expr,
    /// A row for each slot. The skeleton reads and writes it, and the log.
    pub states: BufferId,
    /// The words are constant in a scan, and in terms of [`Var::Row`] in steps. The log has a row
    /// for each sequence.
    pub recurrence: Recurrence<Expr, BufferId>,
    /// The epilogue.
    pub stores: Vec<Store>,
}

impl DeltaRule {
    /// The largest [`Self::head_size`].
    pub const LARGEST_HEAD: usize = 128;

    /// The positions in a sequence's ring, if it has a log.
    pub fn ring(&self, buffers: &[Buffer]) -> Option<usize> {
        let entry = self.value_heads * log_width(self.head_size);
        self.recurrence.log().map(|log| buffers[log.0].width / entry)
    }
}

/// See [`Op::ArgMax`](crate::graph::Op::ArgMax). The epilogue runs once a row, with `Col` zero.
#[derive(Clone, Debug, PartialEq)]
pub struct ArgMax {
    /// The range of [`Var::Col`] in `value`.
    pub width: usize,
    /// The candidates.
    pub value: Expr,
    /// The epilogue, which sees [`Var::Pick`].
    pub stores: Vec<Store>,
}

/// See [`Op::Largest`](crate::graph::Op::Largest). In the epilogue, `Acc(0)` is the value whose
/// rank is `Col`.
#[derive(Clone, Debug, PartialEq)]
pub struct Largest {
    /// The range of [`Var::Col`] in `value`.
    pub width: usize,
    /// The candidates.
    pub value: Expr,
    /// The range of [`Var::Col`] in the epilogue.
    pub count: usize,
    /// The epilogue.
    pub stores: Vec<Store>,
}

/// See [`Op::Cutoff`](crate::graph::Op::Cutoff). The epilogue runs once a row, with `Col` zero and
/// the result as `Acc(0)`.
#[derive(Clone, Debug, PartialEq)]
pub struct Cutoff {
    /// The range of [`Var::Col`] in `value` and `weight`.
    pub width: usize,
    /// The candidates.
    pub value: Expr,
    /// Their weights.
    pub weight: Expr,
    /// In terms of [`Var::Row`].
    pub goal: Expr,
    /// The epilogue.
    pub stores: Vec<Store>,
}

impl Store {
    /// Stores `value` at the skeleton's own row and column.
    pub fn here(buffer: BufferId, value: impl Into<Expr>) -> Self {
        let (row, col) = (Var::Row.into(), Var::Col.into());
        Self { buffer, row, col, value: value.into(), when: true.into() }
    }

    /// Whether this is such a store.
    pub fn is_here(&self) -> bool {
        self.row.is(Var::Row) && self.col.is(Var::Col) && self.when == true.into()
    }

    /// Its expressions.
    pub fn exprs(&self) -> [&Expr; 4] {
        [&self.row, &self.col, &self.value, &self.when]
    }

    /// The store with each expression changed.
    pub fn map(&self, change: impl FnMut(&Expr) -> Expr) -> Self {
        let [row, col, value, when] = self.exprs().map(change);
        Self { buffer: self.buffer, row, col, value, when }
    }
}

impl Matmul {
    /// One that reads its input as it lies.
    pub fn new(input: BufferId, segments: Vec<Segment>, routing: Option<Routing>) -> Self {
        Self { input, gathered_row: None, prologue: None, segments, routing }
    }

    /// Every operand of every segment.
    pub fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.segments.iter().flat_map(|segment| &segment.operands)
    }

    /// The weights of each operand. Several may share a buffer.
    pub fn weights(&self) -> Vec<BufferId> {
        self.operands().map(|operand| operand.weights).collect()
    }
}

impl Operand {
    /// The row of the weights that a column is the dot product with.
    pub fn row_at(&self, col: usize) -> usize {
        self.row.eval(&|_| col.into()).bits() as usize
    }
}

impl RowLoop {
    /// A loop with no reductions.
    pub fn elementwise(width: usize, stores: Vec<Store>) -> Self {
        Self { width, span: width, reductions: Vec::new(), stores }
    }
}
