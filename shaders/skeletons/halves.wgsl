// Halves in shared memory, on their way to cooperative matrices.

var<workgroup> halves: array<vec4<f16>, HALF_QUADS>;

// WGSL cannot say that a word is two halves. The finishing pass knows this way of asking.
fn as_halves(word: u32) -> vec2<f16> {
    return vec2<f16>(unpack2x16float(word));
}

fn four_halves(words: vec2<u32>) -> vec4<f16> {
    return vec4(as_halves(words.x), as_halves(words.y));
}

// Turns the four bytes of a word into weights, two at a time, by way of the mantissa of 2^10.
fn scale_to_halves(word: u32, scale: f32, minimum: f32, signed: bool) -> vec4<f16> {
    let biased: vec2<u32> = (vec2(word, word >> 8u) & vec2(0x00ff00ffu)) ^ vec2(select(0x64006400u, 0x64806480u, signed));
    return fma(four_halves(biased) - select(1024.0h, 1152.0h, signed), vec4(f16(scale)), vec4(f16(-minimum))).xzyw;
}
