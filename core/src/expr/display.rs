//! Expressions as text, for plans and error messages.

use std::fmt;

use super::{BufferId, Expr, Node, Prim, Scalar, Type, Var};

impl fmt::Display for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nested = |operand: &Expr| match operand.node() {
            Node::Apply(prim, _) if prim.infix().is_some() => format!("({operand})"),
            _ => operand.to_string(),
        };
        match self.node() {
            Node::Const(value) => write!(f, "{value}"),
            Node::Var(var) => write!(f, "{var}"),
            Node::Load(buffer, [row, col]) => write!(f, "{buffer}[{row}, {col}]"),
            Node::Apply(prim, args) => match prim.infix() {
                Some(operator) => write!(f, "{} {operator} {}", nested(&args[0]), nested(&args[1])),
                None => {
                    let args: Vec<String> = args.iter().map(Expr::to_string).collect();
                    write!(f, "{prim}({})", args.join(", "))
                }
            },
        }
    }
}

impl fmt::Debug for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::F32(x) => write!(f, "{x:?}"),
            Self::U32(x) => write!(f, "{x}"),
            Self::Bool(x) => write!(f, "{x}"),
        }
    }
}

impl fmt::Display for Var {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Row => f.write_str("row"),
            Self::Col => f.write_str("col"),
            Self::Pick => f.write_str("pick"),
            Self::Acc(n) => write!(f, "acc{n}"),
            Self::Field(n) => write!(f, "field{n}"),
            Self::Word(n) => write!(f, "word{n}"),
        }
    }
}

impl fmt::Display for BufferId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "b{}", self.0)
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Prim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cast(ty) => write!(f, "{ty}"),
            _ => f.write_str(&format!("{self:?}").to_lowercase()),
        }
    }
}
