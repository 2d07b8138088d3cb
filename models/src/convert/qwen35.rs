//! Qwen3.5's checkpoints, whose Gated DeltaNet layers GGUF stores in another form.

use std::num::NonZeroU16;

use serde::Deserialize;
use serde_json::json;

use super::config::Config;
use super::dialect::{Dialect, PLAIN, QWEN_MIXTURE};
use super::experts::{Layout, Mixture};
use super::weight::Interleave;
use super::{Error, Keys, Weight};

pub static QWEN35: Dialect = Dialect {
    defaults: || json!({"full_attention_interval": 4, "partial_rotary_factor": 0.25}),
    mtp: &[
        ("fc", "nextn.eh_proj"),
        ("pre_fc_norm_embedding", "nextn.enorm"),
        ("pre_fc_norm_hidden", "nextn.hnorm"),
        ("norm", "nextn.shared_head_norm"),
    ],
    // A layer has one mixer or the other.
    optional: &[
        "attn_q",
        "attn_k",
        "attn_v",
        "attn_output",
        "attn_q_norm",
        "attn_k_norm",
        "attn_qkv",
        "attn_gate",
        "ssm_beta",
        "ssm_alpha",
        "ssm_conv1d",
        "ssm_dt",
        "ssm_a",
        "ssm_norm",
        "ssm_out",
    ],
    finish,
    ..PLAIN
};

pub static QWEN35MOE: Dialect = Dialect {
    mixture: Some(&Mixture {
        shared: Some(Layout::Apart([
            "mlp.shared_expert.gate_proj",
            "mlp.shared_expert.up_proj",
            "mlp.shared_expert.down_proj",
        ])),
        parameters: &[("mlp.shared_expert_gate", "ffn_gate_inp_shexp.weight", |experts| {
            vec![1, experts.width]
        })],
        ..QWEN_MIXTURE
    }),
    ..QWEN35
};

/// The family's own fields in `config.json`. No product of these sizes overflows.
#[derive(Deserialize)]
struct Settings {
    linear_num_key_heads: NonZeroU16,
    linear_num_value_heads: NonZeroU16,
    linear_key_head_dim: NonZeroU16,
    linear_value_head_dim: NonZeroU16,
    linear_conv_kernel_dim: NonZeroU16,
    full_attention_interval: NonZeroU16,
    layer_types: Option<Vec<LayerType>>,
    partial_rotary_factor: f64,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    LinearAttention,
    FullAttention,
}

/// The sizes of a Gated DeltaNet layer.
#[derive(Clone, Copy)]
struct DeltaNet {
    key_heads: usize,
    heads: usize,
    size: usize,
    taps: usize,
}

fn finish(config: &Config, weights: &mut [Weight], keys: &mut Keys) -> Result<usize, Error> {
    let settings = Settings::deserialize(&config.others)
        .map_err(|fault| Error::Inconsistent(format!("has a bad config.json: {fault}")))?;
    let (delta_net, mut recurrent) =
        (settings.delta_net()?, settings.recurrent_layers(config.num_hidden_layers)?);
    // Older readers know only the interval.
    let interval = recurrent.iter().take_while(|&&is_recurrent| is_recurrent).count() + 1;
    if weights.iter().any(|weight| weight.name.contains(".nextn.")) {
        recurrent.push(false);
        keys.set("nextn_predict_layers", 1_u32);
    }
    for (layer, &is_recurrent) in recurrent.iter().enumerate() {
        let layer = &mut Layer { weights, index: layer, width: config.hidden_size };
        if is_recurrent { delta_net.adapt(layer)? } else { check_attention(config, layer)? }
    }
    // A checkpoint's norms multiply by one more than their weights, but for DeltaNet's own.
    let is_offset = |name: &str| name.contains("norm.") && !name.contains("ssm_norm.");
    for weight in weights.iter_mut().filter(|weight| is_offset(&weight.name)) {
        weight.map(|gain| gain + 1.0);
    }

    keys.set("block_count", recurrent.len());
    keys.set("full_attention_interval", interval);
    keys.set("attention.recurrent_layers", recurrent);
    keys.set("ssm.conv_kernel", delta_net.taps);
    keys.set("ssm.state_size", delta_net.size);
    keys.set("ssm.group_count", delta_net.key_heads);
    keys.set("ssm.time_step_rank", delta_net.heads);
    keys.set("ssm.inner_size", delta_net.heads * delta_net.size);

    // Text has the same position in every section, but llama.cpp requires all four.
    let rope = config.rope().settings;
    let [time, height, width] =
        Deserialize::deserialize(&rope["mrope_section"]).unwrap_or([11, 11, 10]);
    keys.set("rope.dimension_sections", vec![time, height, width, 0_i32]);
    let share = rope["partial_rotary_factor"].as_f64().unwrap_or(settings.partial_rotary_factor);
    match (share * config.head_size() as f64) as usize {
        rotated if (2..=config.head_size()).contains(&rotated) && rotated.is_multiple_of(2) => {
            Ok(rotated)
        }
        _ => Err(Error::Unsupported(format!("a partial_rotary_factor of {share}"))),
    }
}

