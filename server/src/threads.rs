//! The threads for slow work, which would otherwise delay every stream.
//!
//! An allocator keeps each thread's peak for that thread, so work stays on a small pool. A spare
//! thread starts only while the pool is held by work for clients that have left.

use std::time::Duration;
use std::{io, thread};

use axum::http::StatusCode;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Semaphore, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::error::ApiError;

/// Requests that are parsed, rendered, tokenized and compiled at once.
const POOLED: usize = 4;
const SPARE: usize = 12;
/// Most work ends well within this, so waiting for it is cheaper than a spare thread.
const GRACE: Duration = Duration::from_millis(50);

/// Its blocking threads are the pool, and one more for the diffusion pipeline. Without a limit,
/// Tokio starts another whenever one that has finished is not yet idle.
pub(crate) fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread().max_blocking_threads(POOLED + 1).enable_all().build()
}

pub(crate) struct Threads {
    /// A permit for each piece of work whose client still waits.
    turns: Semaphore,
    pooled: Semaphore,
    spare: Semaphore,
}

impl Threads {
    pub const fn new() -> Self {
        Self {
            turns: Semaphore::const_new(POOLED),
            pooled: Semaphore::const_new(POOLED),
            spare: Semaphore::const_new(SPARE),
        }
    }

    /// If the client leaves, work that waits never starts, and work that has started gives up its turn.
    pub async fn run<T: Send + 'static>(
        &'static self,
        work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let _turn = self.turns.acquire().await;
        let (sender, outcome) = oneshot::channel();
        let run = move |permit| {
            let result = work();
            drop(permit);
            _ = sender.send(result);
        };
        let spare = async {
            sleep(GRACE).await;
            self.spare.acquire().await
        };
        tokio::select! {
            biased;
            permit = self.pooled.acquire() => drop(spawn_blocking(move || run(permit))),
            permit = spare => drop(thread::Builder::new().spawn(move || run(permit)).map_err(refused)?),
        }
        outcome.await.map_err(|_| ApiError::panicked())?
    }
}

fn refused(error: io::Error) -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, format!("cannot start a thread: {error}"))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::RwLock;

    use futures_util::FutureExt;
    use tokio::time::timeout;

    use super::*;

    #[test]
    fn many_clients_share_the_pool() {
        static THREADS: Threads = Threads::new();
        let runtime = runtime().unwrap();
        let client = |_| runtime.spawn(THREADS.run(|| Ok(thread::current().id())));
        let clients = Vec::from_iter((0..5000).map(client));
        let outcomes = clients.into_iter().map(|client| runtime.block_on(client));
        let used = HashSet::<_>::from_iter(outcomes.map(|it| it.unwrap().ok().unwrap()));
        assert!(used.len() <= POOLED + 1, "{} threads", used.len());
    }

    #[test]
    fn abandoned_work_keeps_nobody_waiting_until_it_has_every_thread() {
        static THREADS: Threads = Threads::new();
        static GATE: RwLock<()> = RwLock::new(());
        let (runtime, closed) = (runtime().unwrap(), GATE.write());
        runtime.block_on(async {
            for _ in 0..POOLED + SPARE {
                let (sender, started) = oneshot::channel();
                let stuck = THREADS.run(|| Ok((sender.send(()), GATE.read().is_ok())));
                tokio::select! {
                    _ = stuck => panic!("the gate is closed"),
                    it = timeout(Duration::from_secs(60), started) => it.unwrap().unwrap(),
                }
            }
            assert!(timeout(4 * GRACE, THREADS.run(|| Ok(()))).await.is_err());
            drop(closed);
            assert!(THREADS.run(|| Ok(())).await.is_ok());
        });
    }

    #[test]
    fn a_panic_fails_its_request_and_frees_its_thread() {
        static THREADS: Threads = Threads::new();
        let failed = THREADS.run::<()>(|| panic!("planted")).map(Result::unwrap_err);
        let error = runtime().unwrap().block_on(failed);
        assert_eq!(error.status, StatusCode::INTERNAL_SERVER_ERROR);
        assert!(runtime().unwrap().block_on(THREADS.pooled.acquire_many(POOLED as u32)).is_ok());
    }
}
