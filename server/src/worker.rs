//! The thread that runs the model, and the way to reach it.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use whipcrack_engine::{Device, Error, Event, Request, Scheduler, Statistics};

/// Where the events of one of a request's choices go. A slow reader holds nobody up: its events
/// queue, and are no more than the context is long.
#[derive(Clone)]
pub struct Client {
    pub(crate) choice: usize,
    pub(crate) events: UnboundedSender<(usize, Event)>,
    /// Lives as long as somebody wants them.
    pub(crate) interest: Weak<()>,
}

impl Client {
    fn tell(&self, event: Event) {
        _ = self.events.send((self.choice, event));
    }
}

enum Order {
    Run(Box<Request>, Client),
    Stop,
}

pub(crate) struct Worker {
    scheduler: Scheduler<Client>,
    orders: UnboundedReceiver<Order>,
    statistics: Arc<Mutex<Statistics>>,
}

pub(crate) struct Handle {
    pub device: Device,
    pub context: usize,
    orders: UnboundedSender<Order>,
    statistics: Arc<Mutex<Statistics>>,
}

pub(crate) fn new(scheduler: Scheduler<Client>) -> (Worker, Handle) {
    let ((sender, receiver), statistics) = (mpsc::unbounded_channel(), Arc::default());
    let handle = Handle {
        device: scheduler.blueprint().device().clone(),
        context: scheduler.blueprint().context(),
        orders: sender,
        statistics: Arc::clone(&statistics),
    };
    (Worker { scheduler, orders: receiver, statistics }, handle)
}

impl Worker {
    /// Works until it is stopped or the device fails. The channels of unfinished requests then close.
    pub fn run(mut self) -> Result<(), Error> {
        loop {
            self.scheduler.retain(|client| client.interest.strong_count() > 0);
            *self.statistics.lock().unwrap_or_else(PoisonError::into_inner) =
                self.scheduler.statistics();
            let order = match self.scheduler.is_idle() {
                true => Some(self.orders.blocking_recv().unwrap_or(Order::Stop)),
                false => self.orders.try_recv().ok(),
            };
            match order {
                None => self.scheduler.step(Client::tell)?,
                Some(Order::Stop) => return Ok(()),
                Some(Order::Run(request, client)) => {
                    if let Err(error) = self.scheduler.submit(*request, client.clone()) {
                        client.tell(Event::Failed(error));
                    }
                }
            }
        }
    }
}

impl Handle {
    pub fn submit(&self, request: Request, client: Client) {
        _ = self.orders.send(Order::Run(request.into(), client));
    }

    pub fn stop(&self) {
        _ = self.orders.send(Order::Stop);
    }

    pub async fn stopped(&self) {
        self.orders.closed().await;
    }

    /// As of its last step.
    pub fn statistics(&self) -> Statistics {
        *self.statistics.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
