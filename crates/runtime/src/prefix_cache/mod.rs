//! The prefix cache: what sequences have computed, kept in KV blocks that any later one can
//! restore.
//!
//! A block is found by the tokens before it and in it, so conversations with a common prefix share
//! their blocks, and a position is never stored twice. A length can be restored when, for each
//! [`LayerGroup`](siskin_engine::LayerGroup), there are blocks for all that it looks back on.

mod block;
mod file;
mod folder;
mod images;
mod tiers;

use std::io;
use std::ops::Range;
use std::time::SystemTime;

use siskin_engine::{CacheLayout, Result, Runner, Sequence, splits_image};
use siskin_pager::Pages;

pub(crate) use self::block::priority;
use self::block::{BlockData, BlockKey, CacheTier, HashedTokens, MAX_POSITIONS};
use self::file::BlockFile;
pub(crate) use self::folder::has_expired;
pub use self::folder::{CacheFolder, CacheGuard, Epoch, LIFETIME};
pub(crate) use self::images::ImageKey;
use self::tiers::Tiers;
pub use self::tiers::{CacheStats, DiskSettings};

/// A block is about this large at most, unless one position is larger.
const BLOCK_BYTES: usize = 16 << 20;
/// Part of every key. Raise it with any change to the bits that a back end's prefill gives, so
/// that what was stored before becomes a miss.
const ARITHMETIC_REVISION: u64 = 4;

pub struct PrefixCache {
    /// The hash that every key's chain starts from.
    model: u128,
    tiers: Tiers,
}

/// How much of a prompt there is no need to compute.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PrefixMatch {
    pub length: usize,
    /// The tokens that were seen before, which is more if no checkpoint is near.
    pub matched: usize,
    pub from_disk: bool,
}

/// Blocks that are about to be saved.
pub(crate) struct Unsaved {
    keys: Vec<BlockKey>,
    pub bytes: u64,
    /// One time for all of them, so that their positions decide which goes first.
    last_used: SystemTime,
}

impl PrefixCache {
    /// A cache in memory.
    pub fn new(runner: &dyn Runner) -> Self {
        Self { model: 0, tiers: Tiers::new(runner.layer_groups()) }
    }

    /// Adds a disk behind it. `identity` must change with whatever changes the keys and values.
    pub fn open(&mut self, disk: DiskSettings, identity: &[u8]) -> io::Result<()> {
        // A drafter adds caches of its own to the same model.
        let caches: u64 = self.tiers.groups.iter().map(|group| group.caches.len() as u64).sum();
        let identity = [identity, &caches.to_le_bytes()].concat();
        self.model = xxhash_rust::xxh3::xxh3_128_with_seed(&identity, ARITHMETIC_REVISION);
        self.tiers.open(disk)
    }

    pub fn stats(&self) -> CacheStats {
        self.tiers.stats
    }

    /// The blocks that the cache lacks to continue from `length` tokens of a sequence, as far as
    /// the sequence still holds them. A `checkpoint` leaves out the layers that never overwrite.
    pub(crate) fn unsaved(
        &mut self,
        sequence: &Sequence,
        length: usize,
        checkpoint: bool,
    ) -> Unsaved {
        let hashed = HashedTokens::new(self.model, &sequence.reusable()[..length]);
        let groups = self.tiers.groups.clone();
        let mut unsaved = Unsaved { keys: Vec::new(), bytes: 0, last_used: SystemTime::now() };
        for (at, group) in groups.iter().enumerate() {
            if (checkpoint && !group.is_bounded())
                || !sequence.missing(&groups, at, length, length).is_empty()
            {
                continue;
            }
            let Range { mut start, end } = group.needs(length);
            self.touch(&hashed, at, start..end, unsaved.last_used, sequence.written);
            let covered = self.coverage(&hashed, at);
            let most = (BLOCK_BYTES / group.position_bytes()).clamp(1, MAX_POSITIONS);
            while let Some(first) = (start..end).find(|&position| !covered[position]) {
                start =
                    first + covered[first..end].iter().take(most).take_while(|&&it| !it).count();
                unsaved.keys.push(hashed.key(at, first..start, sequence.written));
                unsaved.bytes += group.sizes(first..start).iter().sum::<usize>() as u64;
            }
        }
        unsaved
    }

