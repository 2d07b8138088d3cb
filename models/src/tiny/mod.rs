//! Tiny models with random weights.

mod bert;
mod diffusion;
mod experts;
mod projector;
mod variants;

use whipcrack_core::formats::{BF16, F32, Format, Q3_K, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0};
use whipcrack_core::gguf::{self, Metadata, Value};
use whipcrack_core::tensor::Tensor;

pub use self::diffusion::tiny_pipeline;
pub use self::projector::tiny_projector;
use crate::random::random_tensor;

const WIDTH: usize = 256;
const HEADS: usize = 4;
/// Of Gemma's sliding layers. It is no multiple of any tile.
const WINDOW: usize = 41;
/// Of Gemma 4's input for each layer.
const PER_LAYER: usize = 64;
/// Of Qwen3.5's recurrent layers: key heads, value heads and the size of each.
const DELTA: [usize; 3] = [2, 4, 32];
const SPECIAL: [&str; 3] = ["<unk>", "<s>", "</s>"];

/// The values of `tokenizer.ggml.token_type`.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const BYTE: i32 = 6;

#[derive(Clone, Copy)]
struct Layer {
    head_size: usize,
    kv_heads: usize,
    ffn: usize,
    is_recurrent: bool,
}

const PLAIN: Layer = Layer { head_size: 64, kv_heads: 2, ffn: 512, is_recurrent: false };
const RECURRENT: Layer = Layer { is_recurrent: true, ..PLAIN };
const WIDE: Layer = Layer { head_size: 128, kv_heads: 1, ffn: 256, ..PLAIN };

/// The bytes of a GGUF file of any supported family, with a few layers in assorted formats and a
/// vocabulary of bytes, padded to `vocabulary` tokens if that is more than 259. `mixtral` and
/// `gemma4moe` name `llama` and `gemma4` with experts.
pub fn tiny_model(architecture: &str, vocabulary: usize) -> Vec<u8> {
    match architecture {
        "bert" => bert::write(vocabulary),
        _ => write(architecture, vocabulary, |_| ()),
    }
}

/// A tiny Qwen3.5 whose multi-token prediction is right. Its layers add `noise` times their usual
/// share, so with none each token follows from the one before it alone. That is what the block
/// computes too, as its projection passes the embedding on and drops the hidden state.
pub fn predictable_model(vocabulary: usize, noise: f32) -> Vec<u8> {
    write("qwen35", vocabulary, |tensor| {
        let mut values = tensor.to_f32();
        match tensor.name.rsplit('.').nth(1) {
            Some("attn_output" | "ssm_out" | "ffn_down") => {
                values.iter_mut().for_each(|x| *x *= noise)
            }
            Some("output_norm" | "shared_head_norm" | "enorm") => values.fill(2.0),
            Some("eh_proj") => {
                values.fill(0.0);
                values.iter_mut().step_by(2 * WIDTH + 1).for_each(|x| *x = 0.5);
            }
            _ => return,
        }
        *tensor = Tensor::from_f32(&tensor.name, &tensor.shape, &values);
    })
}

fn write(name: &str, vocabulary: usize, change: impl FnMut(&mut Tensor)) -> Vec<u8> {
    let bytes = (0..=255).map(|byte: u8| (format!("<0x{byte:02X}>"), BYTE));
    let special = SPECIAL.into_iter().map(String::from).zip([UNKNOWN, CONTROL, CONTROL]);
    let padding = (259..vocabulary).map(|n| (format!("[{n}]"), NORMAL));
    let (tokens, kinds): (Vec<String>, Vec<i32>) = special.chain(bytes).chain(padding).unzip();
    let base = experts::dense_base(name).or(variants::base(name)).unwrap_or(name);
    let architecture = if matches!(name, "mixtral" | "gemma4moe") { base } else { name };
    let layers: &[Layer] = match base {
        "gemma4" => &[PLAIN, WIDE, PLAIN, WIDE],
        "qwen35" => &[RECURRENT, PLAIN, RECURRENT, PLAIN],
        _ if name == "smollm3" => &[PLAIN; 4],
        _ => &[PLAIN; 2],
    };
    let (mut keys, mut tensors) = (keys(base, layers), tensors(base, layers, tokens.len()));
    keys.extend(variants::keys(name));
    tensors.vary(name, layers.len());
    if experts::dense_base(name).is_some() {
        keys.extend(experts::keys(name));
        (0..layers.len()).for_each(|layer| tensors.add_experts(name, layer));
    }
    tensors.all.iter_mut().for_each(change);

    let mut metadata = metadata(architecture, keys);
    metadata.insert("tokenizer.ggml.model", "llama".to_string());
    if base == "qwen35" {
        metadata.insert("tokenizer.ggml.eos_token_id", 2_u32);
    }
    metadata.insert("tokenizer.ggml.scores", vec![0.0_f32; tokens.len()]);
    metadata.insert("tokenizer.ggml.tokens", tokens);
    metadata.insert("tokenizer.ggml.token_type", kinds);
    tensors.write(&metadata)
}

