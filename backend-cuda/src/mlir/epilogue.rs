//! The hooks of `epilogue.cuh`.

use whipcrack_core::expr::{Expr, Var};
use whipcrack_core::plan::Store;
use whipcrack_lowering::EarlyLoads;

use super::body::{Scope, type_name};
use super::builder::{F32, I32, PTR, Value};

/// The floats that each of two operands has among a skeleton's results.
const OPERAND_FLOATS: usize = 8;
/// Where a selection's pick lies, after those.
const PICK: usize = 2 * OPERAND_FLOATS;

impl<'c> Scope<'_, 'c> {
    /// Defines a hook that returns an expression of a row or a column, or of both.
    pub fn value_hook(self, name: &str, coordinates: usize, expr: &Expr) {
        self.ir.hook(name, &[PTR, I32, I32][..=coordinates], &[type_name(expr.ty())], |values| {
            Some(self.body([values[0], values[1], values[coordinates]], 1).value(expr, 0))
        });
    }

    /// Defines the epilogue of each segment, given with its width, for `run` columns at a time.
    pub fn epilogues(self, segments: &[(usize, &[Store])], run: usize) {
        let ir = self.ir;
        let stores = || segments.iter().map(|&(_, stores)| stores).enumerate();
        ir.table("segment_width", segments.iter().map(|&(width, _)| width).enumerate());
        ir.table(
            "epilogue_quantizes",
            stores().map(|(n, stores)| (n, self.quantizing(stores).is_some().into())),
        );
        ir.hook("epilogue_q8_output", &[PTR, I32], &[PTR], |values| {
            let quantized = stores().filter_map(|(n, stores)| Some((n, self.quantizing(stores)?)));
            let choose = |other: Value<'c>, (n, store): (usize, &Store)| {
                let own = self.buffer(values[0], store.buffer);
                ir.arith("select", &[ir.equal(values[1], ir.int(n)), own, other])
            };
            Some(quantized.fold(ir.op("llvm.mlir.zero", &[]).result(PTR), choose))
        });

        let mut all_inputs: Vec<EarlyLoads> = Vec::new();
        ir.cases("epilogue_inputs", (&[PTR, I32, I32, I32, PTR], 1), stores(), |values, stores| {
            let &[frame, _, row, col, inputs] = values else { unreachable!() };
            let (loads, mut words) =
                (self.early_loads(stores.iter().flat_map(Store::exprs), false), Vec::new());
            all_inputs.push(self.body([frame, row, col], run).load_early(&loads, &mut words));
            ir.put(inputs, &words);
        });

        let cases = stores().zip(&all_inputs).map(|((n, stores), inputs)| (n, (stores, inputs)));
        let parameters = [PTR, I32, I32, I32, PTR, PTR, PTR];
        ir.cases("epilogue_stores", (&parameters, 1), cases, |values, (stores, early)| {
            let &[frame, _, row, col, inputs, results, unquantized] = values else {
                unreachable!()
            };
            let mut body = self.body([frame, row, col], run);
            body.reuse(early, inputs);
            let used = Expr::schedule(stores.iter().flat_map(Store::exprs));
            if used.iter().any(|node| node.is(Var::Pick)) {
                body.bind(Var::Pick, ir.get(results, I32, PICK));
            }
            for n in (0..2).filter(|&n| used.iter().any(|node| node.is(Var::Acc(n)))) {
                (0..run).for_each(|lane| {
                    body.assume(
                        &Var::Acc(n).into(),
                        lane,
                        ir.get(results, F32, OPERAND_FLOATS * n + lane),
                    )
                });
            }
            let quantized = self.quantizing(stores);
            quantized.inspect(|store| ir.put(unquantized, &body.lanes(&store.value)));
            body.stores(
                &Vec::from_iter(stores.iter().filter(|&store| Some(store) != quantized)),
                None,
            );
        });
    }
}
