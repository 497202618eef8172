//! A repository of a Hugging Face hub, as a folder.

use std::cell::RefCell;
use std::collections::HashMap;
use std::env;
use std::io::{self, Read};
use std::ops::Range;
use std::time::Duration;

use serde::Deserialize;
use siskin_model::Folder;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::{Error, Result};

const PATIENCE: Duration = Duration::from_secs(120);

pub struct Repository {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
    id: String,
    /// A commit once the hub has named one, so that a repository that moves cannot mix versions.
    pub revision: String,
    sizes: RefCell<HashMap<String, Option<u64>>>,
}

impl Repository {
    /// Uses the hub at `HF_ENDPOINT`, with `HF_TOKEN`.
    pub fn new(id: &str, revision: &str) -> Self {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .user_agent(concat!("siskin/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(PATIENCE))
            .timeout_per_read(Some(PATIENCE));
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        Self {
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            token: variable("HF_TOKEN"),
            id: id.into(),
            revision: revision.into(),
            sizes: RefCell::default(),
        }
    }

    /// Pins the revision to a commit, and returns the names of its files. A mirror that serves
    /// only files gives none, and is then asked for the revision as it was named.
    pub fn pin(&mut self) -> Result<Vec<String>> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Info {
            sha: Option<String>,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }

        let url = format!("{}/api/models/{}/revision/{}", self.endpoint, self.id, self.revision);
        let failed = |error: io::Error| Error::Hub(format!("cannot fetch {}: {error}", self.id));
        let Some(mut response) = self.get(&url, None).map_err(failed)? else {
            return Ok(Vec::new());
        };
        let body = response.body_mut().read_to_vec().map_err(|error| failed(error.into_io()))?;
        let info: Info = serde_json::from_slice(&body).unwrap_or_default();
        if let Some(commit) =
            info.sha.filter(|sha| sha.bytes().all(|byte| byte.is_ascii_hexdigit()))
        {
            self.revision = commit;
        }
        Ok(info.siblings.into_iter().map(|sibling| sibling.rfilename).collect())
    }

    /// `None` stands for "not found".
    fn get(&self, url: &str, range: Option<Range<u64>>) -> io::Result<Option<Response<Body>>> {
        let mut request = self.agent.get(url);
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if let Some(Range { start, end }) = range {
            request = request.header("Range", format!("bytes={start}-{}", end - 1));
        }
        let response = request.call().map_err(|error| {
            io::Error::other(format!("{error}. Check the connection to {}.", self.endpoint))
        })?;
        match response.status().as_u16() {
            200 | 206 | 416 => Ok(Some(response)),
            404 => Ok(None),
            status @ (401 | 403) => Err(io::Error::other(format!(
                "the hub refused it ({status}). Check the name. For a gated or private model, \
                 accept its terms on the hub and set HF_TOKEN."
            ))),
            status => Err(io::Error::other(format!("the hub answered {status}. Try again later."))),
        }
    }
}

impl Folder for Repository {
    fn locate(&self, name: &str) -> String {
        format!("{}/{}/resolve/{}/{name}", self.endpoint, self.id, self.revision)
    }

    fn size(&self, name: &str) -> io::Result<Option<u64>> {
        if let Some(&size) = self.sizes.borrow().get(name) {
            return Ok(size);
        }
        let size = |response: Response<Body>| {
            let size = match response.status() {
                StatusCode::OK => response.body().content_length(),
                StatusCode::RANGE_NOT_SATISFIABLE => Some(0),
                _ => content_range(&response)
                    .and_then(|range| range.rsplit('/').next()?.parse().ok()),
            };
            size.ok_or_else(|| {
                io::Error::other("the hub did not give its size. Try another mirror.")
            })
        };
        let size = self.get(&self.locate(name), Some(0..1))?.map(size).transpose()?;
        self.sizes.borrow_mut().insert(name.into(), size);
        Ok(size)
    }

    fn open(&self, name: &str, range: Range<u64>) -> io::Result<Box<dyn Read + '_>> {
        if range.is_empty() {
            return Ok(Box::new(io::empty()));
        }
        let response =
            self.get(&self.locate(name), Some(range.clone()))?.ok_or(io::ErrorKind::NotFound)?;
        let skipped = match content_range(&response) {
            // The server ignored the range, and sends the whole file.
            _ if response.status() == StatusCode::OK => range.start,
            Some(sent) if sent.starts_with(&format!("bytes {}-", range.start)) => 0,
            _ => {
                return Err(io::Error::other(
                    "the hub sent another part of it. Try another mirror.",
                ));
            }
        };
        let mut body = Connection(response.into_body().into_reader());
        io::copy(&mut body.by_ref().take(skipped), &mut io::sink())?;
        Ok(Box::new(body.take(range.end - range.start)))
    }
}

fn content_range(response: &Response<Body>) -> Option<&str> {
    response.headers().get("content-range")?.to_str().ok()
}

/// Keeps a dropped connection from being taken for a truncated file.
struct Connection<R>(R);

impl<R: Read> Read for Connection<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let broke =
            |error| io::Error::other(format!("the download broke off ({error}). Try again."));
        self.0.read(buffer).map_err(broke)
    }
}
