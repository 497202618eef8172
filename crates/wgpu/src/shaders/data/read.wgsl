// A buffer of weights or of KV caches, as words and as fours of them. Only if it is read-only does a
// compiler share and reorder its loads.
@group(1) @binding(0) var<storage, read> data: array<u32>;
@group(1) @binding(1) var<storage, read> data_quads: array<vec4<u32>>;
