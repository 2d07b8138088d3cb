//! Gemma 4's encoder: the language model's blocks, with RoPE by column in one half of a head and by
//! row in the other. An image is scaled to a budget of tokens, and patches are pooled by their mean.

use whipcrack_core::Error;
use whipcrack_core::graph::{Pairing, Value};

use super::{Encoder, Filter, Tower, Vision};
use crate::forward::{Keys, Sight};

/// No key records it.
const ROPE_BASE: f64 = 100.0;

pub(super) static GEMMA4: Encoder = Encoder {
    kind: "gemma4v",
    families: &["gemma4"],
    frame: ["<|image>", "<image|>"],
    filter: Filter::Bicubic,
    merge: ("vision.projector.scale_factor", 3),
    tokens: Some([1, 280]),
    grid,
    sight,
    forward,
};

fn grid(vision: &Vision, size: [f64; 2]) -> [usize; 2] {
    let side = vision.token_side() as f64;
    let scale = (vision.tokens[1] as f64 * side * side / (size[0] * size[1])).sqrt();
    size.map(|pixels| (scale * pixels / side) as usize)
}

/// E2B and E4B read an image causally. No key says so, but they alone have inputs for each layer.
fn sight(keys: Keys) -> Result<Sight, Error> {
    let is_whole_in_windowed = keys.optional_size("embedding_length_per_layer_input")?.is_none();
    Ok(Sight { is_whole_in_windowed, ..Sight::default() })
}

fn forward<'g>(tower: &Tower<'g>) -> Result<Value<'g>, Error> {
    let (&Vision { width, epsilon, .. }, [column, row]) = (tower.vision, tower.places);
    // The table has the columns, and then as many rows.
    let table = tower.positions()?;
    let positions = table.gather(column) + table.gather(row + table.rows().factor() / 2);
    let mut x = tower.convolve("v.patch_embd.weight", tower.pixels() * 2.0 - 1.0)? + positions;
    let (tables, half) = (tower.rotations(ROPE_BASE)?, tower.head_size() / 2);
    for layer in tower.layers() {
        let name = |name: &str| format!("{layer}{name}");
        let h = tower.rms_norm(&name("ln1"), x)?;
        let heads = |part: &str| tower.linear(&name(part), h).map(|all| tower.heads(all));
        let rotated = |part: &str| -> Result<Value<'g>, Error> {
            let normed = tower.rms_norm(&name(&format!("{part}_norm")), heads(part)?)?;
            let [left, right] = [0, 1]
                .map(|n| normed.slice(2, n * half..(n + 1) * half).rope(tables[n], Pairing::Neox));
            Ok(left.concat(right, 2))
        };
        let values = heads("attn_v")?.rms_norm(epsilon);
        let attended = tower.attend([rotated("attn_q")?, rotated("attn_k")?, values], 1.0);
        x = x + tower
            .rms_norm(&name("attn_post_norm"), tower.linear(&name("attn_out"), attended)?)?;
        let h = tower.rms_norm(&name("ln2"), x)?;
        let gated =
            tower.linear(&name("ffn_gate"), h)?.gelu() * tower.linear(&name("ffn_up"), h)?;
        x = x + tower.rms_norm(&name("ffn_post_norm"), tower.linear(&name("ffn_down"), gated)?)?;
    }
    let mut pooled = tower.pooled(x) * (width as f32).sqrt();
    if let Some((bias, scale)) = tower.optional("v.std_bias").zip(tower.optional("v.std_scale")) {
        pooled = (pooled - bias) * scale;
    }
    tower.linear("mm.input_projection", pooled.rms_norm(epsilon))
}
