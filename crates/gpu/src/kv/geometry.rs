//! How many pages a sequence's caches take.

use siskin_model::{CacheLayout, Spec};

use crate::scratch::STRIP;
use crate::slot::PIECE_ALIGNMENT;

/// The positions that lie together, and that attention takes at a time.
pub const TILE: usize = 64;

/// A cache is a series of tiles, each of [`TILE`] entries or one recurrent state. Pages
/// have the size of the largest tile, and each holds as many tiles of one cache as fit.
#[derive(Clone)]
pub struct Geometry {
    pub layouts: Vec<CacheLayout>,
    /// How many of those each layer has of its own, and then the drafter.
    pub counts: Vec<usize>,
    pub page_bytes: usize,
}

impl Geometry {
    pub fn new(spec: &Spec) -> Self {
        let layouts = Vec::from_iter(spec.caches());
        let counts = spec.cache_counts().collect();
        let page_bytes = layouts.iter().map(|&layout| tile_bytes(layout)).fold(1, usize::max);
        Self { layouts, counts, page_bytes }
    }

    pub fn tiles_per_page(&self, cache: usize) -> usize {
        self.page_bytes / tile_bytes(self.layouts[cache])
    }

    /// Of one cache, once it holds `length` positions.
    pub fn pages(&self, cache: usize, length: usize) -> usize {
        tiles(self.layouts[cache], length).div_ceil(self.tiles_per_page(cache))
    }

    /// Of a layer's caches, which one dispatch may read together.
    pub fn layer_pages(&self, layer: usize, length: usize) -> usize {
        let first: usize = self.counts[..layer].iter().sum();
        (first..first + self.counts[layer]).map(|cache| self.pages(cache, length)).sum()
    }

    /// Of all caches.
    pub fn bytes(&self, length: usize) -> usize {
        (0..self.layouts.len()).map(|cache| self.pages(cache, length) * self.page_bytes).sum()
    }

    /// The words that say where one cache's tiles are.
    pub fn table_words(&self, cache: usize, context: usize) -> usize {
        self.pages(cache, context) * self.tiles_per_page(cache)
    }

    /// The same for all caches.
    pub fn sequence_table_words(&self, context: usize) -> usize {
        (0..self.layouts.len()).map(|cache| self.table_words(cache, context)).sum()
    }
}

/// The entries of one tile.
pub fn tile_entries(layout: CacheLayout) -> usize {
    match layout {
        CacheLayout::Kv { .. } | CacheLayout::Rows { .. } => TILE,
        CacheLayout::Recurrent { .. } => 1,
    }
}

pub fn tile_bytes(layout: CacheLayout) -> usize {
    (tile_entries(layout) * layout.entry_bytes()).next_multiple_of(PIECE_ALIGNMENT)
}

/// The tiles that hold `length` positions. A strip or a block is written before it attends, so a
/// ring has that much more than its window.
pub fn tiles(layout: CacheLayout, length: usize) -> usize {
    let ahead = if let CacheLayout::Kv { ahead, .. } = layout { ahead } else { 0 };
    let ring = layout.window().map_or(usize::MAX, |window| window + STRIP.max(ahead));
    match layout {
        CacheLayout::Recurrent { .. } => length.min(1),
        _ => length.min(ring).div_ceil(layout.period() * TILE),
    }
}
