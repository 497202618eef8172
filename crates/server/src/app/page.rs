//! The page's files, which are in the binary. They hold no secret, and so need no key.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// The page may run its own scripts and call its own server, and nothing else. No string can
/// become HTML, even by a mistake of its own.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; \
    font-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

/// Tells the page how to make its key from the secret.
pub const CHALLENGE: &str = "/web/challenge";

macro_rules! files {
    ($($name:literal)*) => {
        [("/", include_bytes!("../../web/index.html")),
         $((concat!("/web/", $name), include_bytes!(concat!("../../web/", $name))),)*]
    };
}

const FILES: &[(&str, &[u8])] = &files!(
    "icon.svg"
    "css/base.css" "css/chat.css" "css/engine.css" "css/layout.css" "css/markdown.css"
    "css/models.css"
    "js/answer.js" "js/api.js" "js/attachments.js" "js/budget.js" "js/card.js" "js/chat.js"
    "js/chat-settings.js" "js/code.js" "js/composer.js" "js/conversations.js" "js/dialect.js"
    "js/dom.js" "js/drafts.js" "js/empty.js" "js/engine.js" "js/export.js" "js/format.js"
    "js/keys.js" "js/live.js" "js/main.js" "js/map.js" "js/markdown.js" "js/math.js"
    "js/models.js" "js/pictures.js" "js/planner.js" "js/question.js" "js/reply.js" "js/shell.js" "js/sidebar.js"
    "js/sight.js" "js/turns.js"
    "vendor/LICENSES.txt" "vendor/lowlight.js" "vendor/markdown-it.js" "vendor/temml.css"
    "vendor/temml.js" "vendor/Temml.woff2"
);

pub fn is_page(path: &str) -> bool {
    path == CHALLENGE || FILES.iter().any(|file| file.0 == path)
}

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.iter().fold(Router::new(), |router, &(path, bytes)| {
        let kind = match path.rsplit('.').next() {
            Some("css") => "text/css; charset=utf-8",
            Some("js") => "text/javascript; charset=utf-8",
            Some("svg") => "image/svg+xml",
            Some("txt") => "text/plain; charset=utf-8",
            Some("woff2") => "font/woff2",
            _ => "text/html; charset=utf-8",
        };
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::CACHE_CONTROL, "no-cache"),
            (header::REFERRER_POLICY, "same-origin"),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::X_DNS_PREFETCH_CONTROL, "off"),
        ];
        router.route(path, get(async move || (headers, bytes)))
    })
}
