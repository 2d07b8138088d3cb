//! Resizing by Pillow's method, which the encoders were trained on: rows and then columns, with a
//! filter that widens as the image shrinks, and rounding to 8 bits between the two passes.

use whipcrack_models::vision::Filter;

/// The fractional bits of a fixed-point weight.
const FRACTION_BITS: u32 = 22;

/// Pixels of three bytes, from one width and height to another.
pub(super) fn resize(pixels: &[u8], from: [usize; 2], to: [usize; 2], filter: Filter) -> Vec<u8> {
    let across = taps(from[0], to[0], filter);
    let rows = Vec::from_iter(pixels.chunks(3 * from[0]).flat_map(|row| resample(row, 3, &across)));
    resample(&rows, 3 * to[0], &taps(from[1], to[1], filter))
}

/// For each output, its first input and the weights from there on.
fn taps(inputs: usize, outputs: usize, filter: Filter) -> Vec<(usize, Vec<i32>)> {
    let (support, kernel): (f64, fn(f64) -> f64) = match filter {
        Filter::Bilinear => (1.0, |x| (1.0 - x).max(0.0)),
        Filter::Bicubic => (2.0, |x| match x {
            ..1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            1.0..2.0 => ((-0.5 * x + 2.5) * x - 4.0) * x + 2.0,
            _ => 0.0,
        }),
    };
    let step = inputs as f64 / outputs as f64;
    let of_output = |output: usize| {
        let (center, scale) = ((output as f64 + 0.5) * step, step.max(1.0));
        let [first, end] = [-support, support].map(|edge| (center + edge * scale + 0.5) as usize);
        let weights =
            (first..end.min(inputs)).map(|at| kernel((at as f64 + 0.5 - center).abs() / scale));
        let total: f64 = weights.clone().sum();
        (
            first,
            weights
                .map(|weight| (weight / total * f64::from(1 << FRACTION_BITS)).round() as i32)
                .collect(),
        )
    };
    (0..outputs).map(of_output).collect()
}

/// Resamples a list whose items have `size` bytes each.
fn resample(items: &[u8], size: usize, taps: &[(usize, Vec<i32>)]) -> Vec<u8> {
    let (mut out, mut sums) = (Vec::with_capacity(taps.len() * size), vec![0; size]);
    for (first, weights) in taps {
        sums.fill(1 << (FRACTION_BITS - 1));
        for (item, weight) in items[first * size..].chunks(size).zip(weights) {
            sums.iter_mut().zip(item).for_each(|(sum, &byte)| *sum += weight * i32::from(byte));
        }
        out.extend(sums.iter().map(|&sum| (sum >> FRACTION_BITS).clamp(0, 255) as u8));
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected values are Pillow's.
    #[test]
    fn both_filters_shrink_and_stretch() {
        let grey = Vec::from_iter([0, 200, 30, 255, 90].into_iter().flat_map(|level| [level; 3]));
        let resized = |to: [usize; 2], filter| {
            Vec::from_iter(resize(&grey, [5, 1], to, filter).into_iter().step_by(3))
        };
        assert_eq!(resized([5, 1], Filter::Bicubic), [0, 200, 30, 255, 90]);
        assert_eq!(resized([2, 1], Filter::Bilinear), [100, 149]);
        assert_eq!(resized([8, 1], Filter::Bicubic), [0, 88, 199, 66, 84, 251, 166, 78]);
    }
}
