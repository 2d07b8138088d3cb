//! What a caller can choose.

use std::str::FromStr;

use whipcrack_core::formats::{Q4_0, Q8_0};
use whipcrack_core::graph::Element;
use whipcrack_models::forward::Pooling;

/// How a [`Session`](crate::Session) is set up. Start from the default and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// What runs the model.
    pub backend: BackendChoice,
    /// The backend's device, by its [index](whipcrack_core::backend::Device::index); by default the best.
    pub device: Option<usize>,
    /// Several GPUs that take the layers in this order, in place of that one; none by default.
    pub split: Vec<SplitPart>,
    /// Positions in the KV cache, shared by all sequences. By default, the model's training length
    /// up to 8192, halved until it fits the device.
    pub context: Option<usize>,
    /// How the cache holds keys.
    pub key_type: CacheType,
    /// How the cache holds values.
    pub value_type: CacheType,
    /// The most prompt tokens that are computed at once. It changes no result.
    pub chunk: usize,
    /// The most sequences that are alive at once.
    pub sequences: usize,
    /// The most draft tokens that a sequence takes from n-gram lookup or a draft model, up to 31;
    /// zero for none. It changes no result.
    pub draft: usize,
    /// The draft tokens that it takes from the model's own block for multi-token prediction, up to
    /// 7, if the file has one and the device has room; zero for none. It changes no result.
    pub mtp: usize,
    /// How many checkpoints of a recurrent model's state all sequences share; never fewer than two.
    /// By default eight for each sequence, within 2 GiB and half of the memory that is left.
    pub checkpoints: Option<usize>,
    /// The most bytes of host memory for prompts that a [`Scheduler`](crate::Scheduler) evicts from
    /// the device; none by default, and never over half of what the host has free. It changes no result.
    pub host_cache: usize,
    /// Whether to make room for the logits of many prompt tokens at once, which speeds up
    /// [`Session::prefill_logits`](crate::Session::prefill_logits).
    pub all_logits: bool,
    /// Whether the plans are an [`Embedder`](crate::Embedder)'s, as an encoder's always are.
    pub embeddings: bool,
    /// An embedder's pooling. By default it is the file's; or else rank for a reranker, the mean for
    /// another encoder, and the last token for a decoder.
    pub pooling: Option<Pooling>,
    /// Whether routers keep a [record](crate::Session::routes), for one sequence.
    #[doc(hidden)]
    pub trace_routes: bool,
    /// Threads for the CPU backend, or for the CPU's [share](Offload::cpu_share); by default one for each core.
    pub threads: Option<usize>,
    /// A compute capability, such as 86, whose kernels and schedules CUDA is to use on a newer card.
    pub cuda_arch: Option<u32>,
    /// One subgroup size for all of Vulkan's kernels; by default the best for each.
    pub subgroup_size: Option<usize>,
    /// A class of Vulkan device, from [`profiles`](crate::devices::profiles), to plan for in place of a real
    /// one. Such a [`Blueprint`](crate::Blueprint) cannot be loaded.
    pub profile: Option<String>,
    /// The most bytes to take of a device's memory.
    pub memory_limit: Option<usize>,
    /// The bytes of that, and of the device's memory, which a draft model takes.
    pub(crate) reserved_memory: usize,
    /// Which weights may or must stay in host memory. It changes no result.
    pub offload: Offload,
    /// The most bytes in one buffer.
    pub buffer_limit: Option<usize>,
    /// Optimizations to leave out, from [`switches`](crate::devices::switches).
    pub disabled: Vec<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            backend: BackendChoice::Auto,
            device: None,
            split: Vec::new(),
            context: None,
            key_type: CacheType::F16,
            value_type: CacheType::F16,
            chunk: 512,
            sequences: 1,
            draft: 0,
            mtp: 0,
            checkpoints: None,
            host_cache: 0,
            all_logits: false,
            embeddings: false,
            pooling: None,
            trace_routes: false,
            threads: None,
            cuda_arch: None,
            subgroup_size: None,
            profile: None,
            memory_limit: None,
            reserved_memory: 0,
            offload: Offload::default(),
            buffer_limit: None,
            disabled: Vec::new(),
        }
    }
}

impl Options {
    pub(crate) fn enables(&self, switch: &str) -> bool {
        self.disabled.iter().all(|name| name != switch)
    }
}

/// Limits on the weights that a graphics card holds. The others stay in host memory, and cross the
/// bus as they are needed. A limit is on their size, not on which they are: the experts that may be on
/// the card are a cache for all that are not.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Offload {
    /// Whether more weights leave the card if the model does not fit it.
    pub automatic: bool,
    /// The card holds at most as much as this many layers' weights.
    pub device_layers: Option<usize>,
    /// It holds at most as much as the experts of all but this many layers, and the bytes below.
    pub host_expert_layers: usize,
    /// Further bytes of experts that it may hold.
    pub expert_cache: usize,
    /// [`Options::chunk`] grows up to this while there is room, as each chunk takes the weights over
    /// the bus again.
    pub largest_chunk: usize,
    /// The CPU's share, from 0 to 1, of what a decode step would take over the bus: the rows of
    /// matrices, and the gates and ups of experts that are not cached. By default it follows the
    /// measured speeds of both.
    pub cpu_share: Option<f32>,
}

impl Default for Offload {
    fn default() -> Self {
        Self {
            automatic: true,
            device_layers: None,
            host_expert_layers: 0,
            expert_cache: 0,
            largest_chunk: 4096,
            cpu_share: None,
        }
    }
}

/// One of the GPUs of an [`Options::split`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SplitPart {
    /// What runs it.
    pub backend: BackendChoice,
    /// Its [index](whipcrack_core::backend::Device::index).
    pub device: usize,
    /// Its share of the weights, relative to the others'. Unless all have one, shares follow memory.
    pub share: Option<f32>,
}

impl SplitPart {
    /// With no share of its own.
    pub fn new(backend: BackendChoice, device: usize) -> Self {
        Self { backend, device, share: None }
    }
}

/// A backend, or the freedom to choose one.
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

/// How a KV cache holds keys or values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheType {
    /// Half-precision floats.
    F16,
    /// Int8 with a scale for every 32, in little over half the memory.
    Q8_0,
    /// Four bits with a scale for every 32, in little over a quarter of the memory.
    Q4_0,
}

impl CacheType {
    pub(crate) fn element(self) -> Element {
        match self {
            Self::F16 => Element::F16,
            Self::Q8_0 => Element::Blocks(&Q8_0),
            Self::Q4_0 => Element::Blocks(&Q4_0),
        }
    }
}

impl FromStr for CacheType {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "f16" => Ok(Self::F16),
            "q8_0" => Ok(Self::Q8_0),
            "q4_0" => Ok(Self::Q4_0),
            _ => Err("the cache types are f16, q8_0 and q4_0"),
        }
    }
}
