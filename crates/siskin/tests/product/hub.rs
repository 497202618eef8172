//! A hub on this machine, which serves one folder under any repository's name.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde_json::json;
use tiny_http::{Header, Request, Response, Server};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Copy, PartialEq)]
pub enum Manner {
    Proper,
    IgnoresRanges,
    /// Sends half of any large range.
    BreaksOff,
    Gated,
}

pub struct Hub {
    server: Arc<Server>,
    pub manner: Arc<Mutex<Manner>>,
    /// The URL and the length of every answer.
    pub served: Arc<Mutex<Vec<(String, usize)>>>,
}

impl Hub {
    pub fn serving(folder: &Path) -> Self {
        let hub = Self {
            server: Arc::new(Server::http("127.0.0.1:0").unwrap()),
            manner: Arc::new(Mutex::new(Manner::Proper)),
            served: Arc::default(),
        };
        let (server, manner, served) = (hub.server.clone(), hub.manner.clone(), hub.served.clone());
        let folder = PathBuf::from(folder);
        std::thread::spawn(move || {
            for request in server.incoming_requests() {
                let (status, header, body) = answer(&folder, *manner.lock().unwrap(), &request);
                served.lock().unwrap().push((request.url().into(), body.len()));
                let response = Response::from_data(body)
                    .with_status_code(status)
                    .with_chunked_threshold(usize::MAX);
                let _ = request.respond(response.with_header(header.parse::<Header>().unwrap()));
            }
        });
        hub
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.server.server_addr())
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.server.unblock();
    }
}

fn answer(folder: &Path, manner: Manner, request: &Request) -> (u16, String, Vec<u8>) {
    let plain = |status, body| (status, "Accept-Ranges: bytes".into(), body);
    let header = |name| {
        request.headers().iter().find(|header| header.field.equiv(name)).map(|it| it.value.as_str())
    };
    let (url, name) = (request.url(), request.url().rsplit('/').next().unwrap());
    if manner == Manner::Gated && header("Authorization") != Some("Bearer secret") {
        return plain(401, vec![]);
    } else if url.contains("/absent/") {
        return plain(404, vec![]);
    } else if url.starts_with("/api/") {
        let names = folder
            .read_dir()
            .unwrap()
            .map(|entry| json!({"rfilename": entry.unwrap().file_name().to_str()}));
        return plain(
            200,
            json!({"sha": COMMIT, "siblings": Vec::from_iter(names)}).to_string().into(),
        );
    } else if url.contains("/resolve/") {
        return (307, format!("Location: /files/{name}"), vec![]);
    }
    let Ok(bytes) = fs::read(folder.join(name)) else { return plain(404, vec![]) };
    let Some(range) = header("Range").filter(|_| manner != Manner::IgnoresRanges) else {
        return plain(200, bytes);
    };
    let (first, last) = range.trim_start_matches("bytes=").split_once('-').unwrap();
    let (first, last): (usize, usize) = (first.parse().unwrap(), last.parse().unwrap());
    let end = if manner == Manner::BreaksOff && last - first > 100_000 {
        (first + last) / 2
    } else {
        last + 1
    };
    (206, format!("Content-Range: bytes {first}-{last}/{}", bytes.len()), bytes[first..end].into())
}
