// Fragments: matrices of SIDE by SIDE in a subgroup's registers, which skeletons name by number.
// Operands come from `halves`, and sums pass through `staging`; places and strides count fours.
//
// This is for devices whose matrices are square. fragments.glsl does the same for the others.

var<private> lefts: array<Left, LEFTS>;
var<private> rights: array<Right, RIGHTS>;
var<private> sums: array<Sums, SUMS>;

fn load_left(n: u32, at: u32, stride: u32) {
    lefts[n] = coopLoadT<Left>(&halves[at], stride);
}

fn load_right_rows(n: u32, at: u32, stride: u32) {
    rights[n] = coopLoadT<Right>(&halves[at], stride);
}

fn load_right_columns(n: u32, at: u32, stride: u32) {
    rights[n] = coopLoad<Right>(&halves[at], stride);
}

fn multiply_add(left: u32, right: u32, n: u32) {
    sums[n] = coopMultiplyAdd(lefts[left], rights[right], sums[n]);
}

fn clear_sums(n: u32) {
    sums[n] = Sums();
}

fn load_sums(n: u32, at: u32, stride: u32) {
    sums[n] = coopLoadT<Sums>(&staging[at], stride);
}

fn store_sums(n: u32, at: u32, stride: u32) {
    coopStoreT(sums[n], &staging[at], stride);
}
