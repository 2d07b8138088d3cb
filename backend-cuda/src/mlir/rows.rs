//! Row loops, generated whole: as kernels of their own, and as the prologues of matvecs.
//!
//! Thread t takes run t of its block's columns, then run t + threads, and so on. Where the loop's
//! `SumOrder` has a partial sum for each run, the runs stay in registers, and a thread may compute
//! several partial sums: a prologue keeps that order whatever its threads. Longer spans are read
//! again for each pass.

use whipcrack_core::expr::{Expr, Prim, Type, Var};
use whipcrack_core::graph::{Element, Reduction};
use whipcrack_core::packing::UNIT;
use whipcrack_core::plan::{RowLoop, Store};
use whipcrack_lowering::{EarlyLoads, Fold, RowLayout, SumOrder};

use super::body::{Body, Scope, apply};
use super::builder::{F32, I32, PTR, Value};
use crate::arch::WARP;
use crate::schedule::Schedule;

/// A type as large as the skeletons' `BlockQ8`, a unit of quantized activations.
const BLOCK_Q8: &str = "!llvm.array<48 x i8>";

/// One block's part of a row loop.
struct Block<'b, 'c> {
    scope: Scope<'b, 'c>,
    rows: &'b RowLoop,
    order: SumOrder,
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
    pub fn row_kernel(self, rows: &'b RowLoop, schedule: &Schedule, frame: Value<'c>) {
        let RowLayout { order, columns, .. } = schedule.row_loop.expect("a row loop has a layout");
        let (ir, threads) = (self.ir, schedule.threads);
        let row = ir.id("gpu.block_id", 'y');
        let first = ir.scaled(ir.id("gpu.block_id", 'x'), columns, ir.int(0));
        let end = ir.arith("minui", &[ir.scaled(first, 1, ir.int(columns)), ir.int(rows.width)]);
        let block =
            Block { scope: self, rows, order, threads, frame, row, input: None, first, end };
        let iterations = columns.div_ceil(threads * order.run);
        let partials = ir.call("shared_start", &[], &[PTR])[0];
        if iterations > 1 {
            ir.call("start_rows", &[], &[]);
            return block.looped(iterations, partials);
        }
        let mut run = block.run(ir.int(0));
        block.settled_loads().into_iter().for_each(|load| drop(run.body.lanes(load)));
        ir.call("start_rows", &[], &[]);
        block.held(vec![run], partials);
    }

    /// The hooks of a matmul's prologue.
    pub fn prologue(self, rows: &'b RowLoop, schedule: &Schedule) {
        let order = schedule.row_loop.expect("a prologue has a layout").order;
        let (ir, threads) = (self.ir, schedule.threads);
        let iterations = rows.span.div_ceil(threads * order.run);
        let block = |frame: Value<'c>| {
            let (zero, end) = (ir.int(0), ir.int(rows.width));
            Block {
                scope: self,
                rows,
                order,
                threads,
                frame,
                row: zero,
                input: None,
                first: zero,
                end,
            }
        };
        let mut inputs: Vec<EarlyLoads> = Vec::new();
        ir.hook("prologue_inputs", &[PTR, PTR], &[], |values| {
            let (block, mut words) = (block(values[0]), Vec::new());
            let gather = |iteration: usize| {
                block.run(ir.int(iteration)).body.load_early(&block.settled_loads(), &mut words)
            };
            inputs = (0..iterations).map(gather).collect();
            ir.put(values[1], &words);
            None
        });
        ir.hook("prologue", &[PTR, PTR, PTR, PTR], &[], |values| {
            let &[frame, words, input, partials] = values else { unreachable!() };
            let block = Block { input: Some(input), ..block(frame) };
            let mut runs: Vec<Run> =
                (0..iterations).map(|iteration| block.run(ir.int(iteration))).collect();
            inputs.iter().zip(&mut runs).for_each(|(inputs, run)| run.body.reuse(inputs, words));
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

    fn run(&self, iteration: Value<'c>) -> Run<'b, 'c> {
        let (ir, len) = (self.scope.ir, self.order.run);
        let col = ir.scaled(
            ir.scaled(iteration, self.threads, ir.id("gpu.thread_id", 'x')),
            len,
            self.first,
        );
        let exists = ir.below(col, self.end);
        let col = ir.arith("select", &[exists, col, ir.arith("subi", &[self.end, ir.int(len)])]);
        Run { body: self.scope.body([self.frame, self.row, col], len), col, exists }
    }

    /// The whole loop, for runs that stay in registers.
    fn held(&self, mut runs: Vec<Run<'b, 'c>>, partials: Value<'c>) {
        let unquantized = self.scope.ir.local(F32, 8);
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
        runs.iter_mut().for_each(|run| self.finish(run, unquantized));
    }

    /// The whole loop, for a span that is too long for that.
    fn looped(&self, iterations: usize, partials: Value<'c>) {
        let (ir, mut totals) = (self.scope.ir, Vec::new());
        let (unquantized, bounds) =
            (ir.local(F32, 8), [0, iterations, 1].map(|bound| ir.int(bound)));
        let run = |iteration: Value<'c>, totals: &[Value<'c>]| {
            let mut run = self.run(iteration);
            totals.iter().enumerate().for_each(|(n, &total)| run.body.bind(Var::Acc(n), total));
            run
        };
        for (n, (kind, term)) in self.rows.reductions.iter().enumerate() {
            let each = ir.op("scf.for", &[&bounds[..], &[self.identity(*kind)]].concat());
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
            self.finish(&mut run(values[0], &totals), unquantized);
            ir.op("scf.yield", &[]).effect();
        });
        each.effect();
    }

