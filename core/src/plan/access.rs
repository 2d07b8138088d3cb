//! What a kernel reads and writes, for the passes that reorder and rewrite steps.

use std::collections::BTreeSet;

use super::{
    ArgMax, Attention, Cutoff, DeltaRule, Fetch, Gather, Kernel, Largest, RowLoop, Store, TopK,
};
use crate::expr::{BufferId, Expr, Node};

impl RowLoop {
    fn exprs_mut(&mut self) -> impl Iterator<Item = &mut Expr> {
        self.reductions.iter_mut().map(|(_, value)| value).chain(exprs_mut(&mut self.stores))
    }
}

fn exprs_mut(stores: &mut [Store]) -> impl Iterator<Item = &mut Expr> {
    stores.iter_mut().flat_map(|s| [&mut s.row, &mut s.col, &mut s.value, &mut s.when])
}

impl Kernel {
    /// Each list of stores that reaches memory.
    pub fn epilogues(&self) -> Vec<&[Store]> {
        match self {
            Self::Matmul(m) => {
                let prologue = m.prologue.iter().map(|rows| &rows.stores[1..]);
                m.segments.iter().map(|s| &s.stores[..]).chain(prologue).collect()
            }
            Self::Rows(RowLoop { stores, .. })
            | Self::Gather(Gather { stores, .. })
            | Self::Attention(Attention { stores, .. })
            | Self::DeltaRule(DeltaRule { stores, .. })
            | Self::Largest(Largest { stores, .. })
            | Self::Cutoff(Cutoff { stores, .. })
            | Self::TopK(TopK { stores, .. })
            | Self::ArgMax(ArgMax { stores, .. }) => vec![stores],
            Self::Fetch(_) | Self::Admit(_) => Vec::new(),
        }
    }

    /// The epilogues, without a prologue's stores, for a pass to change.
    pub fn epilogues_mut(&mut self) -> Vec<&mut Vec<Store>> {
        match self {
            Self::Matmul(matmul) => matmul.segments.iter_mut().map(|s| &mut s.stores).collect(),
            Self::Rows(RowLoop { stores, .. })
            | Self::Gather(Gather { stores, .. })
            | Self::Attention(Attention { stores, .. })
            | Self::DeltaRule(DeltaRule { stores, .. })
            | Self::Largest(Largest { stores, .. })
            | Self::Cutoff(Cutoff { stores, .. })
            | Self::TopK(TopK { stores, .. })
            | Self::ArgMax(ArgMax { stores, .. }) => vec![stores],
            Self::Fetch(_) | Self::Admit(_) => Vec::new(),
        }
    }

    /// Every expression that may hold a load.
    pub fn exprs_mut(&mut self) -> Vec<&mut Expr> {
        match self {
            Self::Rows(rows) => rows.exprs_mut().collect(),
            Self::Matmul(m) => {
                let epilogues = m.segments.iter_mut().flat_map(|s| exprs_mut(&mut s.stores));
                let prologue = m.prologue.iter_mut().flat_map(RowLoop::exprs_mut);
                let expert = m.routing.as_mut().map(|r| &mut r.expert);
                prologue.chain(epilogues).chain(expert).chain(&mut m.gathered_row).collect()
            }
            Self::Gather(g) => exprs_mut(&mut g.stores).chain([&mut g.index]).collect(),
            Self::Attention(a) => {
                let place = [&mut a.sequence, &mut a.position];
                exprs_mut(&mut a.stores)
                    .chain(place)
                    .chain(&mut a.start)
                    .chain(&mut a.sink)
                    .collect()
            }
            Self::DeltaRule(d) => {
                let inputs = [&mut d.query, &mut d.key, &mut d.value, &mut d.decay, &mut d.beta];
                exprs_mut(&mut d.stores).chain(inputs).chain(d.recurrence.parts_mut().0).collect()
            }
            Self::ArgMax(ArgMax { value, stores, .. })
            | Self::TopK(TopK { value, stores, .. })
            | Self::Largest(Largest { value, stores, .. }) => {
                exprs_mut(stores).chain([value]).collect()
            }
            Self::Cutoff(Cutoff { value, weight, goal, stores, .. }) => {
                exprs_mut(stores).chain([value, weight, goal]).collect()
            }
            Self::Fetch(Fetch { place, choice, cache, .. }) => {
                let chosen = choice.as_mut().map(|choice| &mut choice.expert);
                let cached = cache.as_mut().map(|(_, block)| block);
                chosen.into_iter().chain(cached).chain([place]).collect()
            }
            Self::Admit(admit) => vec![&mut admit.choice.expert, &mut admit.admitted],
        }
    }

