//! The variables and files that Hugging Face's own client honours.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use siskin_model::{Folder, LocalFolder};

/// A connection that is silent for this long is dropped, and made again.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(30);

pub struct Token {
    pub secret: String,
    /// Whether it is from `hf auth login`, perhaps long ago, and not from a variable.
    pub is_saved: bool,
}

/// A variable that is set to more than white space.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub fn endpoint() -> String {
    let endpoint = variable("HF_ENDPOINT");
    endpoint.as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into()
}

pub fn patience() -> Duration {
    let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse().ok());
    let seconds = seconds.filter(|seconds| (0.01..1e6).contains(seconds));
    seconds.map_or(DEFAULT_PATIENCE, Duration::from_secs_f64)
}

pub fn token() -> Option<Token> {
    match variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")) {
        Some(secret) => Some(Token { secret, is_saved: false }),
        None => saved_token().map(|secret| Token { secret, is_saved: true }),
    }
}

/// A file that holds no token counts as none, since most models need none.
fn saved_token() -> Option<String> {
    let disabled = variable("HF_HUB_DISABLE_IMPLICIT_TOKEN").unwrap_or_default().to_lowercase();
    if ["1", "on", "yes", "true"].contains(&disabled.as_str()) {
        return None;
    }
    let file = token_file()?;
    let folder: &dyn Folder = &LocalFolder(file.parent()?.into());
    let text = folder.text(file.file_name()?.to_str()?).ok()??;
    let token = text.trim();
    (!token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic())).then(|| token.into())
}

/// It is under `~/.cache` on every system.
fn home() -> Option<PathBuf> {
    let cache = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path("HF_HOME").or_else(|| Some(cache()?.join("huggingface")))
}

fn token_file() -> Option<PathBuf> {
    path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))
}

/// The folder of downloaded repositories.
pub fn cache() -> Option<PathBuf> {
    let named = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
    named.or_else(|| Some(home()?.join("hub")))
}

/// A `~` is left in a variable that no shell has set, such as a service's.
pub fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    match path.strip_prefix("~") {
        Ok(rest) => Some(env::home_dir()?.join(rest)),
        Err(_) => Some(path),
    }
}
