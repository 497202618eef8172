//! The public server: its options, and the wiring of the HTTP side to the loader.

mod abilities;
mod conversation;
mod descriptions;
mod directory;
mod downloads;
mod listing;
mod loader;
mod loading;
mod manager;
mod options;
mod preferences;
mod previews;
mod remote;
mod restoration;
mod shared;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use siskin_runtime::Epoch;
use siskin_server::app::{Launcher, ModelManager, Secret};
use siskin_server::{Access, Settings, log_lines_to};

pub use self::conversation::{Attachment, Conversation};
use self::directory::Directory;
use self::loader::{Loader, Selection};
use self::manager::Manager;
pub use self::options::{PromptCache, ServeOptions};
use self::preferences::Preferences;
pub use self::remote::{LoadedModel, RemoteAnswer, RunningServer, ServedModel};
pub(crate) use self::shared::{Shared, load_shared};
use crate::files::name_of;
use crate::{Error, ErrorKind, LoadOptions, Result, Store};

const MAX_QUEUE: usize = 4096;
const KEEP_ALIVE: Duration = Duration::from_secs(5);
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const EXPIRY_CHECK: Duration = Duration::from_secs(60 * 60);

/// A server for OpenAI's, Anthropic's and Ollama's protocols that has its port, and no model yet.
#[derive(Debug)]
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    options: ServeOptions,
    /// What lets a browser into the app. Absent until there is a store. A home that cannot be written has no secret.
    login: Option<Result<(Secret, Launcher)>>,
}

impl Server {
    /// Checks the options and takes the port.
    pub fn bind(options: &ServeOptions) -> Result<Self> {
        let ServeOptions { host, port, api_key, queue, .. } = options;
        let invalid =
            |flag, option, problem: String| Err(Error::invalid_option(flag, option, problem));
        let addresses = match (host.trim_matches(['[', ']']), *port).to_socket_addrs() {
            Ok(addresses) => Vec::from_iter(addresses),
            Err(error) => {
                return invalid(
                    "--host",
                    "ServeOptions::host",
                    format!("is `{host}`, which is no address: {error}."),
                );
            }
        };
        if api_key
            .as_ref()
            .is_some_and(|key| key.is_empty() || !key.bytes().all(|it| it.is_ascii_graphic()))
        {
            return invalid(
                "--api-key",
                "ServeOptions::api_key",
                "must be one or more ASCII characters, without spaces.".into(),
            );
        } else if api_key.is_none() && addresses.iter().any(|it| !it.ip().is_loopback()) {
            return invalid(
                "--api-key",
                "ServeOptions::api_key",
                format!("is needed, since other machines can reach {host}."),
            );
        } else if *queue > MAX_QUEUE {
            return invalid(
                "--queue",
                "ServeOptions::queue",
                format!("is {queue}, and must be {MAX_QUEUE} at most."),
            );
        }
        let bound = TcpListener::bind(&*addresses).and_then(|it| Ok((it.local_addr()?, it)));
        let (address, listener) = bound.map_err(|error| {
            Error::new(ErrorKind::Io, format!("cannot listen on port {port} of {host}: {error}."))
                .advise(
                    "Use another --port or --host.",
                    "Use another `ServeOptions::port` or `host`.",
                )
        })?;
        let login = options.store.as_ref().map(|store| login(store, address));
        Ok(Self { listener, address, options: options.clone(), login })
    }

