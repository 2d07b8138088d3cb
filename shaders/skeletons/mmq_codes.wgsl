// A line of a product's tile, for skeletons that multiply codes.

fn decode_line(segment: u32, line: u32, words: Words) -> Codes {
    if is_second(segment, line) { return decode(2u * segment + 1u, words); }
    return decode(2u * segment, words);
}
