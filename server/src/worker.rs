//! The thread that runs a model, and the handle to it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use tokio::sync::mpsc::{self, Sender, UnboundedReceiver, UnboundedSender};
use tokio::sync::oneshot;
use whipcrack_engine::{Embedder, Error, Event, Pooling, Request, Running, Scheduler, Statistics};

use crate::embeddings::queue::{Job, Queue};
use crate::hosting::Fault;
use crate::residents::Lease;
use crate::server::{Permit, locked};

/// Planning runs on this thread, and gets the stack that a main thread has on Linux.
const STACK_BYTES: usize = 8 << 20;

/// Where the events of one of a request's choices go. A slow reader delays no other request: its
/// events are queued, and it is cancelled if they become too many.
#[derive(Clone)]
pub struct Client {
    pub(crate) choice: usize,
    pub(crate) notices: Sender<(usize, Notice)>,
    pub(crate) admission: Arc<Admission>,
    pub(crate) wants_progress: bool,
}

pub(crate) enum Notice {
    Event(Event, Instant),
    /// So many of the prompt's tokens have been prefilled.
    Progress(usize),
    /// Why the model has stopped.
    Failure(String),
}

/// A choice's queue permit and its lease on the model. Freeing them cancels the choice. The worker
/// frees them when the choice ends, so that a client which stops reading keeps neither.
pub(crate) struct Admission(pub Mutex<Option<(Permit, Lease)>>);

impl Admission {
    pub fn free(&self) {
        locked(&self.0).take();
    }
}

impl Client {
    fn report(&self, event: Event) {
        if matches!(event, Event::Finished(_) | Event::Failed(_)) {
            self.admission.free();
        }
        self.send(Notice::Event(event, Instant::now()));
    }

    fn fail(&self, message: &str) {
        self.admission.free();
        self.send(Notice::Failure(message.into()));
    }

    fn send(&self, notice: Notice) {
        if self.notices.try_send((self.choice, notice)).is_err() {
            self.admission.free();
        }
    }
}

/// A model on its device.
pub enum Engine {
    /// It generates.
    Scheduler(Box<Scheduler<Client>>),
    /// It embeds or reranks.
    Embedder(Box<Embedder>),
}

impl From<Scheduler<Client>> for Engine {
    fn from(scheduler: Scheduler<Client>) -> Self {
        Self::Scheduler(scheduler.into())
    }
}

/// Routes send an engine only its own kind of work.
enum Command {
    Run(Box<Request>, Client),
    Embed(Job),
    Stop,
}

/// The scheduler, as of its last step.
#[derive(Clone, Default)]
pub(crate) struct Snapshot {
    pub statistics: Statistics,
    pub running: Vec<Running>,
}

pub(crate) struct Worker {
    pub device: String,
    pub context: usize,
    /// An embedder's pooling, and the length of its vectors.
    pub vectors: Option<(Pooling, usize)>,
    commands: UnboundedSender<Command>,
    snapshot: Arc<Mutex<Snapshot>>,
}

impl Worker {
    /// Loads a model on a new thread. The receiver hears of a failure of the device.
    pub async fn spawn(
        load: impl FnOnce() -> Result<Engine, Fault> + Send + 'static,
    ) -> Result<(Self, oneshot::Receiver<Error>), Fault> {
        let ((loaded, handle), (failed, failure)) = (oneshot::channel(), oneshot::channel());
        thread::Builder::new().name("model".into()).stack_size(STACK_BYTES).spawn(move || {
            let engine = match load() {
                Ok(engine) => engine,
                Err(fault) => return drop(loaded.send(Err(fault))),
            };
            let ((commands, received), snapshot) = (mpsc::unbounded_channel(), Arc::default());
            let (blueprint, vectors) = match &engine {
                Engine::Scheduler(it) => (it.blueprint(), None),
                Engine::Embedder(it) => (it.blueprint(), Some((it.pooling(), it.width()))),
            };
            let (device, context) = (blueprint.device().to_string(), blueprint.context());
            _ = loaded.send(Ok(Self {
                device,
                context,
                vectors,
                commands,
                snapshot: Arc::clone(&snapshot),
            }));
            run(engine, received, &snapshot).map(|failure| failed.send(failure));
        })?;
        Ok((handle.await.map_err(|_| "its thread panicked")??, failure))
    }

