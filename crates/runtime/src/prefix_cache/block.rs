//! The unit of the prefix cache: some positions of one group of layers.

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use siskin_engine::common_prefix;
use siskin_pager::Pages;
use xxhash_rust::xxh3::xxh3_128;

pub const MAX_POSITIONS: usize = 256;
/// Stands for the group of layers in a block that has an image's rows.
pub const IMAGE_GROUP: usize = u32::MAX as usize;

/// Says which tokens a block belongs to.
#[derive(Clone, Debug)]
pub struct BlockKey {
    /// The hash of the model, and of the tokens before `start`.
    pub prefix: u128,
    pub group: usize,
    pub start: usize,
    pub tokens: Vec<u32>,
    /// The length of the longest conversation that it has been a part of.
    pub conversation_len: usize,
}

impl BlockKey {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.tokens.len()
    }

    /// Whether the two name the same block, in whichever conversations.
    pub fn names_same(&self, other: &Self) -> bool {
        (self.prefix, self.group, self.start, &self.tokens)
            == (other.prefix, other.group, other.start, &other.tokens)
    }

    /// Those of its positions that match these tokens, with all before them.
    pub fn matching_positions(&self, hashed: &HashedTokens) -> Range<usize> {
        let follows = hashed.hashes.get(self.start) == Some(&self.prefix);
        let count =
            if follows { common_prefix(&self.tokens, &hashed.tokens[self.start..]) } else { 0 };
        self.start..self.start + count
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CacheTier {
    Memory,
    Disk,
}

/// A block's cache entries, one layer after another, or an image's rows.
pub enum BlockData {
    Memory(Pages),
    File(PathBuf),
}

pub struct KvBlock {
    pub key: BlockKey,
    pub data: BlockData,
    pub bytes: u64,
    pub last_used: SystemTime,
}

impl KvBlock {
    /// The lowest is evicted first. A conversation is evicted from its end, so that its prefix
    /// stays usable.
    pub fn priority(&self) -> (SystemTime, isize) {
        (priority(self.last_used, self.key.conversation_len), -(self.key.start as isize))
    }

    /// Records a use by a conversation of this length.
    pub fn touch(&mut self, now: SystemTime, conversation_len: usize) {
        self.last_used = now;
        self.key.conversation_len = conversation_len.max(self.key.conversation_len);
        if let BlockData::File(path) = &self.data {
            // For the next start. If the file is gone, reading it will tell.
            let _ = File::options().write(true).open(path).and_then(|it| it.set_modified(now));
        }
    }

    pub fn tier(&self) -> CacheTier {
        match self.data {
            BlockData::Memory(_) => CacheTier::Memory,
            BlockData::File(_) => CacheTier::Disk,
        }
    }
}

/// The least recently used goes first, but length counts as later use: by two minutes for 150
/// tokens, and half an hour for 32,000. So a side request does not displace a long conversation.
pub fn priority(last_used: SystemTime, tokens: usize) -> SystemTime {
    last_used + Duration::from_secs(10 * tokens.isqrt() as u64)
}

/// Tokens, with the hash of each of their prefixes.
pub struct HashedTokens<'a> {
    pub tokens: &'a [u32],
    hashes: Vec<u128>,
}

impl<'a> HashedTokens<'a> {
    pub fn new(model: u128, tokens: &'a [u32]) -> Self {
        let mut hashes = vec![model];
        for (at, &token) in tokens.iter().enumerate() {
            hashes.push(xxh3_128([hashes[at], token.into()].map(u128::to_le_bytes).as_flattened()));
        }
        Self { tokens, hashes }
    }

    pub fn key(&self, group: usize, positions: Range<usize>, conversation_len: usize) -> BlockKey {
        let start = positions.start;
        let prefix = self.hashes[start];
        BlockKey { prefix, group, start, tokens: self.tokens[positions].into(), conversation_len }
    }
}
