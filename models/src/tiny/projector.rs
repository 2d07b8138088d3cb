//! Tiny projector files. As in real ones, neither a head nor the FFN is a whole number of units.

use whipcrack_core::formats::{F16, F32};
use whipcrack_core::tensor::Tensor;

use super::{Tensors, WIDTH, metadata};

const VISION_WIDTH: usize = 96;
const HEADS: usize = 4;
const FFN: usize = 72;
const LAYERS: usize = 2;

/// The bytes of the projector file for the tiny `qwen35`, `gemma3` or `gemma4`.
pub fn tiny_projector(family: &str) -> Vec<u8> {
    const W: usize = VISION_WIDTH;
    let (kind, patch) = match family {
        "qwen35" => ("qwen3vl_merger", 16),
        "gemma3" => ("gemma3", 14),
        _ => ("gemma4v", 16),
    };
    let mut file = Tensors::with_seed(2);
    let mut norms = vec![("v.post_ln".to_string(), W), ("mm.soft_emb_norm".into(), W)];
    let mut matrices = vec![("mm.0".to_string(), [4 * W; 2]), ("mm.2".into(), [WIDTH, 4 * W])];
    for layer in 0..LAYERS {
        let name = |name: &str| format!("v.blk.{layer}.{name}");
        norms.extend(["ln1", "ln2", "attn_post_norm", "ffn_post_norm"].map(|it| (name(it), W)));
        norms.extend(["attn_q_norm", "attn_k_norm"].map(|it| (name(it), W / HEADS)));
        matrices.extend(["attn_q", "attn_k", "attn_v", "attn_out"].map(|it| (name(it), [W; 2])));
        matrices.extend(["ffn_gate", "ffn_up"].map(|it| (name(it), [FFN, W])));
        matrices.extend([(name("ffn_down"), [W, FFN]), (name("attn_qkv"), [3 * W, W])]);
        file.all.push(Tensor::from_f32(name("ffn_up.input_max"), &[1], &[1.5]));
    }
    // Each encoder takes those of the tensors that it knows.
    norms.into_iter().for_each(|(name, width)| file.gain(&name, width, 0.5));
    for (name, shape) in matrices {
        file.matrix(&name, &F16, shape);
        file.add(&format!("{name}.bias"), &F32, &shape[..1], 0.2);
    }
    for name in ["v.patch_embd.weight", "v.patch_embd.weight.1"] {
        file.add(name, &F32, &[W, 3, patch, patch], 0.05);
    }
    file.add("v.position_embd.weight", &F32, &[144, W], 1.0);
    file.matrix(
        "mm.input_projection",
        &F16,
        if family == "gemma3" { [W, WIDTH] } else { [WIDTH, W] },
    );

    let mut keys = vec![
        ("projector_type", kind.into()),
        ("vision.projection_dim", WIDTH.into()),
        ("vision.image_size", (12 * patch).into()),
        ("vision.patch_size", patch.into()),
        ("vision.embedding_length", W.into()),
        ("vision.block_count", LAYERS.into()),
        ("vision.attention.head_count", HEADS.into()),
        ("vision.image_mean", vec![0.5_f32; 3].into()),
        ("vision.image_std", vec![0.5_f32; 3].into()),
    ];
    keys.extend((family == "gemma3").then(|| ("vision.projector.scale_factor", 2_u32.into())));
    file.write(&metadata("clip", keys))
}
