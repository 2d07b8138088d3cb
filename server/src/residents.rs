//! The models that are on the device: loading the one that a request names, and making room for it.
//!
//! A request holds a [`Lease`] for as long as the model works on it, and a model is unloaded only
//! once it has none. Loads take turns in order of arrival.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use tokio::sync::{Notify, oneshot, watch};
use whipcrack_engine::Error;

use crate::error::ApiError;
use crate::hosting::Fault;
use crate::model::Model;
use crate::server::{Server, locked};
use crate::worker::{Engine, Worker};

#[derive(Default)]
pub(crate) struct Residents {
    all: Mutex<Vec<Arc<Resident>>>,
    /// Held while one is being loaded or unloaded.
    swap_lock: tokio::sync::Mutex<()>,
    /// A device's failure, after which the model could not be loaded again.
    fatal: (Mutex<Option<Error>>, Notify),
}

pub(crate) struct Resident {
    pub model: &'static Model,
    pub worker: Worker,
    /// Each lease has a receiver.
    leases: watch::Sender<()>,
    used: Mutex<Instant>,
    is_leaving: AtomicBool,
}

/// Keeps a model on the device.
#[derive(Clone)]
pub(crate) struct Lease {
    pub resident: Arc<Resident>,
    _receiver: watch::Receiver<()>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        *locked(&self.resident.used) = Instant::now();
    }
}

impl Resident {
    fn lease(self: &Arc<Self>) -> Lease {
        Lease { resident: self.clone(), _receiver: self.leases.subscribe() }
    }

    fn is_open(&self) -> bool {
        !(self.is_leaving.load(Ordering::Relaxed) || self.worker.has_stopped())
    }

    fn idle_time(&self) -> Duration {
        if self.leases.is_closed() { locked(&self.used).elapsed() } else { Duration::ZERO }
    }
}

impl Residents {
    pub fn all(&self) -> Vec<Arc<Resident>> {
        locked(&self.all).clone()
    }

    /// The one of this name, or with no name the one that was used last.
    pub fn find(&self, name: Option<&str>) -> Option<Arc<Resident>> {
        let is_it = |it: &Arc<Resident>| name.is_none_or(|name| it.model.settings.name == name);
        let open = self.all().into_iter().filter(|it| it.is_open() && is_it(it));
        open.min_by_key(|it| it.idle_time())
    }

    /// Waits until a device has failed for good.
    pub async fn fatal(&self) -> Option<Error> {
        self.fatal.1.notified().await;
        locked(&self.fatal.0).take()
    }
}

impl Server {
    /// The name that a request stands for: the sole model's if there is one, and else its own.
    pub fn resolve_name<'a>(&'a self, name: Option<&'a str>) -> Option<&'a str> {
        self.models.sole.as_deref().or(name.filter(|name| !name.is_empty()))
    }

    /// The model that a request names, without loading it.
    pub async fn model(&'static self, name: Option<&str>) -> Result<&'static Model, ApiError> {
        let name = self.resolve_name(name).map(String::from);
        match self.residents.find(name.as_deref()) {
            Some(resident) => Ok(resident.model),
            None => self.threads.run(move || self.models.open(self, name.as_deref())).await,
        }
    }

    /// The same on the device, once there is room for it.
    pub async fn lease(&'static self, name: Option<&str>) -> Result<Lease, ApiError> {
        let loaded = || self.residents.find(self.resolve_name(name)).map(|it| it.lease());
        if let Some(lease) = loaded() {
            return Ok(lease);
        }
        // It is opened first, so that nothing is evicted for one that is unlisted or unreadable.
        let model = self.model(name).await?;
        let guard = self.residents.swap_lock.lock().await;
        if let Some(lease) = loaded() {
            return Ok(lease);
        }
        // A task of its own goes on if the client leaves.
        let loading = tokio::spawn(async move {
            let _guard = guard;
            self.load(model).await
        });
        loading.await.unwrap_or_else(|panic| Err(panic.into())).map_err(|fault| {
            let message = format!("{} cannot be loaded: {fault}", model.settings.name);
            ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, message)
        })
    }

    async fn load(&'static self, model: &'static Model) -> Result<Lease, Fault> {
        let mut others = self.residents.all();
        others.sort_by_cached_key(|it| (!it.is_open(), it.idle_time()));
        while others.len() >= self.policy.models || others.last().is_some_and(|it| !it.is_open()) {
            let Some(oldest) = others.pop() else { break };
            self.unload(&oldest).await;
        }
        tracing::info!(target: crate::log::TARGET, "loading {}", model.settings.name);
        self.start(model, || self.models.catalog.load(&model.settings, &model.options)).await
    }

    /// Gives a model a thread, which loads it and then runs it.
    pub async fn start(
        &'static self,
        model: &'static Model,
        load: impl FnOnce() -> Result<Engine, Fault> + Send + 'static,
    ) -> Result<Lease, Fault> {
        let (worker, failure) = Worker::spawn(load).await?;
        *locked(&model.placement) = Some((worker.device.clone(), worker.context));
        let resident = Arc::new(Resident {
            model,
            worker,
            leases: watch::Sender::new(()),
            used: Instant::now().into(),
            is_leaving: false.into(),
        });
        locked(&self.residents.all).push(resident.clone());
        self.recover(resident.clone(), failure);
        if let Some(limit) = self.policy.idle {
            tokio::spawn(self.unload_when_idle(resident.clone(), limit));
        }
        Ok(resident.lease())
    }

    /// Loads a model again if its device fails. If that fails too, the server ends.
    fn recover(&'static self, resident: Arc<Resident>, failure: oneshot::Receiver<Error>) {
        tokio::spawn(async move {
            let Ok(error) = failure.await else { return };
            let _guard = self.residents.swap_lock.lock().await;
            // A request may have come first, and loaded this model or another.
            if resident.is_leaving.load(Ordering::Relaxed) && self.residents.find(None).is_some() {
                return;
            }
            let Ok(model) = self.model(Some(&resident.model.settings.name)).await else { return };
            if let Err(fault) = self.load(model).await {
                tracing::error!("the model cannot be loaded again: {fault}");
                *locked(&self.residents.fatal.0) = Some(error);
                self.residents.fatal.1.notify_one();
            }
        });
    }

    async fn unload_when_idle(&self, resident: Arc<Resident>, limit: Duration) {
        loop {
            tokio::time::sleep(limit.saturating_sub(resident.idle_time())).await;
            let _guard = self.residents.swap_lock.lock().await;
            if resident.idle_time() >= limit {
                return self.unload(&resident).await;
            }
        }
    }

    /// Lets a model's requests end, and frees its memory.
    async fn unload(&self, resident: &Arc<Resident>) {
        resident.is_leaving.store(true, Ordering::Relaxed);
        resident.leases.closed().await;
        resident.worker.stop().await;
        let mut all = locked(&self.residents.all);
        if all.extract_if(.., |other| Arc::ptr_eq(other, resident)).count() > 0 {
            self.metrics.retire(resident.worker.snapshot().statistics);
            tracing::info!(target: crate::log::TARGET, "unloaded {}", resident.model.settings.name);
        }
    }
}
