//! Puts what is stored in the place of a request's references, and stores its response in turn.
//!
//! A response's record has only its own input, and the ids of its items and of the response before
//! it. So a conversation is stored once, and what is deleted has no copy.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};
use siskin_runtime::{Epoch, InputSize, Reserve, Served};

use super::items::{self, Item};
use super::store::{Pictures, ResponseStore};
use crate::images::Images;
use crate::json;
use crate::protocols::expand;
use crate::refusal::{Refusal, Result};

/// What a request has from the store.
#[derive(Default)]
pub struct Recalled {
    /// The items before its own.
    pub(super) history: Vec<Item>,
    /// Of those, and of the items that it refers to.
    pub size: InputSize,
    /// Absent if its response is not to be stored.
    pub(super) keeper: Option<Keeper>,
}

/// Stores a response once it has ended.
pub struct Keeper {
    store: Arc<ResponseStore>,
    epoch: Epoch,
    previous: Option<String>,
    /// As JSON, with its references.
    input: String,
    pictures: Pictures,
}

impl Keeper {
    /// With the record that it makes.
    pub fn bytes(&self) -> u64 {
        3 * self.input.len() as u64
    }

    /// The items have their ids.
    pub fn keep(self, id: String, items: Vec<Value>) {
        let ids = Vec::from_iter(items.iter().map(|it| it["id"].as_str().unwrap_or_default()));
        let output = Value::from_iter(ids.iter().map(|id| json!({ "id": id })));
        let (previous, input) = (json!(self.previous), self.input);
        let response = format!(r#"{{"previous":{previous},"input":{input},"output":{output}}}"#);
        let items = ids.iter().zip(&items).map(|(id, item)| (id.to_string(), item.to_string()));
        let records = [(id.clone(), response)].into_iter().chain(items).collect();
        self.store.insert(&self.epoch, &id, records, self.pictures);
    }
}

#[derive(Deserialize)]
struct Fields {
    previous_response_id: Option<String>,
    store: Option<bool>,
}

/// Replaces the references in a body's `input`. Without a store, all are refused. The images
/// of earlier responses are added to its own.
pub fn recall(
    body: &mut Value,
    images: &mut Images,
    store: Option<&Arc<ResponseStore>>,
    served: &Served,
    reserve: Reserve,
) -> Result<Recalled> {
    let Fields { previous_response_id: previous, store: stores } = json::read(body)?;
    let store = store.map(|store| (store, store.epoch()));
    let mut keeper = store.clone().filter(|_| stores != Some(false)).map(|(store, epoch)| Keeper {
        store: store.clone(),
        epoch,
        previous: previous.clone(),
        input: body["input"].to_string(),
        pictures: Pictures { own: images.clone(), has_any: false },
    });
    let store = store.map(|(store, _)| &**store);
    let mut reader =
        Reader { store, images, served, reserve, size: InputSize::default(), reserved: 0 };

    // All at once, so that a request that can never fit is told so, and not to try again.
    let references =
        body["input"].as_array().into_iter().flatten().filter(|it| items::is_reference(it));
    let records = references.filter_map(|it| store?.get(it["id"].as_str()?));
    reader.reserve_for(records.fold(InputSize::default(), |sum, it| sum + it.size))?;
    for (index, item) in body["input"].as_array_mut().into_iter().flatten().enumerate() {
        if !reader.resolve(item)? {
            let problem = "refers to an item that is not stored, or no longer. Send `store: false`, \
                           so that your client sends the item itself.";
            return Err(Refusal::invalid(&format!("input[{index}]"), problem));
        }
    }
    let history = reader.history(previous)?.ok_or_else(|| {
        let problem = "names a response that is not stored, or no longer with all that came before \
                       it. Send the whole conversation in `input`.";
        let refusal = Refusal::invalid("previous_response_id", problem);
        Refusal { code: Some("previous_response_not_found"), ..refusal }
    })?;
    keeper.iter_mut().for_each(|it| it.pictures.has_any = reader.images.has_any());
    Ok(Recalled { history, size: reader.size, keeper })
}

/// Parses records, and reserves for each what preparing it takes.
struct Reader<'a, 'b> {
    store: Option<&'a ResponseStore>,
    images: &'a mut Images,
    served: &'a Served,
    reserve: Reserve<'b>,
    /// Of what it has read.
    size: InputSize,
    reserved: u64,
}

impl Reader<'_, '_> {
    /// The items of a response and of all before it, unless one of them is gone.
    fn history(&mut self, mut previous: Option<String>) -> Result<Option<Vec<Item>>> {
        let mut reversed = Vec::new();
        while let Some(id) = previous {
            let record = self.read(&id)?.filter(|record| record["output"].is_array());
            let Some(mut record) = record else { return Ok(None) };
            for part in ["output", "input"] {
                let items = match record[part].take() {
                    Value::Array(items) => items,
                    Value::Null => Vec::new(),
                    text => vec![json!({ "role": "user", "content": text })],
                };
                for mut item in items.into_iter().rev() {
                    if !self.resolve(&mut item)? {
                        return Ok(None);
                    }
                    reversed.push(Item::try_from(item)?);
                }
            }
            previous = record["previous"].as_str().map(String::from);
        }
        reversed.reverse();
        Ok(Some(reversed))
    }

    /// Replaces an item that is a reference. Tells whether it is now whole.
    fn resolve(&mut self, item: &mut Value) -> Result<bool> {
        if items::is_reference(item) {
            let stored = self.read(item["id"].as_str().unwrap_or_default())?;
            let Some(stored) = stored.filter(|it| it["type"].is_string()) else { return Ok(false) };
            *item = stored;
        }
        Ok(true)
    }

    fn reserve_for(&mut self, total: InputSize) -> Result<()> {
        let [all, none] =
            [total, InputSize::default()].map(|it| self.served.preparer.preparation_bytes(it));
        let lacking = (all - none).saturating_sub(self.reserved);
        self.reserved += lacking;
        Ok((self.reserve)(lacking)?)
    }

    fn read(&mut self, id: &str) -> Result<Option<Value>> {
        let Some(record) = self.store.and_then(|store| store.get(id)) else { return Ok(None) };
        self.reserve_for(self.size + record.size)?;
        let value = record.json.parse().map_err(Refusal::internal)?;
        let (size, more) = expand(&value, record.size, self.served);
        // The store may drop them while the request still has them.
        (self.reserve)(more + record.pictures.own.bytes())?;
        self.images.add(&record.pictures.own);
        self.size = self.size + size;
        Ok(Some(value))
    }
}
