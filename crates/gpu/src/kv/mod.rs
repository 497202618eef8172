//! The KV caches of all sequences, in pages that each takes as it grows.
//!
//! Kernels find a tile through a table that stays on the device, so a dispatch is the same wherever
//! the pages lie. Sequences take the lowest pages first, and those above are lent to the expert cache.

mod geometry;

use std::collections::BTreeSet;
use std::ops::Range;

use siskin_engine::Result;
use siskin_model::CacheLayout;

pub use self::geometry::{Geometry, TILE};
use self::geometry::{tile_bytes, tile_entries, tiles};
use crate::buffer::Region;
use crate::params::Offset;
use crate::recorder::Recorder;
use crate::slot::PIECE_ALIGNMENT;
use crate::{Address, Buffer, Device};

/// The pages of some consecutive layers. There are several only if one buffer cannot hold all.
struct Arena {
    buffer: Buffer,
    pages: usize,
    /// No page from here on is taken.
    end: usize,
    /// Those before it that are not.
    holes: BTreeSet<usize>,
}

impl Arena {
    fn take(&mut self) -> usize {
        self.holes.pop_first().unwrap_or_else(|| {
            assert!(self.end < self.pages, "the pages were reserved");
            self.end += 1;
            self.end - 1
        })
    }

    fn give_back(&mut self, page: usize) {
        self.holes.insert(page);
        while self.end > 0 && self.holes.remove(&(self.end - 1)) {
            self.end -= 1;
        }
    }
}

/// One cache of one sequence.
struct Cache {
    pages: Vec<usize>,
    table: Offset,
}

pub struct KvPool {
    geometry: Geometry,
    context: usize,
    arenas: Vec<Arena>,
    /// For each cache, its arena.
    arena_of: Vec<usize>,
    /// By sequence and cache.
    caches: Vec<Vec<Cache>>,
    /// The arena and the first byte of each slot that was lent.
    loans: Vec<(usize, usize)>,
}

