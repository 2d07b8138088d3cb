//! Loads that are made early, and wait in a skeleton's `Inputs` until they are needed.

use whipcrack_core::expr::{Expr, Node, Type, Var};

use super::body::{Body, Scope, type_name};
use super::builder::Value;
use crate::schedule::place;

/// The words that `Inputs` holds. Loads beyond them are made late.
const WORDS: usize = 64;

/// For each load and lane, its word.
#[derive(Default)]
pub(super) struct Inputs(Vec<(Expr, usize, usize)>);

impl<'c> Scope<'_, 'c> {
    /// The loads in some expressions that need none of the skeleton's results, and if `settled`,
    /// none of the earlier steps' either.
    pub fn early_loads<'e>(
        self,
        exprs: impl IntoIterator<Item = &'e Expr>,
        settled: bool,
    ) -> Vec<&'e Expr> {
        let at_hand = |node: &Expr| match node.node() {
            Node::Var(Var::Acc(_) | Var::Pick) => false,
            Node::Load(buffer, _) => !settled || self.slots[buffer.0].settled,
            _ => true,
        };
        let early = |node: &&Expr| {
            matches!(node.node(), Node::Load(..))
                && node.ty() != Type::Bool
                && Expr::schedule([*node]).into_iter().all(at_hand)
        };
        Expr::schedule(exprs).into_iter().filter(early).collect()
    }
}

impl Inputs {
    /// Makes the loads, and adds their values to `words`.
    pub fn gather<'c>(
        body: &mut Body<'_, 'c>,
        loads: &[&Expr],
        words: &mut Vec<Value<'c>>,
    ) -> Self {
        let mut inputs = Self::default();
        for &load in loads {
            if words.len() + body.run <= WORDS {
                let lanes = body.lanes(load).into_iter().enumerate();
                inputs
                    .0
                    .extend(lanes.map(|(lane, value)| (load.clone(), lane, place(words, value))));
            }
        }
        inputs
    }

    /// Tells another body of the same columns where the values are.
    pub fn offer<'c>(&self, scope: Scope<'_, 'c>, body: &mut Body<'_, 'c>, words: Value<'c>) {
        for (load, lane, word) in &self.0 {
            body.assume(load, *lane, scope.ir.get(words, type_name(load.ty()), *word));
        }
    }
}
