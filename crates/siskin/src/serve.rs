use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use siskin_chat::Generation;
use siskin_engine::{Disk, Scheduler};
use siskin_server::{Access, Log, Served, Settings};

use crate::error::Internal;
use crate::{Error, ErrorKind, LoadOptions, Model, Plan, Result};

const DEFAULT_PARALLEL: usize = 8;
const MAX_QUEUE: usize = 4096;
const KEEP_ALIVE: Duration = Duration::from_secs(5);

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
        }
    }
}

/// A server for OpenAI's and Anthropic's protocols that has its port, and no model yet.
#[derive(Debug)]
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    options: ServeOptions,
}

impl Server {
    /// Checks the options and takes the port.
    pub fn bind(options: &ServeOptions) -> Result<Self> {
        let ServeOptions { host, port, api_key, queue, .. } = options;
        let invalid = |message| Err(Error::new(ErrorKind::InvalidInput, message));
        let addresses = match (host.trim_matches(['[', ']']), *port).to_socket_addrs() {
            Ok(addresses) => Vec::from_iter(addresses),
            Err(error) => {
                return invalid(format!("--host is `{host}`, which is no address: {error}."));
            }
        };
        if api_key
            .as_ref()
            .is_some_and(|key| key.is_empty() || !key.bytes().all(|it| it.is_ascii_graphic()))
        {
            return invalid(
                "--api-key must be one or more ASCII characters, without spaces.".into(),
            );
        } else if api_key.is_none() && addresses.iter().any(|it| !it.ip().is_loopback()) {
            return invalid(format!("other machines can reach {host}, so it needs --api-key."));
        } else if *queue > MAX_QUEUE {
            return invalid(format!("--queue is {queue}, and must be {MAX_QUEUE} at most."));
        }
        let bound = TcpListener::bind(&*addresses).and_then(|it| Ok((it.local_addr()?, it)));
        let (address, listener) = bound.map_err(|error| {
            Error::new(
                ErrorKind::Io,
                format!(
                    "cannot listen on port {port} of {host}: {error}. Use another --port or --host."
                ),
            )
        })?;
        Ok(Self { listener, address, options: options.clone() })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Loads a model as [`Model::load`] does, and serves it until the process gets Ctrl-C or
    /// SIGTERM. `log` gets a line for each request, and never any of a prompt's text.
    pub fn run(
        self,
        model: impl AsRef<Path>,
        load: &LoadOptions,
        log: impl Fn(&str) + Send + Sync + 'static,
    ) -> Result<()> {
        let ServeOptions {
            host,
            api_key,
            allowed_hosts,
            allowed_origins,
            queue,
            prompt_cache,
            think,
            ..
        } = self.options;
        let (mut scheduler, mut served) =
            load_shared(model.as_ref(), load, prompt_cache, Arc::new(log))?;
        served.thinking = think;
        scheduler.runner_mut().warm().map_err(Internal::public)?;

        let access = Access {
            key: api_key,
            hosts: [allowed_hosts, vec![host]].concat(),
            origins: allowed_origins,
        };
        let capacity = scheduler.runner().plan().sequences + queue;
        let server = siskin_server::Server::new(
            self.listener,
            Settings { access, capacity, keep_alive: KEEP_ALIVE },
        );
        let ended = server.run(served, siskin_server::signal(), |desk| desk.work(&mut scheduler));
        ended
            .map_err(|error| {
                Error::new(ErrorKind::Io, format!("cannot start the server: {error}."))
            })?
            .map_err(Internal::public)
    }
}

/// Loads a model for many requests at once.
pub(crate) fn load_shared(
    path: &Path,
    options: &LoadOptions,
    cache: PromptCache,
    log: Log,
) -> Result<(Scheduler<Generation>, Served)> {
    let parallel = options.parallel.or(Some(DEFAULT_PARALLEL));
    let model = Model::load(path, &LoadOptions { parallel, ..options.clone() })?;
    let Plan { device, passed_over, context, parallel, .. } = model.plan();
    passed_over.iter().for_each(|reason| log(&format!("Using {device}, and not {reason}")));
    log(&format!("{device}; a context of {context} tokens; {parallel} at once"));

    let Model { scheduler, preparer, identity, .. } = model;
    let mut kept =
        (cache != PromptCache::Off).then(|| siskin_engine::PromptCache::new(scheduler.runner()));
    if let (Some(kept), PromptCache::Disk { folder, limit_bytes }) = (&mut kept, cache) {
        kept.open(Disk { folder: folder.clone(), limit_bytes }, identity.as_bytes()).map_err(
            |error| {
                let message = format!(
                    "cannot keep the prompt cache in {}: {error}. Use --prompt-cache memory.",
                    folder.display()
                );
                Error::new(ErrorKind::Io, message)
            },
        )?;
    }
    let name = path.canonicalize().ok().filter(|_| path.is_dir()).unwrap_or(path.into());
    let name =
        name.file_name().unwrap_or_default().to_string_lossy().trim_end_matches(".gguf").into();
    Ok((scheduler.with_cache(kept), Served { name, preparer: preparer?, thinking: None, log }))
}
