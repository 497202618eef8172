//! A server of the same user and store, as a command sees it.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use siskin_server::ModelEntry;
use siskin_server::app::Launcher;

use crate::{
    Completion, Error, ErrorKind, Event, Finish, GenerateOptions, Message, Prompt, Result, Store,
};

/// For a server to say what it holds. One that is stopped in a shell never does.
const PATIENCE: Duration = Duration::from_secs(10);

/// A [`Server`](super::Server) that this user is running on a store.
#[derive(Clone)]
pub struct RunningServer {
    /// Where it is reached.
    pub address: SocketAddr,
    secret: String,
}

/// A model that a [`RunningServer`] answers for.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ServedModel {
    /// What a request calls it.
    pub name: String,
    /// Its file or folder.
    pub path: PathBuf,
    /// `None` until a request has it loaded.
    pub loaded: Option<LoadedModel>,
}

/// A [`ServedModel`] that is in memory.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LoadedModel {
    /// In words.
    pub device: String,
    /// The most tokens in a prompt and its answer.
    pub context: usize,
    /// What it holds of the host's budget now.
    pub memory_bytes: u64,
    /// And of a card's.
    pub gpu_bytes: u64,
    /// Whether it has a request.
    pub is_busy: bool,
    /// Until it is unloaded, if no request comes. `None` for one that stays.
    pub seconds_left: Option<u64>,
}

/// An answer of a [`RunningServer`]. That does not tell what it read or drafted for one answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RemoteAnswer {
    /// With no figures of experts, drafts or the disk.
    pub completion: Completion,
    /// The model's context.
    pub context: usize,
    /// The oldest messages, for which that had no room.
    pub forgotten: usize,
    /// Whether a part of the latest exchange went too.
    pub is_shortened: bool,
}

/// An event of `/app/answer`, with the fields of every type.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Update {
    r#type: String,
    error: Option<Value>,
    text: String,
    done: usize,
    total: usize,
    forgotten: usize,
    shortened: bool,
    finish: String,
    context: usize,
    tokens: usize,
    seconds: f64,
    prompt_tokens: usize,
    cached_tokens: usize,
    prefill_seconds: f64,
}

impl Store {
    /// This user's servers of this store, the oldest first. Each is known by a file that only the
    /// user can read, and on which it holds a lock.
    pub fn servers(&self) -> Vec<RunningServer> {
        let all = Launcher::running(self.home()).into_iter();
        all.map(|(address, secret)| RunningServer { address, secret }).collect()
    }
}

impl ServedModel {
    /// Whether it is the model at this path.
    pub fn is_at(&self, path: &Path) -> bool {
        path.canonicalize().is_ok_and(|path| path == self.path)
    }
}

impl RunningServer {
    /// All that a request can name.
    pub fn models(&self) -> Result<Vec<ServedModel>> {
        #[derive(Deserialize)]
        struct Process {
            models: Vec<ModelEntry>,
        }
        let public = |ModelEntry { name, path, loaded, .. }| ServedModel {
            name,
            path: path.into(),
            loaded: loaded.map(|it| LoadedModel {
                device: it.device,
                context: it.context,
                memory_bytes: it.memory_bytes,
                gpu_bytes: it.gpu_bytes,
                is_busy: it.is_busy,
                seconds_left: it.seconds_left,
            }),
        };
        let Process { models } = self.call("process", None)?;
        Ok(models.into_iter().map(public).collect())
    }

    /// Ends the requests for a model, or for every model, and unloads it with its prompts saved.
    /// Returns the names of those that were loaded.
    pub fn unload(&self, model: Option<&str>) -> Result<Vec<String>> {
        self.call("stop", Some(json!({ "model": model.unwrap_or_default() })))
    }

    /// Has it end as at Ctrl-C, and returns at once.
    pub fn shut_down(&self) -> Result<()> {
        self.call("shut-down", Some(json!({})))
    }

    /// As [`Model::generate`](crate::Model::generate), for text and images alone: without tools, token ids or
    /// log-probabilities. A conversation that is too long forgets as by
    /// [`Model::make_room`](crate::Model::make_room). One that `is_private` leaves nothing in the
    /// server's prompt cache.
    pub fn generate(
        &self,
        model: &str,
        prompt: Prompt,
        options: &GenerateOptions,
        is_private: bool,
        mut on_event: impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<RemoteAnswer> {
        let mut body = request(prompt, options)?;
        (body["model"], body["private"]) = (model.into(), is_private.into());
        let mut answer =
            RemoteAnswer { completion: cancelled(), context: 0, forgotten: 0, is_shortened: false };
        let completion = &mut answer.completion;
        for line in BufReader::new(self.send("answer", Some(body))?.into_reader()).lines() {
            let line = line.map_err(|error| self.failure(error))?;
            let Some(data) = line.strip_prefix("data: ") else { continue };
            let update: Update = serde_json::from_str(data).map_err(|error| self.failure(error))?;
            if let Some(error) = &update.error {
                return Err(refusal(500, error));
            }
            let event = match &*update.r#type {
                "begun" => {
                    (answer.forgotten, answer.is_shortened) = (update.forgotten, update.shortened);
                    Event::Prefill { done: 0, total: update.total }
                }
                "prefill" => Event::Prefill { done: update.done, total: update.total },
                "reasoning" => {
                    completion.reasoning += &update.text;
                    Event::Reasoning(&update.text)
                }
                "text" => {
                    completion.text += &update.text;
                    Event::Text(&update.text)
                }
                _ => {
                    update.complete(completion);
                    return Ok(RemoteAnswer { context: update.context, ..answer });
                }
            };
            if on_event(event).is_break() {
                return Ok(answer);
            }
        }
        Err(self.failure("the answer broke off"))
    }

