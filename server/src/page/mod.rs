//! The chat page, which is built into the program.

mod markdown;

use axum::Router;
use axum::http::header;
use axum::routing::get;

pub(crate) use self::markdown::markdown;
use crate::server::Server;

/// The page can load and call nothing but this server, and can turn no string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

const SCRIPT: &str = "text/javascript; charset=utf-8";

const FILES: [(&str, &str, &str); 11] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/chat.css", "text/css; charset=utf-8", include_str!("chat.css")),
    ("/api.js", SCRIPT, include_str!("api.js")),
    ("/chat.js", SCRIPT, include_str!("chat.js")),
    ("/dom.js", SCRIPT, include_str!("dom.js")),
    ("/images.js", SCRIPT, include_str!("images.js")),
    ("/list.js", SCRIPT, include_str!("list.js")),
    ("/markdown.js", SCRIPT, include_str!("markdown.js")),
    ("/settings.js", SCRIPT, include_str!("settings.js")),
    ("/store.js", SCRIPT, include_str!("store.js")),
    ("/turns.js", SCRIPT, include_str!("turns.js")),
];

pub(crate) fn router() -> Router<&'static Server> {
    FILES.into_iter().fold(Router::new(), |router, (path, kind, text)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(async move || (headers, text)))
    })
}
