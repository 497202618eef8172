use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";
/// For something that must happen. It is no measure of speed.
pub const PATIENCE: Duration = Duration::from_secs(120);

#[track_caller]
pub fn eventually(is_so: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < PATIENCE, "it never came to be");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[derive(Clone, Copy)]
pub struct Client(pub SocketAddr);

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: ureq::http::HeaderMap,
    pub body: String,
}

impl Answer {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("{self:?}"))
    }

    pub fn events(&self) -> Vec<Value> {
        assert_eq!(self.headers["content-type"], "text/event-stream", "{self:?}");
        let data = self.body.lines().filter_map(|line| line.strip_prefix("data: "));
        data.map(|it| serde_json::from_str(it).unwrap_or(it.into())).collect()
    }

    /// Expects an error whose message has these words.
    pub fn refuses(&self, status: u16, words: &[&str]) {
        let error = self.json()["error"].take();
        let message = error.get("message").unwrap_or(&error).to_string();
        assert!(
            self.status == status && words.iter().all(|it| message.contains(it)),
            "{words:?}: {self:?}"
        );
    }
}

/// A request that says "Hi" in the path's protocol, with more fields.
pub fn hello(path: &str, more: Value) -> Value {
    let mut body = match path {
        COMPLETIONS => json!({ "prompt": "Hi" }),
        RESPONSES => json!({ "input": "Hi" }),
        _ => json!({ "messages": [{ "role": "user", "content": "Hi" }] }),
    };
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

impl Client {
    pub fn send(self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Answer {
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = config.timeout_global(Some(PATIENCE)).build().new_agent();
        let request =
            ureq::http::Request::builder().method(method).uri(format!("http://{}{path}", self.0));
        let request =
            headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
        let (head, mut body) = agent.run(request.body(body).unwrap()).unwrap().into_parts();
        Answer {
            status: head.status.as_u16(),
            headers: head.headers,
            body: body.read_to_string().unwrap(),
        }
    }

    pub fn get(self, path: &str) -> Answer {
        self.send("GET", path, &[], b"")
    }

    pub fn post(self, path: &str, body: &Value) -> Answer {
        self.send("POST", path, &[], body.to_string().as_bytes())
    }

    /// The body of a request that must succeed.
    pub fn ask(self, path: &str, body: &Value) -> Value {
        let answer = self.post(path, body);
        assert_eq!(answer.status, 200, "{answer:?}");
        answer.json()
    }

    pub fn stream(self, path: &str, body: &Value) -> Vec<Value> {
        let mut body = body.clone();
        body["stream"] = true.into();
        self.post(path, &body).events()
    }

    /// Sends a request, and leaves its connection open.
    pub fn open(self, path: &str, body: &Value) -> Connection {
        let (mut stream, body) = (TcpStream::connect(self.0).unwrap(), body.to_string());
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let head = format!("POST {path} HTTP/1.1\r\nHost: {}\r\nConnection: close", self.0);
        write!(stream, "{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        Connection(BufReader::new(stream))
    }
}

pub struct Connection(BufReader<TcpStream>);

impl Connection {
    pub fn wait_for(&mut self, text: &str) {
        assert!((&mut self.0).lines().any(|line| line.unwrap().contains(text)), "no {text}");
    }

    pub fn rest(mut self) -> String {
        let mut rest = String::new();
        self.0.read_to_string(&mut rest).unwrap();
        rest
    }
}
