// Levels as int8 codes, four to a word.

fn encode_level(byte: u32) -> u32 {
    return byte;
}

fn look_up(indices: u32, table: u32) -> u32 {
    let at: vec4<u32> = level_places(indices, table);
    return (levels[at.x] + levels[at.y] * 0x100u) + (levels[at.z] + levels[at.w] * 0x100u) * 0x10000u;
}
