// The operands of fragments.wgsl, for matrices of any shape that divides a fragment.

shared f16vec4 halves[HALF_QUADS];
Left(float16_t) lefts[LEFTS][SIDE / M][SIDE / K];
Right(float16_t) rights[RIGHTS][SIDE / K][SIDE / N];

void load_left(const uint n, const uint at, const uint stride) {
    EACH(i, SIDE / M) EACH(k, SIDE / K) coopMatLoad(lefts[n][i][k], halves, at + i * M * stride + k * K / 4u, stride, ROWS);
}

void load_right_rows(const uint n, const uint at, const uint stride) {
    EACH(k, SIDE / K) EACH(j, SIDE / N) coopMatLoad(rights[n][k][j], halves, at + k * K * stride + j * N / 4u, stride, ROWS);
}

void load_right_columns(const uint n, const uint at, const uint stride) {
    EACH(k, SIDE / K) EACH(j, SIDE / N) coopMatLoad(rights[n][k][j], halves, at + j * N * stride + k * K / 4u, stride, COLUMNS);
}

void multiply_add(const uint left, const uint right, const uint n) {
    EACH(k, SIDE / K) EACH(i, SIDE / M) EACH(j, SIDE / N)
        sums[n][i][j] = coopMatMulAdd(lefts[left][i][k], rights[right][k][j], sums[n][i][j]);
}
