//! Decides who may use the server.

use std::net::IpAddr;

use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};

use crate::refusal::{Refusal, Result};

#[derive(Clone, Debug, Default)]
pub struct Access {
    pub key: Option<String>,
    /// Names by which the server may be called, beside its own. `*` stands for all.
    pub hosts: Vec<String>,
    /// The origins of other web pages that may call it. `*` stands for all.
    pub origins: Vec<String>,
}

impl Access {
    /// A page can point a name of its own at this machine, and would then be of the server's
    /// origin. It cannot do that with an address.
    pub(crate) fn check_host(&self, headers: &HeaderMap, on_loopback: bool) -> Result<()> {
        let authority =
            text(headers, HOST.as_str()).and_then(|host| host.parse::<Authority>().ok());
        let host = authority.as_ref().map_or("", Authority::host);
        let is_own = match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address) => address.is_loopback() || !on_loopback,
            Err(_) => host.eq_ignore_ascii_case("localhost"),
        };
        if is_own || lists(&self.hosts, host) {
            return Ok(());
        }
        let message = format!(
            "this server is not known as `{host:.100}`. To allow that name, start it with --allow-host."
        );
        Err(Refusal::new(StatusCode::FORBIDDEN, message))
    }

    /// Tells whether the request is from a page of another origin, which is allowed.
    pub(crate) fn check_origin(&self, headers: &HeaderMap) -> Result<bool> {
        let Some(origin) = headers.get(ORIGIN).map(|it| it.to_str().unwrap_or("null")) else {
            return Ok(false);
        };
        if origin.strip_prefix("http://").is_some_and(|it| Some(it) == text(headers, HOST.as_str()))
        {
            return Ok(false);
        } else if lists(&self.origins, origin) {
            return Ok(true);
        }
        let message = format!(
            "a page from `{origin:.100}` may not use this server. To allow it, start the server with --allow-origin."
        );
        Err(Refusal::new(StatusCode::FORBIDDEN, message))
    }

    pub(crate) fn check_key(&self, headers: &HeaderMap) -> Result<()> {
        let Some(key) = &self.key else { return Ok(()) };
        let bearer = text(headers, AUTHORIZATION.as_str()).and_then(|it| it.split_once(' '));
        let bearer = bearer.filter(|it| it.0.eq_ignore_ascii_case("bearer")).map(|it| it.1.trim());
        // The time that it takes does not tell how much of a key was right.
        let is_key = |given: &str| {
            given.len() == key.len()
                && given.bytes().zip(key.bytes()).fold(0, |all, (a, b)| all | (a ^ b)) == 0
        };
        if bearer.into_iter().chain(text(headers, "x-api-key")).any(is_key) {
            return Ok(());
        }
        let message = "the API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`.";
        Err(Refusal::new(StatusCode::UNAUTHORIZED, message))
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn lists(allowed: &[String], name: &str) -> bool {
    allowed.iter().any(|it| it == "*" || it.trim_end_matches('/').eq_ignore_ascii_case(name))
}
