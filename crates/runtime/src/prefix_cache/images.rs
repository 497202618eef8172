//! Keeps an image's encoded rows as one more block, which is found by the image's own tokens wherever
//! they stand in a prompt.

use std::time::SystemTime;

use siskin_engine::{Result, Runner};

use super::PrefixCache;
use super::block::{BlockData, BlockKey, HashedTokens, IMAGE_GROUP};
use super::file::BlockFile;

/// An image's tokens, and the length of the conversation that has them.
#[derive(Clone, Copy)]
pub(crate) struct ImageKey<'a> {
    pub tokens: &'a [u32],
    pub conversation_len: usize,
}

impl PrefixCache {
    pub(crate) fn has_image(&self, image: ImageKey) -> bool {
        self.find_image(image).is_some()
    }

    /// The cache may take `limit` bytes of memory in all.
    pub(crate) fn save_image(
        &mut self,
        runner: &mut dyn Runner,
        image: ImageKey,
        rows: &[u8],
        limit: u64,
    ) -> Result<()> {
        self.tiers.add_whole(runner, self.block_key(image), rows, limit)?;
        runner.reserve_for_prefix_cache(self.stats().memory_bytes)
    }

    /// Tells whether the rows were there, and intact. A damaged block is dropped.
    pub(crate) fn restore_image(&mut self, image: ImageKey, rows: &mut [u8]) -> bool {
        let Some(at) = self.find_image(image) else { return false };
        let block = &mut self.tiers.blocks[at];
        block.touch(SystemTime::now(), image.conversation_len);
        let is_intact = match &block.data {
            BlockData::Memory(pages) => {
                rows.copy_from_slice(pages);
                true
            }
            BlockData::File(path) => BlockFile::reopen(path, &block.key)
                .is_some_and(|mut file| file.read(rows).and_then(|()| file.flush()).is_ok()),
        };
        if !is_intact {
            self.tiers.remove(at);
            self.tiers.stats.failures += 1;
        }
        is_intact
    }

    /// It has the last token, and the hash of all the others.
    fn block_key(&self, ImageKey { tokens, conversation_len }: ImageKey) -> BlockKey {
        let last = tokens.len() - 1..tokens.len();
        HashedTokens::new(self.model, tokens).key(IMAGE_GROUP, last, conversation_len)
    }

    fn find_image(&self, image: ImageKey) -> Option<usize> {
        let key = self.block_key(image);
        self.tiers.blocks.iter().position(|it| it.key.names_same(&key))
    }
}
