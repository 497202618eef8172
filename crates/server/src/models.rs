//! Which model a request is for, and the list of all that it could name.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::response::Response;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use siskin_runtime::{Lease, Unavailable};
use tokio::sync::oneshot;

use crate::app::on_own_thread;
use crate::json;
use crate::refusal::{Refusal, Result};
use crate::state::ServerState;

/// No name or duration is longer, as JSON.
pub const MAX_FIELD_BYTES: usize = 4096;

/// It is closed if the model is unloaded first.
pub type PendingLease = oneshot::Receiver<Result<Lease>>;

/// The models that requests can name. Finding and loading them is not this crate's job. All but
/// `check_health` may read the disk.
pub trait Models: Send + Sync {
    /// Has the model loaded, if it is not.
    fn lease(&self, wanted: &Wanted) -> Result<PendingLease>;
    /// Has it unloaded once its requests have ended.
    fn retire(&self, name: &str) -> Result<()>;
    /// The one that answers a request without a name comes first.
    fn list(&self) -> Vec<ModelEntry>;
    /// The name under which [`Self::list`] has the model that would answer for this one.
    fn resolve(&self, name: &str) -> Result<String>;
    fn check_health(&self) -> Result<(), Unavailable>;
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct ModelEntry {
    pub name: String,
    /// Only the owner is told of it.
    pub path: String,
    /// Of its weights' files.
    pub bytes: u64,
    #[serde(skip)]
    pub modified: Timestamp,
    pub loaded: Option<Residency>,
}

/// A model that is loaded.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Residency {
    pub family: String,
    pub device: String,
    pub context: usize,
    /// What it holds of the host's budget now, without the server's own part, and of a card's.
    pub memory_bytes: u64,
    pub gpu_bytes: u64,
    pub is_busy: bool,
    /// If no request comes. `None` for one that stays.
    pub seconds_left: Option<u64>,
}

/// What any protocol's request says of its model.
#[derive(Clone, Debug, Default)]
pub struct Wanted {
    /// It may be empty.
    pub name: String,
    pub keep_alive: Option<Duration>,
    pub need: Need,
    /// The stored response that it goes on from.
    pub(crate) previous: Option<String>,
}

/// What a request is to get from its model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Need {
    #[default]
    Text,
    /// The image encoder too, if the model has one.
    Vision,
    Embeddings,
}

impl Wanted {
    /// It takes a copy of the body's text, and builds nothing that is large.
    pub(crate) fn read(body: &[u8]) -> Result<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default, expecting = "a JSON object")]
        struct Fields {
            model: Option<Box<RawValue>>,
            keep_alive: Option<Box<RawValue>>,
            previous_response_id: Option<Box<RawValue>>,
        }
        let Fields { model, keep_alive, previous_response_id } = json::parse_as(body)?;
        let small = |field, raw: Option<Box<RawValue>>| match raw.as_deref().map(RawValue::get) {
            Some(text) if text.len() > MAX_FIELD_BYTES => {
                Err(Refusal::invalid(field, "is too long."))
            }
            text => Ok(text.and_then(|it| serde_json::from_str(it).ok()).unwrap_or(Value::Null)),
        };
        let name = match small("model", model)? {
            Value::Null => String::new(),
            Value::String(name) => name,
            _ => return Err(Refusal::invalid("model", "must be a string.")),
        };
        let keep_alive = match small("keep_alive", keep_alive)? {
            Value::Null => None,
            Value::String(text) => Some(parse_keep_alive(&text)),
            other => Some(parse_keep_alive(&other.to_string())),
        };
        let wrong = |form| Refusal::invalid("keep_alive", format_args!("is not valid: {form}."));
        let previous =
            small("previous_response_id", previous_response_id)?.as_str().map(String::from);
        Ok(Self {
            name,
            keep_alive: keep_alive.transpose().map_err(wrong)?,
            need: Need::Text,
            previous,
        })
    }
}

/// Takes `15m`, `1h30m`, a number of seconds, or `forever`, which is [`Duration::MAX`]. So is any
/// negative one, as Ollama has it.
pub fn parse_keep_alive(text: &str) -> Result<Duration, &'static str> {
    const FORM: &str = "give a time such as 15m, 5s or 1h30m, or 0, or forever";
    let seconds = match (text.trim(), text.trim().parse::<f64>()) {
        ("forever", _) => -1.0,
        (_, Ok(seconds)) if seconds.is_finite() => seconds,
        (text, _) => text.parse::<SignedDuration>().map_err(|_| FORM)?.as_secs_f64(),
    };
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

pub async fn list(State(state): State<Arc<ServerState>>) -> Result<Response> {
    on_own_thread(move || {
        let all = state.settings.models.list();
        let [first, last] = [all.first(), all.last()].map(|it| it.map(|it| &it.name));
        let data = Vec::from_iter(all.iter().map(describe));
        Ok(json!({ "object": "list", "data": data, "has_more": false, "first_id": first, "last_id": last }))
    })
    .await
}

pub async fn one(
    State(state): State<Arc<ServerState>>,
    Path(name): Path<String>,
) -> Result<Response> {
    on_own_thread(move || entry(&*state.settings.models, &name).map(|it| describe(&it))).await
}

pub fn entry(models: &dyn Models, name: &str) -> Result<ModelEntry> {
    let name = models.resolve(name)?;
    let absent =
        || Refusal::not_found(format!("Siskin cannot run `{name}`. `siskin plan` says why."));
    models.list().into_iter().find(|it| it.name == name).ok_or_else(absent)
}

/// With the fields of both protocols.
fn describe(ModelEntry { name, modified, loaded, .. }: &ModelEntry) -> Value {
    json!({
        "id": name, "object": "model", "created": modified.as_second(), "owned_by": "siskin",
        "type": "model", "display_name": name, "created_at": modified.to_string(), "lifecycle": "active",
        "max_input_tokens": loaded.as_ref().map(|it| it.context),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_keep_alive_takes_ollamas_forms() {
        let read = |value: Value| {
            Wanted::read(json!({ "keep_alive": value }).to_string().as_bytes())
                .map(|it| it.keep_alive)
        };
        for (value, seconds) in [
            (json!(0), 0.0),
            (json!("0"), 0.0),
            (json!(2.5), 2.5),
            (json!("1h30m"), 5400.0),
            (json!("500ms"), 0.5),
        ] {
            assert_eq!(read(value).unwrap(), Some(Duration::from_secs_f64(seconds)));
        }
        for value in [json!(-1), json!("-1m"), json!("forever"), json!(1e300)] {
            assert_eq!(read(value).unwrap(), Some(Duration::MAX));
        }
        for value in [json!("soon"), json!("nan"), json!(""), json!(true), json!([5])] {
            assert_eq!(read(value).unwrap_err().field.as_deref(), Some("keep_alive"));
        }
    }
}