    fn call<T: DeserializeOwned>(&self, route: &str, body: Option<Value>) -> Result<T> {
        serde_json::from_reader(self.send(route, body)?.into_reader())
            .map_err(|it| self.failure(it))
    }

    /// The secret must go to this address alone: through no proxy, and after no redirect.
    fn send(&self, route: &str, body: Option<Value>) -> Result<ureq::Body> {
        let config = ureq::Agent::config_builder().proxy(None).max_redirects(0);
        let config =
            config.http_status_as_error(false).timeout_global(body.is_none().then_some(PATIENCE));
        let request = ureq::http::Request::builder()
            .method(if body.is_some() { "POST" } else { "GET" })
            .uri(format!("http://{}/app/{route}", self.address))
            .header("authorization", format!("Bearer {}", self.secret))
            .body(body.map(|it| it.to_string()).unwrap_or_default());
        let response = config.build().new_agent().run(request.map_err(|it| self.failure(it))?);
        let (head, body) = response.map_err(|error| self.failure(error))?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let body: Value =
            serde_json::from_reader(body.into_reader()).map_err(|it| self.failure(it))?;
        Err(refusal(head.status.as_u16(), &body["error"]))
    }

    fn failure(&self, cause: impl std::fmt::Display) -> Error {
        Error::new(
            ErrorKind::Io,
            format!("the server at {} failed: {cause}. See its log.", self.address),
        )
    }
}

impl Update {
    fn complete(&self, completion: &mut Completion) {
        let time = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default();
        completion.finish = match &*self.finish {
            "length" => Finish::MaxTokens,
            "context" => Finish::ContextFull,
            "stop" => Finish::StopString,
            _ => Finish::EndOfTurn,
        };
        (completion.prompt_tokens, completion.cached_tokens) =
            (self.prompt_tokens, self.cached_tokens);
        (completion.prefill_time, completion.decode_time) =
            (time(self.prefill_seconds), time(self.seconds));
        completion.generated_tokens = self.tokens;
    }
}

fn request(prompt: Prompt, options: &GenerateOptions) -> Result<Value> {
    options.validate()?;
    let schema =
        options.json_schema.as_deref().and_then(|it| serde_json::from_str::<Value>(it).ok());
    let mut body = json!({
        "stream": true, "max_tokens": options.max_tokens, "temperature": options.temperature,
        "top_k": options.top_k, "top_p": options.top_p, "min_p": options.min_p,
        "repeat_penalty": options.repeat_penalty, "seed": options.seed, "stop": options.stop,
        "enable_thinking": options.think, "json_schema": schema,
    });
    let is_text = options.tools.is_empty() && options.logprobs.is_none();
    match prompt {
        Prompt::Raw(text) if is_text => body["prompt"] = text.into(),
        Prompt::Chat(messages) if is_text && messages.iter().all(|it| it.calls.is_empty()) => {
            let messages =
                messages.iter().map(|it| json!({ "role": it.role, "content": content(it) }));
            body["messages"] = messages.collect();
        }
        _ => {
            let message = "a running server is asked for text and images alone. Use its HTTP routes for the rest.";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
    }
    Ok(body)
}

/// As a chat completion has it.
fn content(Message { content, images, .. }: &Message) -> Value {
    if images.is_empty() {
        return content.as_str().into();
    }
    let images = images.iter().map(|image| {
        let url = format!("data:{};base64,{}", image.media_type(), STANDARD.encode(image.bytes()));
        json!({ "type": "image_url", "image_url": { "url": url } })
    });
    images.chain([json!({ "type": "text", "text": content })]).collect()
}

/// An answer of which nothing has come.
fn cancelled() -> Completion {
    Completion {
        text: String::new(),
        reasoning: String::new(),
        calls: Vec::new(),
        logprobs: Vec::new(),
        finish: Finish::Cancelled,
        prompt_tokens: 0,
        cached_tokens: 0,
        generated_tokens: 0,
        drafted_tokens: 0,
        prefill_time: Duration::ZERO,
        decode_time: Duration::ZERO,
        hit_rate: 0.0,
        read_bytes: 0,
    }
}

fn refusal(status: u16, error: &Value) -> Error {
    let kind = match status {
        _ if error["code"] == "context_length_exceeded" => ErrorKind::ContextFull,
        400 | 413 => ErrorKind::InvalidInput,
        404 => ErrorKind::NotFound,
        _ => ErrorKind::Io,
    };
    Error::new(kind, error["message"].as_str().unwrap_or("the server refused the request."))
}
