// What SPIR-V can do with a matrix and WGSL cannot. matrices.rs replaces each call of these by its
// instructions.

// A lane's elements. Which of the matrix's they are is opaque, but the same in all accumulators.
fn matrix_length(matrix: Accumulator) -> u32 { return 0u; }
fn matrix_element(matrix: ptr<function, Accumulator>, index: u32) -> f32 { return 0.0; }
fn matrix_set(matrix: ptr<function, Accumulator>, index: u32, value: f32) {}

fn fma_elements(left: Accumulator, right: Accumulator, addend: Accumulator) -> Accumulator {
    var a: Accumulator = left;
    var b: Accumulator = right;
    var sum: Accumulator = addend;
    for (var i: u32 = 0u; i < matrix_length(addend); i++) {
        matrix_set(&sum, i, fma(matrix_element(&a, i), matrix_element(&b, i), matrix_element(&sum, i)));
    }
    return sum;
}

fn times_elements(left: Accumulator, right: Accumulator) -> Accumulator {
    var a: Accumulator = left;
    var b: Accumulator = right;
    for (var i: u32 = 0u; i < matrix_length(left); i++) { matrix_set(&a, i, matrix_element(&a, i) * matrix_element(&b, i)); }
    return a;
}
