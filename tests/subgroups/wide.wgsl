// Subgroups of SUBGROUP lanes, made of lavapipe's narrower ones. A kernel's own subgroup operations
// and barriers are replaced by these.
//
// Lavapipe runs its subgroups in turn, each up to its next barrier, whichever that is. So a barrier
// serves as a way to yield, and threads wait for each other by counting their arrivals.

// One count for each wide subgroup, and the workgroup's last.
var<workgroup> wide_arrivals: array<atomic<u32>, THREADS / SUBGROUP + 1u>;
// Shuffles take the two halves in turn, so that each needs only one wait.
var<workgroup> wide_values: array<u32, 2u * THREADS>;
var<private> wide_subgroup_waits: u32;
var<private> wide_workgroup_waits: u32;
var<private> wide_half: u32;

fn wide_start() {
    if thread <= THREADS / SUBGROUP { atomicStore(&wide_arrivals[thread], 0u); }
    workgroupBarrier();
}

fn wide_wait(count: u32, arrivals: u32) {
    atomicAdd(&wide_arrivals[count], 1u);
    loop {
        workgroupBarrier();
        if atomicLoad(&wide_arrivals[count]) >= arrivals { break; }
    }
}

fn wide_subgroup_barrier() {
    wide_subgroup_waits++;
    wide_wait(thread / SUBGROUP, wide_subgroup_waits * SUBGROUP);
}

fn wide_workgroup_barrier() {
    wide_workgroup_waits++;
    wide_wait(THREADS / SUBGROUP, wide_workgroup_waits * THREADS);
}

// Shows a value to the subgroup, and returns where its first lane's is.
fn wide_publish(value: u32) -> u32 {
    wide_half = THREADS - wide_half;
    wide_values[wide_half + thread] = value;
    wide_subgroup_barrier();
    return wide_half + thread / SUBGROUP * SUBGROUP;
}

fn wide_shuffle_xor(value: f32, mask: u32) -> f32 {
    if mask < NARROW { return subgroupShuffleXor(value, mask); }
    let first: u32 = wide_publish(bitcast<u32>(value));
    return bitcast<f32>(wide_values[first + (thread ^ mask) % SUBGROUP]);
}

fn wide_max(value: u32) -> u32 {
    let first: u32 = wide_publish(subgroupMax(value));
    return subgroupMax(wide_values[first + thread * NARROW % SUBGROUP]);
}

fn wide_min(value: u32) -> u32 {
    return ~wide_max(~value);
}

fn wide_any(value: bool) -> bool {
    return wide_max(u32(value)) != 0u;
}