impl KvPool {
    /// Has pages for a whole context in each sequence. Their tables begin at `table`.
    pub fn new(
        device: &(dyn Device + 'static),
        geometry: Geometry,
        context: usize,
        sequences: usize,
        mut table: Offset,
    ) -> Result<Self> {
        let most_pages = device.properties().max_buffer_bytes / geometry.page_bytes;
        let (mut sizes, mut arena_of) = (Vec::<usize>::new(), Vec::new());
        for (layer, &count) in geometry.counts.iter().enumerate() {
            let pages = sequences * geometry.layer_pages(layer, context);
            match sizes.last_mut() {
                Some(size) if *size + pages <= most_pages => *size += pages,
                _ => sizes.push(pages),
            }
            arena_of.extend(std::iter::repeat_n(sizes.len() - 1, count));
        }
        let arena = |pages: usize| {
            let buffer = device.buffer("the KV cache", pages * geometry.page_bytes)?;
            Ok(Arena { buffer, pages, end: 0, holes: BTreeSet::new() })
        };
        let arenas = sizes.into_iter().map(arena).collect::<Result<_>>()?;

        let mut next = |cache| {
            let own = Cache { pages: Vec::new(), table };
            table = table + geometry.table_words(cache, context);
            own
        };
        let caches = (0..sequences).map(|_| (0..arena_of.len()).map(&mut next).collect()).collect();
        Ok(Self { geometry, context, arenas, arena_of, caches, loans: Vec::new() })
    }

    pub fn buffer(&self, cache: usize) -> Buffer {
        self.arenas[self.arena_of[cache]].buffer
    }

    /// The entries that a cache holds before it wraps around.
    pub fn entries(&self, layout: CacheLayout) -> usize {
        tiles(layout, self.context) * tile_entries(layout)
    }

    /// The same in tiles.
    pub fn ring_tiles(&self, cache: usize) -> usize {
        tiles(self.geometry.layouts[cache], self.context)
    }

    pub fn tile_table(&self, sequence: usize, cache: usize) -> Offset {
        self.caches[sequence][cache].table
    }

    /// Where a recurrent state is, as kernels count it.
    pub fn state(&self, sequence: usize, cache: usize) -> u32 {
        (self.tile_start(sequence, cache, 0) / PIECE_ALIGNMENT) as u32
    }

    /// Lends the end of each arena to as many of these slots as fit. The later a slot, the sooner
    /// the caches will reach it.
    pub fn lend(&mut self, sizes: &[usize]) -> Vec<Address> {
        let whole =
            Vec::from_iter(self.arenas.iter().map(|it| it.pages * self.geometry.page_bytes));
        let mut left = whole.clone();
        for &size in sizes {
            let share = |arena: usize| left[arena] as f64 / whole[arena] as f64;
            let fitting = (0..left.len()).filter(|&arena| left[arena] >= size);
            let Some(arena) = fitting.max_by(|&a, &b| share(a).total_cmp(&share(b))) else { break };
            left[arena] -= size;
            self.loans.push((arena, left[arena]));
        }
        self.loans.iter().map(|&(arena, start)| self.arenas[arena].buffer.at(start)).collect()
    }

    /// How many of the first of those slots lie above all the pages that are taken.
    pub fn lent(&self) -> usize {
        let is_clear = |&&(arena, start): &&(usize, usize)| {
            start >= self.arenas[arena].end * self.geometry.page_bytes
        };
        self.loans.iter().take_while(is_clear).count()
    }

    /// Gives a sequence the pages for `length` positions. Any others are wiped, so that a deleted
    /// conversation leaves nothing behind, and are idle when this returns.
    pub fn resize(
        &mut self,
        recorder: &mut Recorder,
        sequence: usize,
        length: usize,
    ) -> Result<()> {
        let mut freed = Vec::new();
        for (cache, &arena) in self.arena_of.iter().enumerate() {
            let pages = &mut self.caches[sequence][cache].pages;
            let kept = self.geometry.pages(cache, length).min(pages.len());
            freed.extend(pages.drain(kept..).map(|page| (arena, page)));
        }
        if !freed.is_empty() {
            freed.sort_unstable();
            let page_bytes = self.geometry.page_bytes;
            let runs = freed.chunk_by(|a, b| (a.0, a.1 + 1) == *b).map(|run| Region {
                start: self.arenas[run[0].0].buffer.at(run[0].1 * page_bytes),
                length: run.len() * page_bytes,
            });
            recorder.clear(&Vec::from_iter(runs))?;
            freed.into_iter().for_each(|(arena, page)| self.arenas[arena].give_back(page));
        }
        (0..self.arena_of.len()).for_each(|cache| self.grow(recorder, sequence, cache, length));
        Ok(())
    }

    fn grow(&mut self, recorder: &Recorder, sequence: usize, cache: usize, length: usize) {
        let pages = &mut self.caches[sequence][cache].pages;
        let (held, wanted) = (pages.len(), self.geometry.pages(cache, length));
        if held >= wanted {
            return;
        }
        pages.resize_with(wanted, || self.arenas[self.arena_of[cache]].take());

        let per_page = self.geometry.tiles_per_page(cache);
        let starts = (held * per_page..wanted * per_page)
            .map(|tile| (self.tile_start(sequence, cache, tile) / PIECE_ALIGNMENT) as u32);
        recorder.write_lasting(
            self.tile_table(sequence, cache) + held * per_page,
            &Vec::from_iter(starts),
        );
    }

    /// Where the entries of some positions lie.
    pub fn regions(&self, sequence: usize, cache: usize, positions: Range<usize>) -> Vec<Region> {
        let layout = self.geometry.layouts[cache];
        let (wanted, entries) = (layout.entries(positions), tile_entries(layout));
        let region = |tile: usize| {
            let first = wanted.start.max(tile * entries);
            let end = wanted.end.min((tile + 1) * entries);
            let start = self.tile_start(sequence, cache, tile % self.ring_tiles(cache));
            Region {
                start: self.buffer(cache).at(start + first % entries * layout.entry_bytes()),
                length: (end - first) * layout.entry_bytes(),
            }
        };
        (wanted.start / entries..wanted.end.div_ceil(entries)).map(region).collect()
    }

    /// In bytes from the start of the cache's buffer.
    fn tile_start(&self, sequence: usize, cache: usize, tile: usize) -> usize {
        let per_page = self.geometry.tiles_per_page(cache);
        let page = self.caches[sequence][cache].pages[tile / per_page];
        page * self.geometry.page_bytes + tile % per_page * tile_bytes(self.geometry.layouts[cache])
    }
}
