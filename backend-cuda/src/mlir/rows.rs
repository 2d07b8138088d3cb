//! Row loops, generated whole: as kernels of their own, and as the prologues of products.
//!
//! Thread t takes run t of its block's columns, then run t + threads, and so on. A reduction folds
//! each run in a tree, each 32 neighbouring runs in another, and those results in a third. Up to
//! 1024 runs, that order does not depend on the number of threads, so a prologue rounds as a step
//! of its own does, and the runs stay in registers. Longer spans always have 1024 threads, which
//! fold their own runs first and read them again for each pass.

use whipcrack_core::expr::{Expr, Prim, Type, Var};
use whipcrack_core::graph::{Element, Reduction};
use whipcrack_core::packing::UNIT;
use whipcrack_core::plan::{RowLoop, Store};

use super::body::{Body, Scope, apply};
use super::builder::{F32, I32, PTR, Value};
use super::inputs::Inputs;
use crate::schedule::{WARP, run_for};

/// The size of a unit of rounded activations.
const ROUNDED: &str = "!llvm.array<48 x i8>";

/// One block's part of a row loop.
struct Block<'b, 'c> {
    scope: Scope<'b, 'c>,
    rows: &'b RowLoop,
    threads: usize,
    frame: Value<'c>,
    row: Value<'c>,
    /// For a prologue, the shared memory that its first store goes to.
    input: Option<Value<'c>>,
    /// The block's first column, and the one after its last.
    first: Value<'c>,
    end: Value<'c>,
}

/// One of a thread's runs. If it does not exist, its body is that of the block's last.
struct Run<'b, 'c> {
    body: Body<'b, 'c>,
    col: Value<'c>,
    exists: Value<'c>,
}

impl<'b, 'c> Scope<'b, 'c> {
    /// The body of a kernel that is a row loop.
    pub fn row_kernel(self, rows: &'b RowLoop, threads: usize, frame: Value<'c>) {
        let (ir, reduces) = (self.ir, !rows.reductions.is_empty());
        let span = if reduces { rows.span } else { threads * run_for(rows.span) };
        let (row, first) =
            (ir.id("gpu.block_id", 'y'), ir.scaled(ir.id("gpu.block_id", 'x'), span, ir.int(0)));
        let end = ir.arith("minui", &[ir.scaled(first, 1, ir.int(span)), ir.int(rows.width)]);
        let block = Block { scope: self, rows, threads, frame, row, input: None, first, end };
        let turns = span.div_ceil(threads * run_for(rows.span));
        let partials = ir.call("shared_start", &[], &[PTR])[0];
        if turns > 1 {
            ir.call("start_rows", &[], &[]);
            return block.looped(turns, partials);
        }
        let mut run = block.run(ir.int(0));
        block.settled_loads().into_iter().for_each(|load| drop(run.body.lanes(load)));
        ir.call("start_rows", &[], &[]);
        block.held(vec![run], partials);
    }

    /// The hooks of a product's prologue.
    pub fn prologue(self, rows: &'b RowLoop, threads: usize) {
        let (ir, turns) = (self.ir, rows.span.div_ceil(threads * run_for(rows.span)));
        let block = |frame: Value<'c>| {
            let (zero, end) = (ir.int(0), ir.int(rows.width));
            Block { scope: self, rows, threads, frame, row: zero, input: None, first: zero, end }
        };
        let mut inputs: Vec<Inputs> = Vec::new();
        ir.hook("prologue_inputs", &[PTR, PTR], &[], |values| {
            let (block, mut words) = (block(values[0]), Vec::new());
            let gather = |turn: usize| {
                Inputs::gather(
                    &mut block.run(ir.int(turn)).body,
                    &block.settled_loads(),
                    &mut words,
                )
            };
            inputs = (0..turns).map(gather).collect();
            ir.put(values[1], &words);
            None
        });
        ir.hook("prologue", &[PTR, PTR, PTR, PTR], &[], |values| {
            let &[frame, words, input, partials] = values else { unreachable!() };
            let block = Block { input: Some(input), ..block(frame) };
            let mut runs: Vec<Run> = (0..turns).map(|turn| block.run(ir.int(turn))).collect();
            inputs
                .iter()
                .zip(&mut runs)
                .for_each(|(inputs, run)| inputs.offer(self, &mut run.body, words));
            block.held(runs, partials);
            None
        });
    }
}

