//! The models that the page lists.

use std::collections::BTreeMap;

use serde::Serialize;

use super::downloads::{Download, Downloads};
use crate::advice::Internal;
use crate::working::serving_bytes;
use crate::{Resources, Store};

/// The catalog's largest vocabulary, for what a server needs beyond the catalog's least memory.
const VOCABULARY: usize = 262_144;

/// As `Model` in the page's `live.js` describes it.
#[derive(Default, Serialize)]
pub struct Listed {
    pub name: String,
    pub summary: Option<&'static str>,
    pub source: Option<String>,
    pub download_bytes: Option<u64>,
    pub least_memory_bytes: Option<u64>,
    pub is_least_exact: bool,
    pub tokens_per_second: Option<f64>,
    pub bytes: Option<u64>,
    pub is_file: bool,
    pub embeds: bool,
    pub vision_bytes: Option<u64>,
    pub program: Option<&'static str>,
    pub error: Option<String>,
    pub download: Option<Download>,
}

/// The catalog, and whatever else is installed or on its way.
pub fn all(store: &Store, downloads: &Downloads, resources: &Resources) -> Vec<Listed> {
    let mut models = BTreeMap::new();
    for listed in Store::catalog() {
        let model = entry(&mut models, listed.name);
        (model.summary, model.download_bytes) = (Some(listed.summary), Some(listed.download_bytes));
        model.least_memory_bytes = Some(listed.least_memory_bytes + serving_bytes(VOCABULARY));
        (model.embeds, model.vision_bytes) = (listed.embeds, listed.vision_bytes);
        model.tokens_per_second = listed.tokens_per_second(resources);
    }
    for (name, download) in downloads.all() {
        let model = entry(&mut models, &name);
        (model.source, model.download) = (Some(download.source.clone()), Some(download));
    }
    for name in store.unfinished() {
        let earlier = || Download::paused(store.0.progress_of(&name));
        entry(&mut models, &name).download.get_or_insert_with(earlier);
    }
    for name in store.0.names() {
        let model = entry(&mut models, &name);
        match store.0.installed(&name) {
            Ok(installed) => {
                (model.source, model.bytes) = (Some(installed.source), Some(installed.bytes))
            }
            Err(error) => model.error = Some(error.public().command_message().into()),
        }
    }
    models.into_values().collect()
}

fn entry<'a>(models: &'a mut BTreeMap<String, Listed>, name: &str) -> &'a mut Listed {
    models.entry(name.into()).or_insert_with(|| Listed { name: name.into(), ..Listed::default() })
}
