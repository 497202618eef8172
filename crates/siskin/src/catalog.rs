//! The models that have short names, and how they would do on this machine.

use siskin_store::{CATALOG, CatalogEntry, TokenTraffic};

use crate::memory::Memory;
use crate::{Error, ErrorKind, Result, Store};

/// The bytes a second in which a laptop's CPU goes through the weights that are in memory.
const COMPUTE_SPEED: f64 = 25e9;
/// A cache's hit rate is about its share of the experts to this power, for the trained models whose
/// rates have been reported.
const HIT_EXPONENT: f64 = 0.3;

/// A model that can be pulled by a short name.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CatalogModel {
    /// The short name.
    pub name: &'static str,
    /// Its hub id.
    pub source: &'static str,
    /// What it is, in a line.
    pub summary: &'static str,
    /// About how much a pull fetches.
    pub download_bytes: u64,
    /// About the least budget that runs it on the CPU, with a context of 4,096 tokens.
    pub least_memory_bytes: u64,
    /// About how much more [`PullOptions::vision`](crate::PullOptions::vision) fetches, where that is known.
    pub vision_bytes: Option<u64>,
    /// Whether it makes embeddings, and no answers.
    pub embeds: bool,
    traffic: TokenTraffic,
}

/// What a machine has for a model.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Resources {
    /// The budget that a model gets by default.
    pub memory_bytes: u64,
    /// What the store's disk has left, if that can be told.
    pub free_disk_bytes: Option<u64>,
    /// How fast that disk reads, if it could be measured.
    pub disk_bytes_per_second: Option<f64>,
}

impl CatalogModel {
    /// A rough estimate of how fast the CPU would decode. There is none if the memory is too small,
    /// if it depends on a disk that could not be measured, or for an embedding model.
    pub fn tokens_per_second(&self, resources: &Resources) -> Option<f64> {
        let TokenTraffic { shared, active, experts } = (!self.embeds).then_some(self.traffic)?;
        let [shared, active, experts] = [shared, active, experts].map(|it| f64::from(it) * 1e6);
        let spare = resources.memory_bytes.checked_sub(self.least_memory_bytes)? as f64;
        let cached = if experts > 0.0 { ((spare - shared) / experts).clamp(0.0, 1.0) } else { 1.0 };
        let read = (shared - spare).max(0.0) + active * (1.0 - cached.powf(HIT_EXPONENT));
        let waiting = if read > 0.0 { read / resources.disk_bytes_per_second? } else { 0.0 };
        Some(1.0 / (waiting + (shared + active) / COMPUTE_SPEED))
    }

    /// Refuses a model that would not run even with all of this memory.
    pub(crate) fn check_memory(&self, limit: u64) -> Result<()> {
        if self.least_memory_bytes <= limit {
            return Ok(());
        }
        let (name, least, limit) = (self.name, self.least_memory_bytes >> 20, limit >> 20);
        let message =
            format!("{name} needs about {least} MiB of memory, but there are only {limit} MiB.");
        Err(Error::new(ErrorKind::Budget, message).advise(
            "`siskin list` shows the models that fit.",
            "`Store::catalog` gives each model's least memory.",
        ))
    }
}

impl Store {
    /// The models that have short names.
    pub fn catalog() -> Vec<CatalogModel> {
        let public = |entry: &CatalogEntry| CatalogModel {
            name: entry.name,
            source: entry.repository,
            summary: entry.summary,
            download_bytes: entry.download_megabytes * 1_000_000,
            least_memory_bytes: entry.least_mebibytes << 20,
            vision_bytes: entry.vision_megabytes.map(|megabytes| megabytes * 1_000_000),
            embeds: entry.embeds,
            traffic: entry.traffic,
        };
        CATALOG.iter().map(public).collect()
    }

    /// Measures this machine. To time the disk, it writes and removes a file of 8 MiB.
    pub fn resources(&self) -> Resources {
        Resources {
            memory_bytes: Memory::detect().spare,
            free_disk_bytes: self.0.free_bytes(),
            disk_bytes_per_second: self.0.read_speed(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(name: &str) -> CatalogModel {
        Store::catalog().into_iter().find(|model| model.name == name).unwrap()
    }

    fn speed(name: &str, mebibytes: u64, disk_bytes_per_second: Option<f64>) -> Option<f64> {
        let memory_bytes = mebibytes << 20;
        let resources = Resources { memory_bytes, free_disk_bytes: None, disk_bytes_per_second };
        named(name).tokens_per_second(&resources)
    }

    #[test]
    fn the_estimate_is_within_half_of_what_the_stand_in_was_measured_at() {
        for (mebibytes, measured) in [(1024, 3.4), (2048, 6.2), (4096, 10.9), (16_384, 12.0)] {
            let ratio = speed("gemma4", mebibytes, Some(6e9)).unwrap() / measured;
            assert!((0.5..1.5).contains(&ratio), "{mebibytes} MiB: {ratio}");
        }
    }

    #[test]
    fn only_a_model_that_streams_needs_the_speed_of_the_disk() {
        assert!(speed("gemma4-e2b", 4096, None).is_some());
        assert_eq!(speed("gemma4-e2b", 1024, None), None);
        assert_eq!(speed("gemma4", 4096, None), None);
    }

    #[test]
    fn a_model_is_refused_only_below_its_least_memory() {
        assert_eq!(speed("gemma4", 500, Some(6e9)), None);
        assert_eq!(named("gemma4").check_memory(500 << 20).unwrap_err().kind(), ErrorKind::Budget);
        assert!(named("gemma4").check_memory(550 << 20).is_ok());
    }
}
