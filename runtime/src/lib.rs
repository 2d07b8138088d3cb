//! Runs models: devices, plans, sessions and their state, sampling, scheduling, tensors and tuning.
//!
//! This crate is internal, and has no stable API. Programs use `whipcrack-engine`.

#![forbid(unsafe_code)]

mod blueprint;
pub mod completion;
pub mod devices;
pub mod diffusion;
mod embedder;
pub mod measure;
mod model;
mod options;
pub mod probes;
pub mod sampling;
mod scheduler;
mod session;
mod state;
pub mod tensor;
mod tuning;
mod vision;

pub use blueprint::{Blueprint, Footprint};
pub use embedder::{Embedder, normalize};
pub use model::Model;
pub use options::{BackendChoice, CacheType, Offload, Options, SplitPart};
pub use sampling::{DryBreakers, LogProbabilities, Sampling};
pub use scheduler::{Event, Finish, Generation, Request, Running, Scheduler, Statistics};
pub use session::{Routes, Session, StepTime, Traffic};
pub use state::Sequence;
pub use tuning::{Tuned, tune};
pub use vision::{Picture, Projector};
use whipcrack_core::Error;
use whipcrack_core::backend::Kind;
use whipcrack_core::plan::Role;
pub use whipcrack_models::forward::Pooling;
use whipcrack_text::{ChatTemplate, Grammar, TextError, Tokenizer};