    fn finish(&self, run: &mut Run<'b, 'c>, unquantized: Value<'c>) {
        let (ir, stores) = (self.scope.ir, &self.rows.stores);
        let special = self.input.map_or_else(|| self.scope.quantizing(stores), |_| stores.first());
        let special = special
            .map(|store| (store, run.body.lanes(&store.value), run.body.value(&store.row, 0)));
        let is_plain = |&store: &&Store| {
            special.as_ref().is_none_or(|special| !std::ptr::eq(store, special.0))
        };
        // Every block of a matmul runs its prologue, and the first stores for them all.
        let leads = |_| {
            let place = ir.arith("ori", &['x', 'y'].map(|axis| ir.id("gpu.block_id", axis)));
            ir.arith("andi", &[run.exists, ir.equal(place, ir.int(0))])
        };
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
        ir.put(unquantized, &values);
        match slot.element {
            Element::Q8 => {
                let unit = ir.element(start, BLOCK_Q8, ir.arith("divui", &[run.col, ir.int(UNIT)]));
                ir.call("store_q8", &[unquantized, unit, exists], &[])
            }
            Element::Blocks(format) => ir.call(
                &format!("store_{}", format.name.to_lowercase()),
                &[unquantized, start, ir.int(slot.width), run.col, exists],
                &[],
            ),
            _ => {
                ir.call("store_eight", &[unquantized, ir.element(start, F32, run.col), exists], &[])
            }
        };
    }

    fn identity(&self, kind: Reduction) -> Value<'c> {
        let value: f32 = if kind == Reduction::Max { f32::NEG_INFINITY } else { 0.0 };
        self.scope.ir.literal(value.to_bits(), F32)
    }

    fn fold(&self, kind: Reduction, a: Value<'c>, b: Value<'c>) -> Value<'c> {
        let prim = if kind == Reduction::Max { Prim::Max } else { Prim::Add };
        apply(self.scope.ir, prim, Type::F32, &[a, b])
    }

    fn fold_all(&self, kind: Reduction, how: Fold, values: &[Value<'c>]) -> Value<'c> {
        how.apply(values, &|a, b| self.fold(kind, a, b))
    }

    fn fold_run(&self, kind: Reduction, run: &mut Run<'b, 'c>, term: &Expr) -> Value<'c> {
        let part = self.fold_all(kind, self.order.within_run, &run.body.lanes(term));
        self.scope.ir.arith("select", &[run.exists, part, self.identity(kind)])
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
        let bits = 0..self.order.group_size().ilog2() as usize;
        let parts: Vec<Value> = parts.iter().map(|&part| bits.clone().fold(part, across)).collect();
        let warps = self.order.groups();
        if warps == 1 && self.input.is_none() {
            return parts[0];
        }
        let thread = ir.id("gpu.thread_id", 'x');
        let [warp, lane] = ["divui", "remui"].map(|name| ir.arith(name, &[thread, ir.int(WARP)]));
        ir.when(ir.equal(lane, ir.int(0)), || {
            for (iteration, &part) in parts.iter().enumerate() {
                let place =
                    ir.field(ir.element(partials, F32, warp), F32, iteration * self.threads / WARP);
                ir.op("llvm.store", &[part, place]).effect();
            }
        });
        ir.op("gpu.barrier", &[]).effect();
        let read = |n: usize| {
            let alignment = 4 << (n | 4).trailing_zeros();
            let load = ir.op("llvm.load", &[ir.field(partials, F32, n)]);
            load.with("alignment", format!("{alignment} : i64")).result(F32)
        };
        self.fold_all(kind, self.order.across_groups, &Vec::from_iter((0..warps).map(read)))
    }
}
