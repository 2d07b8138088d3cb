//! Tiny models with random weights.

use whipcrack_core::formats::{F32, Format, Q3_K, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0};
use whipcrack_core::gguf::{self, Metadata};
use whipcrack_core::tensor::{Bytes, Tensor};

use super::noise;

const LAYERS: usize = 2;
const WIDTH: usize = 256;
const FFN: usize = 512;
const HEADS: usize = 4;
const KV_WIDTH: usize = 128;
const SPECIAL: [&str; 3] = ["<unk>", "<s>", "</s>"];

/// The bytes of a GGUF file of the `llama` or `qwen2` family, with two layers in assorted formats
/// and a vocabulary of bytes, padded to `vocabulary` tokens if that is more than 259.
pub fn tiny_model(architecture: &str, vocabulary: usize) -> Vec<u8> {
    let bytes = (0..=255).map(|byte: u8| (format!("<0x{byte:02X}>"), 6));
    let special = SPECIAL.into_iter().map(String::from).zip([2, 3, 3]);
    let padding = (259..vocabulary).map(|n| (format!("[{n}]"), 1));
    let (tokens, kinds): (Vec<String>, Vec<i32>) = special.chain(bytes).chain(padding).unzip();
    let tensors = tensors(architecture, tokens.len());

    let mut metadata = Metadata::default();
    metadata.insert("general.architecture", architecture.to_string());
    for (key, value) in [
        ("block_count", LAYERS),
        ("context_length", 1024),
        ("embedding_length", WIDTH),
        ("feed_forward_length", FFN),
        ("attention.head_count", HEADS),
        ("attention.head_count_kv", HEADS * KV_WIDTH / WIDTH),
    ] {
        metadata.insert(format!("{architecture}.{key}"), value as u32);
    }
    metadata.insert(format!("{architecture}.attention.layer_norm_rms_epsilon"), 1e-5_f32);
    metadata.insert("tokenizer.ggml.model", "llama".to_string());
    metadata.insert("tokenizer.ggml.scores", vec![0.0_f32; tokens.len()]);
    metadata.insert("tokenizer.ggml.tokens", tokens);
    metadata.insert("tokenizer.ggml.token_type", kinds);

    let mut file = Vec::new();
    gguf::write(&mut file, &metadata, &tensors).expect("memory takes every write");
    file
}

fn tensors(architecture: &str, vocabulary: usize) -> Vec<Tensor> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut tensors =
        vec![random_tensor("token_embd.weight", &Q4_K, &[vocabulary, WIDTH], 1.0, &mut rng)];
    let mut add = |name: &str, format: &'static Format, shape: &[usize], scale: f32| {
        tensors.push(random_tensor(name, format, shape, scale, &mut rng));
    };
    let mut formats = [&Q4_K, &Q5_0, &Q6_K, &Q3_K, &Q5_K, &Q8_0, &Q4_0, &Q4_K].into_iter().cycle();
    add("output_norm.weight", &F32, &[WIDTH], 2.0);
    add("output.weight", &Q6_K, &[vocabulary, WIDTH], (WIDTH as f32).powf(-0.5));
    for layer in 0..LAYERS {
        for norm in ["attn_norm", "ffn_norm"] {
            add(&format!("blk.{layer}.{norm}.weight"), &F32, &[WIDTH], 1.0);
        }
        let projections = [("attn_q", WIDTH), ("attn_k", KV_WIDTH), ("attn_v", KV_WIDTH)];
        let others = [
            ("attn_output", [WIDTH; 2]),
            ("ffn_gate", [FFN, WIDTH]),
            ("ffn_up", [FFN, WIDTH]),
            ("ffn_down", [WIDTH, FFN]),
        ];
        let matrices =
            projections.map(|(name, rows)| (name, [rows, WIDTH])).into_iter().chain(others);
        for ((name, shape), format) in matrices.zip(&mut formats) {
            add(
                &format!("blk.{layer}.{name}.weight"),
                format,
                &shape,
                (shape[1] as f32).powf(-0.5),
            );
        }
        for (name, rows) in projections.into_iter().filter(|_| architecture == "qwen2") {
            add(&format!("blk.{layer}.{name}.bias"), &F32, &[rows], 0.5);
        }
    }
    tensors
}

/// Noise of deviation `scale`. Encoding is slow, so large tensors draw their blocks from a pool.
pub(super) fn random_tensor(
    name: &str,
    format: &'static Format,
    shape: &[usize],
    scale: f32,
    rng: &mut fastrand::Rng,
) -> Tensor {
    let (len, block) = (shape.iter().product::<usize>(), format.block);
    let values = noise(rng, len.min(1 << 16), scale);
    let mut pool = vec![0; format.size_of(values.len())];
    format.encode(&values, &mut pool);
    let mut data = pool.clone();
    for _ in values.len() / block..len / block {
        data.extend_from_slice(
            &pool[rng.usize(..values.len() / block) * format.bytes..][..format.bytes],
        );
    }
    Tensor { name: name.into(), format, shape: shape.to_vec(), data: Bytes::new(data) }
}
