use std::fmt;

use axum::http::StatusCode;
use siskin_engine::{DeviceError, Shortage, Tier};
use siskin_runtime::{Error, Finish};
use siskin_text::Error as Text;
use tokio::task::JoinError;

/// An error, before it takes a protocol's form.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub status: StatusCode,
    pub message: String,
    /// The field that is to blame.
    pub field: Option<String>,
    pub code: Option<&'static str>,
}

pub type Result<T, E = Refusal> = std::result::Result<T, E>;

/// What a request calls its parts.
pub struct Names {
    pub prompt: &'static str,
    pub format: &'static str,
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl From<Shortage> for Refusal {
    fn from(shortage: Shortage) -> Self {
        let (status, advice) = match shortage {
            Shortage::Busy => {
                (StatusCode::TOO_MANY_REQUESTS, "Try again later, or raise --memory on the server.")
            }
            Shortage::TooLarge { .. } => (
                StatusCode::PAYLOAD_TOO_LARGE,
                "Raise --memory on the server, or send a smaller request.",
            ),
        };
        Self::new(status, format!("{} {advice}", Error::Memory(shortage)))
    }
}

/// A task has panicked.
impl From<JoinError> for Refusal {
    fn from(error: JoinError) -> Self {
        Self::internal(error)
    }
}

impl Refusal {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), field: None, code: None }
    }

    pub fn internal(cause: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause.to_string())
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn invalid(field: &str, problem: impl fmt::Display) -> Self {
        Self { field: Some(field.into()), ..Self::bad_request(format!("`{field}` {problem}")) }
    }

    pub fn missing(field: &str) -> Self {
        Self::invalid(field, "is missing. Check its spelling.")
    }

    /// For a conversion, which leaves it to `json::read` to name the field.
    pub fn here(problem: impl fmt::Display) -> Self {
        Self::invalid("", problem)
    }

    pub fn stopping() -> Self {
        Self::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "the model was unloaded, or the server is shutting down. Try again later.",
        )
    }

    pub fn queue_full() -> Self {
        let message = "the queue is full. Try again later, or raise --queue.";
        Self::new(StatusCode::TOO_MANY_REQUESTS, message)
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn no_such_model(message: impl Into<String>) -> Self {
        Self {
            field: Some("model".into()),
            code: Some("model_not_found"),
            ..Self::not_found(message)
        }
    }

    pub fn no_embedder(model: &str) -> Self {
        let problem = format_args!(
            "is `{model}`, which writes text and makes no embeddings. Name an embedding model: \
             `siskin list` shows what is installed, and what can be."
        );
        Self::invalid("model", problem)
    }

    pub fn only_embeds(model: &str) -> Self {
        let problem = format_args!(
            "is `{model}`, which makes embeddings and writes no text. Name another, or use /v1/embeddings."
        );
        Self::invalid("model", problem)
    }

    pub fn bad_image(cause: impl ToString) -> Self {
        Self { code: Some("invalid_image"), ..Self::bad_request(cause.to_string()) }
    }

    pub fn no_encoder(model: &str) -> Self {
        let message = format!(
            "{model} needs its image encoder, which is not installed. \
             Run `siskin pull {model} --vision` on the server, or leave the images out."
        );
        Self { code: Some("vision_not_installed"), ..Self::bad_request(message) }
    }

    pub fn unprepared(error: Error, names: &Names) -> Self {
        let field = match error {
            // Agents look for these words, and then shorten the conversation.
            Error::Engine(siskin_engine::Error::ContextFull { tokens, context }) => {
                let message = format!(
                    "prompt is too long: {tokens} tokens > {context} maximum. \
                     Shorten it, or start Siskin with a larger --context."
                );
                return Self {
                    message,
                    code: Some("context_length_exceeded"),
                    ..Self::invalid(names.prompt, "")
                };
            }
            Error::Memory(shortage) => return shortage.into(),
            Error::Calls(_) | Error::Text(Text::NoTools | Text::ToolSchema { .. }) => "tools",
            Error::Text(Text::Schema(_) | Text::Grammar(_)) => names.format,
            Error::Bias(_) => "logit_bias",
            _ => names.prompt,
        };
        let advice = match error {
            Error::Text(Text::NoTemplate) => {
                " Send plain text as `prompt` to /v1/completions, or start Siskin with --chat-template."
            }
            Error::Text(Text::Template(_)) => {
                " Check the messages and `chat_template_kwargs`, or start Siskin with another --chat-template."
            }
            _ => "",
        };
        Self::invalid(field, format_args!("cannot be served: {error}{advice}"))
    }

    /// The refusal that an answer's end amounts to, if it was no proper one.
    pub fn unfinished(finish: &Finish) -> Option<Self> {
        match finish {
            Finish::Abandoned => Some(Self::stopping()),
            Finish::Failed(error) => Some(match **error {
                siskin_engine::Error::Image(_) => Self::bad_image(error),
                _ => Self::internal(describe_failure(error)),
            }),
            Finish::OutOfMemory(shortage) => Some((*shortage).into()),
            Finish::Unenforceable(cause) => Some(Self::bad_request(cause)),
            _ => None,
        }
    }
}

/// A failure of the running engine, with its remedy. No field of a request can mend one, so the
/// remedy is for whoever runs the server.
pub fn describe_failure(error: &siskin_engine::Error) -> String {
    use siskin_engine::Error::{Device, Pager};
    use siskin_pager::Error::{Damaged, Memory};

    let advice = match error {
        Pager(Damaged { .. }) => "Repair it on the server with `siskin pull` and the model's name.",
        Pager(Memory { .. }) | Device(DeviceError::OutOfMemory { tier: Tier::Host, .. }) => {
            "Start Siskin with a lower --memory."
        }
        Device(DeviceError::OutOfMemory { tier: Tier::Card, .. }) => {
            "Start Siskin with a lower --gpu-memory, or with --device cpu."
        }
        Device(DeviceError::Lost { .. }) => {
            "Try again, update its driver, or start Siskin with --device cpu."
        }
        Device(_) => "Start Siskin with --device cpu.",
        _ => return error.to_string(),
    };
    format!("{error} {advice}")
}
