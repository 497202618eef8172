//! What a sequence remembers in each layer. Only the part that was written takes memory.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;
use siskin_engine::Result;
use siskin_model::{CacheLayout, Heads};
use siskin_pager::Pages;

use crate::row_cache::RowCache;
use crate::threads::Threads;

pub const TILE: usize = 64;
/// Tiles are mapped this many at a time. Windows charges for a whole mapping, touched or not, and a
/// long context for each of a server's sequences comes to tens of GiB.
const BLOCK: usize = 16;

/// One cache of one sequence.
pub enum LayerCache {
    Attention(KeysAndValues),
    /// The floats of [`DeltaHeads::state_floats`](siskin_model::DeltaHeads::state_floats).
    Delta(Pages),
    Rows(RowCache),
}

impl LayerCache {
    /// The entries that it has once `length` positions are written.
    pub fn entries(layout: CacheLayout, length: usize) -> usize {
        match layout {
            CacheLayout::Kv { window, ahead, .. } => {
                KeysAndValues::tiles(window.map(|it| it + ahead), length) * TILE
            }
            CacheLayout::Recurrent { .. } => length.min(1),
            CacheLayout::Rows { .. } => RowCache::entries(layout, length),
        }
    }

    pub fn bytes(layout: CacheLayout, length: usize) -> usize {
        Self::entries(layout, length) * layout.entry_bytes()
    }

    pub fn new(layout: CacheLayout, context: usize) -> Result<Self> {
        Ok(match layout {
            CacheLayout::Kv { heads, window, ahead } => {
                Self::Attention(KeysAndValues::new(heads, window.map(|it| it + ahead), context))
            }
            CacheLayout::Recurrent { .. } => Self::Delta(Pages::new(layout.entry_bytes())?),
            CacheLayout::Rows { .. } => Self::Rows(RowCache::new(layout, context)),
        })
    }

    /// Makes it ready for the positions before `length`.
    pub fn grow(&mut self, length: usize) -> Result<()> {
        match self {
            Self::Attention(cache) => cache.grow(length),
            Self::Delta(_) => Ok(()),
            Self::Rows(cache) => cache.grow(length),
        }
    }

    /// Of a delta net.
    pub fn state(&mut self) -> &mut [f32] {
        let Self::Delta(state) = self else { unreachable!("the cache was made for this layer") };
        cast_slice_mut(state)
    }

    /// Of a graph.
    pub fn rows(&self) -> &RowCache {
        let Self::Rows(cache) = self else { unreachable!("the cache was made for this layer") };
        cache
    }

    pub fn read(&self, positions: Range<usize>, bytes: &mut [u8]) {
        match self {
            Self::Attention(cache) => cache.read(positions, cast_slice_mut(bytes)),
            Self::Delta(state) => bytes.copy_from_slice(state),
            Self::Rows(cache) => cache.read(positions, cast_slice_mut(bytes)),
        }
    }

    pub fn write(&mut self, threads: &Threads, positions: Range<usize>, bytes: &[u8]) {
        match self {
            Self::Attention(cache) => cache.write(threads, positions, cast_slice(bytes)),
            Self::Delta(state) => state.copy_from_slice(bytes),
            Self::Rows(cache) => cache.write(positions, cast_slice(bytes)),
        }
    }
}

/// In f16, in tiles of positions. Each tile holds, for each head, its keys as `[size][TILE]` and
/// its values as `[TILE][size]`, so that both matmuls run along a vector's lanes.
pub struct KeysAndValues {
    blocks: Vec<Pages>,
    heads: Heads,
    /// A sliding layer wraps around after this many.
    tiles: usize,
}

impl KeysAndValues {
    /// A ring holds the tile being written, and all that its first position can see.
    fn tiles(window: Option<usize>, length: usize) -> usize {
        let ring = window.map_or(usize::MAX, |window| (window - 1).div_ceil(TILE) + 1);
        length.div_ceil(TILE).min(ring)
    }

    pub fn new(heads: Heads, window: Option<usize>, context: usize) -> Self {
        Self { blocks: Vec::new(), heads, tiles: Self::tiles(window, context) }
    }

