//! What `whip serve` needs beyond [`serve`](crate::serve): several models, and more settings. This
//! has no stable API.

use std::net::TcpListener;
use std::time::Duration;

use tokio::sync::{Mutex, Semaphore};
use whipcrack_engine::diffusion::Pipeline;

pub use crate::log::TARGET as LOG_TARGET;
use crate::server::Server;
pub use crate::settings::{Options, ReasoningFormat};
pub use crate::worker::Engine;
use crate::{Error, Settings, connections, threads};

/// Why a model cannot be had.
pub type Fault = Box<dyn std::error::Error + Send + Sync>;

/// Where a server's models come from.
pub trait Catalog: Send + Sync + 'static {
    /// The names that a request may ask for.
    fn names(&self) -> Vec<String>;

    /// Reads all of a model but its weights. Of its settings, those that a [`Policy`] has are unused.
    fn open(&self, name: &str) -> Result<(Settings, Options), Fault>;

    /// Puts a model that was opened on the device.
    fn load(&self, settings: &Settings, options: &Options) -> Result<Engine, Fault>;
}

/// What holds for all of a server's models.
#[non_exhaustive]
pub struct Policy {
    /// See [`Settings::api_keys`].
    pub api_keys: Vec<String>,
    /// See [`Settings::origins`].
    pub origins: Vec<String>,
    /// See [`Settings::parallel`].
    pub parallel: usize,
    /// See [`Settings::queue`].
    pub queue: usize,
    /// The most models that are loaded at once.
    pub models: usize,
    /// A model is unloaded once it has been idle for this long.
    pub idle: Option<Duration>,
    /// The most connections that are open at once.
    pub connections: usize,
    /// How long a connection may be idle, or a client stall in sending or in reading.
    pub timeout: Duration,
    /// Whether `/slots` is served.
    pub slots: bool,
    /// Whether the chat page is.
    pub page: bool,
    /// Whether SIGTERM and SIGINT stop the server.
    pub takes_signals: bool,
    /// What makes images, if anything does.
    pub pipeline: Option<Mutex<Pipeline>>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            api_keys: Vec::new(),
            origins: Vec::new(),
            parallel: 4,
            queue: 256,
            models: 1,
            idle: None,
            connections: 4096,
            timeout: Duration::from_secs(120),
            slots: true,
            page: true,
            takes_signals: true,
            pipeline: None,
        }
    }
}

impl Policy {
    /// The most requests that may be running or waiting.
    pub(crate) fn capacity(&self) -> usize {
        self.parallel.saturating_add(self.queue).min(Semaphore::MAX_PERMITS)
    }
}

/// A model that is on the device already, and answers to every name.
pub type Sole = (Settings, Options, Engine);

/// Serves one model, or else those of the catalog. It is meant to run until the process exits, and
/// leaks its settings.
pub fn serve(
    listener: TcpListener,
    catalog: impl Catalog,
    policy: Policy,
    sole: Option<Sole>,
) -> Result<(), Error> {
    let name = sole.as_ref().map(|(settings, ..)| settings.name.clone());
    let server = Server::new(policy, Box::new(catalog), name, listener.local_addr()?);
    let server: &Server = Box::leak(Box::new(server));
    let runtime = threads::runtime()?;
    let served = runtime.block_on(async {
        if let Some((settings, options, engine)) = sole {
            let model = server.models.remember(server, settings, options);
            server.start(model, || Ok(engine)).await.map_err(std::io::Error::other)?;
        }
        connections::listen(listener, server).await
    });
    runtime.shutdown_background();
    served
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_capacity_fits_a_semaphore() {
        let policy = Policy { parallel: usize::MAX, ..Policy::default() };
        assert!(Semaphore::new(policy.capacity()).try_acquire().is_ok());
    }
}
