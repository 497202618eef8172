//! Keeps blocks in memory while they fit, then on disk while they fit there.

use std::fs;
use std::io;
use std::path::PathBuf;
use std::time::SystemTime;

use siskin_engine::{LayerGroup, Result, Runner};
use siskin_pager::Pages;

use super::CacheGuard;
use super::block::{BlockData, BlockKey, CacheTier, IMAGE_GROUP, KvBlock};
use super::file::{BlockFile, scan};

/// Bounds the index, which is in memory.
const MAX_BLOCKS: usize = 4096;
/// A shorter conversation is not worth a write.
const MIN_DISK_TOKENS: usize = 128;
/// The cache leaves this much of a disk free.
const FREE_BYTES: u64 = 1 << 30;

#[derive(Clone, Debug)]
pub struct DiskSettings {
    pub folder: PathBuf,
    pub limit_bytes: u64,
    /// The name by which this model's files can be removed.
    pub model: String,
}

/// What a prefix cache holds, and what has become of its files.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheStats {
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub written_bytes: u64,
    /// Files that were damaged or gone, or could not be written.
    pub failures: u64,
}

pub struct Tiers {
    pub groups: Vec<LayerGroup>,
    pub blocks: Vec<KvBlock>,
    pub stats: CacheStats,
    pub disk: Option<DiskSettings>,
    pub guard: CacheGuard,
}

impl Tiers {
    pub fn new(groups: &[LayerGroup]) -> Self {
        Self {
            groups: groups.into(),
            blocks: Vec::new(),
            stats: CacheStats::default(),
            disk: None,
            guard: CacheGuard::default(),
        }
    }

    pub fn open(&mut self, disk: DiskSettings) -> io::Result<()> {
        for block in scan(&disk.folder)? {
            self.insert(block);
        }
        while self.stats.disk_bytes > disk.limit_bytes
            && let Some(at) = self.lowest(CacheTier::Disk)
        {
            self.remove(at);
        }
        self.disk = Some(disk);
        Ok(())
    }

    /// Copies a block out of a sequence, to the first tier where it evicts only lower priorities.
    pub fn add(
        &mut self,
        runner: &mut dyn Runner,
        sequence: usize,
        key: BlockKey,
        last_used: SystemTime,
        memory_limit: u64,
    ) -> Result<()> {
        let positions = key.positions();
        let caches = self.groups[key.group].caches.clone();
        let sizes = self.groups[key.group].sizes(key.positions());
        let bytes = sizes.iter().sum::<usize>() as u64;
        let mut block = KvBlock { key, data: BlockData::File(PathBuf::new()), bytes, last_used };
        if let Some(mut pages) = self.allocate(runner, memory_limit, &block)? {
            let mut free = &mut pages[..];
            for (&(cache, _), &size) in caches.iter().zip(&sizes) {
                let record = free.split_off_mut(..size).expect("the sizes add up");
                runner.snapshot(sequence, cache, positions.clone(), record)?;
            }
            block.data = BlockData::Memory(pages);
            self.insert(block);
            return Ok(());
        }
        let mut buffer = Pages::new(sizes.iter().copied().fold(0, usize::max))?;
        // A failed write only loses the block, but a failed snapshot is the engine's error.
        let mut outcome = Ok(());
        self.write(block, |file| {
            caches.iter().zip(&sizes).try_for_each(|(&(cache, _), &size)| {
                outcome = runner.snapshot(sequence, cache, positions.clone(), &mut buffer[..size]);
                outcome.as_ref().map_err(|_| io::ErrorKind::Other)?;
                file.write(&buffer[..size])
            })
        });
        outcome
    }

    /// The same for a block of one record, which goes to the disk without a buffer.
    pub fn add_whole(
        &mut self,
        runner: &mut dyn Runner,
        key: BlockKey,
        record: &[u8],
        memory_limit: u64,
    ) -> Result<()> {
        let (bytes, last_used) = (record.len() as u64, SystemTime::now());
        let mut block = KvBlock { key, data: BlockData::File(PathBuf::new()), bytes, last_used };
        if let Some(mut pages) = self.allocate(runner, memory_limit, &block)? {
            pages.copy_from_slice(record);
            block.data = BlockData::Memory(pages);
            self.insert(block);
        } else {
            self.write(block, |file| file.write(record));
        }
        Ok(())
    }

