//! The files of a diffusion model, as GGUF in memory: the folders of `diffusers`, and the single
//! safetensors and GGUF files of ComfyUI. Tensors take the names that they have in the latter.

use std::path::Path;

use serde_json::json;
use whipcrack_core::formats::U8;
use whipcrack_core::gguf::{Gguf, Metadata};
use whipcrack_core::safetensors;
use whipcrack_core::tensor::Tensor;

use super::checkpoint::{self, Folder};
use super::{Error, Weight};
use crate::diffusion::z_image::MARK;

/// The weights in a network's folder. Split ones have an index instead.
const SINGLE: &str = "diffusion_pytorch_model.safetensors";
const INDEX: &str = "diffusion_pytorch_model.safetensors.index.json";

/// What ComfyUI's GGUF files state for Z-Image.
const ARCHITECTURE: &str = "lumina2";

/// Parts of names, each with what takes its place, in order.
const RENAMES: &[(&str, &str)] = &[
    ("model.diffusion_model.", ""),
    ("all_x_embedder.2-1", "x_embedder"),
    ("all_final_layer.2-1", "final_layer"),
    ("attention.norm_q", "attention.q_norm"),
    ("attention.norm_k", "attention.k_norm"),
    ("attention.to_out.0", "attention.out"),
    ("mid_block.resnets.0", "mid.block_1"),
    ("mid_block.resnets.1", "mid.block_2"),
    ("mid_block.attentions.0", "mid.attn_1"),
    ("attn_1.group_norm", "attn_1.norm"),
    ("attn_1.to_out.0", "attn_1.proj_out"),
    ("attn_1.to_", "attn_1."),
    ("resnets", "block"),
    ("upsamplers.0", "upsample"),
    ("conv_shortcut", "nin_shortcut"),
    ("conv_norm_out", "norm_out"),
];

/// A transformer or a VAE, from its file or its folder.
pub fn network(path: &Path) -> Result<Gguf, Error> {
    in_memory((Metadata::default(), renamed(tensors(path)?)?))
}

/// A Qwen3, from its file or its folder. Safetensors need a folder with `tokenizer.json`: the one
/// that is named, or else their own, or the one that `diffusers` keeps beside that.
pub fn text_encoder(path: &Path, tokenizer: Option<&Path>) -> Result<Gguf, Error> {
    if is_gguf(path) { Ok(Gguf::open(path)?) } else { in_memory(qwen3(path, tokenizer)?) }
}

/// The transformer or the text encoder that `src` is, if it is one and no language model's checkpoint.
pub(super) fn convertible(src: &Path) -> Result<Option<(Metadata, Vec<Weight>)>, Error> {
    if src.join("model_index.json").is_file() {
        return Err(Error::Unsupported(
            "a whole pipeline, only its folders transformer and text_encoder, one at a time".into(),
        ));
    }
    if src.join("../model_index.json").is_file() && src.ends_with("text_encoder") {
        return qwen3(src, None).map(Some);
    }
    let is_candidate = [SINGLE, INDEX].iter().any(|name| src.join(name).is_file())
        || !is_gguf(src) && src.is_file();
    let found = if is_candidate { tensors(src)? } else { Vec::new() };
    if !found.iter().any(|tensor| tensor.name.ends_with(MARK)) {
        return Ok(None);
    }
    let mut metadata = Metadata::default();
    metadata.insert("general.architecture", ARCHITECTURE);
    Ok(Some((metadata, renamed(found)?)))
}

fn is_gguf(path: &Path) -> bool {
    !path.is_dir() && path.extension().is_none_or(|it| it != "safetensors" && it != "sft")
}

fn tensors(path: &Path) -> Result<Vec<Tensor>, Error> {
    if is_gguf(path) {
        let file = Gguf::open(path)?;
        file.require_supported()?;
        return Ok(file.tensors().to_vec());
    }
    let files = match path.join(INDEX) {
        index if index.is_file() => {
            safetensors::shards(&index)?.iter().map(|name| path.join(name)).collect()
        }
        _ if path.is_dir() => vec![path.join(SINGLE)],
        _ => vec![path.to_owned()],
    };
    Ok(files.iter().map(|file| safetensors::open(file)).collect::<Result<Vec<_>, _>>()?.concat())
}

fn renamed(tensors: Vec<Tensor>) -> Result<Vec<Weight>, Error> {
    // `diffusers` numbers the decoder's levels from the smallest up.
    let level = |name: &str| {
        let (number, rest) = name.strip_prefix("decoder.up_blocks.")?.split_once('.')?;
        Some((number.parse::<u8>().ok()?, rest.to_owned()))
    };
    let last = tensors.iter().filter_map(|tensor| Some(level(&tensor.name)?.0)).max().unwrap_or(0);
    let weight = |tensor: Tensor| {
        if tensor.format == &U8 || tensor.name.contains("scale") {
            return Err(Error::Unsupported(format!(
                "safetensors that are quantized with scales ({tensor:?})"
            )));
        }
        let name = level(&tensor.name)
            .map_or(tensor.name.clone(), |(n, rest)| format!("decoder.up.{}.{rest}", last - n));
        let name = RENAMES.iter().fold(name, |name, (old, new)| name.replace(old, new));
        Ok(Weight::named(name, tensor.into()))
    };
    tensors.into_iter().map(weight).collect()
}

/// A single file comes with no configuration, so the sizes follow from the tensors.
fn qwen3(path: &Path, tokenizer: Option<&Path>) -> Result<(Metadata, Vec<Weight>), Error> {
    let tensors = safetensors::open(path)?;
    let shape = |end: &str| {
        let found = tensors.iter().find(|tensor| tensor.name.ends_with(&format!("{end}.weight")));
        found
            .map(|it| (it.rows(), it.width()))
            .ok_or_else(|| Error::Unsupported("a text encoder that is no Qwen3".into()))
    };
    let ((_, head), (ffn, width)) = (shape("q_norm")?, shape("up_proj")?);
    let config = json!({
        "architectures": ["Qwen3ForCausalLM"],
        "num_hidden_layers": tensors.iter().filter(|it| it.name.ends_with("q_norm.weight")).count(),
        "num_attention_heads": shape("q_proj")?.0 / head,
        "num_key_value_heads": shape("k_proj")?.0 / head,
        "head_dim": head,
        "hidden_size": width,
        "intermediate_size": ffn,
        "max_position_embeddings": 40960,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "tie_word_embeddings": true,
    });
    let own = if path.is_dir() { path.to_owned() } else { path.with_file_name("") };
    let folders =
        tokenizer.map_or_else(|| vec![own.clone(), own.join("../tokenizer")], |it| vec![it.into()]);
    let Some(folder) = folders.iter().find(|folder| folder.join("tokenizer.json").is_file()) else {
        let wanted = folders[0].join("tokenizer.json");
        return Err(Error::Unsupported(format!(
            "a text encoder without Qwen3's tokenizer at {}",
            wanted.display()
        )));
    };
    checkpoint::describe(Folder(folder), &config, tensors)
}

fn in_memory((metadata, weights): (Metadata, Vec<Weight>)) -> Result<Gguf, Error> {
    Ok(Gguf::new(metadata, weights.into_iter().map(Weight::into_tensor).collect::<Result<_, _>>()?))
}