    /// Copies those blocks out of their sequence. The cache may take `limit` bytes of memory in
    /// all.
    pub(crate) fn save(
        &mut self,
        runner: &mut dyn Runner,
        index: usize,
        unsaved: Unsaved,
        limit: u64,
    ) -> Result<()> {
        for key in unsaved.keys {
            self.tiers.add(runner, index, key, unsaved.last_used, limit)?;
        }
        runner.reserve_for_prefix_cache(self.stats().memory_bytes)
    }

    /// Counts the blocks that would restore these tokens as used.
    pub(crate) fn touch_prefix(&mut self, sequence: &Sequence, tokens: &[u32]) {
        let hashed = HashedTokens::new(self.model, tokens);
        let length = self.find(sequence, tokens).length;
        let now = SystemTime::now();
        for group in 0..self.tiers.groups.len() {
            self.touch(&hashed, group, self.tiers.groups[group].needs(length), now, tokens.len());
        }
    }

    /// The longest prefix of these tokens that a sequence and the blocks have between them.
    fn find(&self, sequence: &Sequence, tokens: &[u32]) -> PrefixMatch {
        let hashed = HashedTokens::new(self.model, tokens);
        let groups = &self.tiers.groups;
        let shared = sequence.common_prefix(tokens);
        let mut matched = 0;
        // For each group and length, where the covered run that ends there begins.
        let runs = Vec::from_iter((0..groups.len()).map(|group| {
            let mut starts = vec![0];
            for (position, covered) in self.coverage(&hashed, group).into_iter().enumerate() {
                starts.push(if covered { starts[position] } else { position + 1 });
                if covered {
                    matched = matched.max(position + 1);
                }
            }
            starts
        }));
        let is_whole = |&length: &usize| {
            (0..groups.len())
                .all(|at| runs[at][length] <= sequence.missing(groups, at, shared, length).start)
        };
        let mut lengths = (0..=tokens.len()).rev().filter(|&it| !splits_image(tokens, it));
        let length = lengths.find(is_whole).unwrap_or(0);
        PrefixMatch { length, matched: matched.max(shared), from_disk: false }
    }

