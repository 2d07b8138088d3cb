//! Why a graph has no plan.

use super::Invalid;
use crate::graph;

/// Why there is no plan.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A buffer that cannot be split exceeds the device's limit.
    #[error(
        "{buffer} needs {bytes} bytes, but the device's buffers hold at most {limit}; \
         use a smaller context (-c) or chunk (-ub)"
    )]
    TooLarge {
        /// The buffer, as a plan prints it.
        buffer: String,
        /// Its size.
        bytes: usize,
        /// The device's limit.
        limit: usize,
    },
    /// A pass has a bug.
    #[error("pass {0} broke the graph ({1}); try --disable {0}")]
    BrokenGraph(&'static str, graph::Error),
    /// A pass has a bug.
    #[error("pass {0} broke the plan ({1}); try --disable {0}")]
    BrokenPlan(&'static str, Invalid),
    /// Moving weights to host memory has a bug.
    #[error("placement broke the plan ({0}); try a smaller model or context (-c)")]
    BrokenPlacement(Invalid),
}
