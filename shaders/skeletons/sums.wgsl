// Fragments: squares of SIDE by SIDE in a subgroup's registers, which skeletons name by number.
// Each is made of the device's matrices, whose multiplications are M by N by K. Sums pass through
// `staging`; offsets and strides count vectors of four.
//
// WGSL has only square matrices of floats. These stand in for the device's: see matrices.rs.

alias MatrixA = coop_mat8x8<f16, A>;
alias MatrixB = coop_mat8x8<f16, B>;
alias Accumulator = coop_mat8x8<f32, C>;

const DOWN: u32 = SIDE / M;
const ACROSS: u32 = SIDE / N;

var<private> sums: array<Accumulator, SUMS * DOWN * ACROSS>;

fn sum_at(n: u32, i: u32, j: u32) -> u32 {
    return (n * DOWN + i) * ACROSS + j;
}

fn clear_sums(n: u32) {
    for (var i: u32 = 0u; i < DOWN * ACROSS; i++) { sums[n * DOWN * ACROSS + i] = Accumulator(); }
}

fn store_sums(n: u32, at: u32, stride: u32) {
    for (var i: u32 = 0u; i < DOWN; i++) {
        for (var j: u32 = 0u; j < ACROSS; j++) {
            // naga fails on a store whose arguments have yet to be computed.
            let sum: Accumulator = sums[sum_at(n, i, j)];
            let first: u32 = at + i * M * stride + j * N / 4u;
            coopStoreT(sum, &staging[first], stride);
        }
    }
}
