//! How expressions vary over a *run* of neighbouring columns, each of which is a *lane*.
//!
//! A thread that takes a run computes once what its lanes share, and makes one wide access where
//! they would make neighbouring ones.

use std::collections::HashMap;

use whipcrack_core::expr::{Expr, Node, Prim, Var};

/// Bounds the strides and multiples that are tracked, so that the product of two fits 32 bits.
const LIMIT: u32 = 1 << 15;

/// A value that grows evenly from lane to lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lanes {
    /// How much it grows; zero if all lanes share it.
    pub stride: u32,
    /// A power of two that divides it in the first lane.
    pub multiple: u32,
}

impl Lanes {
    /// What is known of an expression in runs of `run` columns, a power of two, that start at
    /// multiples of it. [`Var::Acc`] counts as different in each lane.
    pub fn of(expr: &Expr, run: u32) -> Option<Self> {
        let mut known: HashMap<&Expr, Option<Self>> = HashMap::new();
        for node in Expr::schedule([expr]) {
            let operands: Option<Vec<Self>> = node.operands().iter().map(|x| known[x]).collect();
            known.insert(node, operands.and_then(|operands| Self::step(node, &operands, run)));
        }
        known[expr]
    }

    /// Whether all lanes share the value.
    pub fn are_uniform(expr: &Expr, run: u32) -> bool {
        Self::of(expr, run).is_some_and(|lanes| lanes.stride == 0)
    }

    fn step(expr: &Expr, operands: &[Self], run: u32) -> Option<Self> {
        let shared = |multiple: u32| Some(Self { stride: 0, multiple });
        let constant = expr.operands().last().and_then(Expr::constant).map(|value| value.bits());
        // Whether a run of the value stays between two multiples of a divisor.
        let stays = |x: Self, divisor: Self| {
            divisor.stride == 0 && x.stride * (run - 1) < x.multiple.min(divisor.multiple)
        };
        match (expr.node(), operands) {
            (Node::Const(value), _) => {
                shared(1 << value.bits().trailing_zeros().min(LIMIT.ilog2()))
            }
            (Node::Var(Var::Col), _) => Some(Self { stride: u32::from(run > 1), multiple: run }),
            (Node::Var(Var::Acc(_)), _) => None,
            (Node::Apply(Prim::Add, _), &[a, b]) => Some(Self {
                stride: a.stride.checked_add(b.stride).filter(|&stride| stride < LIMIT)?,
                multiple: a.multiple.min(b.multiple),
            }),
            (Node::Apply(Prim::Mul, _), &[a, b]) if constant.is_some() => Some(Self {
                stride: a.stride.checked_mul(constant?).filter(|&stride| stride < LIMIT)?,
                multiple: (a.multiple * b.multiple).min(LIMIT),
            }),
            (Node::Apply(Prim::Sub, _), &[a, b]) if b.stride == 0 => {
                Some(Self { multiple: a.multiple.min(b.multiple), ..a })
            }
            (Node::Apply(Prim::Div | Prim::Less, _), &[a, b]) if stays(a, b) => shared(1),
            (Node::Apply(Prim::Rem, _), &[a, b]) if stays(a, b) => {
                Some(Self { multiple: a.multiple.min(b.multiple), ..a })
            }
            _ if operands.iter().all(|operand| operand.stride == 0) => shared(1),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use whipcrack_core::expr::Scalar;

    use super::*;

    #[test]
    fn what_is_claimed_holds_in_every_run() {
        let col = || Expr::from(Var::Col);
        let cases: [(Expr, Option<u32>); 9] = [
            ((col() - 16_u32).binary(Prim::Less, 24_u32), Some(0)),
            ((col() - 16_u32).binary(Prim::Less, 20_u32), None),
            (col() / 32_u32 * 32_u32 + col() + 32_u32, Some(1)),
            (col() % 32_u32 * 2_u32 + 1_u32, Some(2)),
            (Var::Row * 12_u32 + col() / 8_u32, Some(0)),
            (col() / 4_u32, None),
            (col() % 12_u32, None),
            ((col() + 4_u32) % 8_u32, None),
            (col() * col(), None),
        ];
        for (expr, stride) in cases {
            let lanes = Lanes::of(&expr, 8);
            assert_eq!(lanes.map(|lanes| lanes.stride), stride, "{expr}");
            let at =
                |col: u32| expr.eval(&|var| Scalar::U32(if var == Var::Col { col } else { 3 }));
            for (lanes, col) in lanes.iter().flat_map(|lanes| (0..200).map(move |col| (lanes, col)))
            {
                let first = at(col / 8 * 8).bits();
                assert_eq!(first % lanes.multiple, 0, "{expr}");
                assert_eq!(at(col).bits(), first + col % 8 * lanes.stride, "{expr}");
            }
        }
    }
}
