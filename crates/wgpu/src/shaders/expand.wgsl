// A workgroup norms or gates one row.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = p.last + group.x * p.columns;
    for (var column = 4 * thread; column < p.columns; column += 4 * THREADS) {
        store4(row + column, operand_quad(operand_at(group.x), column));
    }
    let scale = operand_scale(thread);
    for (var column = 4 * thread; column < p.columns && p.norm != NONE; column += 4 * THREADS) {
        store4(row + column, load4(row + column) * scale);
    }
}
