// A matrix-matrix product's tile has LINES rows of weights: as many columns of a segment with one
// operand, or half as many columns of the first operand and then those of the second.

fn tile_columns(segment: u32) -> u32 {
    return LINES / segment_operands(segment);
}

fn is_second(segment: u32, line: u32) -> bool {
    return segment_operands(segment) == 2u && line >= LINES / 2u;
}

fn fetch_line(segment: u32, block: u32, line: u32, unit: u32) -> Words {
    let columns: u32 = tile_columns(segment);
    let col: u32 = min(block * columns + line % columns, segment_width(segment) - 1u);
    if is_second(segment, line) { return fetch(2u * segment + 1u, col, unit); }
    return fetch(2u * segment, col, unit);
}