    /// Finds the server of the same store that has these options' port, and returns its
    /// [page](Self::page) and its [launcher](Self::launcher).
    pub fn running(options: &ServeOptions) -> Option<(String, PathBuf)> {
        let host = options.host.trim_matches(['[', ']']);
        let addresses = (host, options.port).to_socket_addrs().ok()?;
        addresses.map(reachable).find_map(|address| {
            let launcher = Launcher::find(options.store.as_ref()?.home(), address)?;
            Some((format!("http://{address}/"), launcher))
        })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Loads a model as [`Model::load`](crate::Model::load) does, and serves it until Ctrl-C or
    /// SIGTERM. It answers every request that names no other model of [`ServeOptions::store`].
    /// `log` gets a line for each request, and never any of a prompt's text.
    pub fn run(
        self,
        model: impl AsRef<Path>,
        load: &LoadOptions,
        log: impl Fn(&str) + Send + Sync + 'static,
    ) -> Result<()> {
        let _log = log_lines_to(log);
        let ((loader, manager), path) = (self.wire(load)?, model.as_ref());
        let first = match &manager {
            Some(manager) => manager.adopt(path)?,
            None => Selection {
                name: name_of(path),
                served_name: name_of(path),
                path: path.into(),
                options: load.clone(),
                keep_alive: Duration::MAX,
                insists_on_context: true,
            },
        };
        let greeting = self.greeting(&first.served_name);
        loader.choose(first);
        loader.load_next(|_| ())?;
        self.serve(&loader, manager, &greeting)
    }

    /// Serves the models of [`ServeOptions::store`], or else of [`Store::open`], each from when a
    /// request names it until its keep-alive is over.
    pub fn run_on_demand(
        mut self,
        load: &LoadOptions,
        log: impl Fn(&str) + Send + Sync + 'static,
    ) -> Result<()> {
        let _log = log_lines_to(log);
        let (loader, manager) = self.wire_with_store(load)?;
        let greeting = self.greeting("every model by its name");
        self.serve(&loader, Some(manager), &greeting)
    }

    fn greeting(&self, models: &str) -> String {
        let page = self.login.as_ref().map(|_| format!(", and the app at {}", self.page()));
        format!("Serving {models} at http://{}/v1{}", self.address, page.unwrap_or_default())
    }

    fn wire(&self, load: &LoadOptions) -> Result<(Arc<Loader>, Option<Arc<Manager>>)> {
        let Some(store) = self.options.store.clone() else {
            return Ok((Loader::new(&self.options, load.memory), None));
        };
        let preferences = Preferences::new(store.clone(), load.clone(), &self.options);
        let loader = Loader::new(&self.options, preferences.settings(None)?.memory);
        Ok((loader.clone(), Some(Manager::new(store, &loader, preferences))))
    }

    fn wire_with_store(&mut self, load: &LoadOptions) -> Result<(Arc<Loader>, Arc<Manager>)> {
        let store = self.options.store.clone().map_or_else(Store::open, Ok)?;
        self.login.get_or_insert_with(|| login(&store, self.address));
        self.options.store = Some(store);
        let (loader, manager) = self.wire(load)?;
        Loader::check_budget(loader.budget)?;
        Ok((loader, manager.expect("there is a store")))
    }

    /// Refuses a budget in which [`Self::run_app`] could not even serve the page.
    pub fn check_app_budget(load: &LoadOptions) -> Result<()> {
        Loader::check_budget(load.memory)
    }

    /// Serves the web app at once, and loads this model meanwhile, or else the one that the app had
    /// last. One that fails to load is reported on the page. Without [`ServeOptions::store`], it
    /// uses [`Store::open`].
    pub fn run_app(
        mut self,
        model: Option<&Path>,
        load: &LoadOptions,
        log: impl Fn(&str) + Send + Sync + 'static,
    ) -> Result<()> {
        let _log = log_lines_to(log);
        let (loader, app) = self.wire_with_store(load)?;
        app.resume(model);
        let greeting = format!("Siskin is at {}. Ctrl-C ends it.", self.page());
        self.serve(&loader, Some(app), &greeting)
    }

    /// The web app's address, for a browser on this machine that has been let in.
    pub fn page(&self) -> String {
        format!("http://{}/", reachable(self.address))
    }

    /// A file that only the user can read. A browser that opens it is let into the web app.
    /// It takes a [`ServeOptions::store`] that can be written.
    pub fn launcher(&self) -> Result<&Path> {
        match &self.login {
            Some(Ok((_, launcher))) => Ok(launcher.path()),
            Some(Err(error)) => Err(error.clone()),
            None => {
                Err(Error::new(ErrorKind::InvalidInput, "the app needs a store. Set SISKIN_HOME."))
            }
        }
    }

    fn serve(self, loader: &Arc<Loader>, app: Option<Arc<Manager>>, greeting: &str) -> Result<()> {
        let store = self.options.store.as_ref();
        let epoch = store.map_or_else(Epoch::default, |store| Epoch::read(&store.epoch()));
        let ServeOptions {
            host: name, api_key: key, allowed_hosts, allowed_origins: origins, ..
        } = self.options;
        let (secret, _launcher) = match self.login {
            Some(Err(error)) => {
                tracing::warn!("no browser can be let into the app: {error}");
                (None, None)
            }
            login => login.and_then(Result::ok).unzip(),
        };
        let access = Access { key, secret, hosts: [allowed_hosts, vec![name]].concat(), origins };
        let settings = Settings {
            access,
            keep_alive: KEEP_ALIVE,
            idle_timeout: IDLE_TIMEOUT,
            epoch,
            models: Arc::new(Directory { loader: loader.clone(), manager: app.clone() }),
            manager: app.clone().map(|it| it as Arc<dyn ModelManager>),
        };
        let stopping = loader.clone();
        let stop = async move {
            let mut signal = std::pin::pin!(siskin_server::signal());
            while tokio::time::timeout(EXPIRY_CHECK, &mut signal).await.is_err() {
                // The next time tries again what fails.
                let _ = stopping.options.expire_prompts();
            }
            stopping.shut_down();
        };
        let work = || {
            tracing::info!("{greeting}");
            loader.run(|loaded| app.iter().for_each(|app| app.remember(loaded)));
            // The requests that this ends still get their errors.
            loader.finish()
        };
        let ended = siskin_server::Server::new(self.listener, settings).run(
            loader.registry.clone(),
            stop,
            work,
        );
        let _ = loader.finish();
        app.iter().for_each(|app| app.downloads.pause_all());
        ended.map_err(|error| {
            Error::new(ErrorKind::Io, format!("cannot start the server: {error}."))
        })?
    }
}

fn login(store: &Store, address: SocketAddr) -> Result<(Secret, Launcher)> {
    let home = store.home();
    let secret =
        Secret::of(home, address.port()).map_err(|error| Error::new(ErrorKind::Io, error))?;
    let launcher = Launcher::create(home, reachable(address), &secret).map_err(|error| {
        Error::new(ErrorKind::Io, format!("cannot write in {}: {error}.", home.display()))
    })?;
    Ok((secret, launcher))
}

/// Never `localhost`, for which another program may listen on the other protocol's loopback.
fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(match address {
            SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        });
    }
    address
}
