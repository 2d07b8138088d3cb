// Reading keys and values, eight elements at a time. A cell holds one position's keys, or values,
// of all heads: as f16, or quantized, as the codes of all its units and then an f16 scale for each.
// Four-bit codes lie eight to a word, the first four in the low nibbles.

const CELL: u32 = KV_HEADS * HEAD;
const KEYS_QUANTIZED: bool = KEY_BITS < 16u;
const VALUES_QUANTIZED: bool = VALUE_BITS < 16u;

fn cell_at(page: u32, position: u32) -> u32 {
    return page * PAGE + position % PAGE;
}

fn is_quantized(of_values: bool) -> bool {
    return select(KEYS_QUANTIZED, VALUES_QUANTIZED, of_values);
}

fn has_nibbles(of_values: bool) -> bool {
    return select(KEY_BITS, VALUE_BITS, of_values) == 4u;
}

fn fetch_word(of_values: bool, at: u32) -> u32 {
    if of_values { return value_words[at]; }
    return key_words[at];
}

// The low nibbles as int8 codes. With 128 added, no byte borrows from the next as 8 is taken from it.
fn from_nibbles(word: u32) -> u32 {
    return ((word & 0x0f0f0f0fu) + 0x78787878u) ^ 0x80808080u;
}

// Two words of int8 codes, and the bits of their scale.
fn fetch_codes(of_values: bool, cell: u32, eight: u32) -> vec3<u32> {
    let cell_bytes: u32 = select(KEY_CELL_BYTES, VALUE_CELL_BYTES, of_values);
    let first: u32 = cell * (cell_bytes / 4u);
    var codes: vec2<u32>;
    if has_nibbles(of_values) {
        let word: u32 = fetch_word(of_values, first + eight);
        codes = vec2(from_nibbles(word), from_nibbles(word >> 4u));
    } else if of_values {
        codes = value_codes[cell * (cell_bytes / 8u) + eight];
    } else {
        codes = key_codes[cell * (cell_bytes / 8u) + eight];
    }
    let scales: u32 = fetch_word(of_values, first + select(CELL / 4u, CELL / 8u, has_nibbles(of_values)) + eight / 8u);
    return vec3(codes, scales >> (eight / 4u % 2u * 16u));
}

fn decode_codes(words: vec3<u32>) -> array<vec4<f32>, 2> {
    let scale: f32 = unpack2x16float(words.z).x;
    return array(scaled(words.x, scale), scaled(words.y, scale));
}

// Four int8 codes times an f16 scale, exactly. Converting integers is slow, so each code becomes
// the low byte of an f16, which is then 1152 more.
fn scaled(codes: u32, scale: f32) -> vec4<f32> {
    let pairs: vec2<u32> = (vec2(codes, codes >> 8u) & vec2(0x00ff00ffu)) ^ vec2(0x64806480u);
    return fma(widen(pairs.x, pairs.y).xzyw, vec4(scale), vec4(-1152.0 * scale));
}

// A scale that was rounded up can carry the largest int8 past the range of f16.
const MAX_SCALE: f32 = 515.5;

fn decode_for_f16(of_values: bool, words: vec3<u32>) -> array<vec4<f32>, 2> {
    if has_nibbles(of_values) { return decode_codes(words); }
    let scale: f32 = unpack2x16float(words.z).x;
    return decode_codes(vec3(words.xy, pack2x16float(vec2(select(scale, MAX_SCALE, scale > MAX_SCALE), 0.0))));
}
