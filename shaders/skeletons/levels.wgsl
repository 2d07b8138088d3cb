// The tables of formats whose codes stand for uneven levels. WGSL cannot permute bytes, and picking
// them by masks takes twice as long as reading the weights does. So each level has a word of shared
// memory, where no two of a table share a bank. levels_int8.wgsl or levels_f16.wgsl says in what form.

var<workgroup> levels: array<u32, 4u * LEVEL_WORDS>;

fn load_levels() {
    for (var i: u32 = thread; i < 4u * LEVEL_WORDS; i += THREADS) { levels[i] = encode_level((level_word(i / 4u) >> (i % 4u * 8u)) & 255u); }
    workgroupBarrier();
}

// The place of a table's level for each byte of a word, which is below 16.
fn level_places(indices: u32, table: u32) -> vec4<u32> {
    return 16u * table + ((vec4(indices) >> vec4(0u, 8u, 16u, 24u)) & vec4(15u));
}