fn metadata(architecture: &str, keys: Vec<(&str, Value)>) -> Metadata {
    let mut metadata = Metadata::default();
    metadata.insert("general.architecture", architecture.to_string());
    for (key, value) in keys {
        metadata.insert(format!("{architecture}.{key}"), value);
    }
    metadata
}

/// A later key overrides an earlier one.
fn keys(architecture: &str, layers: &[Layer]) -> Vec<(&'static str, Value)> {
    let each = |size: fn(&Layer) -> usize| Vec::from_iter(layers.iter().map(|l| size(l) as i32));
    let mut keys = vec![
        ("block_count", layers.len().into()),
        ("context_length", 1024_u32.into()),
        ("embedding_length", WIDTH.into()),
        ("feed_forward_length", PLAIN.ffn.into()),
        ("attention.head_count", HEADS.into()),
        ("attention.head_count_kv", PLAIN.kv_heads.into()),
        ("attention.layer_norm_rms_epsilon", 1e-5_f32.into()),
    ];
    match architecture {
        "qwen3" => keys.extend([
            ("rope.scaling.type", "yarn".into()),
            ("rope.scaling.factor", 4.0_f32.into()),
            ("rope.scaling.original_context_length", 256_u32.into()),
        ]),
        // Its last block is for multi-token prediction.
        "qwen35" => keys.extend([
            ("nextn_predict_layers", 1_u32.into()),
            ("full_attention_interval", 2_u32.into()),
            ("rope.dimension_count", 16_u32.into()),
            ("rope.dimension_sections", vec![3, 3, 2, 0_i32].into()),
            ("ssm.conv_kernel", 4_u32.into()),
            ("ssm.group_count", DELTA[0].into()),
            ("ssm.time_step_rank", DELTA[1].into()),
            ("ssm.state_size", DELTA[2].into()),
        ]),
        "gemma3" => keys.extend([
            ("attention.sliding_window", WINDOW.into()),
            ("attention.sliding_window_pattern", 2_u32.into()),
            ("rope.scaling.factor", 8.0_f32.into()),
        ]),
        "gemma4" => keys.extend([
            ("attention.sliding_window", WINDOW.into()),
            ("attention.sliding_window_pattern", vec![true, false, true, false].into()),
            ("attention.shared_kv_layers", 2_u32.into()),
            ("attention.key_length", WIDE.head_size.into()),
            ("attention.key_length_swa", PLAIN.head_size.into()),
            ("attention.head_count_kv", each(|layer| layer.kv_heads).into()),
            ("feed_forward_length", each(|layer| layer.ffn).into()),
            ("embedding_length_per_layer_input", PER_LAYER.into()),
            ("final_logit_softcapping", 8.0_f32.into()),
        ]),
        _ => {}
    }
    keys
}

