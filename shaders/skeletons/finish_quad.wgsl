// Runs the epilogue on four neighbouring columns, with the results of each operand. The hooks
// take all four at once where every width allows it.

fn finish(segment: u32, row: u32, first_col: u32, first: vec4<f32>, second: vec4<f32>) {
    for (var i: u32 = 0u; i < 4u; i += EPILOGUE_RUN) {
        let col: u32 = first_col + i;
        var acc: EpilogueAcc = array(first, second);
        if EPILOGUE_RUN == 1u { acc = array(vec4(first[i]), vec4(second[i])); }
        if col < segment_width(segment) {
            epilogue_stores(segment, row, col, acc, epilogue_inputs(segment, row, col));
        }
    }
}
