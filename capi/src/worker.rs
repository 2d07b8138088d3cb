//! The thread that runs a scheduler, so that requests advance whichever of them is being read.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};

use whipcrack_engine::{Error, Event, Request, Scheduler, Statistics};

use crate::status::{Failure, Result, WHIP_INTERNAL, WHIP_OUT_OF_MEMORY, lock};

/// Where a request's events go. The context's length bounds how many can wait.
#[derive(Clone)]
pub(crate) struct Client {
    events: Sender<Event>,
    cancelled: Arc<AtomicBool>,
}

type Job = (Request, Client);

pub(crate) struct Worker {
    /// The thread ends when the channel closes.
    running: Option<(Sender<Job>, JoinHandle<()>)>,
    status: Arc<Status>,
}

#[derive(Default)]
struct Status {
    statistics: Mutex<Statistics>,
    /// Why the thread has ended early.
    failure: OnceLock<Failure>,
}

impl Worker {
    pub fn start(mut scheduler: Scheduler<Client>) -> Result<Self> {
        let ((requests, inbox), status) = (mpsc::channel(), Arc::<Status>::default());
        let shared = status.clone();
        // Dropping the scheduler and the unsent events wakes the readers, so the failure is set first.
        let body = move || {
            let mut events = Vec::new();
            if let Err(error) = work(&mut scheduler, &inbox, &mut events, &shared) {
                _ = shared.failure.set(error.into());
            }
        };
        let thread =
            thread::Builder::new().name("whipcrack".into()).spawn(body).map_err(|error| {
                Failure(WHIP_OUT_OF_MEMORY, format!("cannot start a thread: {error}"))
            })?;
        Ok(Self { running: Some((requests, thread)), status })
    }

    /// The channel closes after the request's last event, or once `cancelled` is set.
    pub fn submit(&self, request: Request, cancelled: Arc<AtomicBool>) -> Result<Receiver<Event>> {
        let ((events, receiver), job) = (mpsc::channel(), self.running.as_ref());
        let sent = job.and_then(|(to, _)| to.send((request, Client { events, cancelled })).ok());
        sent.map(|()| receiver).ok_or_else(|| self.failure())
    }

    pub fn statistics(&self) -> Result<Statistics> {
        Ok(*lock(&self.status.statistics)?)
    }

    /// Why a channel has closed too soon.
    pub fn failure(&self) -> Failure {
        let bug =
            || Failure(WHIP_INTERNAL, "this is a bug in Whipcrack: a thread has ended".into());
        self.status.failure.get().cloned().unwrap_or_else(bug)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some((requests, thread)) = self.running.take() {
            drop(requests);
            _ = thread.join();
        }
    }
}

fn work(
    scheduler: &mut Scheduler<Client>,
    inbox: &Receiver<Job>,
    events: &mut Vec<(Client, Event)>,
    status: &Status,
) -> std::result::Result<(), Error> {
    loop {
        scheduler.retain(|client| !client.cancelled.load(Ordering::Relaxed));
        // Statistics are updated before events are sent, so that they count every event that was read.
        if let Ok(mut statistics) = status.statistics.lock() {
            *statistics = scheduler.statistics();
        }
        events.drain(..).for_each(|(client, event)| _ = client.events.send(event));
        let next = if scheduler.is_idle() { inbox.recv().ok() } else { inbox.try_recv().ok() };
        match next {
            Some((request, client)) => {
                let refusal = scheduler.submit(request, client.clone()).err();
                events.extend(refusal.map(|error| (client, Event::Failed(error))));
            }
            None if scheduler.is_idle() => return Ok(()),
            None => scheduler.step(|client, event| events.push((client.clone(), event)))?,
        }
    }
}
