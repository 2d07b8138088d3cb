//! Gemma 3's encoder: SigLIP on a square of fixed size, whose patches are pooled by their mean.

use whipcrack_core::Error;
use whipcrack_core::graph::Value;
use whipcrack_core::tensor::Tensor;

use super::{Encoder, Filter, Tower};
use crate::forward::Sight;

pub(super) static GEMMA3: Encoder = Encoder {
    kind: "gemma3",
    families: &["gemma3"],
    frame: ["\n\n<start_of_image>", "<end_of_image>\n\n"],
    filter: Filter::Bilinear,
    merge: ("vision.projector.scale_factor", 4),
    tokens: None,
    grid: |vision, _| [vision.image_size / vision.token_side(); 2],
    sight: |_| {
        Ok(Sight { is_whole_in_global: true, is_whole_in_windowed: true, ..Sight::default() })
    },
    forward,
};

fn forward<'g>(tower: &Tower<'g>) -> Result<Value<'g>, Error> {
    let patches =
        tower.biased("v.patch_embd", tower.convolve("v.patch_embd.weight", tower.pixels())?);
    let [column, row] = tower.places;
    let mut x = patches + tower.positions()?.gather(row * tower.grid[0] + column);
    for layer in tower.layers() {
        let name = |name: &str| format!("{layer}{name}");
        let h = tower.layer_norm(&name("ln1"), x)?;
        let heads = |part: &str| tower.linear(&name(part), h).map(|all| tower.heads(all));
        let scale = (tower.head_size() as f32).sqrt().recip();
        let attended = tower.attend([heads("attn_q")?, heads("attn_k")?, heads("attn_v")?], scale);
        x = x + tower.linear(&name("attn_out"), attended)?;
        // Early files have these two under each other's names.
        let is_swapped = tower.tensor(&name("ffn_up.weight"))?.width() != x.width();
        let [up, down] = if is_swapped { ["ffn_down", "ffn_up"] } else { ["ffn_up", "ffn_down"] };
        let wide = tower.linear(&name(up), tower.layer_norm(&name("ln2"), x)?)?;
        x = x + tower.linear(&name(down), wide.gelu())?;
    }
    let pooled =
        tower.rms_norm("mm.soft_emb_norm", tower.pooled(tower.layer_norm("v.post_ln", x)?))?;
    Ok(pooled.linear(tower.g.constant(&transposed(tower.tensor("mm.input_projection.weight")?))))
}

/// The projection is stored with a row for each input.
fn transposed(matrix: &Tensor) -> Tensor {
    let (values, inputs, outputs) = (matrix.to_f32(), matrix.rows(), matrix.width());
    let rows = (0..outputs).flat_map(|output| values[output..].iter().step_by(outputs).copied());
    Tensor::from_f32(&matrix.name, &[outputs, inputs], &Vec::from_iter(rows))
}
