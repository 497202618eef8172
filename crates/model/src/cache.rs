//! What each layer stores for a sequence. Back ends, the memory plan and the prefix cache all take
//! it from here.

use std::ops::Range;

use half::f16;

use crate::{Attention, Delta, Heads, KvSource, Mixer, Spec};

/// A cache is a series of *entries*. This is also the form in which they are copied out for a
/// snapshot; a back end may arrange them otherwise.
#[derive(Clone, Copy, Debug)]
pub enum CacheLayout {
    /// An entry for each position: every head's key and then its value, in f16. A ring has room for
    /// a [block](Spec::longest_block) of `ahead` positions beyond its window.
    Kv { heads: Heads, window: Option<usize>, ahead: usize },
    /// One entry of f32 values, which stands for the latest position and which each token replaces.
    Recurrent { floats: usize },
    /// A graph's entries, in f16. Each belongs to the last of `period` positions. A cache with a
    /// window has an entry for every position.
    Rows { width: usize, window: Option<usize>, period: usize },
}

impl CacheLayout {
    pub fn entry_bytes(self) -> usize {
        match self {
            Self::Kv { heads, .. } => 2 * heads.kv_width() * size_of::<f16>(),
            Self::Recurrent { floats } => floats * size_of::<f32>(),
            Self::Rows { width, .. } => width * size_of::<f16>(),
        }
    }

    /// The latest positions that it must hold, the new one included, unless it needs all.
    pub fn window(self) -> Option<usize> {
        match self {
            Self::Kv { window, .. } | Self::Rows { window, .. } => window,
            Self::Recurrent { .. } => Some(2),
        }
    }

    pub fn period(self) -> usize {
        if let Self::Rows { period, .. } = self { period } else { 1 }
    }

    /// The entries that belong to some positions.
    pub fn entries(self, positions: Range<usize>) -> Range<usize> {
        positions.start / self.period()..positions.end / self.period()
    }

    pub fn bytes(self, positions: Range<usize>) -> usize {
        self.entries(positions).len() * self.entry_bytes()
    }

    /// The entries that a position can see.
    pub fn visible(self, position: usize) -> Range<usize> {
        self.entries(
            self.window().map_or(0, |window| (position + 1).saturating_sub(window))..position + 1,
        )
    }
}

impl Delta {
    pub fn cache_layout(&self) -> CacheLayout {
        CacheLayout::Recurrent { floats: self.shape.state_floats().iter().sum() }
    }
}

impl Mixer {
    pub fn caches(&self, ahead: usize) -> impl Iterator<Item = CacheLayout> {
        let (own, of_graph) = match self {
            Self::Attention(it) => {
                // A later layer takes a whole step at a time, by when a ring would have moved on.
                let window = it.window.filter(|_| it.kv != KvSource::Lent);
                let layout = CacheLayout::Kv { heads: it.shape, window, ahead };
                ((!matches!(it.kv, KvSource::Borrowed(_))).then_some(layout), &[][..])
            }
            Self::Delta(it) => (Some(it.cache_layout()), &[][..]),
            Self::Graph(it) => (None, &it.caches[..]),
        };
        own.into_iter().chain(of_graph.iter().copied())
    }
}

impl Spec {
    /// Those of every layer of the model in turn, and then the drafter's. A cache is known by its place
    /// among them.
    pub fn caches(&self) -> impl Iterator<Item = CacheLayout> {
        let of_drafter = self.drafter.iter().flat_map(|drafter| &drafter.record.caches);
        let layers = self.layers[..self.depth()].iter();
        layers.flat_map(|layer| layer.mixer.caches(self.longest_block)).chain(of_drafter.copied())
    }

    /// How many of those each layer of the model has, and then the drafter.
    pub fn cache_counts(&self) -> impl Iterator<Item = usize> {
        let of_drafter = self.drafter.as_ref().map_or(0, |drafter| drafter.record.caches.len());
        let layers = self.layers[..self.depth()].iter();
        layers.map(|layer| layer.mixer.caches(0).count()).chain([of_drafter])
    }

    /// The caches that a layer reads.
    pub fn caches_of(&self, layer: usize) -> Range<usize> {
        self.caches_owned_by(match self.layers[layer].mixer {
            Mixer::Attention(Attention { kv: KvSource::Borrowed(owner), .. }) => owner,
            _ => layer.min(self.depth()),
        })
    }

    /// Those of any graph that is not a mixer.
    pub fn drafter_caches(&self) -> Range<usize> {
        self.caches_owned_by(self.depth())
    }

    fn caches_owned_by(&self, owner: usize) -> Range<usize> {
        let before = |owner| self.cache_counts().take(owner).sum();
        before(owner)..before(owner + 1)
    }
}
