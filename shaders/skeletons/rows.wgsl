// A row loop as a step of its own. Workgroups are numbered by span, then by row.

fn kernel() {
    let start: u32 = group_id.x * SPAN;
    let end: u32 = min(start + SPAN, WIDTH);
    start_row_loop(group_id.y, start, end);
    finish_row_loop(group_id.y, start, end);
}
