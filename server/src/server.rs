//! What all routes and all models share.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use axum::body::Body;
use axum::http::StatusCode;
use serde_json::Value;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::error::ApiError;
use crate::hosting::{Catalog, Policy};
use crate::intake::{Intake, Upload};
use crate::metrics::Metrics;
use crate::model::Models;
use crate::residents::Residents;
use crate::threads::Threads;
use crate::{ids, responses};

/// Some warnings quote a request, so there is no end to their kinds.
const MAX_WARNINGS: usize = 256;
const MAX_WARNING_BYTES: usize = 256;

pub(crate) struct Server {
    pub policy: Policy,
    pub models: Models,
    pub residents: Residents,
    pub intake: Intake,
    pub threads: Threads,
    pub metrics: Metrics,
    pub responses: responses::Store,
    /// Whether only this machine can connect.
    pub is_local: bool,
    pub started: u64,
    /// A permit for each request that may be running or waiting.
    permits: Semaphore,
    warnings: Mutex<HashSet<String>>,
}

pub(crate) type State = axum::extract::State<&'static Server>;

/// Held while a request is running or waiting.
pub(crate) type Permit = SemaphorePermit<'static>;

impl Server {
    pub fn new(
        policy: Policy,
        catalog: Box<dyn Catalog>,
        sole: Option<String>,
        address: SocketAddr,
    ) -> Self {
        Self {
            permits: Semaphore::new(policy.capacity()),
            intake: Intake::new(policy.timeout),
            threads: Threads::new(),
            policy,
            models: Models::new(catalog, sole),
            residents: Residents::default(),
            metrics: Metrics::default(),
            responses: responses::Store::default(),
            is_local: address.ip().is_loopback(),
            started: ids::now(),
            warnings: Mutex::default(),
        }
    }

    /// Logs something that a client would repeat with every request.
    pub fn warn_once(&self, warning: String) {
        let warning = &warning[..warning.floor_char_boundary(MAX_WARNING_BYTES)];
        let mut warnings = locked(&self.warnings);
        if warnings.len() < MAX_WARNINGS && warnings.insert(warning.into()) {
            tracing::warn!("{warning}");
        }
    }

    /// Reads a request's body, takes a place in the queue for it, and parses it.
    pub async fn receive(&'static self, body: Body) -> Result<(Upload<Value>, Permit), ApiError> {
        let upload = self.intake.read(body).await?;
        let permit = self.enqueue()?;
        Ok((self.threads.run(|| upload.parse()).await?, permit))
    }

    /// A place for a request, if the queue has room.
    pub fn enqueue(&'static self) -> Result<Permit, ApiError> {
        self.permits.try_acquire().map_err(|_| {
            let message = format!("the queue of {} requests is full; try again", self.policy.queue);
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message)
        })
    }
}

/// A panic fails one request, and what it had locked stays in use.
pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
