//! The requests that wait for an embedder. Those that are small share its runs.

use tokio::sync::oneshot;
use whipcrack_engine::{Embedder, Error, Statistics};

type Reply = Result<Vec<Vec<f32>>, Error>;

/// A request's texts, and where their vectors go. It is cancelled once nobody waits there.
pub(crate) struct Job {
    texts: Vec<Vec<u32>>,
    vectors: Vec<Vec<f32>>,
    reply: oneshot::Sender<Reply>,
    /// Whether it was in a shared run that was not finite. It then runs alone, to find whose fault that was.
    is_suspect: bool,
}

impl Job {
    pub fn new(texts: Vec<Vec<u32>>) -> (Self, oneshot::Receiver<Reply>) {
        let (reply, receiver) = oneshot::channel();
        (Self { texts, vectors: Vec::new(), reply, is_suspect: false }, receiver)
    }

    fn left(&self) -> &[Vec<u32>] {
        &self.texts[self.vectors.len()..]
    }
}

#[derive(Default)]
pub(crate) struct Queue {
    jobs: Vec<Job>,
    statistics: Statistics,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn statistics(&self) -> Statistics {
        let mut statistics = self.statistics;
        statistics.running = self.jobs.len();
        statistics
    }

    pub fn submit(&mut self, embedder: &Embedder, job: Job) {
        self.statistics.requests += 1;
        match embedder.check(&job.texts) {
            Ok(()) => self.jobs.push(job),
            Err(error) => _ = job.reply.send(Err(error)),
        }
    }

    /// Embeds about one run's worth of texts. The jobs with the fewest left go first, so that a
    /// query does not wait for a batch of documents.
    pub fn step(&mut self, embedder: &mut Embedder) -> Result<(), Error> {
        self.jobs.retain(|job| !job.reply.is_closed());
        self.jobs.sort_by_key(|job| job.left().len());
        let sharing = self.jobs.iter().take_while(|job| !job.is_suspect).count().max(1);
        let waiting = self.jobs.iter().take(sharing).enumerate();
        let (mut owners, mut texts, mut rows) = (Vec::new(), Vec::new(), 0);
        for (owner, text) in waiting.flat_map(|(n, job)| job.left().iter().map(move |it| (n, it))) {
            if rows > 0 && rows + text.len() > embedder.rows() {
                break;
            }
            owners.push(owner);
            texts.push(text);
            rows += text.len();
        }
        match embedder.pool(&texts) {
            Ok(vectors) => {
                owners.into_iter().zip(vectors).for_each(|(n, it)| self.jobs[n].vectors.push(it))
            }
            Err(Error::NotFinite) => match owners.last() {
                Some(&last @ 1..) => {
                    self.jobs[..=last].iter_mut().for_each(|job| job.is_suspect = true)
                }
                _ => _ = self.jobs.remove(0).reply.send(Err(Error::NotFinite)),
            },
            Err(error) => return Err(error),
        }
        self.statistics.prefilled += rows as u64;
        for job in self.jobs.extract_if(.., |job| job.left().is_empty()) {
            _ = job.reply.send(Ok(job.vectors));
        }
        Ok(())
    }
}
