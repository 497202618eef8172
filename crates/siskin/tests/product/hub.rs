//! A hub on this machine, which serves one folder under any repository's name.
//!
//! Like the real one, it answers for a file with its commit, its SHA-256 and a signed link to
//! another host. It speaks HTTP itself, so that it can drop or stall a connection.

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use percent_encoding::percent_decode_str;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::support::Siskin;

pub const TOKEN: &str = "secret";
/// A request for more than this is taken to be one for weights, and meets the next fault.
const LARGE: usize = 50_000;

#[derive(Clone, Copy)]
pub enum Fault {
    /// Closes the connection after this many bytes.
    Drops(usize),
    /// Falls silent after this many bytes, until the client leaves.
    Stalls(usize),
    /// With this status and header.
    Refuses(u16, &'static str),
    /// All links that were signed so far.
    Expires,
    /// Flips a bit of the last byte.
    Corrupts,
}

#[derive(Default)]
pub struct State {
    /// The last is `main`. One whose folder is gone is no longer in the history.
    pub commits: Vec<PathBuf>,
    pub faults: VecDeque<Fault>,
    /// The hub's next answers, to any request: a status, or 0 to hang up.
    pub refusals: VecDeque<u16>,
    pub gated: bool,
    pub ignores_ranges: bool,
    /// Listed, and served as the folder's `model.gguf`.
    pub aliases: Vec<String>,
    /// The weights are said to be this much longer than they are.
    pub padding: u64,
    pub served: Vec<Served>,
    signature: u32,
}

#[derive(Debug)]
pub struct Served {
    pub url: String,
    pub by_hub: bool,
    pub has_token: bool,
    pub bytes: usize,
}

pub struct Hub {
    state: Arc<Mutex<State>>,
    pub endpoint: String,
}

pub fn commit(index: usize) -> String {
    format!("{index:040}")
}

/// A command that pulls from a hub of its own.
pub fn with_hub(folder: &Path) -> (Siskin, Hub) {
    let hub = Hub::serving(folder);
    (hub.client(), hub)
}

impl Hub {
    fn serving(folder: &Path) -> Self {
        let state =
            Arc::new(Mutex::new(State { commits: vec![folder.into()], ..State::default() }));
        let files = listen(&state, None);
        Self { endpoint: listen(&state, Some(files)), state }
    }

    pub fn client(&self) -> Siskin {
        Siskin { endpoint: self.endpoint.clone(), ..Siskin::new() }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The bytes of files sent since the last call.
    pub fn take_fetched(&self) -> usize {
        self.state().served.drain(..).filter(|it| !it.by_hub).map(|it| it.bytes).sum()
    }
}

struct Request {
    is_head: bool,
    url: String,
    headers: HashMap<String, String>,
}

#[derive(Default)]
struct Answer {
    status: u16,
    headers: Vec<String>,
    body: Vec<u8>,
    fault: Option<Fault>,
}

fn answer(status: u16, header: impl Into<String>) -> Answer {
    Answer { status, headers: vec![header.into()], ..Answer::default() }
}

/// Starts the hub, which links to `files`, or else the host of the files. Returns its address.
fn listen(state: &Arc<Mutex<State>>, files: Option<String>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, state) = (format!("http://{}", listener.local_addr().unwrap()), state.clone());
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let (state, files) = (state.clone(), files.clone());
            std::thread::spawn(move || serve(&stream, &state, files.as_deref()));
        }
    });
    address
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>, files: Option<&str>) -> io::Result<()> {
    let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
    let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)?;
    let header = |line: String| line.split_once(": ").map(|(a, b)| (a.to_lowercase(), b.into()));
    let request = Request {
        is_head: first.starts_with("HEAD"),
        url: first.split(' ').nth(1).unwrap().into(),
        headers: lines.by_ref().map_while(header).collect(),
    };

    let mut state = state.lock().unwrap();
    let Answer { status, headers, body, fault } = match files {
        Some(files) => match state.refusals.pop_front() {
            Some(0) => return Ok(()),
            Some(status) => answer(status, r#"RateLimit: "api";r=0;t=0"#),
            None => state.answer_as_hub(&request, files),
        },
        None => state.send_file(&request),
    };
    let bytes = match fault {
        _ if request.is_head => 0,
        Some(Fault::Drops(bytes) | Fault::Stalls(bytes)) => bytes,
        _ => body.len(),
    };
    let has_token = request.headers.contains_key("authorization");
    state.served.push(Served { url: request.url, by_hub: files.is_some(), has_token, bytes });
    drop(state);

    let headers = String::from_iter(headers.iter().map(|header| format!("{header}\r\n")));
    let ending = format!("Content-Length: {}\r\nConnection: close\r\n\r\n", body.len());
    stream.write_all(format!("HTTP/1.1 {status} -\r\n{headers}{ending}").as_bytes())?;
    stream.write_all(&body[..bytes])?;
    if let Some(Fault::Stalls(_)) = fault {
        lines.for_each(drop);
    }
    Ok(())
}

