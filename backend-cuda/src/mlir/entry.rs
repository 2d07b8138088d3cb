//! A kernel's entry point, and the hooks that its skeleton calls.
//!
//! Every entry point takes the row count, a clock, the workspace and the counters, and then the
//! buffer in each slot.

use whipcrack_core::graph::Element;
use whipcrack_core::plan::{Fetch, Kernel, Matmul, Store};
use whipcrack_lowering::Matrix;

use super::body::Scope;
use super::builder::{Builder, I32, PTR, Value};
use super::weights::Wanted;
use crate::schedule::{Schedule, Signature};

/// Fills the body of a kernel's `gpu.module`.
pub(super) fn kernel(ir: &Builder, signature: &Signature) {
    let (scope, schedule) = (Scope { ir, slots: &signature.slots }, &signature.schedule);
    ir.constant("ARCH", signature.capability as usize);
    ir.constant("THREADS", schedule.threads);
    ir.constant("RUN", schedule.epilogue_run);
    schedule.constants.iter().for_each(|&(name, value)| ir.constant(name, value));
    hooks(scope, &signature.kernel, schedule);

    let parameters = [&[I32][..], &vec![PTR; 3 + signature.slots.len()]].concat();
    let mut entry = ir.op("gpu.func", &[]).named(&entry_name(signature)).with("gpu.kernel", "unit");
    entry = entry.with("function_type", format!("({}) -> ()", parameters.join(", ")));
    entry = entry.with("known_block_size", format!("array<i32: {}, 1, 1>", schedule.threads));
    if let Some(blocks) = schedule.min_resident_blocks {
        entry = entry.with("nvvm.minctasm", format!("{blocks} : i32"));
    }
    let entry = entry.region(&parameters, |values| {
        let &[rows, clock, workspace, counters, ref buffers @ ..] = values else { unreachable!() };
        let frame = ir.local(PTR, buffers.len());
        ir.put(frame, buffers);
        let rows = if signature.one_row { ir.int(1) } else { rows };
        run(scope, signature, [frame, rows], [workspace, counters]);
        ir.call("record_time", &[clock], &[]);
        ir.op("gpu.return", &[]).effect();
    });
    entry.effect();
}

pub(crate) fn entry_name(signature: &Signature) -> String {
    format!("{}_kernel", signature.schedule.skeleton)
}

