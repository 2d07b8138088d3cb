//! Merging steps that could run side by side, such as the query, key and value projections and
//! the norms of their heads.

use whipcrack_core::expr::{Expr, Prim, Var};
use whipcrack_core::plan::{Kernel, Matmul, Role, RowLoop, Store};

use crate::rewrite::{Fusion, Patch};

/// Each segment is compiled apart, so merging more than this buys little and compiles slowly.
const MAX_SEGMENTS: usize = 4;

/// Makes an earlier matmul's segments part of step `at`. Their formats may differ.
pub(super) fn matmuls(fusion: &Fusion, at: usize) -> Vec<Patch> {
    let own = &fusion.step(at).kernel;
    let Kernel::Matmul(later @ Matmul { routing: None, .. }) = own else { return Vec::new() };
    let merge = |&sibling: &usize| {
        let kernel = &fusion.step(sibling).kernel;
        let Kernel::Matmul(earlier @ Matmul { routing: None, .. }) = kernel else { return None };
        let segments = [&earlier.segments[..], &later.segments].concat();
        let apart = kernel.writes().is_disjoint(&own.writes());
        (earlier.input == later.input && apart && segments.len() <= MAX_SEGMENTS).then(|| Patch {
            absorbed: vec![sibling],
            kernel: Kernel::Matmul(Matmul { segments, ..later.clone() }),
        })
    };
    fusion.readers(later.input).range(..at).rev().filter_map(merge).collect()
}

/// Lays a run of like reductions, which ends at step `at`, end to end in one loop. Each column then
/// loads for all of them, which costs less than their launches only while rows are few.
pub(super) fn row_loops(fusion: &Fusion, at: usize) -> Vec<Patch> {
    let Some(last) = fusion.reducing(at).filter(|_| fusion.step(at).role == Role::Decode) else {
        return Vec::new();
    };
    let kinds = |rows: &RowLoop| Vec::from_iter(rows.reductions.iter().map(|(kind, _)| *kind));
    let alike = |other: usize| {
        let rows =
            fusion.reducing(other).filter(|_| fusion.step(other).rows == fusion.step(at).rows);
        rows.filter(|rows| rows.span == last.span && kinds(rows) == kinds(last))
    };
    if fusion.after(at).next().and_then(alike).is_some() {
        return Vec::new();
    }
    let (mut absorbed, mut loops) = (Vec::new(), vec![last]);
    for earlier in fusion.before(at).take(MAX_SEGMENTS - 1) {
        let apart = absorbed.iter().chain([&at]).all(|&later| !fusion.conflict(earlier, later));
        let Some(rows) = alike(earlier).filter(|_| apart) else { break };
        absorbed.push(earlier);
        loops.insert(0, rows);
    }
    let patch = (loops.len() > 1).then(|| Patch { absorbed, kernel: end_to_end(&loops) });
    patch.into_iter().collect()
}

fn end_to_end(loops: &[&RowLoop]) -> Kernel {
    let mut all = RowLoop { width: 0, stores: Vec::new(), ..loops[0].clone() };
    for &&RowLoop { width, ref reductions, ref stores, .. } in loops {
        let start = all.width;
        // Outside its own columns a loop wraps round, so that its loads stay in bounds.
        let col = [(Var::Col, (Var::Col + (start.next_multiple_of(width) - start)) % width)];
        let own = (Var::Col - start).binary(Prim::Less, width);
        for ((_, all), (_, term)) in all.reductions.iter_mut().zip(reductions) {
            let term: Expr = term.substitute(&col);
            *all = if start == 0 { term } else { own.select(term, &*all) };
        }
        let moved = stores.iter().map(|store| store.map(|expr| expr.substitute(&col)));
        all.stores.extend(moved.map(|store| Store { when: &store.when & &own, ..store }));
        all.width += width;
    }
    Kernel::Rows(all)
}
