// Levels as f16, which spares a matmul the conversion of each code.

fn encode_level(byte: u32) -> u32 {
    return pack2x16float(vec2(f32(extractBits(i32(byte), 0u, 8u)), 0.0));
}

fn scale_levels(indices: u32, scale: f32, minimum: f32, table: u32) -> vec4<f16> {
    let at: vec4<u32> = level_places(indices, table);
    let four: vec4<u32> = vec4(levels[at.x], levels[at.y], levels[at.z], levels[at.w]);
    return fma(as_f16x4(four.xz + four.yw * 0x10000u), vec4(f16(scale)), vec4(f16(-minimum)));
}
