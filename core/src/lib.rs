//! What every other Whipcrack crate agrees on: model files, weight formats, the graph IR, the
//! kernel expression IR, plans, and the contract between plans and backends.

pub mod expr;
pub mod formats;
pub mod tensor;