impl<'b, 'c> Block<'b, 'c> {
    fn exprs(&self) -> impl Iterator<Item = &'b Expr> + use<'b> {
        let terms = self.rows.reductions.iter().map(|(_, term)| term);
        terms.chain(self.rows.stores.iter().flat_map(Store::exprs))
    }

    fn settled_loads(&self) -> Vec<&'b Expr> {
        self.scope.early_loads(self.exprs(), true)
    }

    fn run(&self, turn: Value<'c>) -> Run<'b, 'c> {
        let (ir, len) = (self.scope.ir, run_for(self.rows.span));
        let col =
            ir.scaled(ir.scaled(turn, self.threads, ir.id("gpu.thread_id", 'x')), len, self.first);
        let exists = ir.below(col, self.end);
        let col = ir.arith("select", &[exists, col, ir.arith("subi", &[self.end, ir.int(len)])]);
        Run { body: self.scope.body([self.frame, self.row, col], len), col, exists }
    }

    /// The whole loop, for runs that stay in registers.
    fn held(&self, mut runs: Vec<Run<'b, 'c>>, partials: Value<'c>) {
        let unrounded = self.scope.ir.local(F32, 8);
        // All loads start before the first reduction makes the block wait.
        for load in self.scope.early_loads(self.exprs(), false) {
            runs.iter_mut().for_each(|run| drop(run.body.lanes(load)));
        }
        for (n, (kind, term)) in self.rows.reductions.iter().enumerate() {
            let parts: Vec<Value> =
                runs.iter_mut().map(|run| self.fold_run(*kind, run, term)).collect();
            let total =
                self.fold_block(*kind, &parts, self.scope.ir.field(partials, F32, n * WARP));
            runs.iter_mut().for_each(|run| run.body.bind(Var::Acc(n), total));
        }
        runs.iter_mut().for_each(|run| self.finish(run, unrounded));
    }

    /// The whole loop, for a span that is too long for that.
    fn looped(&self, turns: usize, partials: Value<'c>) {
        let (ir, mut totals) = (self.scope.ir, Vec::new());
        let (unrounded, bounds) = (ir.local(F32, 8), [0, turns, 1].map(|bound| ir.int(bound)));
        let run = |turn: Value<'c>, totals: &[Value<'c>]| {
            let mut run = self.run(turn);
            totals.iter().enumerate().for_each(|(n, &total)| run.body.bind(Var::Acc(n), total));
            run
        };
        for (n, (kind, term)) in self.rows.reductions.iter().enumerate() {
            let each = ir.op("scf.for", &[&bounds[..], &[self.nothing(*kind)]].concat());
            let each = each.region(&[I32, F32], |values| {
                let part = self.fold_run(*kind, &mut run(values[0], &totals), term);
                ir.op("scf.yield", &[self.fold(*kind, values[1], part)]).effect();
            });
            totals.push(self.fold_block(
                *kind,
                &[each.result(F32)],
                ir.field(partials, F32, n * WARP),
            ));
        }
        let each = ir.op("scf.for", &bounds).region(&[I32], |values| {
            self.finish(&mut run(values[0], &totals), unrounded);
            ir.op("scf.yield", &[]).effect();
        });
        each.effect();
    }

    fn finish(&self, run: &mut Run<'b, 'c>, unrounded: Value<'c>) {
        let (ir, stores) = (self.scope.ir, &self.rows.stores);
        let special = self.input.map_or_else(|| self.scope.rounding(stores), |_| stores.first());
        let special = special
            .map(|store| (store, run.body.lanes(&store.value), run.body.value(&store.row, 0)));
        let is_plain = |&store: &&Store| {
            special.as_ref().is_none_or(|special| !std::ptr::eq(store, special.0))
        };
        // Every block of a product runs its prologue, and the first stores for them all.
        let leads =
            |_| ir.arith("andi", &[run.exists, ir.equal(ir.id("gpu.block_id", 'x'), ir.int(0))]);
        run.body.stores(
            &Vec::from_iter(stores.iter().filter(is_plain)),
            Some(self.input.map_or(run.exists, leads)),
        );

        let Some((store, values, row)) = special else { return };
        let slot = &self.scope.slots[store.buffer.0];
        let row_type = format!("!llvm.array<{} x i8>", slot.element.size_of(slot.width));
        let start = self.input.unwrap_or_else(|| {
            ir.element(self.scope.buffer(self.frame, store.buffer), &row_type, row)
        });
        let exists = ir.convert("extui", run.exists, I32);
        ir.put(unrounded, &values);
        match slot.element {
            Element::Q8 => {
                let unit = ir.element(start, ROUNDED, ir.arith("divui", &[run.col, ir.int(UNIT)]));
                ir.call("store_rounded", &[unrounded, unit, exists], &[])
            }
            Element::Q8_0 => ir.call(
                "store_cached",
                &[unrounded, start, ir.int(slot.width), run.col, exists],
                &[],
            ),
            _ => ir.call("store_eight", &[unrounded, ir.element(start, F32, run.col), exists], &[]),
        };
    }

    fn nothing(&self, kind: Reduction) -> Value<'c> {
        let value: f32 = if kind == Reduction::Max { f32::NEG_INFINITY } else { 0.0 };
        self.scope.ir.literal(value.to_bits(), F32)
    }

    fn fold(&self, kind: Reduction, a: Value<'c>, b: Value<'c>) -> Value<'c> {
        let prim = if kind == Reduction::Max { Prim::Max } else { Prim::Add };
        apply(self.scope.ir, prim, Type::F32, &[a, b])
    }

    fn fold_tree(&self, kind: Reduction, values: &[Value<'c>]) -> Value<'c> {
        match values.split_at(values.len() / 2) {
            ([], [only]) => *only,
            (low, high) => self.fold(kind, self.fold_tree(kind, low), self.fold_tree(kind, high)),
        }
    }

    fn fold_run(&self, kind: Reduction, run: &mut Run<'b, 'c>, term: &Expr) -> Value<'c> {
        let part = self.fold_tree(kind, &run.body.lanes(term));
        self.scope.ir.arith("select", &[run.exists, part, self.nothing(kind)])
    }

    /// Folds the parts of all threads, by way of 32 floats of shared memory.
    fn fold_block(&self, kind: Reduction, parts: &[Value<'c>], partials: Value<'c>) -> Value<'c> {
        let ir = self.scope.ir;
        let across = |value: Value<'c>, bit: usize| {
            let shuffle = ir.op("gpu.shuffle", &[value, ir.int(1 << bit), ir.int(WARP)]);
            self.fold(
                kind,
                value,
                shuffle.with("mode", "#gpu<shuffle_mode xor>").results(&[F32, "i1"])[0],
            )
        };
        let parts: Vec<Value> = parts.iter().map(|&part| (0..5).fold(part, across)).collect();
        let warps = (self.rows.span / run_for(self.rows.span)).div_ceil(WARP).min(WARP);
        if warps == 1 && self.threads == WARP {
            return parts[0];
        }
        let thread = ir.id("gpu.thread_id", 'x');
        let [warp, lane] = ["divui", "remui"].map(|name| ir.arith(name, &[thread, ir.int(WARP)]));
        ir.when(ir.equal(lane, ir.int(0)), || {
            for (turn, &part) in parts.iter().enumerate() {
                let place =
                    ir.field(ir.element(partials, F32, warp), F32, turn * self.threads / WARP);
                ir.op("llvm.store", &[part, place]).effect();
            }
        });
        ir.op("gpu.barrier", &[]).effect();
        let read = |n: usize| {
            let alignment = 4 << (n | 4).trailing_zeros();
            let load = ir.op("llvm.load", &[ir.field(partials, F32, n)]);
            load.with("alignment", format!("{alignment} : i64")).result(F32)
        };
        self.fold_tree(kind, &Vec::from_iter((0..warps).map(read)))
    }
}
