// A tile of f16 for Metal, whose cooperative loads take no vectors.

const CELL = 1u;

var<workgroup> tile: array<f16, TILE_VALUES>;

fn put_halves(at: u32, halves: vec4<f16>) {
    tile[at] = halves.x;
    tile[at + 1] = halves.y;
    tile[at + 2] = halves.z;
    tile[at + 3] = halves.w;
}