    /// The distinct loads in its expressions: a buffer, and a row and column.
    pub fn loads(&self) -> Vec<(BufferId, [Expr; 2])> {
        let mut kernel = self.clone();
        let nodes = Expr::schedule(kernel.exprs_mut().into_iter().map(|expr| &*expr));
        let load = |expr: &Expr| match expr.node() {
            Node::Load(buffer, index) => Some((*buffer, index.clone())),
            _ => None,
        };
        nodes.into_iter().filter_map(load).collect()
    }

    /// The buffers that the skeleton itself only reads, as opposed to its expressions.
    pub fn operands(&self) -> Vec<BufferId> {
        match self {
            Self::Rows(_)
            | Self::DeltaRule(_)
            | Self::ArgMax(_)
            | Self::Largest(_)
            | Self::Cutoff(_)
            | Self::TopK(_)
            | Self::Admit(_) => Vec::new(),
            Self::Fetch(f) => f.cache.iter().map(|&(cache, _)| cache).chain([f.source]).collect(),
            Self::Matmul(m) => {
                m.prologue.is_none().then_some(m.input).into_iter().chain(m.weights()).collect()
            }
            Self::Gather(g) => vec![g.table],
            Self::Attention(a) => vec![a.queries, a.keys, a.values, a.pages],
        }
    }

    /// The buffers that the skeleton itself reads and writes.
    pub fn updates(&self) -> Vec<BufferId> {
        match self {
            Self::DeltaRule(d) => {
                [d.states].into_iter().chain(d.recurrence.log().copied()).collect()
            }
            Self::Fetch(fetch) => vec![fetch.target, fetch.traffic],
            Self::Admit(admit) => vec![admit.table],
            _ => Vec::new(),
        }
    }

    /// Every buffer that it reads.
    pub fn reads(&self) -> BTreeSet<BufferId> {
        let loaded = self.loads().into_iter().map(|(buffer, _)| buffer);
        loaded.chain(self.operands()).chain(self.updates()).collect()
    }

    /// Every buffer that it writes.
    pub fn writes(&self) -> BTreeSet<BufferId> {
        let stored = self.epilogues().into_iter().flatten().map(|store| store.buffer);
        stored.chain(self.updates()).collect()
    }

    /// Gives its buffers other handles.
    pub fn rename(&mut self, name: &impl Fn(BufferId) -> BufferId) {
        for expr in self.exprs_mut() {
            *expr = expr.rewrite(|node| match node.node() {
                Node::Load(buffer, [row, col]) => {
                    Some(Expr::load(name(*buffer), node.ty(), row, col))
                }
                _ => None,
            });
        }
        self.epilogues_mut().into_iter().flatten().for_each(|s| s.buffer = name(s.buffer));
        let operands: Vec<&mut BufferId> = match self {
            Self::Rows(_)
            | Self::ArgMax(_)
            | Self::Largest(_)
            | Self::Cutoff(_)
            | Self::TopK(_) => Vec::new(),
            Self::Matmul(m) => {
                let weights =
                    m.segments.iter_mut().flat_map(|s| &mut s.operands).map(|o| &mut o.weights);
                let stored =
                    m.prologue.iter_mut().flat_map(|rows| &mut rows.stores).map(|s| &mut s.buffer);
                weights.chain(stored).chain([&mut m.input]).collect()
            }
            Self::Gather(g) => vec![&mut g.table],
            Self::Fetch(Fetch { source, target, traffic, cache, .. }) => {
                let cache = cache.as_mut().map(|(cache, _)| cache);
                [source, target, traffic].into_iter().chain(cache).collect()
            }
            Self::Admit(admit) => vec![&mut admit.table],
            Self::DeltaRule(d) => {
                d.recurrence.parts_mut().1.into_iter().chain([&mut d.states]).collect()
            }
            Self::Attention(a) => vec![&mut a.queries, &mut a.keys, &mut a.values, &mut a.pages],
        };
        operands.into_iter().for_each(|buffer| *buffer = name(*buffer));
    }
}
