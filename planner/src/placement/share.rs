//! Leaving a share of a matvec's weights to the host, by a [`Handover`].

use whipcrack_core::expr::{BufferId, Expr, Prim, Type, Var};
use whipcrack_core::graph::Element;
use whipcrack_core::plan::{
    Buffer, Fan, Fetch, Handover, Home, HostPart, Kernel, Matmul, Operand, Role, RowLoop, Segment,
    Step, Store,
};

use super::{Placer, auxiliary, matmul_of};

/// With more rows, the host is bound by its arithmetic and the bus is not.
const MOST_ROWS: usize = 4;
/// The most blocks in which a matrix is shared out.
const MOST_BLOCKS: usize = 64;
/// An odd number, which spreads the dither of a run's handovers over its range.
const DITHER_STRIDE: usize = 97;
/// The columns of [`Handover::SHARE`].
const SHARE_WORD: usize = 0;
const DITHER_WORD: usize = 1;

/// Whether the host can give a matmul's own sums for some of these weights. A sum over a row's slots
/// runs through all their experts, and cannot be shared.
pub fn is_shareable(matmul: &Matmul, weights: &Buffer) -> bool {
    let Some((tensor, packing)) = weights.home.packed() else { return false };
    let is_tiled = |rows: usize| rows.is_multiple_of(packing.tile_rows);
    tensor.format.quantized().is_some()
        && matmul.routing.as_ref().map_or(is_tiled(tensor.rows()), |routing| {
            let segment = &matmul.segments[0];
            routing.fan == Fan::Out
                && is_tiled(routing.columns(segment))
                && segment.operands.iter().all(|operand| is_tiled(operand.row_at(0)))
        })
}

