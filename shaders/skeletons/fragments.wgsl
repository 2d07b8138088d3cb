// The f16 operands of sums.wgsl's fragments, which come from `f16_tile`.

const STEPS: u32 = SIDE / K;

var<private> a_fragments: array<MatrixA, A_FRAGMENTS * STEPS * DOWN>;
var<private> b_fragments: array<MatrixB, B_FRAGMENTS * STEPS * ACROSS>;

fn load_a(n: u32, at: u32, stride: u32) {
    for (var k: u32 = 0u; k < STEPS; k++) {
        for (var i: u32 = 0u; i < DOWN; i++) {
            a_fragments[(n * STEPS + k) * DOWN + i] = coopLoadT<MatrixA>(&f16_tile[at + i * M * stride + k * K / 4u], stride);
        }
    }
}

fn load_b_row_major(n: u32, at: u32, stride: u32) {
    for (var k: u32 = 0u; k < STEPS; k++) {
        for (var j: u32 = 0u; j < ACROSS; j++) {
            b_fragments[(n * STEPS + k) * ACROSS + j] = coopLoadT<MatrixB>(&f16_tile[at + k * K * stride + j * N / 4u], stride);
        }
    }
}

fn load_b_column_major(n: u32, at: u32, stride: u32) {
    for (var k: u32 = 0u; k < STEPS; k++) {
        for (var j: u32 = 0u; j < ACROSS; j++) {
            b_fragments[(n * STEPS + k) * ACROSS + j] = coopLoad<MatrixB>(&f16_tile[at + j * N * stride + k * K / 4u], stride);
        }
    }
}

fn multiply_add(left: u32, right: u32, n: u32) {
    for (var k: u32 = 0u; k < STEPS; k++) {
        for (var i: u32 = 0u; i < DOWN; i++) {
            for (var j: u32 = 0u; j < ACROSS; j++) {
                let a: MatrixA = a_fragments[(left * STEPS + k) * DOWN + i];
                let b: MatrixB = b_fragments[(right * STEPS + k) * ACROSS + j];
                sums[sum_at(n, i, j)] = coopMultiplyAdd(a, b, sums[sum_at(n, i, j)]);
            }
        }
    }
}
