// A workgroup norms or gates one row.

var<immediate> p: MaterializeParams;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = p.output + group.x * p.operand.columns;
    for (var column = 4 * thread; column < p.operand.columns; column += 4 * THREADS) {
        store4(row + column, operand_quad(load_operand(operand_at(group.x), column), 0));
    }
    let scale = operand_scales(thread).x;
    for (var column = 4 * thread; column < p.operand.columns && p.operand.norm != NONE; column += 4 * THREADS) {
        store4(row + column, load4(row + column) * scale);
    }
}
