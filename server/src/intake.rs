//! Reading requests' bodies, within a bound on memory that no client can hold for long.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::time::{Instant, interval_at};

use crate::body;
use crate::error::ApiError;
use crate::server::Permit;

const MAX_BODY_BYTES: usize = 16 << 20;
/// A body of more than this takes its whole length out of [`UPLOAD_BYTES`], or waits for it.
const SMALL_BODY_BYTES: usize = 64 << 10;
const UPLOAD_BYTES: usize = 128 << 20;
/// While others wait for that room, an upload must deliver [`SMALL_BODY_BYTES`] in each such interval.
const PACE: Duration = Duration::from_secs(1);

pub(crate) struct Intake {
    room: Semaphore,
    /// The uploads that wait for room.
    waiting: AtomicUsize,
    timeout: Duration,
}

/// A request's body, with its share of the memory for those.
pub(crate) struct Upload<T> {
    pub body: T,
    _room: Option<Permit>,
}

impl Upload<Vec<u8>> {
    pub fn parse(self) -> Result<Upload<Value>, ApiError> {
        Ok(Upload { body: body::parse(&self.body)?, _room: self._room })
    }
}

impl Upload<Value> {
    /// The memory is given back afterwards.
    pub fn read<T>(self, read: impl FnOnce(&Value) -> T) -> T {
        read(&self.body)
    }
}

impl Intake {
    pub fn new(timeout: Duration) -> Self {
        Self { room: Semaphore::new(UPLOAD_BYTES), waiting: AtomicUsize::new(0), timeout }
    }

    pub async fn read(&'static self, body: Body) -> Result<Upload<Vec<u8>>, ApiError> {
        let too_large = || {
            let message = format!("a body may have at most {} MiB", MAX_BODY_BYTES >> 20);
            ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
        };
        let stalled = || ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body stopped coming");
        let length = body.size_hint().exact().unwrap_or(MAX_BODY_BYTES as u64);
        if length > MAX_BODY_BYTES as u64 {
            return Err(too_large());
        }
        let (mut chunks, mut bytes, mut room) = (pin!(body.into_data_stream()), Vec::new(), None);
        let (mut last_chunk, mut len_at_tick) = (Instant::now(), 0);
        let mut clock = interval_at(last_chunk + PACE, PACE);
        loop {
            let chunk = tokio::select! {
                biased;
                chunk = chunks.next() => chunk,
                _ = clock.tick() => {
                    let is_slow = bytes.len() - std::mem::replace(&mut len_at_tick, bytes.len()) < SMALL_BODY_BYTES;
                    let is_in_the_way = room.is_some() && self.waiting.load(Ordering::Relaxed) > 0;
                    if is_slow && is_in_the_way || last_chunk.elapsed() > self.timeout {
                        return Err(stalled());
                    }
                    continue;
                }
            };
            let Some(chunk) = chunk else { return Ok(Upload { body: bytes, _room: room }) };
            let chunk = chunk.map_err(|_| stalled())?;
            if bytes.len() + chunk.len() > MAX_BODY_BYTES {
                return Err(too_large());
            }
            if room.is_none() && bytes.len() + chunk.len() > SMALL_BODY_BYTES {
                room = self.wait_for_room(length as u32).await;
                bytes.reserve_exact(length as usize - bytes.len());
                clock.reset();
            }
            bytes.extend_from_slice(&chunk);
            last_chunk = Instant::now();
        }
    }

    async fn wait_for_room(&'static self, bytes: u32) -> Option<Permit> {
        struct Waiting(&'static AtomicUsize);
        impl Drop for Waiting {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Ordering::Relaxed);
            }
        }
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let _waiting = Waiting(&self.waiting);
        self.room.acquire_many(bytes).await.ok()
    }
}
