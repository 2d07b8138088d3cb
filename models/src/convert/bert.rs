//! The checkpoints of BERT: embedding models and rerankers.

use serde::Deserialize;
use whipcrack_core::tensor::Tensor;

use super::checkpoint::Folder;
use super::tensors::Tensors;
use super::{Error, Keys, Weight, pooling, wordpiece};
use crate::families::bert::BERT;

/// `config.json`.
#[derive(Deserialize)]
struct Config {
    architectures: Vec<String>,
    num_hidden_layers: u16,
    num_attention_heads: u32,
    max_position_embeddings: usize,
    hidden_size: usize,
    intermediate_size: usize,
    vocab_size: usize,
    type_vocab_size: usize,
    layer_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    position_embedding_type: Option<String>,
    id2label: Option<serde_json::Map<String, serde_json::Value>>,
}

/// The weights, after it has added the keys and the vocabulary. Heads for training are left out.
pub fn read(
    folder: Folder,
    mut tensors: Vec<Tensor>,
    keys: &mut Keys,
) -> Result<Vec<Weight>, Error> {
    let config: Config = folder.required("config.json")?;
    for (stated, usual) in
        [(&config.hidden_act, "gelu"), (&config.position_embedding_type, "absolute")]
    {
        if let Some(stated) = stated.as_ref().filter(|stated| *stated != usual) {
            return Err(Error::Unsupported(format!(
                "a BERT with {stated:?} in place of {usual:?}"
            )));
        }
    }
    for Tensor { name, .. } in &mut tensors {
        let bare = name.strip_prefix("bert.").unwrap_or(name);
        *name = bare.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias");
    }
    let (width, ffn) = (config.hidden_size, config.intermediate_size);
    let mut modules = Modules { tensors: Tensors::new(tensors)?, weights: Vec::new() };
    for (source, name, rows) in [
        ("word_embeddings", "token_embd", config.vocab_size),
        ("position_embeddings", "position_embd", config.max_position_embeddings),
        ("token_type_embeddings", "token_types", config.type_vocab_size),
    ] {
        modules.take(&format!("embeddings.{source}"), name, "weight", &[rows, width])?;
    }
    // llama.cpp adds these two tables as they are, so they must be in F32.
    modules.weights[1..].iter_mut().for_each(|table| table.map(|weight| weight));
    modules.add("embeddings.LayerNorm", "token_embd_norm", &[width])?;
    for index in 0..config.num_hidden_layers {
        for (source, name) in BERT.layer.concat() {
            let shape: &[usize] = match name {
                "ffn_up" => &[ffn, width],
                "ffn_down" => &[width, ffn],
                _ if name.ends_with("_norm") => &[width],
                _ => &[width, width],
            };
            modules.add(
                &format!("encoder.layer.{index}.{source}"),
                &format!("blk.{index}.{name}"),
                shape,
            )?;
        }
    }
    if config.architectures.iter().any(|class| class.ends_with("Classification")) {
        let labels = config.id2label.as_ref().map_or(2, |labels| labels.len());
        modules.add("pooler.dense", "cls", &[width, width])?;
        modules.add("classifier", "cls.output", &[labels, width])?;
        keys.set(
            "classifier.output_labels",
            Vec::from_iter((0..labels).map(|n| format!("LABEL_{n}"))),
        );
    }

    keys.set("block_count", u32::from(config.num_hidden_layers));
    keys.set("context_length", config.max_position_embeddings);
    keys.set("embedding_length", width);
    keys.set("feed_forward_length", ffn);
    keys.set("attention.head_count", config.num_attention_heads);
    keys.set("attention.layer_norm_epsilon", config.layer_norm_eps.unwrap_or(1e-12));
    keys.set("attention.causal", false);
    pooling::describe(folder, keys)?;
    keys.metadata.insert("tokenizer.ggml.token_type_count", config.type_vocab_size);
    wordpiece::describe(folder, config.vocab_size, keys.metadata)?;
    Ok(modules.weights)
}

struct Modules {
    tensors: Tensors,
    weights: Vec<Weight>,
}

impl Modules {
    /// A module's weights, and a bias for each of their rows.
    fn add(&mut self, source: &str, name: &str, shape: &[usize]) -> Result<(), Error> {
        self.take(source, name, "weight", shape)?;
        self.take(source, name, "bias", &shape[..1])
    }

    fn take(&mut self, source: &str, name: &str, part: &str, shape: &[usize]) -> Result<(), Error> {
        let tensor = self.tensors.require(&format!("{source}.{part}"), shape)?;
        self.weights.push(Weight::named(format!("{name}.{part}"), tensor));
        Ok(())
    }
}
