//! What a caller can choose.

use std::str::FromStr;

/// How a [`Session`](crate::Session) is set up. Start from the default and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// What runs the model.
    pub backend: BackendChoice,
    /// The backend's device, by its [index](crate::Device::index); by default the best.
    pub device: Option<usize>,
    /// Positions in the KV cache, shared by all sequences. By default, the model's training length
    /// up to 8192, halved until it fits the device.
    pub context: Option<usize>,
    /// The most prompt tokens that are computed at once. It changes no result.
    pub chunk: usize,
    /// The most sequences that are alive at once.
    pub sequences: usize,
    /// Whether to make room for the logits of many prompt tokens at once, which speeds up
    /// [`Session::prefill_logits`](crate::Session::prefill_logits).
    pub all_logits: bool,
    /// Threads for the CPU backend; by default one for each core.
    pub threads: Option<usize>,
    /// A compute capability, such as 86, whose kernels and schedules CUDA is to use on a newer card.
    pub cuda_arch: Option<u32>,
    /// Optimizations to leave out, from [`switches`](crate::switches).
    pub disabled: Vec<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            backend: BackendChoice::Auto,
            device: None,
            context: None,
            chunk: 512,
            sequences: 1,
            all_logits: false,
            threads: None,
            cuda_arch: None,
            disabled: Vec::new(),
        }
    }
}

/// A backend, or leave to choose one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BackendChoice {
    /// The best real GPU, or else the CPU.
    Auto,
    /// An NVIDIA card, in a build with the feature `cuda`.
    Cuda,
    /// Vulkan, on a software device if there is no other.
    Vulkan,
    /// The processor.
    Cpu,
    /// The slow definition of every operation.
    Reference,
}

impl FromStr for BackendChoice {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "auto" => Ok(Self::Auto),
            "cuda" => Ok(Self::Cuda),
            "vulkan" => Ok(Self::Vulkan),
            "cpu" => Ok(Self::Cpu),
            "reference" => Ok(Self::Reference),
            _ => Err("the backends are auto, cuda, vulkan, cpu and reference"),
        }
    }
}

/// How a sequence's tokens are picked. A pick depends on the logits, the seed and the position,
/// and on nothing else.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits before the softmax; zero picks the likeliest token.
    pub temperature: f32,
    /// Chooses among the possible draws.
    pub seed: u32,
}

impl Sampling {
    /// Always the likeliest token.
    pub const GREEDY: Self = Self { temperature: 0.0, seed: 0 };
}