    /// Restores the longest cached prefix of these tokens into a sequence. A damaged block is
    /// dropped, and the search begins again.
    pub(crate) fn restore(
        &mut self,
        runner: &mut dyn Runner,
        index: usize,
        tokens: &[u32],
    ) -> Result<PrefixMatch> {
        let hashed = HashedTokens::new(self.model, tokens);
        'attempts: loop {
            let mut found = self.find(runner.sequence(index), tokens);
            for (group, missing) in
                runner.restore_prefix(index, &tokens[..found.length])?.into_iter().enumerate()
            {
                let mut start = missing.start;
                while start < missing.end {
                    let (at, end) = self.longest_block(&hashed, group, start);
                    if !self.copy(runner, at, index, start..end.min(missing.end))? {
                        self.tiers.remove(at);
                        self.tiers.stats.failures += 1;
                        runner.clear(index)?;
                        continue 'attempts;
                    }
                    found.from_disk |= self.tiers.blocks[at].tier() == CacheTier::Disk;
                    start = end;
                }
            }
            return Ok(found);
        }
    }

    /// The priority of the block that would be evicted from memory first.
    pub(crate) fn lowest_priority(&self) -> Option<SystemTime> {
        Some(self.tiers.blocks[self.tiers.lowest(CacheTier::Memory)?].priority().0)
    }

    /// Evicts that block, to the disk if there is one.
    pub(crate) fn spill(&mut self, runner: &mut dyn Runner) -> Result<()> {
        if let Some(at) = self.tiers.lowest(CacheTier::Memory) {
            self.tiers.demote(at);
        }
        runner.reserve_for_prefix_cache(self.stats().memory_bytes)
    }

    pub(crate) fn set_guard(&mut self, guard: CacheGuard) {
        self.tiers.guard = guard;
    }

    /// Removes blocks, in memory and on disk, by the time of their last use.
    pub(crate) fn remove_where(
        &mut self,
        runner: &mut dyn Runner,
        must_remove: impl Fn(SystemTime) -> bool,
    ) -> Result<()> {
        for at in (0..self.tiers.blocks.len()).rev() {
            if must_remove(self.tiers.blocks[at].last_used) {
                self.tiers.remove(at);
            }
        }
        runner.reserve_for_prefix_cache(self.stats().memory_bytes)
    }

    pub(crate) fn has_disk(&self) -> bool {
        self.tiers.disk.is_some()
    }

    fn matching_blocks(
        &self,
        hashed: &HashedTokens,
        group: usize,
    ) -> impl Iterator<Item = (usize, Range<usize>)> {
        let blocks =
            self.tiers.blocks.iter().enumerate().filter(move |(_, it)| it.key.group == group);
        blocks
            .map(|(at, block)| (at, block.key.matching_positions(hashed)))
            .filter(|(_, it)| !it.is_empty())
    }

    fn coverage(&self, hashed: &HashedTokens, group: usize) -> Vec<bool> {
        let mut covered = vec![false; hashed.tokens.len()];
        for (_, positions) in self.matching_blocks(hashed, group) {
            covered[positions].fill(true);
        }
        covered
    }

    fn touch(
        &mut self,
        hashed: &HashedTokens,
        group: usize,
        range: Range<usize>,
        now: SystemTime,
        conversation_len: usize,
    ) {
        for (at, positions) in Vec::from_iter(self.matching_blocks(hashed, group)) {
            if positions.start < range.end && range.start < positions.end {
                self.tiers.blocks[at].touch(now, conversation_len);
            }
        }
    }

    /// The block that goes furthest from a covered position, and how far.
    fn longest_block(
        &self,
        hashed: &HashedTokens,
        group: usize,
        position: usize,
    ) -> (usize, usize) {
        let candidates =
            self.matching_blocks(hashed, group).filter(|(_, it)| it.contains(&position));
        candidates.map(|(at, it)| (at, it.end)).max_by_key(|&(_, end)| end).expect("it is covered")
    }

    /// Writes some positions of a block into a sequence, and tells whether the block was intact.
    fn copy(
        &self,
        runner: &mut dyn Runner,
        at: usize,
        index: usize,
        positions: Range<usize>,
    ) -> Result<bool> {
        let block = &self.tiers.blocks[at];
        let key = &block.key;
        let sizes = self.tiers.record_sizes(block);
        let caches = self.tiers.groups[key.group].caches.iter().zip(&sizes);
        let mut write = |&(cache, layout): &(usize, CacheLayout), record: &[u8]| {
            let part = &record
                [layout.bytes(key.start..positions.start)..layout.bytes(key.start..positions.end)];
            runner.restore(index, cache, positions.clone(), part)
        };
        match &block.data {
            BlockData::Memory(pages) => {
                let mut rest = &pages[..];
                for (cache, &size) in caches {
                    write(cache, rest.split_off(..size).expect("the sizes add up"))?;
                }
            }
            BlockData::File(path) => {
                let Some(mut file) = BlockFile::reopen(path, key) else { return Ok(false) };
                let mut buffer = Pages::new(sizes.iter().copied().fold(0, usize::max))?;
                for (cache, &size) in caches {
                    if file.read(&mut buffer[..size]).is_err() {
                        return Ok(false);
                    }
                    write(cache, &buffer[..size])?;
                }
                let _ = file.flush();
            }
        }
        Ok(true)
    }
}
