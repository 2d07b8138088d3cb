//! The sizes and constants that a file states for its model.

use whipcrack_core::Error;
use whipcrack_core::gguf::Gguf;

use super::experts::Experts;
use super::keys::{Keys, unsupported};
use super::rope::Rope;

const MAX_LAYERS: usize = 1024;
const RMS_EPSILON: &str = "attention.layer_norm_rms_epsilon";
const LAYER_NORM_EPSILON: &str = "attention.layer_norm_epsilon";

/// What every family's file states.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// The layers that make the logits.
    pub layers: Vec<LayerConfig>,
    /// The block for multi-token prediction that follows them, if the file has one.
    pub mtp: Option<LayerConfig>,
    /// Of the residual stream.
    pub width: usize,
    /// Query heads.
    pub heads: usize,
    /// The number of tokens.
    pub vocabulary: usize,
    /// The longest sequence that the model was trained on.
    pub trained_context: usize,
    /// Of the norms.
    pub epsilon: f32,
    /// The rotations of the layers that see every position.
    pub rope: Rope,
    /// Present if any layer can be windowed.
    pub sliding: Option<Sliding>,
    /// Present if any layer is a mixture of experts.
    pub experts: Option<Experts>,
}

/// What may differ from layer to layer.
#[derive(Clone, Copy, Debug)]
pub struct LayerConfig {
    /// The width of the feed-forward network.
    pub ffn: usize,
    /// Heads of keys and values.
    pub kv_heads: usize,
    /// Elements in a head of attention.
    pub head_size: usize,
    /// What it remembers of earlier tokens.
    pub state: StateKind,
}

/// How a layer remembers earlier tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateKind {
    /// Keys and values for every position.
    Paged,
    /// Keys and values for a sliding window.
    Windowed,
    /// A state of fixed size.
    Recurrent,
}

/// Which of a family's layers have which state, unless a file says otherwise.
#[derive(Clone, Copy, Debug)]
pub enum Pattern {
    /// All are paged.
    Paged,
    /// They are windowed, if the file gives a window.
    Windowed {
        /// How often a paged one comes.
        global_every: usize,
        /// Whether they have a RoPE base of their own, and no scaling.
        own_rope: bool,
    },
    /// They are recurrent.
    Recurrent {
        /// How often a paged one comes.
        attention_every: usize,
    },
    /// Those with no KV heads are recurrent.
    ByHeads,
    /// All see a whole text at once, and remember nothing.
    Encoder,
}

/// What the windowed layers have in common.
#[derive(Clone, Debug)]
pub struct Sliding {
    /// The positions that a token sees, its own included.
    pub window: usize,
    /// Their rotations.
    pub rope: Rope,
}

impl Config {
    /// Reads and checks a file of a family with this pattern.
    pub fn read(gguf: &Gguf, pattern: Pattern) -> Result<Self, Error> {
        let keys = Keys::of(gguf)?;
        if let Some((key, _)) =
            gguf.metadata.iter().find(|(key, _)| key.starts_with("prism.hadamard."))
        {
            return Err(unsupported(&format!("a file of Hadamard-rotated weights ({key})")));
        }
        let embeddings = gguf.tensor("token_embd.weight").ok_or_else(|| {
            Error::Unsupported(
                "the file has no weights, only a vocabulary; pass a whole model".into(),
            )
        })?;
        let blocks = keys.size_up_to("block_count", MAX_LAYERS)?;
        let trailing = keys.optional_size("nextn_predict_layers")?.unwrap_or(0);
        if trailing >= blocks {
            return Err(keys.malformed("nextn_predict_layers", trailing));
        }
        let count = blocks - trailing;
        let width = keys.size("embedding_length", None)?;
        let heads = keys.size("attention.head_count", None)?;
        let head_size = keys.size("attention.key_length", Some(width / heads))?;
        let least = usize::from(!matches!(pattern, Pattern::ByHeads));
        let kv_heads = keys.by_layer("attention.head_count_kv", Some(heads), blocks, least)?;
        let (mut sliding, mut windowed_head) = (None, head_size);
        let (kind, marked) = match (pattern, keys.optional_size("attention.sliding_window")?) {
            (Pattern::Windowed { global_every, own_rope }, Some(window)) => {
                const NAME: &str = "attention.sliding_window_pattern";
                windowed_head = keys.size("attention.key_length_swa", Some(head_size))?;
                let rope = match own_rope {
                    true => Rope::sliding(keys, keys.rotated("_swa", windowed_head)?)?,
                    false => Self::rope(gguf)?,
                };
                sliding = Some(Sliding { window, rope });
                (StateKind::Windowed, keys.pattern([NAME; 2], blocks, global_every)?)
            }
            (Pattern::Recurrent { attention_every }, _) => {
                let names = ["attention.recurrent_layers", "full_attention_interval"];
                (StateKind::Recurrent, keys.pattern(names, blocks, attention_every)?)
            }
            (Pattern::ByHeads, _) => {
                (StateKind::Recurrent, kv_heads.iter().map(|&n| n == 0).collect())
            }
            _ => (StateKind::Paged, vec![false; blocks]),
        };
        let experts = Experts::read(keys)?;
        let ffn =
            keys.by_layer("feed_forward_length", experts.map(|experts| experts.ffn), blocks, 1)?;
        let layer = |n: usize| {
            let state = if marked[n] && n < count { kind } else { StateKind::Paged };
            let head_size = if state == StateKind::Windowed { windowed_head } else { head_size };
            LayerConfig { ffn: ffn[n], kv_heads: kv_heads[n], head_size, state }
        };
        let name =
            if matches!(pattern, Pattern::Encoder) { LAYER_NORM_EPSILON } else { RMS_EPSILON };
        let epsilon: f32 = keys.required(name)?;
        if !(0.0..=1.0).contains(&epsilon) {
            return Err(keys.malformed(name, epsilon));
        }
        // Some files count the block and leave its weights out.
        let has_mtp = gguf.tensor(&format!("blk.{count}.nextn.eh_proj.weight")).is_some();
        Ok(Self {
            layers: (0..count).map(layer).collect(),
            mtp: (trailing > 0 && has_mtp).then(|| layer(count)),
            width,
            heads,
            vocabulary: embeddings.rows(),
            trained_context: keys.size("context_length", None)?,
            epsilon,
            rope: Self::rope(gguf)?,
            sliding,
            experts,
        })
    }

    /// What a session must know of a model whose equations bring their own sizes.
    pub fn bare(gguf: &Gguf, vocabulary: usize, rope: Rope) -> Result<Self, Error> {
        Ok(Self {
            vocabulary,
            trained_context: Keys::of(gguf)?.size("context_length", None)?,
            rope,
            ..Self::default()
        })
    }

    /// The rotations that a file states for the layers that see every position.
    pub fn rope(gguf: &Gguf) -> Result<Rope, Error> {
        let keys = Keys::of(gguf)?;
        let share =
            keys.size("embedding_length", None)? / keys.size("attention.head_count", None)?;
        Rope::global(gguf, keys, keys.rotated("", keys.size("attention.key_length", Some(share))?)?)
    }
}
