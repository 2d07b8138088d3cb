//! File types, and the format that each gives to each tensor.
//!
//! The mixes are those of `llama-quantize`, so that a name such as Q4_K_M means
//! the same size and quality whoever made the file.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use whipcrack_core::formats::{self, F16, F32, Format, MXFP4};
use whipcrack_core::formats::{Q3_K, Q4_0, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0};
use whipcrack_core::gguf::Metadata;

use super::{Error, Weight};

/// Matrices with one of these in their name are small and sensitive, and keep their format.
const KEPT: &[&str] = &[
    "_norm",
    "per_layer_model_proj",
    "position_embd",
    "token_types",
    "cls.",
    "conv1d",
    "shortconv.conv",
    "_embedder.",
    "final_layer.",
];

/// What a file's weights are stored as: one format for most, and finer ones where it matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(non_camel_case_types, reason = "these are the names that every GGUF tool uses")]
pub enum FileType {
    /// Single precision.
    F32,
    /// Half precision.
    F16,
    /// bfloat16.
    BF16,
    /// Q8_0 throughout.
    Q8_0,
    /// Q4_0, with a finer head.
    Q4_0,
    /// Q3_K, with a finer head and finer value, output and down projections.
    Q3_K_M,
    /// Q4_K, with Q6_K for the head and half of the value and down projections.
    Q4_K_M,
    /// Q5_K, with Q6_K for the head and half of the value and down projections.
    Q5_K_M,
    /// Q6_K throughout.
    Q6_K,
}

impl FileType {
    /// Every file type.
    pub const ALL: [Self; 9] = {
        use FileType::*;
        [F32, F16, BF16, Q8_0, Q4_0, Q3_K_M, Q4_K_M, Q5_K_M, Q6_K]
    };

    /// The value of `general.file_type`, and the format of most weights.
    fn definition(self) -> (u32, &'static Format) {
        match self {
            Self::F32 => (0, &F32),
            Self::F16 => (1, &F16),
            Self::BF16 => (32, &formats::BF16),
            Self::Q8_0 => (7, &Q8_0),
            Self::Q4_0 => (2, &Q4_0),
            Self::Q3_K_M => (12, &Q3_K),
            Self::Q4_K_M => (15, &Q4_K),
            Self::Q5_K_M => (17, &Q5_K),
            Self::Q6_K => (18, &Q6_K),
        }
    }

    /// The value of `general.file_type`.
    pub(super) fn id(self) -> u32 {
        self.definition().0
    }

    /// The format of each of a model's weights.
    pub(super) fn formats(self, metadata: &Metadata, weights: &[Weight]) -> Vec<&'static Format> {
        let model = Model::new(metadata, weights);
        weights.iter().map(|weight| self.format(weight, &model)).collect()
    }

    fn format(self, weight: &Weight, model: &Model) -> &'static Format {
        let (layer, role) = place(weight);
        if weight.shape.len() < 2 || role.starts_with("ffn_gate_inp") {
            return &F32;
        }
        // Experts are published in MXFP4. Any other format would make them larger or worse.
        let is_native = role.ends_with("_exps.weight") && weight.format == &MXFP4;
        if is_native || !role.ends_with(".weight") || KEPT.iter().any(|word| role.contains(word)) {
            return weight.format;
        }
        let base = self.definition().1;
        if base.quantized().is_none() {
            return base;
        }
        let head = role == "output.weight" || model.is_tied && role.ends_with("token_embd.weight");
        let module = module(role);
        let (layer, layers) = model.rank(module, layer);
        // The first and last eighth of the layers, and every third one in between.
        let has_more_bits =
            layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
        let wanted = match (self, module) {
            _ if head && self != Self::Q8_0 => &Q6_K,
            // Beside Mixtral's eight experts, attention is so small that its bits are cheap.
            (_, "attn_k" | "attn_v") if model.experts == 8 => &Q8_0,
            (Self::Q3_K_M | Self::Q4_K_M, "attn_output") if model.experts == 8 => &Q5_K,
            (Self::Q4_K_M | Self::Q5_K_M, "attn_v" | "ffn_down") if has_more_bits => &Q6_K,
            // The 70B models share each value head eightfold, which makes its bits cheap.
            (Self::Q3_K_M | Self::Q4_K_M, "attn_v") if layers == 80 && model.experts == 0 => &Q5_K,
            (Self::Q3_K_M, "attn_v") if layer < 2 => &Q5_K,
            (Self::Q3_K_M, "ffn_down") if layer < layers / 16 => &Q5_K,
            (Self::Q3_K_M, "attn_v" | "attn_output" | "ffn_down") => &Q4_K,
            _ => base,
        };
        fitting(wanted, weight.width())
    }
}

/// What a mix must know of the whole model.
struct Model {
    layers: usize,
    /// The layers that have a value projection. Gemma 4's global ones may have none.
    with_values: BTreeSet<usize>,
    /// Whether the embedding table is also the head.
    is_tied: bool,
    /// In a layer.
    experts: usize,
}

impl Model {
    fn new(metadata: &Metadata, weights: &[Weight]) -> Self {
        let places = || weights.iter().map(place);
        let family = metadata.get::<&str>("general.architecture").unwrap_or_default();
        let values = places().filter(|(_, role)| module(role) == "attn_v");
        Self {
            layers: places().map(|(layer, _)| layer + 1).max().unwrap_or(0),
            with_values: values.map(|(layer, _)| layer).collect(),
            is_tied: weights.iter().all(|weight| weight.name != "output.weight"),
            experts: metadata.get(&format!("{family}.expert_count")).unwrap_or(0),
        }
    }

    /// A layer's place among those that count for a module, and their number.
    fn rank(&self, module: &str, layer: usize) -> (usize, usize) {
        if module == "attn_v" && self.experts > 0 {
            return (self.with_values.range(..layer).count(), self.with_values.len());
        }
        (layer, self.layers)
    }
}

/// A tensor's layer, or 0 if it is in none, and the rest of its name.
fn place(weight: &Weight) -> (usize, &str) {
    let parts = weight.name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
    let numbered = |(layer, role): (&str, _)| Some((layer.parse::<u16>().ok()?.into(), role));
    parts.and_then(numbered).unwrap_or((0, &weight.name))
}

/// The module of a dense layer that a matrix counts as.
fn module(role: &str) -> &str {
    match role.trim_end_matches(".weight") {
        fused if fused.starts_with("attn_qkv") => "attn_v",
        "ffn_down_exps" | "ffn_down_shexp" => "ffn_down",
        module => module,
    }
}

/// `wanted`, or a format at least as fine whose blocks fill a row of `width`.
fn fitting(wanted: &'static Format, width: usize) -> &'static Format {
    let narrower = [(&Q3_K, &Q4_0), (&Q4_K, &Q5_0), (&Q5_K, &Q5_1), (&Q6_K, &Q8_0)];
    if width.is_multiple_of(wanted.block) {
        return wanted;
    }
    narrower.into_iter().find(|pair| pair.0 == wanted).map_or(&F16, |pair| fitting(pair.1, width))
}

impl fmt::Display for FileType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

/// Reads a type's name, in either case.
impl FromStr for FileType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let kind = Self::ALL.into_iter().find(|kind| kind.to_string().eq_ignore_ascii_case(name));
        kind.ok_or_else(|| Error::UnknownType(name.into()))
    }
}