fn tensors(architecture: &str, layers: &[Layer], vocabulary: usize) -> Tensors {
    let (gemma, gemma4) = (architecture.starts_with("gemma"), architecture == "gemma4");
    let qwen35 = architecture == "qwen35";
    let mut file = Tensors::with_seed(1);
    // Gemma scales its embeddings up, and has them for a head too.
    let scale = if gemma { (WIDTH as f32).powf(-0.5) } else { 1.0 };
    file.add("token_embd.weight", &Q4_K, &[vocabulary, WIDTH], scale);
    file.gain("output_norm", WIDTH, 2.0);
    if !gemma {
        file.matrix("output", &Q6_K, [vocabulary, WIDTH]);
    }
    if gemma4 {
        let width = layers.len() * PER_LAYER;
        file.add("per_layer_token_embd.weight", &Q4_K, &[vocabulary, width], 0.125);
        file.matrix("per_layer_model_proj", &BF16, [width, WIDTH]);
        file.gain("per_layer_proj_norm", PER_LAYER, 1.0);
    }
    let mut formats = [&Q4_K, &Q5_0, &Q6_K, &Q3_K, &Q5_K, &Q8_0, &Q4_0, &Q4_K].into_iter().cycle();
    for (index, &Layer { head_size, kv_heads, ffn, is_recurrent }) in layers.iter().enumerate() {
        let name = |name: &str| format!("blk.{index}.{name}");
        file.gain(&name("attn_norm"), WIDTH, 1.0);
        file.gain(&name(if qwen35 { "post_attention_norm" } else { "ffn_norm" }), WIDTH, 1.0);
        let (queries, keys) = (HEADS * head_size, kv_heads * head_size);
        let projections = [
            ("attn_q", if qwen35 { 2 * queries } else { queries }),
            ("attn_k", keys),
            ("attn_v", keys),
        ];
        let others = [
            ("attn_output", [WIDTH, queries]),
            ("ffn_gate", [ffn, WIDTH]),
            ("ffn_up", [ffn, WIDTH]),
            ("ffn_down", [WIDTH, ffn]),
        ];
        // As in the larger Gemma 4 models, wide layers take their values from their keys.
        let matrices =
            projections.map(|(name, rows)| (name, [rows, WIDTH])).into_iter().chain(others);
        let present = matrices.filter(|(name, _)| (*name, head_size) != ("attn_v", WIDE.head_size));
        let present = present.filter(|(name, _)| !(is_recurrent && name.starts_with("attn")));
        for ((matrix, shape), format) in present.zip(&mut formats) {
            file.matrix(&name(matrix), format, shape);
        }
        for (matrix, rows) in projections.into_iter().filter(|_| architecture == "qwen2") {
            file.add(&format!("{}.bias", name(matrix)), &F32, &[rows], 0.5);
        }
        if is_recurrent {
            file.delta_net(&name(""));
        } else if gemma || architecture.starts_with("qwen3") {
            // Gemma 4 leaves the scaling of its scores to these gains.
            let scale = if gemma4 { (head_size as f32).powf(-0.5) } else { 1.0 };
            file.gain(&name("attn_q_norm"), head_size, 1.0);
            file.gain(&name("attn_k_norm"), head_size, scale);
        }
        if gemma {
            file.gain(&name("post_attention_norm"), WIDTH, 0.4);
            file.gain(&name("post_ffw_norm"), WIDTH, 0.4);
        }
        if gemma4 {
            let format = [&F32, &Q8_0][index % 2];
            file.matrix(&name("inp_gate"), format, [PER_LAYER, WIDTH]);
            file.matrix(&name("proj"), format, [WIDTH, PER_LAYER]);
            file.gain(&name("post_norm"), WIDTH, 0.4);
            file.all.push(Tensor::from_f32(name("layer_output_scale.weight"), &[1], &[0.9]));
        }
    }
    if qwen35 {
        let name = |name: &str| format!("blk.{}.nextn.{name}", layers.len() - 1);
        file.matrix(&name("eh_proj"), &Q8_0, [WIDTH, 2 * WIDTH]);
        for norm in ["enorm", "hnorm", "shared_head_norm"] {
            file.gain(&name(norm), WIDTH, 1.0);
        }
    }
    file
}

struct Tensors {
    all: Vec<Tensor>,
    rng: fastrand::Rng,
}

impl Tensors {
    fn with_seed(seed: u64) -> Self {
        Self { all: Vec::new(), rng: fastrand::Rng::with_seed(seed) }
    }

    fn write(&self, metadata: &Metadata) -> Vec<u8> {
        let mut file = Vec::new();
        gguf::write(&mut file, metadata, &self.all).expect("memory takes every write");
        file
    }

    fn add(&mut self, name: &str, format: &'static Format, shape: &[usize], scale: f32) {
        self.all.push(random_tensor(name, format, shape, scale, &mut self.rng));
    }

    fn gain(&mut self, name: &str, width: usize, scale: f32) {
        self.add(&format!("{name}.weight"), &F32, &[width], scale);
    }

    fn delta_net(&mut self, layer: &str) {
        let ([key_heads, heads, size], name) = (DELTA, |name: &str| format!("{layer}{name}"));
        let channels = (2 * key_heads + heads) * size;
        self.matrix(&name("attn_qkv"), &Q6_K, [channels, WIDTH]);
        self.matrix(&name("attn_gate"), &Q4_K, [heads * size, WIDTH]);
        self.matrix(&name("ssm_beta"), &Q8_0, [heads, WIDTH]);
        self.matrix(&name("ssm_alpha"), &Q8_0, [heads, WIDTH]);
        self.matrix(&name("ssm_out"), &Q5_0, [WIDTH, heads * size]);
        self.add(&name("ssm_conv1d.weight"), &F32, &[channels, 4], 0.5);
        self.add(&name("ssm_dt.bias"), &F32, &[heads], 1.0);
        self.gain(&name("ssm_norm"), size, 1.0);
        // From a head that remembers hundreds of tokens to one that remembers two.
        let rates = Vec::from_iter((0..heads).map(|head| -0.004 * 5.0_f32.powi(head as i32)));
        self.all.push(Tensor::from_f32(name("ssm_a"), &[heads], &rates));
    }

    /// Weights that keep the size of what they multiply.
    fn matrix(&mut self, name: &str, format: &'static Format, shape: [usize; 2]) {
        self.add(&format!("{name}.weight"), format, &shape, (shape[1] as f32).powf(-0.5));
    }
}
