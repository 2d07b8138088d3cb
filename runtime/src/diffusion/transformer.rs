//! The transformer on a device: from latents and a caption to its rows, and back.

use bytemuck::{cast_slice, cast_slice_mut};
use whipcrack_core::backend::Executor;
use whipcrack_core::graph::Counts;
use whipcrack_models::diffusion::z_image::{self, MULTIPLE, PATCH, Stage, Transformer, state};

use crate::Error;

/// In the order of their plans.
pub(super) const STAGES: [Stage; 3] = [Stage::Patches, Stage::Caption, Stage::Joint];

/// The rows that latents of this height and width take, padding included.
pub(super) fn rows([height, width]: [usize; 2]) -> usize {
    (height.div_ceil(PATCH) * width.div_ceil(PATCH)).next_multiple_of(MULTIPLE)
}

/// The velocity of latents of `[channels, height, width]`. A side that fills no patch wraps round.
pub(super) fn velocity(
    (executor, network): (&mut dyn Executor, Transformer),
    (latents, [height, width]): (&[f32], [usize; 2]),
    sigma: f32,
    caption: &[f32],
) -> Result<Vec<f32>, Error> {
    let (channels, columns) = (network.channels, width.div_ceil(PATCH));
    let (patches, tokens) =
        (height.div_ceil(PATCH) * columns, caption.len() / network.caption_width);
    let [image_rows, caption_rows] = [patches, tokens].map(|len| len.next_multiple_of(MULTIPLE));
    // The row and column of each latent in the patches. Its channels lie side by side there.
    let places = Vec::from_iter((0..patches * PATCH.pow(2)).map(|n| {
        let (patch, own) = (n / PATCH.pow(2), n % PATCH.pow(2));
        [patch / columns * PATCH + own / PATCH, patch % columns * PATCH + own % PATCH]
    }));
    let channels_at = |&[y, x]: &[usize; 2]| {
        latents[y % height * width + x % width..].iter().step_by(height * width)
    };
    let input = Vec::from_iter(places.iter().flat_map(channels_at).copied());
    let of_patch =
        |n: usize| if n < patches { [caption_rows + 1, n / columns, n % columns] } else { [0; 3] };
    let positions = (0..image_rows).map(of_patch).chain((1..=caption_rows).map(|n| [n, 0, 0]));
    let rotations = network.rotations(&Vec::from_iter(positions));

    executor.write(state::TIME, 0, cast_slice(&z_image::time(sigma)))?;
    let all = image_rows + caption_rows;
    let runs = [
        (0..image_rows, patches, &input[..]),
        (image_rows..all, tokens, caption),
        (0..all, all, &[]),
    ];
    for (plan, (rows, count, input)) in runs.into_iter().enumerate() {
        let size = rotations.len() / all;
        if !input.is_empty() {
            let mut padded = input.to_vec();
            padded.resize(input.len() / count * rows.len(), 0.0);
            executor.write(state::INPUT, 0, cast_slice(&padded))?;
        }
        executor.write(
            state::ROTATIONS,
            0,
            cast_slice(&rotations[rows.start * size..rows.end * size]),
        )?;
        executor.write(state::BOUNDS, 0, &[count, rows.len() - 1, rows.start].map(|n| n as u32))?;
        executor.submit(plan, Counts::all(rows.len()))?;
        executor.wait()?;
    }
    let (mut output, mut velocity) = (input, vec![0.0; latents.len()]);
    executor.read(state::OUTPUT, 0, cast_slice_mut(&mut output))?;
    for (&[y, x], values) in places.iter().zip(output.chunks(channels)) {
        if y < height && x < width {
            let own = velocity[y * width + x..].iter_mut().step_by(height * width);
            own.zip(values).for_each(|(to, value)| *to = -value);
        }
    }
    Ok(velocity)
}
