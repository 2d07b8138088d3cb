//! Qwen3.5's encoder: pre-norm layers with RoPE over rows and columns, at the image's own size. An
//! MLP merges each token's patches.

use whipcrack_core::Error;
use whipcrack_core::expr::{Prim, Type};
use whipcrack_core::graph::{Pairing, Value};

use super::{Encoder, Filter, Tower, Vision};
use crate::forward::{Keys, Sight, unsupported};

/// No key records it.
const ROPE_BASE: f64 = 10_000.0;

pub(super) static QWEN35: Encoder = Encoder {
    kind: "qwen3vl_merger",
    families: &["qwen35", "qwen35moe"],
    frame: ["<|vision_start|>", "<|vision_end|>"],
    filter: Filter::Bicubic,
    merge: ("vision.spatial_merge_size", 2),
    tokens: Some([64, 1024]),
    grid,
    sight,
    forward,
};

/// The nearest to the image's size, unless that has too many tokens or too few.
fn grid(vision: &Vision, size: [f64; 2]) -> [usize; 2] {
    let (side, [least, most]) = (vision.token_side() as f64, vision.tokens.map(|n| n as f64));
    let (nearest, area) = (size.map(|pixels| (pixels / side).round_ties_even()), size[0] * size[1]);
    let grid = match nearest[0] * nearest[1] {
        tokens if tokens > most => {
            size.map(|pixels| (pixels / (area / (most * side * side)).sqrt() / side).floor())
        }
        tokens if tokens < least => {
            size.map(|pixels| (pixels * (least * side * side / area).sqrt() / side).ceil())
        }
        _ => nearest,
    };
    grid.map(|side| side as usize)
}

fn sight(keys: Keys) -> Result<Sight, Error> {
    const NAME: &str = "rope.dimension_sections";
    let Some(&[_, rows @ 0..=1024, columns @ 0..=1024, ..]) = keys.optional::<&[i32]>(NAME)? else {
        return Err(keys.malformed(NAME, "missing or out of range"));
    };
    Ok(Sight { sections: Some([rows, columns].map(|pairs| pairs as usize)), ..Sight::default() })
}

fn forward<'g>(tower: &Tower<'g>) -> Result<Value<'g>, Error> {
    if (0..tower.vision.layers)
        .any(|n| tower.tensor(&format!("v.deepstack.{n}.fc1.weight")).is_ok())
    {
        return Err(unsupported("a projector with DeepStack layers"));
    }
    // The kernel spans two frames of a video, and an image stands for both.
    let [first, second] = ["v.patch_embd.weight", "v.patch_embd.weight.1"];
    let patches =
        tower.convolve(first, tower.pixels())? + tower.convolve(second, tower.pixels())?;
    let mut x = tower.biased("v.patch_embd", patches) + positions(tower)?;
    let ([columns, rows], width) = (tower.rotations(ROPE_BASE)?, tower.vision.width);
    let rope = |heads: Value<'g>, table: Value<'g>| heads.rope(table, Pairing::Neox);
    let (table, scale) = (rows.concat(columns, 1), (tower.head_size() as f32).sqrt().recip());
    for layer in tower.layers() {
        let name = |name: &str| format!("{layer}{name}");
        let all = tower.linear(&name("attn_qkv"), tower.layer_norm(&name("ln1"), x)?)?;
        let [q, k, v] = [0, 1, 2].map(|n| tower.heads(all.slice(1, n * width..(n + 1) * width)));
        let attended = tower.attend([rope(q, table), rope(k, table), v], scale);
        x = x + tower.linear(&name("attn_out"), attended)?;
        let wide = tower.linear(&name("ffn_up"), tower.layer_norm(&name("ln2"), x)?)?;
        x = x + tower.linear(&name("ffn_down"), wide.gelu())?;
    }
    let merged = tower.merged(tower.layer_norm("v.post_ln", x)?);
    tower.linear("mm.2", tower.linear("mm.0", merged)?.gelu_erf())
}

/// The learned square of positions, stretched from corner to corner of the image.
fn positions<'g>(tower: &Tower<'g>) -> Result<Value<'g>, Error> {
    let table = tower.positions()?;
    let last = table.rows().factor().isqrt().max(1) - 1;
    let [x, y] = [0, 1].map(|axis| {
        let steps = (tower.grid[axis] - 1_u32).zip(Prim::Max, 1_u32);
        let stretched = tower.places[axis] * last;
        let share =
            ((stretched % steps).cast(Type::F32) / steps.cast(Type::F32)).reshape_rows(&[1]);
        let before = stretched / steps;
        [(before, -share + 1.0), ((before + 1_u32).zip(Prim::Min, last), share)]
    });
    let corner = |n: usize| {
        let ((column, along), (row, down)) = (x[n % 2], y[n / 2]);
        table.gather(row * (last + 1) + column) * (along * down)
    };
    Ok(corner(0) + corner(1) + corner(2) + corner(3))
}
