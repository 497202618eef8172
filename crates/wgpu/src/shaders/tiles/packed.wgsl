// A tile of f16 that takes four values in one store. Cooperative loads count its cells.

const CELL = 4u;

var<workgroup> tile: array<vec4<f16>, TILE_VALUES / CELL>;

fn put_halves(at: u32, halves: vec4<f16>) {
    tile[at / CELL] = halves;
}