impl Placer<'_> {
    /// Whether the host may compute a share of a step's matvec with these weights.
    pub(super) fn host_shares(&self, step: &Step, weights: BufferId) -> bool {
        let is_few =
            self.plan.role == Role::Decode && step.rows.len(self.plan.capacity) <= MOST_ROWS;
        is_few && self.placement.shared.contains(&self.weights(weights).0.name)
    }

    /// Makes the fetches, which are yet to be added, skip the last blocks of a step's matrices.
    pub(super) fn share_rows(&mut self, step: &mut Step, fetches: &mut [Fetch]) {
        if matmul_of(step).routing.is_some() {
            return;
        }
        // For each part, its staged copy and the rows of it that the device has.
        let (mut parts, mut fetched, mut sums) = (Vec::new(), Vec::new(), 0);
        for fetch in fetches.iter_mut() {
            if !self.host_shares(step, fetch.source) {
                continue;
            }
            let (tensor, packing) = self.weights(fetch.source);
            let (rows, tiles) = (tensor.rows(), tensor.rows() / packing.tile_rows);
            let blocks = (1..=MOST_BLOCKS).rfind(|&n| tiles.is_multiple_of(n)).unwrap_or(1);
            let own = Expr::from(blocks) - self.share_word(SHARE_WORD) * blocks / Handover::WHOLE;
            let place = Expr::from(Var::Col).binary(Prim::Less, &own).select(Var::Col, blocks);
            *fetch = Fetch { place, ..self.fetch_all(fetch.source, blocks, fetch.target) };
            parts.push(HostPart { source: fetch.source, rows: 0..rows, blocks, first_sum: sums });
            fetched.push((fetch.target, sums, own * (rows / blocks)));
            sums += rows;
        }
        if parts.is_empty() {
            return;
        }
        let first = self.plan.steps.len();
        let host = self.hand_over(step, first..first + fetches.len(), None, parts, sums);
        for segment in &mut matmul_of(step).segments {
            take_sums(segment, host, |_, Operand { weights, row }| {
                let (_, first, rows) = fetched.iter().find(|(target, ..)| target == weights)?;
                Some((row.binary(Prim::Less, rows), row + *first))
            });
        }
    }

    /// Leaves the host the experts of a step that are not cached once the fetches from an index on have
    /// run. `is_cached` is in terms of a row and a slot.
    pub(super) fn share_experts(&mut self, step: &mut Step, fetches: usize, is_cached: &Expr) {
        let Matmul { routing: Some(routing), segments, .. } = matmul_of(step).clone() else {
            unreachable!("only a routed matmul has experts")
        };
        let (width, columns) = (segments[0].width, routing.columns(&segments[0]));
        let part = |(n, operand): (usize, &Operand)| HostPart {
            source: operand.weights,
            rows: operand.row_at(0)..operand.row_at(0) + columns,
            blocks: routing.experts,
            first_sum: n * width,
        };
        let parts = Vec::from_iter(segments[0].operands.iter().enumerate().map(part));
        let left = (routing.slots, is_cached.select(Handover::NO_EXPERT, routing.expert));
        let (fetches, sums) = (fetches..self.plan.steps.len(), parts.len() * width);
        let host = self.hand_over(step, fetches, Some(left), parts, sums);
        let is_cached = is_cached.substitute(&[(Var::Col, Var::Col / columns)]);
        take_sums(&mut matmul_of(step).segments[0], host, |n, _| {
            Some((is_cached.clone(), Var::Col + n * width))
        });
    }

    /// How many of `Col` misses the device takes, at the next handover.
    pub(super) fn admitted_misses(&mut self) -> Expr {
        let dither = (self.share_word(DITHER_WORD) + self.plan.handovers.len() * DITHER_STRIDE)
            % Handover::WHOLE;
        Var::Col - (Var::Col * self.share_word(SHARE_WORD) + dither) / Handover::WHOLE
    }

    fn share_word(&mut self, word: usize) -> Expr {
        Expr::load(self.state(Handover::SHARE.into(), 1, 2), Type::U32, 0_u32, word)
    }

    /// Adds the handover of the step that follows some fetches, and returns the buffer of the host's
    /// sums. `experts` are a row's slots, and what the message says of each.
    fn hand_over(
        &mut self,
        step: &mut Step,
        fetches: std::ops::Range<usize>,
        experts: Option<(usize, Expr)>,
        parts: Vec<HostPart>,
        sums: usize,
    ) -> BufferId {
        let (Matmul { input, prologue, .. }, rows) = (matmul_of(step).clone(), step.rows);
        let state = |name: &str, width: usize, element: Element| Buffer {
            rows,
            width,
            element,
            home: Home::State(name.into()),
        };
        let words = Element::Q8.size_of(self.plan[input].width) / size_of::<u32>();
        let as_words =
            self.push(Buffer { width: words, element: Element::U32, ..self.plan[input].clone() });
        let slots = experts.as_ref().map_or(0, |&(slots, _)| slots);
        let message = self.push(state("message", words + slots, Element::U32));

        let copy = Store::here(message, Expr::load(as_words, Type::U32, Var::Row, Var::Col));
        let activations =
            prologue.map(|rows| RowLoop { stores: rows.stores[..1].to_vec(), ..rows });
        let mut loops = Vec::from_iter(activations.map(|rows| (rows, true)));
        loops.push((RowLoop::elementwise(words, vec![copy]), true));
        loops.extend(experts.map(|(_, expert)| {
            let store = Store { col: Var::Col + words, ..Store::here(message, expert) };
            (RowLoop::elementwise(slots, vec![store]), false)
        }));
        let export =
            loops.into_iter().map(|(rows, barrier)| auxiliary(step, Kernel::Rows(rows), barrier));
        let (export, matvec, fetches) = (export.collect(), fetches.end, fetches.start);
        self.plan.handovers.push(Handover { fetches, matvec, export, message, slots, parts, sums });
        self.push(state(Handover::SUMS, sums, Element::F32))
    }
}

/// Makes an epilogue take the host's sums. For an operand that has some, `place` gives the condition
/// under which the device's own is right, and else the column of the host's.
fn take_sums(
    segment: &mut Segment,
    sums: BufferId,
    place: impl Fn(usize, &Operand) -> Option<(Expr, Expr)>,
) {
    let sum = |(n, operand): (usize, &Operand)| {
        let (is_own, col) = place(n, operand)?;
        Some((Var::Acc(n), is_own.select(Var::Acc(n), Expr::load(sums, Type::F32, Var::Row, col))))
    };
    let sums = Vec::from_iter(segment.operands.iter().enumerate().filter_map(sum));
    for store in &mut segment.stores {
        *store = store.map(|expr| expr.substitute(&sums));
    }
}
