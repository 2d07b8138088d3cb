//! The files of a tiny Z-Image.

use whipcrack_core::formats::{F16, F32, Q8_0};
use whipcrack_core::gguf::Metadata;

use super::{Tensors, WIDTH, tiny_model};

const CHANNELS: usize = 16;

/// The bytes of a transformer, a text encoder and a VAE.
pub fn tiny_pipeline() -> [Vec<u8>; 3] {
    let write = |fill: fn(&mut Tensors)| {
        let mut file = Tensors::with_seed(3);
        fill(&mut file);
        file.write(&Metadata::default())
    };
    [write(transformer), tiny_model("qwen3", 0), write(autoencoder)]
}

fn transformer(file: &mut Tensors) {
    const W: usize = 64;
    for (name, shape) in [
        ("x_embedder", [W, 4 * CHANNELS]),
        ("cap_embedder.1", [W, WIDTH]),
        ("t_embedder.mlp.0", [W, 256]),
        ("t_embedder.mlp.2", [W, W]),
        ("final_layer.adaLN_modulation.1", [W, W]),
        ("final_layer.linear", [4 * CHANNELS, W]),
    ] {
        file.matrix(name, &F16, shape);
        file.add(&format!("{name}.bias"), &F32, &shape[..1], 0.2);
    }
    file.gain("cap_embedder.0", WIDTH, 1.0);
    ["x_pad_token", "cap_pad_token"]
        .into_iter()
        .for_each(|name| file.add(name, &F32, &[1, W], 1.0));
    for layer in ["noise_refiner.0", "context_refiner.0", "layers.0"] {
        let name = |name: &str| format!("{layer}.{name}");
        file.matrix(&name("adaLN_modulation.0"), &F16, [4 * W, W]);
        file.matrix(&name("attention.qkv"), &F16, [3 * W, W]);
        file.matrix(&name("attention.out"), &Q8_0, [W, W]);
        // As in the real model, what the last of these takes is far beyond f16.
        ["w1", "w3"].into_iter().for_each(|it| {
            file.add(&name(&format!("feed_forward.{it}.weight")), &F16, &[W, W], 100.0)
        });
        file.matrix(&name("feed_forward.w2"), &F16, [W, W]);
        ["attention.q_norm", "attention.k_norm"]
            .into_iter()
            .for_each(|it| file.gain(&name(it), 32, 1.0));
        for norm in ["attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2"] {
            file.gain(&name(norm), W, 1.0);
        }
    }
}

/// Two levels, so that a latent is two pixels wide.
fn autoencoder(file: &mut Tensors) {
    let convolution = |file: &mut Tensors, name: &str, [outputs, inputs, side]: [usize; 3]| {
        let scale = ((inputs * side * side) as f32).powf(-0.5);
        file.add(&format!("decoder.{name}.weight"), &F16, &[outputs, inputs, side, side], scale);
        file.add(&format!("decoder.{name}.bias"), &F32, &[outputs], 0.2);
    };
    let norm = |file: &mut Tensors, name: &str, channels: usize| {
        file.gain(&format!("decoder.{name}"), channels, 1.0);
        file.add(&format!("decoder.{name}.bias"), &F32, &[channels], 0.2);
    };
    for (block, outputs) in
        [("mid.block_1", 64), ("mid.block_2", 64), ("up.1.block.0", 64), ("up.0.block.0", 32)]
    {
        for (n, inputs) in [(1, 64), (2, outputs)] {
            norm(file, &format!("{block}.norm{n}"), inputs);
            convolution(file, &format!("{block}.conv{n}"), [outputs, inputs, 3]);
        }
    }
    for name in ["q", "k", "v", "proj_out"] {
        convolution(file, &format!("mid.attn_1.{name}"), [64, 64, 1]);
    }
    norm(file, "mid.attn_1.norm", 64);
    norm(file, "norm_out", 32);
    convolution(file, "conv_in", [64, CHANNELS, 3]);
    convolution(file, "up.1.upsample.conv", [64, 64, 3]);
    convolution(file, "up.0.block.0.nin_shortcut", [32, 64, 1]);
    convolution(file, "conv_out", [3, 32, 3]);
}