fn run<'b, 'c>(
    scope: Scope<'b, 'c>,
    signature: &'b Signature,
    start: [Value<'c>; 2],
    workspace: [Value<'c>; 2],
) {
    let (ir, schedule, frame) = (scope.ir, &signature.schedule, start[0]);
    let call = |rest: &[Value<'c>]| drop(ir.call(schedule.skeleton, &[&start, rest].concat(), &[]));
    match &signature.kernel {
        Kernel::Rows(rows) => scope.row_kernel(rows, schedule, frame),
        Kernel::Gather(_) | Kernel::TopK(_) => call(&[]),
        Kernel::Cutoff(_) => call(&workspace[..1]),
        Kernel::ArgMax(_) | Kernel::Largest(_) => call(&workspace),
        Kernel::Attention(a) => {
            let operands = [a.queries, a.keys, a.values, a.pages].map(|id| scope.buffer(frame, id));
            call(&[&operands[..], &workspace].concat());
        }
        Kernel::DeltaRule(rule) => {
            let log = rule.recurrence.log().map(|&log| scope.buffer(frame, log));
            call(&[scope.buffer(frame, rule.states), log.unwrap_or(workspace[0])]);
        }
        Kernel::Fetch(fetch) => {
            let cache = fetch.cache.as_ref().map_or(fetch.source, |&(cache, _)| cache);
            call(
                &[fetch.source, cache, fetch.target, fetch.traffic]
                    .map(|id| scope.buffer(frame, id)),
            );
        }
        Kernel::Admit(admit) => call(&[scope.buffer(frame, admit.table)]),
        Kernel::Matmul(_) if schedule.segments.is_empty() => call(&workspace[..1]),
        // Each segment gets its own copy of the skeleton.
        Kernel::Matmul(matmul) => {
            let (input, mut first) = (scope.buffer(frame, matmul.input), 0);
            let of_all = ir.call("column_block", &[], &[I32])[0];
            for (segment, &blocks) in schedule.segments.iter().enumerate() {
                let block = ir.arith("subi", &[of_all, ir.int(first)]);
                ir.when(ir.below(block, ir.int(blocks)), || {
                    call(&[input, ir.int(segment), block, workspace[0]])
                });
                first += blocks;
            }
        }
    }
}

fn hooks<'b>(scope: Scope<'b, '_>, kernel: &'b Kernel, schedule: &Schedule) {
    let segments: Vec<(usize, &[Store])> = match kernel {
        Kernel::Rows(_) => return,
        Kernel::Admit(admit) => {
            scope.value_hook("admitted", 1, &admit.admitted);
            return scope.value_hook("chosen", 2, &admit.choice.expert);
        }
        Kernel::Fetch(Fetch { choice, cache, place, .. }) => {
            let none = &0_u32.into();
            scope.value_hook("chosen", 2, choice.as_ref().map_or(none, |choice| &choice.expert));
            scope.value_hook("cached", 2, cache.as_ref().map_or(none, |(_, block)| block));
            return scope.value_hook("place", 2, place);
        }
        Kernel::Matmul(matmul) => {
            matmul_hooks(scope, matmul, schedule);
            matmul.segments.iter().map(|segment| (segment.width, &segment.stores[..])).collect()
        }
        Kernel::Gather(gather) => {
            scope.value_hook("table_row", 1, &gather.index);
            scope.weights(&[Matrix::of_gather(gather)], Wanted::Floats);
            vec![(scope.slots[gather.table.0].width, &gather.stores)]
        }
        Kernel::Attention(attention) => {
            scope.value_hook("sequence", 1, &attention.sequence);
            scope.value_hook("position", 1, &attention.position);
            scope.value_hook("text_start", 1, attention.start.as_ref().unwrap_or(&0_u32.into()));
            scope.value_hook("sink", 1, attention.sink.as_ref().unwrap_or(&0.0.into()));
            vec![(scope.slots[attention.queries.0].width, &attention.stores)]
        }
        Kernel::DeltaRule(rule) => {
            scope.delta_hooks(rule);
            vec![(rule.value_heads * rule.head_size, &rule.stores)]
        }
        Kernel::ArgMax(argmax) => {
            scope.value_hook("value", 2, &argmax.value);
            vec![(1, &argmax.stores)]
        }
        Kernel::Largest(largest) => {
            scope.value_hook("value", 2, &largest.value);
            vec![(largest.count, &largest.stores)]
        }
        Kernel::Cutoff(cutoff) => {
            scope.value_hook("value", 2, &cutoff.value);
            scope.value_hook("weight", 2, &cutoff.weight);
            scope.value_hook("goal", 1, &cutoff.goal);
            vec![(1, &cutoff.stores)]
        }
        Kernel::TopK(top) => {
            scope.value_hook("value", 2, &top.value);
            vec![(top.count, &top.stores)]
        }
    };
    scope.epilogues(&segments, schedule.epilogue_run);
}

fn matmul_hooks<'b>(scope: Scope<'b, '_>, matmul: &'b Matmul, schedule: &Schedule) {
    scope
        .ir
        .table("segment_operands", matmul.segments.iter().map(|s| s.operands.len()).enumerate());
    let wanted = match (scope.slots[matmul.input.0].element, schedule.skeleton) {
        (Element::F32, _) => Wanted::Floats,
        (Element::Q8, "mmq") => Wanted::CentredCodes,
        _ => Wanted::Codes,
    };
    let matrices = Matrix::of_matmul(matmul);
    scope.weights(&matrices, wanted);
    match schedule.skeleton {
        "multistage" => scope.staged_weights(&matrices),
        "wgmma" => scope.located_weights(&matrices),
        _ => {}
    }
    matmul.routing.iter().for_each(|routing| scope.value_hook("expert_of", 1, &routing.expert));
    matmul.gathered_row.iter().for_each(|row| scope.value_hook("gathered_row", 2, row));
    matmul.prologue.iter().for_each(|rows| scope.prologue(rows, schedule));
}