impl State {
    fn answer_as_hub(&self, request: &Request, files: &str) -> Answer {
        let url = request.url.as_str();
        let refusal = |status, code| answer(status, format!("X-Error-Code: {code}"));
        if url.contains("/absent/") {
            return refusal(401, "RepoNotFound");
        } else if url.contains("/renamed/") {
            return answer(307, format!("Location: {}", url.replace("/renamed/", "/model/")));
        }
        let (_, rest) = url.split_once("/revision/").or(url.split_once("/resolve/")).unwrap();
        let (revision, name) = rest.split_once('/').unwrap_or((rest, ""));
        let index = revision.parse().unwrap_or(self.commits.len() - 1);
        if !self.commits[index].exists() {
            return refusal(404, "RevisionNotFound");
        } else if url.starts_with("/api/") {
            return Answer { status: 200, body: self.listing(index), ..Answer::default() };
        }
        match request.headers.get("authorization") {
            None if self.gated => return refusal(401, "GatedRepo"),
            Some(token) if *token != format!("Bearer {TOKEN}") => return refusal(403, "GatedRepo"),
            _ => {}
        }
        let Some(bytes) = self.file(index, name) else { return refusal(404, "EntryNotFound") };
        let headers = vec![
            format!("Location: {files}/{}/{index}/{name}", self.signature),
            format!("X-Repo-Commit: {}", commit(index)),
            format!("X-Linked-Etag: \"{}\"", hex::encode(Sha256::digest(bytes))),
        ];
        Answer { status: 302, headers, ..Answer::default() }
    }

    fn listing(&self, index: usize) -> Vec<u8> {
        let entries = self.commits[index].read_dir().unwrap();
        let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let siblings = names.chain(self.aliases.clone()).map(|name| json!({"rfilename": name}));
        json!({"sha": commit(index), "siblings": Vec::from_iter(siblings)}).to_string().into()
    }

    fn file(&self, index: usize, name: &str) -> Option<Vec<u8>> {
        let name = percent_decode_str(name).decode_utf8_lossy().into_owned();
        let name = if self.aliases.contains(&name) { "model.gguf" } else { &name };
        fs::read(self.commits[index].join(name)).ok()
    }

    fn send_file(&mut self, request: &Request) -> Answer {
        let [_, signature, index, name] = request.url.splitn(4, '/').collect::<Vec<_>>()[..] else {
            panic!("the hub made no link {}", request.url)
        };
        let bytes = self.file(index.parse().unwrap(), name).unwrap();
        let (first, last) = request.headers["range"]["bytes=".len()..].split_once('-').unwrap();
        let (first, last): (usize, usize) = (first.parse().unwrap(), last.parse().unwrap());
        let fault = self.faults.pop_front_if(|_| last - first > LARGE);
        self.signature += u32::from(matches!(fault, Some(Fault::Expires)));
        if signature != self.signature.to_string() {
            return answer(403, "Server: expired");
        } else if let Some(Fault::Refuses(status, header)) = fault {
            return answer(status, header);
        } else if self.ignores_ranges {
            return Answer { status: 200, body: bytes, fault, ..Answer::default() };
        }
        let mut body = bytes[first..=last].to_vec();
        body[last - first] ^= u8::from(matches!(fault, Some(Fault::Corrupts)));
        let size =
            bytes.len() as u64 + if name.ends_with(".safetensors") { self.padding } else { 0 };
        Answer { body, fault, ..answer(206, format!("Content-Range: bytes {first}-{last}/{size}")) }
    }
}
