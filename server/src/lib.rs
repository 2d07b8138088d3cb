//! The HTTP API of `whip serve`: OpenAI's completions, responses and embeddings, Anthropic's messages, and
//! llama-server's own routes. Each decodes to one kind of request, and encodes one kind of stream.
//!
//! Each loaded model has a thread that does nothing else. Another handles HTTP and detokenizes, and a
//! few more render templates, tokenize and compile grammars.

#![forbid(unsafe_code)]

mod anthropic;
mod body;
mod connections;
mod content;
mod conversation;
mod embeddings;
mod error;
mod exchange;
mod guard;
#[doc(hidden)]
pub mod hosting;
mod ids;
mod images;
mod info;
mod intake;
mod job;
mod lines;
mod llama;
mod log;
mod metrics;
mod model;
mod openai;
mod output;
mod page;
mod parameters;
mod prompts;
mod raw;
mod residents;
mod responses;
mod routes;
mod server;
mod settings;
mod threads;
mod tokens;
mod worker;

use std::io;
use std::net::TcpListener;

use whipcrack_engine::Scheduler;

use self::hosting::{Catalog, Engine, Fault, Options, Policy};
pub use self::settings::Settings;
pub use self::worker::Client;

const BUILD: &str = concat!("whipcrack ", env!("CARGO_PKG_VERSION"));

/// Why the server stopped without being told to.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The system refused a socket, a thread or a signal handler.
    #[error("cannot serve: {0}")]
    System(#[from] io::Error),
    /// The device failed.
    #[error(transparent)]
    Engine(#[from] whipcrack_engine::Error),
}

/// Serves until SIGTERM or SIGINT, or until the device fails. It is meant to run until the process
/// exits, and leaks its settings.
pub fn serve(
    listener: TcpListener,
    scheduler: Scheduler<Client>,
    settings: Settings,
) -> Result<(), Error> {
    let Settings { parallel, queue, .. } = settings;
    let (api_keys, origins) = (settings.api_keys.clone(), settings.origins.clone());
    let policy = Policy { api_keys, origins, parallel, queue, ..Policy::default() };
    hosting::serve(listener, Empty, policy, Some((settings, Options::default(), scheduler.into())))
}

/// The catalog of a server that was handed its model.
struct Empty;

impl Catalog for Empty {
    fn names(&self) -> Vec<String> {
        Vec::new()
    }

    fn open(&self, _: &str) -> Result<(Settings, Options), Fault> {
        Err("this server has no other model".into())
    }

    fn load(&self, _: &Settings, _: &Options) -> Result<Engine, Fault> {
        Err("this server was given its model loaded".into())
    }
}
