//! Recent responses and their items, by id, for the requests that refer to them. They are only ever
//! in memory, and go when the prompt cache is cleared.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};
use siskin_engine::{Ledger, Reservation};
use siskin_runtime::{Epoch, InputSize};
use tokio::runtime::Handle;

use crate::images::Images;
use crate::json;
use crate::refusal::{Refusal, Result};

/// The most that all records take: this, and no more than a fraction of what the ledger has.
const MAX_BYTES: u64 = 8 << 20;
const LEDGER_DIVISOR: u64 = 8;
/// What a record takes beside its JSON.
const RECORD_BYTES: u64 = 384;
/// Since its last use.
const LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub struct ResponseStore {
    ledger: Arc<Ledger>,
    records: Mutex<Records>,
}

struct Records {
    by_id: HashMap<String, Entry>,
    epoch: Epoch,
    has_sweeper: bool,
}

struct Entry {
    record: Arc<Record>,
    /// The id of the response that it came with.
    response: String,
    last_used: Instant,
}

pub(super) struct Record {
    pub json: Box<str>,
    /// What it takes once it is parsed.
    pub size: InputSize,
    pub pictures: Pictures,
    memory: Reservation,
}

/// What a response's record has of images.
#[derive(Default)]
pub(super) struct Pictures {
    /// Those of its own input.
    pub own: Images,
    /// Whether it or any response before it has one.
    pub has_any: bool,
}

impl ResponseStore {
    pub fn new(ledger: Arc<Ledger>, epoch: Epoch) -> Arc<Self> {
        let records = Records { by_id: HashMap::new(), epoch, has_sweeper: false };
        Arc::new(Self { ledger, records: records.into() })
    }

    /// Removes a response with its input and its items. Returns the reply to that.
    pub fn delete(&self, id: &str) -> Result<Value> {
        match self.records().by_id.extract_if(|_, entry| entry.response == id).count() {
            0 => Err(Refusal::not_found("no response with this id is stored.")),
            _ => Ok(json!({ "id": id, "object": "response", "deleted": true })),
        }
    }

    /// Whether a request that goes on from this response shows its model an image.
    pub fn has_images(&self, id: &str) -> bool {
        self.get(id).is_some_and(|record| record.pictures.has_any)
    }

    pub(super) fn epoch(&self) -> Epoch {
        self.records().epoch.clone()
    }

    /// A request asks for [`Self::epoch`] first, which drops what has been cleared.
    pub(super) fn get(&self, id: &str) -> Option<Arc<Record>> {
        let mut records = self.records.lock();
        let entry = records.by_id.get_mut(id)?;
        entry.last_used = Instant::now();
        Some(entry.record.clone())
    }

    /// Adds a response's records, as ids and JSON, in place of those that were used longest ago.
    /// The first has the pictures.
    /// Nothing is kept of a request from an earlier epoch, and no record that finds no memory.
    pub(super) fn insert(
        self: &Arc<Self>,
        epoch: &Epoch,
        response: &str,
        new: Vec<(String, String)>,
        mut pictures: Pictures,
    ) {
        let mut records = self.records();
        if records.epoch != *epoch {
            return;
        }
        let most = MAX_BYTES.min(self.ledger.balance().capacity / LEDGER_DIVISOR);
        for (id, json) in new {
            let (mut memory, pictures) = (self.ledger.reservation(), std::mem::take(&mut pictures));
            let bytes = RECORD_BYTES + json.len() as u64 + pictures.own.bytes();
            let Some(rest) = most.checked_sub(bytes) else { continue };
            records.shrink_to(rest);
            // The request's own reservation still covers the text, until this one is granted.
            if let (Ok(size), Ok(())) = (json::measure(json.as_bytes()), memory.reserve(bytes)) {
                let record = Arc::new(Record { json: json.into(), size, pictures, memory });
                let entry = Entry { record, response: response.into(), last_used: Instant::now() };
                records.by_id.insert(id, entry);
            }
        }
        if let Ok(runtime) = Handle::try_current()
            && !std::mem::replace(&mut records.has_sweeper, true)
        {
            runtime.spawn(sweep(Arc::downgrade(self)));
        }
    }

    /// Without those from before the prompt cache was last cleared.
    fn records(&self) -> MutexGuard<'_, Records> {
        let mut records = self.records.lock();
        let epoch = records.epoch.latest();
        if epoch != records.epoch {
            (records.by_id, records.epoch) = (HashMap::new(), epoch);
        }
        records
    }
}

impl Records {
    fn shrink_to(&mut self, most: u64) {
        let uses = self.by_id.values().map(|it| (it.last_used, it.record.memory.bytes()));
        let mut uses = Vec::from_iter(uses);
        let mut bytes: u64 = uses.iter().map(|(_, bytes)| bytes).sum();
        if bytes <= most {
            return;
        }
        uses.sort_unstable();
        let (latest_to_go, _) = uses
            .into_iter()
            .find(|(_, own)| {
                bytes -= own;
                bytes <= most
            })
            .expect("none take nothing");
        self.by_id.retain(|_, entry| entry.last_used > latest_to_go);
    }
}

/// Drops what has expired or been cleared, for as long as anything is stored.
async fn sweep(store: Weak<ResponseStore>) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let Some(store) = store.upgrade() else { return };
        let mut records = store.records();
        records.by_id.retain(|_, entry| entry.last_used.elapsed() < LIFETIME);
        if records.by_id.is_empty() {
            (records.by_id, records.has_sweeper) = (HashMap::new(), false);
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn put(store: &Arc<ResponseStore>, id: &str, bytes: u64) {
        let json = format!("\"{}\"", "a".repeat((bytes - RECORD_BYTES - 2) as usize));
        store.insert(&store.epoch(), id, vec![(id.into(), json)], Pictures::default());
    }

    #[test]
    fn records_are_reserved_and_the_least_recently_used_give_way() {
        let ledger = Ledger::new(24 * MIB);
        let store = ResponseStore::new(ledger.clone(), Epoch::default());
        ["a", "b", "c"].iter().for_each(|id| put(&store, id, MIB));
        assert!(store.get("a").is_some() && ledger.balance().reserved == 3 * MIB);
        put(&store, "d", MIB);
        put(&store, "huge", 4 * MIB);
        let kept = ["a", "b", "c", "d", "huge"].map(|id| store.get(id).is_some());
        assert_eq!((kept, ledger.balance().peak), ([true, false, true, true, false], 3 * MIB));
        assert!(store.delete("a").is_ok() && store.delete("a").is_err());
        assert_eq!(ledger.balance().reserved, 2 * MIB);
    }

    #[test]
    fn clearing_the_prompt_cache_takes_the_records_and_those_of_running_requests() {
        let (folder, ledger) = (tempfile::tempdir().unwrap(), Ledger::new(24 * MIB));
        let path = folder.path().join("epoch");
        let store = ResponseStore::new(ledger.clone(), Epoch::read(&path));
        put(&store, "before", MIB);
        let running = store.epoch();
        Epoch::advance(&path).unwrap();
        store.insert(
            &running,
            "running",
            vec![("running".into(), "{}".into())],
            Pictures::default(),
        );
        assert_eq!(ledger.balance().reserved, 0);
        put(&store, "after", MIB);
        assert!(store.get("before").is_none() && store.get("after").is_some());
    }
}