    pub fn submit(&self, request: Request, client: Client) {
        if self.commands.send(Command::Run(request.into(), client.clone())).is_err() {
            client.fail("the model has just stopped; try again");
        }
    }

    /// A job that the model does not finish is dropped.
    pub fn embed(&self, job: Job) {
        _ = self.commands.send(Command::Embed(job));
    }

    /// Ends its requests, and waits until its memory is free.
    pub async fn stop(&self) {
        _ = self.commands.send(Command::Stop);
        self.commands.closed().await;
    }

    pub fn has_stopped(&self) -> bool {
        self.commands.is_closed()
    }

    pub fn snapshot(&self) -> Snapshot {
        locked(&self.snapshot).clone()
    }
}

/// Works until it is stopped or fails. Unfinished requests hear of that only once the device is free
/// and the channel closed, so that one which is sent again finds a new worker.
fn run(
    mut engine: Engine,
    mut commands: UnboundedReceiver<Command>,
    snapshot: &Mutex<Snapshot>,
) -> Option<Error> {
    let (mut clients, mut queue) = (Vec::new(), Queue::default());
    let outcome = catch_unwind(AssertUnwindSafe(|| match &mut engine {
        Engine::Scheduler(scheduler) => generate(scheduler, &mut commands, &mut clients, snapshot),
        Engine::Embedder(embedder) => embed(embedder, &mut commands, &mut queue, snapshot),
    }));
    drop(engine);
    commands.close();
    let again = "send the request again, as the model will be loaded anew";
    let (message, failure) = match outcome {
        Ok(Ok(())) => ("the server is stopping".into(), None),
        Ok(Err(error)) if error.is_file_change() => {
            (format!("the model's file was changed while it was in use; {again}"), None)
        }
        Ok(Err(error)) => {
            tracing::error!("{error}");
            (format!("the device failed; {again}"), Some(error))
        }
        Err(_) => (format!("the model's thread panicked; {again}"), None),
    };
    while let Ok(command) = commands.try_recv() {
        if let Command::Run(_, client) = command {
            clients.push(client);
        }
    }
    clients.iter().filter(|client| is_live(client)).for_each(|client| client.fail(&message));
    failure
}

/// Keeps a copy of each live client, as a scheduler that has panicked cannot be asked for them.
fn generate(
    scheduler: &mut Scheduler<Client>,
    commands: &mut UnboundedReceiver<Command>,
    clients: &mut Vec<Client>,
    snapshot: &Mutex<Snapshot>,
) -> Result<(), Error> {
    loop {
        scheduler.retain(is_live);
        clients.retain(is_live);
        let (statistics, running) = (scheduler.statistics(), scheduler.running().collect());
        *locked(snapshot) = Snapshot { statistics, running };
        match next(commands, scheduler.is_idle()) {
            None | Some(Command::Embed(_)) => {
                scheduler.step(Client::report)?;
                if let Some((client, done)) =
                    scheduler.prefilling().filter(|it| it.0.wants_progress)
                {
                    client.send(Notice::Progress(done));
                }
            }
            Some(Command::Stop) => return Ok(()),
            Some(Command::Run(request, client)) => {
                clients.push(client.clone());
                if let Err(error) = scheduler.submit(*request, client.clone()) {
                    client.report(Event::Failed(error));
                }
            }
        }
    }
}

fn embed(
    embedder: &mut Embedder,
    commands: &mut UnboundedReceiver<Command>,
    queue: &mut Queue,
    snapshot: &Mutex<Snapshot>,
) -> Result<(), Error> {
    loop {
        locked(snapshot).statistics = queue.statistics();
        match next(commands, queue.is_empty()) {
            None => queue.step(embedder)?,
            Some(Command::Stop) => return Ok(()),
            Some(Command::Embed(job)) => queue.submit(embedder, job),
            Some(Command::Run(_, client)) => client.fail("this model cannot generate"),
        }
    }
}

/// Waits for a command only if there is nothing else to do.
fn next(commands: &mut UnboundedReceiver<Command>, is_idle: bool) -> Option<Command> {
    match is_idle {
        true => Some(commands.blocking_recv().unwrap_or(Command::Stop)),
        false => commands.try_recv().ok(),
    }
}

fn is_live(client: &Client) -> bool {
    locked(&client.admission.0).is_some()
}
