//! The model families, the layers that they share, and the conversion of checkpoints. A family knows
//! no backend and no weight format.
//!
//! This crate is internal, and has no stable API. Programs use `whipcrack-engine`.

#![forbid(unsafe_code)]

#[cfg(feature = "convert")]
pub mod convert;
pub mod diffusion;
pub mod families;
pub mod forward;
pub mod lora;
pub mod random;
pub mod tiny;
pub mod vision;
