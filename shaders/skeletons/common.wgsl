// The start of every kernel.
//
// Names in capitals that a skeleton does not define are constants of the step, and functions that
// it does not define are hooks; both are generated. Loops with a constant bound of at most 16 are
// unrolled, so arrays that only they index live in registers.
//
// Nothing is contracted or reordered behind a skeleton's back: it writes its own `fma`s, and sums
// in trees that do not depend on the size of the batch.
//
// Subgroup operations stay out of branches that depend on the thread, even ones that a whole
// subgroup takes: where NVIDIA's compiler cannot tell that, a shuffle costs it dozens of
// instructions.

// The first workgroup of this piece of the grid, and then the rows of the batch.
var<immediate> pushed: vec4<u32>;
var<private> thread: u32;
var<private> group_id: vec3<u32>;

// Whether the grid may be dispatched in pieces.
const IN_PIECES: bool = false;
const UNIT: u32 = 32u;
const LOWEST: f32 = -3.0e38f;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    // Only an index made this way is sure to put neighbours in one subgroup.
    thread = (subgroup * SUBGROUP + lane) % THREADS;
    group_id = id;
    if IN_PIECES { group_id += pushed.xyz; }
    load_levels();
    kernel();
}

fn row_count() -> u32 {
    return select(pushed.w, 1u, ONE_ROW);
}

// Hides a bound from the compiler, which then keeps a loop rolled or a branch in place.
fn opaque(bound: u32) -> u32 {
    return bound + (pushed.w >> 31u);
}

fn float_from_bits(bits: u32) -> f32 {
    return bitcast<f32>(bits);
}

// Keeps a float within the range of f16. NaN stays NaN.
fn saturated(x: f32) -> f32 {
    return select(x, clamp(x, -65504.0, 65504.0), abs(x) > 65504.0);
}

// The sum over each aligned run of `lanes` lanes, the same in all of them.
fn sum_lanes(value: f32, lanes: u32) -> f32 {
    var x: f32 = value;
    for (var level: u32 = 0u; level < 7u; level++) {
        if 1u << level < lanes { x += subgroupShuffleXor(x, 1u << level); }
    }
    return x;
}

fn max_lanes(value: f32, lanes: u32) -> f32 {
    var x: f32 = value;
    for (var level: u32 = 0u; level < 7u; level++) {
        if 1u << level < lanes { x = max(x, subgroupShuffleXor(x, 1u << level)); }
    }
    return x;
}

fn widen(a: u32, b: u32) -> vec4<f32> {
    return vec4(unpack2x16float(a), unpack2x16float(b));
}

fn total(v: vec4<f32>) -> f32 {
    return (v.x + v.y) + (v.z + v.w);
}
