// Levels as int8 codes, four to a word.

fn encode_level(byte: u32) -> u32 {
    return byte;
}

fn look_up(indices: u32, table: u32) -> u32 {
    let four: vec4<u32> = levels_of(indices, table);
    return (four.x + four.y * 0x100u) + (four.z + four.w * 0x100u) * 0x10000u;
}
