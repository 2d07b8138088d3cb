// Reading keys and values, eight elements at a time. Each of the two caches holds either halves or
// codes; a cell of codes is its bytes, then a scale for each unit of them.

const CELL: u32 = KV_HEADS * HEAD;

fn cell_at(page: u32, position: u32) -> u32 {
    return page * PAGE + position % PAGE;
}

fn is_coded(of_values: bool) -> bool {
    return select(KEYS_CODED, VALUES_CODED, of_values);
}

// Two words of codes, and the bits of their scale.
fn fetch_codes(of_values: bool, cell: u32, eight: u32) -> vec3<u32> {
    let codes: u32 = cell * (CODED_BYTES / 8u) + eight;
    let scale: u32 = cell * (CODED_BYTES / 4u) + CELL / 4u + eight / 8u;
    var words: vec3<u32>;
    if of_values { words = vec3(value_codes[codes], value_scales[scale]); } else { words = vec3(key_codes[codes], key_scales[scale]); }
    return vec3(words.xy, words.z >> (eight / 4u % 2u * 16u));
}

fn decode_codes(words: vec3<u32>) -> array<vec4<f32>, 2> {
    let scale: f32 = unpack2x16float(words.z).x;
    return array(vec4<f32>(unpack4xI8(words.x)) * scale, vec4<f32>(unpack4xI8(words.y)) * scale);
}

// The rounding of a scale can carry the largest code past the range of halves.
fn decode_for_halves(words: vec3<u32>) -> array<vec4<f32>, 2> {
    let scale: f32 = unpack2x16float(words.z).x;
    return decode_codes(vec3(words.xy, pack2x16float(vec2(select(scale, 515.5, scale > 515.5), 0.0))));
}
