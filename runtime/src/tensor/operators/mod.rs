//! The [table](table) of operators, and calls to them.

pub(super) mod axes;
pub(crate) mod encoders;
mod example;
mod experts;
pub(super) mod functions;
mod indexing;
pub(super) mod layers;
mod math;
mod recurrent;
mod table;

use std::sync::Arc;

pub use example::Example;
pub use functions::OPERATORS;
use whipcrack_core::graph::{Builder, Value};

use super::{DataType, Scope, Source, Tensor, VARIABLE};
use crate::Error;

/// A result, or the rule that the operands break.
pub(crate) type Checked<T> = Result<T, &'static str>;

fn require(holds: bool, rule: &'static str) -> Checked<()> {
    if holds { Ok(()) } else { Err(rule) }
}

/// An entry of the table.
pub struct Operator {
    /// Its name in PyTorch, if it is there.
    pub name: &'static str,
    /// The heading that it is listed under.
    pub group: &'static str,
    /// What it gives, in lines that each start with a space.
    pub about: &'static str,
    /// What it takes.
    pub parameters: &'static [Parameter],
    /// Calls, and what they must give.
    pub examples: &'static [Example],
    define: for<'g> fn(&Scope<'g>, &[Argument]) -> Checked<Value<'g>>,
}

/// One thing that an [`Operator`] takes.
pub struct Parameter {
    /// Its name.
    pub name: &'static str,
    /// What it is.
    pub kind: Kind,
    /// As JSON, for the languages that have defaults.
    pub default: Option<&'static str>,
}

/// What a [`Parameter`] can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Kind {
    Tensor,
    /// A tensor, or none.
    Optional,
    Tensors,
    Int,
    Ints,
    Float,
    Flag,
    Type,
}

pub(super) enum Argument {
    /// Any of the three kinds.
    Tensors(Vec<Tensor>),
    Int(i64),
    Ints(Vec<i64>),
    Float(f32),
    Flag(bool),
    Type(DataType),
}

/// An operator with arguments that suit it.
pub(crate) struct Call {
    operator: &'static Operator,
    arguments: Vec<Argument>,
}

impl Operator {
    /// Checks the arguments and finds the result's shape, by writing the call into an empty graph.
    pub(super) fn call(&'static self, arguments: Vec<Argument>) -> Result<Tensor, Error> {
        let (call, g) = (Call { operator: self, arguments }, Builder::default());
        let mut scope = Scope::new(&g);
        for operand in call.operands() {
            let value = match operand.source() {
                Source::Weights(weights) => scope.weights(&weights),
                _ => scope.state(String::new(), operand),
            };
            scope.bind(operand, value);
        }
        let result = call.write(&scope)?;
        let dims = result.shape();
        let lens = dims.iter().map(|dim| dim.fixed().map_or(VARIABLE, |len| len as i64));
        Ok(Tensor::of(result.ty(), lens.collect(), Source::Call(Arc::new(call))))
    }
}

impl Call {
    pub fn operands(&self) -> impl Iterator<Item = &Tensor> {
        self.arguments.iter().flat_map(|argument| match argument {
            Argument::Tensors(tensors) => &tensors[..],
            _ => &[],
        })
    }

    /// Adds its equations to a graph in which its operands are bound.
    pub fn write<'g>(&self, scope: &Scope<'g>) -> Result<Value<'g>, Error> {
        let result = (self.operator.define)(scope, &self.arguments);
        // After a mistake in the graph, shapes mean nothing, nor does what was said of them.
        scope.g.check().map_err(|error| error.rule).and(result).map_err(|rule| {
            let arguments = Vec::from_iter(self.arguments.iter().filter_map(Argument::describe));
            let name = self.operator.name;
            Error::Invalid(format!("{name} cannot take ({}): {rule}", arguments.join(", ")))
        })
    }
}

impl Argument {
    fn describe(&self) -> Option<String> {
        Some(match self {
            Self::Tensors(tensors) if tensors.is_empty() => return None,
            Self::Tensors(tensors) => {
                Vec::from_iter(tensors.iter().map(|tensor| format!("{tensor:?}"))).join(", ")
            }
            Self::Int(value) => value.to_string(),
            Self::Ints(values) => format!("{values:?}"),
            Self::Float(value) => format!("{value:?}"),
            Self::Flag(value) => value.to_string(),
            Self::Type(value) => value.ty().to_string(),
        })
    }
}
