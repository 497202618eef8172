use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};
use siskin_model::Strings;

/// Spellings by id, and ids by spelling. The table holds only ids.
pub struct Vocabulary {
    tokens: Strings,
    ids: HashTable<u32>,
    hasher: DefaultHashBuilder,
}

impl Vocabulary {
    pub fn new(mut tokens: Strings) -> Self {
        tokens.shrink_to_fit();
        let hasher = DefaultHashBuilder::default();
        let hash = |&id: &u32| hasher.hash_one(tokens.get(id as usize).unwrap_or_default());
        let mut ids = HashTable::with_capacity(tokens.len());
        for id in 0..tokens.len() as u32 {
            // Equal spellings would all collide, so the first stands for the rest.
            let same = |&other: &u32| tokens.get(other as usize) == tokens.get(id as usize);
            ids.entry(hash(&id), same, hash).or_insert(id);
        }
        Self { tokens, ids, hasher }
    }

    /// Empty for an id that has no token, such as the padding of an embedding.
    pub fn spelling(&self, id: u32) -> &[u8] {
        self.tokens.get(id as usize).unwrap_or_default()
    }

    pub fn id(&self, spelling: &[u8]) -> Option<u32> {
        self.ids.find(self.hasher.hash_one(spelling), |&id| self.spelling(id) == spelling).copied()
    }

    pub fn heap_bytes(&self) -> usize {
        self.tokens.heap_bytes() + self.ids.allocation_size()
    }
}
