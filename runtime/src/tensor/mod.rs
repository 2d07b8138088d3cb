//! Tensors, with PyTorch's operators and broadcasting, on every backend.
//!
//! An operator checks its operands and computes nothing. A [`Runtime`] plans and runs what a value
//! needs when that is read. A [`Trace`] does the planning once, for many arguments, and
//! [`Model::define`](crate::Model::define) makes a model of an expression.
//!
//! ```
//! use whipcrack_engine::tensor::{Runtime, Tensor, mul, softmax};
//! use whipcrack_engine::{BackendChoice, Options};
//!
//! # fn main() -> Result<(), whipcrack_engine::Error> {
//! let x = Tensor::new(&[2, 2], &[1.0_f32, 1.0, 0.0, 50.0])?;
//! let y = softmax(mul(&x, 2.0)?, -1)?;
//!
//! let mut options = Options::default();
//! options.backend = BackendChoice::Cpu;
//! assert_eq!(Runtime::new(&options)?.read::<f32>(&y)?, [0.5, 0.5, 0.0, 1.0]);
//! # Ok(())
//! # }
//! ```

mod definition;
mod node;
mod operators;
mod runtime;
mod scope;
#[cfg(test)]
mod tests;
mod trace;
mod types;
mod weights;

pub(crate) use definition::Definition;
pub(crate) use node::{Source, walk};
pub use node::{Tensor, VARIABLE};
pub(crate) use operators::encoders;
pub use operators::functions::*;
/// The table as data, from which the bindings and the manual are generated. It may change.
#[doc(hidden)]
pub use operators::{Example, Kind, OPERATORS, Operator, Parameter};
pub use runtime::{Runtime, Statistics};
pub(crate) use scope::{Heads, Scope};
pub use trace::{Stage, Trace};
pub use types::{DataType, Element};
pub use weights::Weights;