    /// The memory for a new block, unless it would displace blocks of a higher priority.
    fn allocate(
        &mut self,
        runner: &mut dyn Runner,
        limit: u64,
        block: &KvBlock,
    ) -> Result<Option<Pages>> {
        if !self.evict_for(CacheTier::Memory, limit, block) {
            return Ok(None);
        }
        runner.reserve_for_prefix_cache(self.stats.memory_bytes + block.bytes)?;
        Ok(Some(Pages::new(block.bytes as usize)?))
    }

    /// The block of a tier that would be evicted first.
    pub fn lowest(&self, tier: CacheTier) -> Option<usize> {
        (0..self.blocks.len())
            .filter(|&at| self.blocks[at].tier() == tier)
            .min_by_key(|&at| self.blocks[at].priority())
    }

    /// Moves a block from memory to the disk, or deletes one that is on disk.
    pub fn demote(&mut self, at: usize) {
        let mut block = self.remove(at);
        if let BlockData::Memory(pages) =
            std::mem::replace(&mut block.data, BlockData::File(PathBuf::new()))
        {
            let sizes = self.record_sizes(&block);
            let mut rest = &pages[..];
            self.write(block, |file| {
                sizes.iter().try_for_each(|&size| {
                    file.write(rest.split_off(..size).expect("the sizes add up"))
                })
            });
        }
    }

    pub fn remove(&mut self, at: usize) -> KvBlock {
        let block = self.blocks.swap_remove(at);
        *self.bytes_mut(block.tier()) -= block.bytes;
        if let BlockData::File(path) = &block.data {
            let _ = fs::remove_file(path);
        }
        block
    }

    fn write(&mut self, mut block: KvBlock, fill: impl FnOnce(&mut BlockFile) -> io::Result<()>) {
        let Some(disk) = self.disk.clone() else { return };
        let free =
            fs4::available_space(&disk.folder).unwrap_or(u64::MAX).saturating_sub(FREE_BYTES);
        let limit = disk.limit_bytes.min(free.saturating_add(self.stats.disk_bytes));
        block.bytes += BlockFile::overhead(&block.key, self.record_sizes(&block).len());
        if block.key.conversation_len < MIN_DISK_TOKENS
            || !self.evict_for(CacheTier::Disk, limit, &block)
        {
            return;
        }
        let written = BlockFile::create(&disk, &block.key, &self.guard).and_then(|created| {
            let Some((mut file, path)) = created else { return Ok(None) };
            fill(&mut file)
                .and_then(|()| file.flush())
                .inspect_err(|_| drop(fs::remove_file(&path)))?;
            Ok(Some(path))
        });
        match written {
            Ok(None) => {}
            Ok(Some(path)) => {
                self.stats.written_bytes += block.bytes;
                block.data = BlockData::File(path);
                block.touch(block.last_used, 0);
                self.insert(block);
            }
            Err(_) => self.stats.failures += 1,
        }
    }

    /// The size of each cache's part of a block. An image's rows, until they are written, are one record.
    pub fn record_sizes(&self, block: &KvBlock) -> Vec<usize> {
        match block.key.group {
            IMAGE_GROUP => vec![block.bytes as usize],
            group => self.groups[group].sizes(block.key.positions()),
        }
    }

    /// Demotes blocks of a lower priority until a new one fits in a tier. Tells whether it does.
    fn evict_for(&mut self, tier: CacheTier, limit: u64, newcomer: &KvBlock) -> bool {
        let higher = self
            .blocks
            .iter()
            .filter(|it| it.tier() == tier && it.priority() > newcomer.priority());
        if higher.map(|it| it.bytes).sum::<u64>() + newcomer.bytes > limit {
            return false;
        }
        while *self.bytes_mut(tier) + newcomer.bytes > limit {
            self.demote(self.lowest(tier).expect("lower-priority blocks fill the tier"));
        }
        true
    }

    fn insert(&mut self, block: KvBlock) {
        *self.bytes_mut(block.tier()) += block.bytes;
        self.blocks.push(block);
        if self.blocks.len() > MAX_BLOCKS {
            let lowest = (0..self.blocks.len()).min_by_key(|&at| self.blocks[at].priority());
            self.remove(lowest.expect("there are blocks"));
        }
    }

    fn bytes_mut(&mut self, tier: CacheTier) -> &mut u64 {
        match tier {
            CacheTier::Memory => &mut self.stats.memory_bytes,
            CacheTier::Disk => &mut self.stats.disk_bytes,
        }
    }
}
