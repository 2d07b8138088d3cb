// A subgroup's share of one unit of mmq_bytes.wgsl.
//
// Which element of a matrix a lane holds is the driver's secret. So a factor for each row, or for
// each column, is loaded as a whole matrix with a stride of zero, and meets the sums element by element.

shared uvec2 bytes[EIGHTS];
shared vec4 factors[FACTOR_QUADS];

#define STEPS (UNIT / K)
#define ELEMENTS(e) [[unroll]] for (int e = 0; e < sums[0][0][0].length(); e++)

Sums(float) of_rows(const uint unit, const uint which, const uint first) {
    Sums(float) spread;
    coopMatLoad(spread, factors, ((4u * unit + which) * (TOKENS + LINES) + first) / 4u, 0u, COLUMNS);
    return spread;
}

Sums(float) of_columns(const uint unit, const uint which, const uint first) {
    Sums(float) spread;
    coopMatLoad(spread, factors, ((4u * unit + which) * (TOKENS + LINES) + TOKENS + first) / 4u, 0u, ROWS);
    return spread;
}

Sums(float) add_products(const Sums(float) a, const Sums(float) b, Sums(float) sum) {
    ELEMENTS(e) sum[e] = fma(a[e], b[e], sum[e]);
    return sum;
}

// Takes the unit in two parts if its halves have scales of their own.
void multiply_unit(const uint top, const uint left, const uint unit, const uint parts, const uint minimums) {
    Left(int8_t) x[FRAGMENTS_DOWN * SIDE / M][STEPS];
    EACH(i, FRAGMENTS_DOWN * SIDE / M) EACH(k, STEPS)
        coopMatLoad(x[i][k], bytes, (top + i * M) * INPUT_STRIDE + 4u * unit + k * K / 8u, INPUT_STRIDE, ROWS);

    EACH(j, FRAGMENTS_ACROSS * SIDE / N) EACH(part, 2u) {
        if (part == parts) break;
        // A matrix that spans the unit finds zeros in place of the other part.
        const uint steps = max(STEPS / parts, 1u), first = part * (STEPS / 2u), line = left + j * N;
        Right(int8_t) w[STEPS];
        EACH(k, STEPS) if (k < steps)
            coopMatLoad(w[k], bytes, WEIGHTS + line * WEIGHT_STRIDE + WEIGHT_UNIT * unit + 2u * part + k * K / 8u, WEIGHT_STRIDE, COLUMNS);
        const Sums(float) scales = of_columns(unit, part, line), offsets = of_columns(unit, 2u + part, line);

        EACH(i, FRAGMENTS_DOWN * SIDE / M) {
            Sums(int) exact = Sums(int)(0);
            EACH(k, STEPS) if (k < steps) exact = coopMatMulAdd(x[i][first + k], w[k], exact);
            const uint n = i * M / SIDE * FRAGMENTS_ACROSS + j * N / SIDE, down = i % (SIDE / M), across = j % (SIDE / N);
            Sums(float) sum = add_products(Sums(float)(exact) * scales, of_rows(unit, 0u, top + i * M), sums[n][down][across]);
            if (minimums != 0u) sum = add_products(offsets, of_rows(unit, parts == 1u ? 3u : 1u + part, top + i * M), sum);
            sums[n][down][across] = sum;
        }
    }
}
