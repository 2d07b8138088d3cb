//! A tiny BERT that pools by the mean, and has a reranker's classifier too.

use whipcrack_core::formats::{F16, F32, Q8_0};

use super::{CONTROL, NORMAL, Tensors, WIDTH, metadata};

const LAYERS: usize = 2;
const CONTEXT: usize = 200;
const FFN: usize = 384;

/// Its pieces are the printable characters of ASCII.
pub(super) fn write(vocabulary: usize) -> Vec<u8> {
    let special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"].map(|text| (text.to_string(), CONTROL));
    let pieces = ('!'..='~').flat_map(|c| [format!("▁{c}"), c.into()]);
    let pieces = pieces.chain((0..).map(|n| format!("[{n}]"))).map(|text| (text, NORMAL));
    let (tokens, kinds): (Vec<String>, Vec<i32>) =
        special.into_iter().chain(pieces).take(vocabulary.max(192)).unzip();

    let mut file = Tensors::with_seed(1);
    file.add("token_embd.weight", &Q8_0, &[tokens.len(), WIDTH], 1.0);
    file.add("position_embd.weight", &F32, &[CONTEXT, WIDTH], 1.0);
    file.add("token_types.weight", &F32, &[2, WIDTH], 1.0);
    let mut norms = vec!["token_embd_norm".to_string()];
    let mut matrices =
        vec![("cls".into(), &F32, [WIDTH; 2]), ("cls.output".into(), &F32, [1, WIDTH])];
    for layer in 0..LAYERS {
        let name = |name: &str| format!("blk.{layer}.{name}");
        norms.extend(["attn_output_norm", "layer_output_norm"].map(name));
        let square = ["attn_q", "attn_k", "attn_v", "attn_output"];
        matrices.extend(square.map(|matrix| (name(matrix), &Q8_0, [WIDTH; 2])));
        matrices
            .extend([(name("ffn_up"), &F16, [FFN, WIDTH]), (name("ffn_down"), &F16, [WIDTH, FFN])]);
    }
    for name in norms {
        file.gain(&name, WIDTH, 1.0);
        file.add(&format!("{name}.bias"), &F32, &[WIDTH], 0.2);
    }
    for (name, format, shape) in matrices {
        file.matrix(&name, format, shape);
        file.add(&format!("{name}.bias"), &F32, &shape[..1], 0.2);
    }

    let keys = vec![
        ("block_count", LAYERS.into()),
        ("context_length", CONTEXT.into()),
        ("embedding_length", WIDTH.into()),
        ("feed_forward_length", FFN.into()),
        ("attention.head_count", 8_u32.into()),
        ("attention.layer_norm_epsilon", 1e-12_f32.into()),
        ("pooling_type", 1_u32.into()),
    ];
    let mut metadata = metadata("bert", keys);
    metadata.insert("tokenizer.ggml.model", "bert");
    for (role, id) in [("unknown", 1_u32), ("bos", 2), ("seperator", 3)] {
        metadata.insert(format!("tokenizer.ggml.{role}_token_id"), id);
    }
    metadata.insert("tokenizer.ggml.tokens", tokens);
    metadata.insert("tokenizer.ggml.token_type", kinds);
    file.write(&metadata)
}
