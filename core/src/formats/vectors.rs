//! What the formats with codebooks share. Their expressions work on words of four bytes, one for each
//! weight.
//!
//! A codebook is a constant of its format, chosen by Iwan Kawrakow for ggml's "i-quants": a set of
//! points of a small lattice, numbered in ascending order. Each is recorded here as just that set.

use crate::expr::{Codebook, Expr, Prim};

/// One in each byte.
pub const ONES: u32 = 0x0101_0101;
/// A factor that makes four copies seven bits apart, so that bit `i` of copy `i` starts byte `i`.
const FOUR_COPIES: u32 = 0x0020_4081;

/// The points of a lattice that a set holds, each with its coordinates packed into a word.
///
/// Point `n` has the digits of `n` in base `coordinates.len()`, the lowest first. It is in the set if
/// bit `n % 4` of the hexadecimal digit `members[n / 4]` is set. Coordinate `i` lies in byte `i % 4`,
/// and the second four of eight in the high nibbles.
pub const fn lattice_points<const N: usize>(
    dimensions: usize,
    coordinates: &[u32],
    members: &str,
) -> [u32; N] {
    let (mut points, mut found, mut n) = ([0; N], 0, 0);
    while n < 4 * members.len() {
        let digit = (members.as_bytes()[n / 4] as char).to_digit(16).expect("it is hexadecimal");
        if digit >> (n % 4) & 1 == 1 {
            let (mut rest, mut i) = (n, 0);
            while i < dimensions {
                points[found] |= coordinates[rest % coordinates.len()] << (i % 4 * 8 + i / 4 * 4);
                (rest, i) = (rest / coordinates.len(), i + 1);
            }
            found += 1;
        }
        n += 1;
    }
    assert!(found == N);
    points
}

/// The eight coordinates of an entry, each 0, 1 or 2.
pub fn trits(codebook: &'static Codebook, index: Expr) -> [Expr; 2] {
    let entry = index.unary(Prim::Entry(codebook));
    [0_u32, 4].map(|shift| (&entry >> shift) & (3 * ONES))
}

/// The IQ2 formats' magnitudes 8, 25 and 43, which [`trits`] stand for. They are doubled, which
/// spares a shift.
pub fn magnitudes(codebook: &'static Codebook, index: Expr) -> [Expr; 2] {
    trits(codebook, index).map(|trits| (trits * 35_u32 + 16 * ONES) & (0x7e * ONES))
}

/// Eight bits, each as a byte.
pub fn spread(bits: Expr) -> [Expr; 2] {
    [&bits & 15_u32, &bits >> 4_u32].map(|nibble| (nibble * FOUR_COPIES) & ONES)
}

/// Seven bits and their even parity bit, each as a byte.
pub fn spread_with_parity(bits: Expr) -> [Expr; 2] {
    // Four copies lie end to end, which leaves bits `i` and `i + 4` in the nibbles of byte `i`.
    let copies = bits * FOUR_COPIES;
    let [low, high] = [0_u32, 4].map(|shift| (&copies >> shift) & ONES);
    let parity = ((&low + &high) * ONES) & (1_u32 << 24);
    [low, high | parity]
}

/// Magnitudes above zero, negated where the sign is one.
pub fn with_signs(magnitudes: [Expr; 2], signs: [Expr; 2]) -> [Expr; 2] {
    [0, 1].map(|n| magnitudes[n].binary(Prim::Xor, &signs[n] * 0xff_u32) + &signs[n])
}