    pub fn grow(&mut self, length: usize) -> Result<()> {
        let tile_bytes = 2 * TILE * self.heads.kv_width() * size_of::<f16>();
        // Attention prefetches the tile after the last.
        let tiles = self.tiles.min(length.div_ceil(TILE) + 1);
        for first in (BLOCK * self.blocks.len()..tiles).step_by(BLOCK) {
            self.blocks.push(Pages::sparse(BLOCK.min(self.tiles - first) * tile_bytes)?);
        }
        Ok(())
    }

    fn read(&self, positions: Range<usize>, entries: &mut [f16]) {
        let Heads { kv_heads, size, .. } = self.heads;
        for (at, entry) in entries.chunks_exact_mut(2 * size).enumerate() {
            let position = positions.start + at / kv_heads;
            let (keys, values) = self.head(at % kv_heads).tile(position / TILE);
            let (key, value) = entry.split_at_mut(size);
            key.iter_mut()
                .zip(keys.as_chunks::<TILE>().0)
                .for_each(|(to, from)| *to = from[position % TILE]);
            value.copy_from_slice(&values[position % TILE * size..][..size]);
        }
    }

    fn write(&mut self, threads: &Threads, positions: Range<usize>, entries: &[f16]) {
        let Heads { kv_heads, size, .. } = self.heads;
        for tile in positions.start / TILE..positions.end.div_ceil(TILE) {
            threads.each(self.tile_mut(tile * TILE).enumerate(), |(head, mut part)| {
                for position in
                    positions.start.max(tile * TILE)..positions.end.min((tile + 1) * TILE)
                {
                    let entry =
                        &entries[((position - positions.start) * kv_heads + head) * 2 * size..];
                    let (key, value) = part.key_and_value(position);
                    key.zip(entry).for_each(|(to, from)| *to = *from);
                    value.copy_from_slice(&entry[size..2 * size]);
                }
            });
        }
    }

    pub fn head(&self, head: usize) -> HeadTiles<'_> {
        HeadTiles { cache: self, head }
    }

    /// Each head's part of the tile that holds a position.
    pub fn tile_mut(&mut self, position: usize) -> impl ExactSizeIterator<Item = HeadTile<'_>> {
        let (length, place) = (2 * TILE * self.heads.kv_width(), position / TILE % self.tiles);
        let tile = &mut cast_slice_mut(&mut self.blocks[place / BLOCK])[place % BLOCK * length..];
        tile[..length].chunks_exact_mut(2 * TILE * self.heads.size).map(HeadTile)
    }
}

#[derive(Clone, Copy)]
pub struct HeadTiles<'a> {
    cache: &'a KeysAndValues,
    head: usize,
}

impl<'a> HeadTiles<'a> {
    #[inline]
    pub fn size(self) -> usize {
        self.cache.heads.size
    }

    /// The keys and the values of the positions from `tile * TILE` on.
    #[inline]
    pub fn tile(self, tile: usize) -> (&'a [f16], &'a [f16]) {
        let KeysAndValues { blocks, heads, tiles } = self.cache;
        let (length, place) = (2 * TILE * heads.size, tile % tiles);
        let start = (place % BLOCK * heads.kv_heads + self.head) * length;
        cast_slice(&blocks[place / BLOCK])[start..start + length].split_at(length / 2)
    }
}

pub struct HeadTile<'a>(&'a mut [f16]);

impl HeadTile<'_> {
    pub fn write(&mut self, position: usize, key: &[f32], value: &[f32]) {
        let (lanes, row) = self.key_and_value(position);
        // The value's place serves to convert the key before it is scattered.
        convert(key, row);
        lanes.zip(&*row).for_each(|(to, from)| *to = *from);
        convert(value, row);
    }

    fn key_and_value(&mut self, position: usize) -> (impl Iterator<Item = &mut f16>, &mut [f16]) {
        let size = self.0.len() / (2 * TILE);
        let (keys, values) = self.0.split_at_mut(TILE * size);
        let key =
            keys.as_chunks_mut::<TILE>().0.iter_mut().map(move |lanes| &mut lanes[position % TILE]);
        (key, &mut values[position % TILE * size..][..size])
    }
}

/// Keeps every entry finite, because attention multiplies unseen ones by zero.
pub fn convert(from: &[f32], to: &mut [f16]) {
    to.convert_from_f32_slice(from);
    for bits in to.reinterpret_cast_mut() {
        *bits = *bits & 0x8000 | (*bits & 0x7fff).min(f16::MAX.to_bits());
    }
}
