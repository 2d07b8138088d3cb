//! Accepting connections, closing idle ones, and shutting down.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
#[cfg(unix)]
use tokio::signal::unix::{SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows::{ctrl_c, ctrl_close};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutStream;

use crate::server::Server;
use crate::{Error, routes};

/// How long running requests may go on after a signal to stop.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);
/// How long their clients then have to receive the final error.
const SHUTDOWN_FLUSH: Duration = Duration::from_secs(1);
/// A new connection has this long to send its request before it can be taken for idle.
const NEW_CONNECTION_GRACE: Duration = Duration::from_millis(500);
/// A lack of room for connections is logged at most this often.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// Serves until a signal, or until a device fails for good.
pub(crate) async fn listen(
    listener: std::net::TcpListener,
    server: &'static Server,
) -> Result<(), Error> {
    listener.set_nonblocking(true)?;
    // Each connection has a receiver. A change closes it as soon as it has no request.
    let closing = watch::Sender::new(());
    let failure = tokio::select! {
        biased;
        signalled = signalled(), if server.policy.takes_signals => signalled.map(|()| None)?,
        failure = server.residents.fatal() => failure,
        () = accept(TcpListener::from_std(listener)?, server, &closing) => None,
    };
    closing.send_replace(());
    _ = timeout(SHUTDOWN_GRACE, closing.closed()).await;
    for resident in server.residents.all() {
        resident.worker.stop().await;
    }
    _ = timeout(SHUTDOWN_FLUSH, closing.closed()).await;
    failure.map_or(Ok(()), |error| Err(error.into()))
}

async fn signalled() -> io::Result<()> {
    #[cfg(windows)]
    let (mut terminate, mut interrupt) = (ctrl_close()?, ctrl_c()?);
    #[cfg(unix)]
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}

async fn accept(listener: TcpListener, server: &'static Server, closing: &watch::Sender<()>) {
    let (router, limit) = (routes::router(server), server.policy.connections);
    let (room, mut warned) = (Arc::new(Semaphore::new(limit)), None::<Instant>);
    loop {
        let lack = match room.clone().try_acquire_owned() {
            Err(_) => format!("all {limit} connections are in use"),
            Ok(permit) => match listener.accept().await {
                Err(error) if client_left(&error) => continue,
                Err(error) => format!("no connection can be accepted: {error}"),
                Ok((tcp, _)) => {
                    let served =
                        serve(tcp, router.clone(), server.policy.timeout, closing.subscribe());
                    tokio::spawn(async move { (served.await, permit) });
                    continue;
                }
            },
        };
        if warned.is_none_or(|then| then.elapsed() > WARNING_INTERVAL) {
            tracing::warn!("{lack}; the idle ones are closed");
            warned = Some(Instant::now());
        }
        closing.send_replace(());
        _ = timeout(NEW_CONNECTION_GRACE, room.acquire_many(room.available_permits() as u32 + 1))
            .await;
    }
}

/// Whether `accept` failed because a client hung up while it was queued. Windows reports a reset.
fn client_left(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::ConnectionAborted | io::ErrorKind::ConnectionReset)
}

async fn serve(
    tcp: TcpStream,
    router: Router,
    idle_timeout: Duration,
    mut closing: watch::Receiver<()>,
) {
    // Without this, a token could wait for the last one's acknowledgement.
    _ = tcp.set_nodelay(true);
    let mut stream = TimeoutStream::new(tcp);
    stream.set_write_timeout(Some(idle_timeout));
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(idle_timeout)
            .serve_connection(TokioIo::new(Box::pin(stream)), TowerToHyperService::new(router))
    );
    tokio::select! {
        _ = connection.as_mut() => return,
        _ = async { (sleep(NEW_CONNECTION_GRACE).await, closing.changed().await) } => {}
    }
    connection.as_mut().graceful_shutdown();
    _ = connection.await;
}
