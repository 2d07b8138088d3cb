//! The HTTP API of `whip serve`: OpenAI's completions, and llama-server's additions to them.
//!
//! One thread runs the model and does nothing else. Another speaks HTTP and turns tokens into
//! text, and a few more render templates, tokenize and compile grammars.

#![forbid(unsafe_code)]

mod app;
mod error;
mod guard;
mod info;
mod openai;
mod page;
mod tokens;
mod worker;

use std::net::{SocketAddr, TcpListener};
use std::time::Duration;
use std::{io, thread};

use axum::serve::ListenerExt;
#[cfg(unix)]
use tokio::signal::unix::{SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows::{ctrl_c, ctrl_close};
use tokio::sync::oneshot;
use tokio::time::timeout;
use whipcrack_engine::{ChatTemplate, Sampling, Scheduler, Tokenizer};

use self::app::App;
pub use self::worker::Client;

/// How long running requests may go on after a signal to stop.
const GRACE: Duration = Duration::from_secs(5);
/// How long their clients then have to take the news.
const FAREWELL: Duration = Duration::from_secs(1);
/// The most requests whose text is prepared at once.
const PREPARERS: usize = 4;

/// What is served, and to whom.
pub struct Settings {
    /// What clients know the model as.
    pub name: String,
    /// The model's.
    pub tokenizer: Tokenizer,
    /// The model's. Without one there is no chat.
    pub template: Option<ChatTemplate>,
    /// The model's number of tokens.
    pub vocabulary: usize,
    /// For what a request leaves open, its seed aside.
    pub sampling: Sampling,
    /// The seed of a request that has none; by default a new one for each.
    pub seed: Option<u32>,
    /// The most tokens for a request that sets no limit.
    pub max_tokens: Option<usize>,
    /// How many requests the scheduler runs at once.
    pub parallel: usize,
    /// How many more may wait.
    pub queue: usize,
    /// The keys of which a request must show one, if there are any.
    pub api_keys: Vec<String>,
    /// The origins whose pages may call the API; `*` stands for all.
    pub origins: Vec<String>,
}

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

/// Serves until SIGTERM or SIGINT, with the model running on the calling thread. It is meant to be
/// the rest of a process's life, and never frees its settings.
pub fn serve(
    listener: TcpListener,
    scheduler: Scheduler<Client>,
    settings: Settings,
) -> Result<(), Error> {
    let (worker, handle) = worker::new(scheduler);
    let address: SocketAddr = listener.local_addr()?;
    let app: &App = Box::leak(Box::new(App::new(settings, handle, address)));
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().max_blocking_threads(PREPARERS).build()?;
    let http = thread::Builder::new().name("http".into()).spawn(move || {
        let served = runtime.block_on(listen(listener, app));
        app.worker.stop();
        runtime.shutdown_background();
        served
    })?;
    let worked = worker.run();
    http.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    Ok(worked?)
}

async fn listen(listener: TcpListener, app: &'static App) -> io::Result<()> {
    #[cfg(windows)]
    let (mut terminate, mut interrupt) = (ctrl_close()?, ctrl_c()?);
    #[cfg(unix)]
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    listener.set_nonblocking(true)?;
    // Without this, a token could wait for the last one's acknowledgement.
    let listener =
        tokio::net::TcpListener::from_std(listener)?.tap_io(|tcp| _ = tcp.set_nodelay(true));
    let (open, closed) = oneshot::channel::<()>();
    let serving =
        axum::serve(listener, app.router()).with_graceful_shutdown(async { _ = closed.await });
    let mut serving = tokio::spawn(serving.into_future());

    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        () = app.worker.stopped() => {}
    }
    drop(open);
    if timeout(GRACE, &mut serving).await.is_err() {
        app.worker.stop();
        _ = timeout(FAREWELL, serving).await;
    }
    Ok(())
}
