use std::io;
use std::path::PathBuf;
use std::time::Duration;

use siskin_runtime::CacheFolder;

use crate::prompts::remove_in;
use crate::{Result, Store};

/// Where a server keeps what it has computed of prompts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PromptCache {
    /// Nowhere: every prompt is computed whole.
    Off,
    /// Inside the memory budget.
    #[default]
    Memory,
    /// The same, and what does not fit goes to a folder, where it outlasts the process.
    Disk {
        /// It is made private to the user. Models can share one.
        folder: PathBuf,
        /// The most that its files take together.
        limit_bytes: u64,
    },
}

/// How to serve a model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServeOptions {
    /// The address or name to listen on. `127.0.0.1` by default.
    pub host: String,
    /// 8080 by default. With 0, the system chooses.
    pub port: u16,
    /// What every request must bring. Any address but loopback needs one.
    pub api_key: Option<String>,
    /// Further names by which the server may be called. `*` stands for all.
    pub allowed_hosts: Vec<String>,
    /// The origins of web pages that may call it, such as `http://localhost:3000`, or `*`.
    pub allowed_origins: Vec<String>,
    /// The most requests that wait beside those that run. 64 by default.
    pub queue: usize,
    /// By default, in memory.
    pub prompt_cache: PromptCache,
    /// Whether the model reasons when a request does not say.
    pub think: Option<bool>,
    /// How long a model that a request has loaded stays without another. [`Duration::MAX`] is for
    /// ever. By default as the store's settings say, or else 15 minutes.
    pub keep_alive: Option<Duration>,
    /// Whether the store's [settings](Store::settings) complete the options. By default they do.
    pub uses_settings: bool,
    /// Whether [`Device::Auto`](crate::Device::Auto) outranks them, as any other device does.
    pub insists_on_device: bool,
    /// With a store, a request can name any of its models, and the web app is served at `/`. That
    /// manages those models, and keeps its conversations there. By default there is none.
    pub store: Option<Store>,
    /// The `siskin` command. With it, the app previews a plan for a GPU in another process. Without
    /// it, that brings the GPU's drivers into this one, where they take memory for good.
    pub planner: Option<PathBuf>,
}

impl Default for ServeOptions {
    fn default() -> Self {
        Self {
            host: "127.0.0.1".into(),
            port: 8080,
            api_key: None,
            allowed_hosts: Vec::new(),
            allowed_origins: Vec::new(),
            queue: 64,
            prompt_cache: PromptCache::default(),
            think: None,
            keep_alive: None,
            uses_settings: true,
            insists_on_device: false,
            store: None,
            planner: None,
        }
    }
}

/// A server's own folder may be outside its store.
impl ServeOptions {
    pub(crate) fn clear_prompts(&self) -> Result<()> {
        let in_store = self.store.iter().try_for_each(Store::clear_prompt_cache);
        in_store.and(self.remove_own(|folder| folder.remove_all()))
    }

    pub(crate) fn expire_prompts(&self) -> Result<()> {
        let in_store = self.store.iter().try_for_each(Store::expire_prompts);
        in_store.and(self.remove_own(|folder| folder.remove_expired()))
    }

    fn remove_own(&self, remove: impl FnOnce(CacheFolder) -> io::Result<()>) -> Result<()> {
        match &self.prompt_cache {
            PromptCache::Disk { folder, .. } => remove_in(folder, remove),
            PromptCache::Off | PromptCache::Memory => Ok(()),
        }
    }
}
