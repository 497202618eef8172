//! Decides who may use the server.

use std::net::IpAddr;

use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};

use crate::app::Secret;
use crate::refusal::{Refusal, Result};

const RELAY_HEADERS: [&str; 4] = ["forwarded", "via", "x-forwarded-for", "x-real-ip"];

#[derive(Clone, Debug, Default)]
pub struct Access {
    pub key: Option<String>,
    /// Opens the app's routes, as the key does.
    pub secret: Option<Secret>,
    /// Names by which the server may be called, beside its own. `*` stands for all.
    pub hosts: Vec<String>,
    /// The origins of other web pages that may call it. `*` stands for all.
    pub origins: Vec<String>,
}

impl Access {
    /// A page can point a name of its own at this machine, and would then be of the server's
    /// origin. It cannot do that with an address.
    pub(crate) fn check_host(&self, headers: &HeaderMap, on_loopback: bool) -> Result<()> {
        let host = host(headers);
        if is_own(&host, on_loopback) || lists(&self.hosts, &host) {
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
        // Behind a proxy, its own page comes by TLS.
        let authority = origin.strip_prefix("http://").or(origin.strip_prefix("https://"));
        if authority.is_some_and(|it| Some(it) == text(headers, HOST.as_str())) {
            return Ok(false);
        } else if lists(&self.origins, origin) {
            return Ok(true);
        }
        let message = format!(
            "a page from `{origin:.100}` may not use this server. To allow it, start the server with --allow-origin."
        );
        Err(Refusal::new(StatusCode::FORBIDDEN, message))
    }

    /// Managing models and reading conversations takes the key or the secret. Without a key, it is
    /// not for the other pages and names that may ask for answers, nor for a proxy's clients.
    pub(crate) fn check_owner(&self, headers: &HeaderMap, from_other_page: bool) -> Result<()> {
        let has_secret = self.secret.iter().flat_map(Secret::keys).any(|key| brings(headers, &key));
        if self.key.is_some() {
            return if has_secret { Ok(()) } else { self.check_key(headers) };
        }
        let is_relayed = RELAY_HEADERS.iter().any(|&name| headers.contains_key(name));
        if !is_own(&host(headers), true) || from_other_page || is_relayed {
            let message = "the app answers only its own page at localhost. To use it from elsewhere, start the server with --api-key.";
            return Err(Refusal::new(StatusCode::FORBIDDEN, message));
        } else if has_secret {
            return Ok(());
        }
        let message = "the app and the installing of models are for the user who started this server. Run `siskin app` as that user to be let in. A program sends the text of SISKIN_HOME/app-secret as its API key.";
        Err(Refusal {
            code: Some("missing_secret"),
            ..Refusal::new(StatusCode::UNAUTHORIZED, message)
        })
    }

    pub(crate) fn check_key(&self, headers: &HeaderMap) -> Result<()> {
        if self.key.as_ref().is_none_or(|key| brings(headers, key)) {
            return Ok(());
        }
        let message = "the API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`.";
        Err(Refusal::new(StatusCode::UNAUTHORIZED, message))
    }
}

fn brings(headers: &HeaderMap, key: &str) -> bool {
    let bearer = text(headers, AUTHORIZATION.as_str()).and_then(|it| it.split_once(' '));
    let bearer = bearer.filter(|it| it.0.eq_ignore_ascii_case("bearer")).map(|it| it.1.trim());
    // The time that it takes does not tell how much of a key was right.
    let is_key = |given: &str| {
        given.len() == key.len()
            && given.bytes().zip(key.bytes()).fold(0, |all, (a, b)| all | (a ^ b)) == 0
    };
    bearer.into_iter().chain(text(headers, "x-api-key")).any(is_key)
}

fn host(headers: &HeaderMap) -> String {
    let authority = text(headers, HOST.as_str()).and_then(|host| host.parse::<Authority>().ok());
    authority.as_ref().map_or("", Authority::host).into()
}

fn is_own(host: &str, on_loopback: bool) -> bool {
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => address.is_loopback() || !on_loopback,
        Err(_) => host.eq_ignore_ascii_case("localhost"),
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn lists(allowed: &[String], name: &str) -> bool {
    allowed.iter().any(|it| it == "*" || it.trim_end_matches('/').eq_ignore_ascii_case(name))
}