impl Settings {
    fn delta_net(&self) -> Result<DeltaNet, Error> {
        let [key_heads, heads, size, value_size, taps] = [
            self.linear_num_key_heads,
            self.linear_num_value_heads,
            self.linear_key_head_dim,
            self.linear_value_head_dim,
            self.linear_conv_kernel_dim,
        ]
        .map(|size| usize::from(size.get()));
        if size != value_size || !heads.is_multiple_of(key_heads) {
            return Err(Error::Unsupported(format!(
                "a DeltaNet of {key_heads} key heads of {size} and {heads} value heads of {value_size}"
            )));
        }
        Ok(DeltaNet { key_heads, heads, size, taps })
    }

    fn recurrent_layers(&self, layers: usize) -> Result<Vec<bool>, Error> {
        let interval = usize::from(self.full_attention_interval.get());
        match &self.layer_types {
            None => Ok((1..=layers).map(|layer| layer % interval != 0).collect()),
            Some(types) if types.len() == layers => {
                Ok(types.iter().map(|kind| *kind == LayerType::LinearAttention).collect())
            }
            Some(types) => Err(Error::Inconsistent(format!(
                "has {layers} layers, but {} layer_types",
                types.len()
            ))),
        }
    }
}

/// Each head of the query's projection has a gate.
fn check_attention(config: &Config, layer: &mut Layer) -> Result<(), Error> {
    let (head, width) = (config.head_size(), layer.width);
    let [queries, keys] = [config.num_attention_heads.get(), config.kv_heads()]
        .map(|heads| heads.saturating_mul(head));
    layer.find("attn_q", &[queries.saturating_mul(2), width])?;
    layer.find("attn_k", &[keys, width])?;
    layer.find("attn_v", &[keys, width])?;
    layer.find("attn_output", &[width, queries])?;
    layer.find("attn_q_norm", &[head])?;
    layer.find("attn_k_norm", &[head]).map(drop)
}

impl DeltaNet {
    /// In a checkpoint, neighbouring value heads share a key head. In GGUF, value head `n` has key
    /// head `n % key_heads`, so whatever runs over the value heads is interleaved.
    fn adapt(self, layer: &mut Layer) -> Result<(), Error> {
        let (Self { key_heads, heads, size, taps }, width) = (self, layer.width);
        let (queries_and_keys, values) = (2 * key_heads * size, heads * size);
        let channels = queries_and_keys + values;
        let of_heads = Interleave::rows(key_heads, heads / key_heads);
        let of_values = Interleave { run: size, ..of_heads };
        let of_channels = Interleave { start: queries_and_keys, ..of_values };

        layer.find("attn_qkv", &[channels, width])?.interleave = Some(of_channels);
        layer.find("attn_gate", &[values, width])?.interleave = Some(of_values);
        layer.find("ssm_beta", &[heads, width])?.interleave = Some(of_heads);
        layer.find("ssm_alpha", &[heads, width])?.interleave = Some(of_heads);
        layer.find("ssm_norm", &[size])?;
        layer.find("ssm_out", &[width, values])?.interleave =
            Some(Interleave { of_columns: true, ..of_values });

        let convolution = layer.find("ssm_conv1d", &[channels, 1, taps])?;
        convolution.shape.remove(1);
        convolution.interleave = Some(of_channels);
        // llama.cpp takes it in F32 only.
        convolution.map(|tap| tap);

        // These two are no module's weights, and GGUF has the decay rates in place of their logarithms.
        let index = layer.index;
        let step_bias = layer.find("ssm_dt", &[heads])?;
        step_bias.name = format!("blk.{index}.ssm_dt.bias");
        step_bias.interleave = Some(of_heads);
        let rates = layer.find("ssm_a", &[heads])?;
        rates.name = format!("blk.{index}.ssm_a");
        rates.interleave = Some(of_heads);
        rates.map(|logarithm| -logarithm.exp());
        Ok(())
    }
}

/// One layer, among all of a model's weights.
struct Layer<'a> {
    weights: &'a mut [Weight],
    index: usize,
    width: usize,
}

impl Layer<'_> {
    /// The weights of a module, which must have this shape.
    fn find(&mut self, module: &str, shape: &[usize]) -> Result<&mut Weight, Error> {
        let name = format!("blk.{}.{module}.weight", self.index);
        match self.weights.iter_mut().find(|weight| weight.name == name) {
            Some(weight) if weight.shape == shape => Ok(weight),
            Some(weight) => Err(Error::Inconsistent(format!(
                "has what GGUF calls {weight:?}, against its config.json"
            ))),
            None => Err(Error::Inconsistent(format!("lacks what GGUF calls {name}"))),
        }
    }
}
