// A buffer of caches.
@group(1) @binding(0) var<storage, read_write> data: array<u32>;
