//! Persistent threads that share out the tasks of one job at a time.
//!
//! The caller opens a job, works on it too, closes it when no task is left, and waits only for
//! the threads that came in meanwhile. A thread that has no core therefore delays nobody, unless
//! it lost the core in the middle of a task. Whoever waits spins briefly and then sleeps.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};
use std::{hint, ptr};

/// How long a thread waits awake: longer than the gaps within a run.
const SPIN_TIME: Duration = Duration::from_micros(200);

const MAX_THREADS: usize = 1024;

/// The parts of [`Shared::gate`]: a count of the workers inside, two flags and the job's number.
const INSIDE: u64 = OPEN - 1;
const OPEN: u64 = 1 << 24;
const QUIT: u64 = OPEN << 1;
const JOB: u64 = QUIT << 1;

/// The threads to use: as many as asked for, or else one for each physical core available.
pub fn thread_count(asked: Option<usize>) -> usize {
    if let Some(threads @ 1..) = asked {
        return threads.min(MAX_THREADS);
    }
    let available = thread::available_parallelism().map_or(1, usize::from);
    sysinfo::System::physical_core_count().map_or(available, |cores| cores.clamp(1, available))
}

/// Threads, the caller's among them, each with a `T` of its own to work in.
pub struct Pool<T> {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// The calling thread's.
    pub local: T,
}

struct Shared {
    gate: Padded<AtomicU64>,
    /// The open [`Job`].
    job: AtomicPtr<()>,
    /// How many tasks have been taken from each thread's share.
    taken: Vec<Padded<AtomicUsize>>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// Keeps a value on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

struct Job<'a, T> {
    tasks: usize,
    work: &'a (dyn Fn(&mut T, usize) + Sync),
    caller: Thread,
}

impl<T: Default + 'static> Pool<T> {
    /// Starts the threads. If the system refuses some, the others do their share.
    pub fn new(threads: usize) -> Self {
        let shared = Arc::new(Shared {
            gate: Padded::default(),
            job: AtomicPtr::default(),
            taken: (0..threads).map(|_| Padded::default()).collect(),
            panic: Mutex::default(),
        });
        let spawn = |index: usize| {
            let shared = shared.clone();
            let builder = thread::Builder::new().name(format!("whip-cpu-{index}"));
            builder.spawn(move || shared.serve(index, T::default())).ok()
        };
        Self { workers: (1..threads).map_while(spawn).collect(), shared, local: T::default() }
    }

    /// Calls `work` once for each of `0..tasks`, and returns when all calls have.
    pub fn run(&mut self, tasks: usize, work: impl Fn(&mut T, usize) + Sync) {
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(|task| work(&mut self.local, task));
        }
        let (shared, gate) = (&*self.shared, &self.shared.gate.0);
        let job = Job { tasks, work: &work, caller: thread::current() };
        shared.taken.iter().for_each(|taken| taken.0.store(0, Relaxed));
        shared.job.store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        gate.fetch_add(JOB | OPEN, Release);
        self.workers.iter().take(tasks - 1).for_each(|worker| worker.thread().unpark());
        shared.take_part(&job, 0, &mut self.local);
        gate.fetch_and(!OPEN, Relaxed);
        wait(|| gate.load(Acquire) & INSIDE == 0, hint::spin_loop);
        let panic = shared.panic.lock().expect("nothing panics under the lock").take();
        if let Some(panic) = panic {
            panic::resume_unwind(panic);
        }
    }
}

impl<T> Drop for Pool<T> {
    fn drop(&mut self) {
        self.shared.gate.0.fetch_or(QUIT, Release);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

impl Shared {
    /// A worker's life. Between jobs it holds nothing, so that is when it offers its core.
    fn serve<T>(&self, index: usize, mut local: T) {
        let (gate, mut seen) = (&self.gate.0, 0);
        while seen & QUIT == 0 {
            wait(|| gate.load(Relaxed) / QUIT != seen / QUIT, thread::yield_now);
            let entry = gate.try_update(Acquire, Relaxed, |g| (g & OPEN != 0).then_some(g + 1));
            seen = entry.unwrap_or_else(|closed| closed);
            if entry.is_ok() {
                // SAFETY: `Pool::<T>::run` stored a `Job<T>` before it opened the gate, and
                // neither returns nor unwinds while this thread counts as inside.
                let job = unsafe { &*self.job.load(Relaxed).cast::<Job<T>>() };
                self.take_part(job, index, &mut local);
                let caller = job.caller.clone();
                if gate.fetch_sub(1, AcqRel) & (OPEN | INSIDE) == 1 {
                    caller.unpark();
                }
            }
        }
    }

    /// Does a thread's own share of consecutive tasks, then what is left of the others'.
    fn take_part<T>(&self, job: &Job<T>, index: usize, local: &mut T) {
        let threads = self.taken.len();
        let start = |share: usize| (share * job.tasks).div_ceil(threads);
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            for share in (index..threads).chain(0..index) {
                let (taken, len) = (&self.taken[share].0, start(share + 1) - start(share));
                while let Ok(n) = taken.try_update(Relaxed, Relaxed, |n| (n < len).then_some(n + 1))
                {
                    (job.work)(local, start(share) + n);
                }
            }
        }));
        if let Err(panic) = outcome {
            *self.panic.lock().expect("nothing panics under the lock") = Some(panic);
        }
    }
}

/// Returns once `done`, calling `pause` now and then. Whoever makes it so must unpark the thread.
fn wait(done: impl Fn() -> bool, pause: fn()) {
    let mut since = None;
    loop {
        for _ in 0..256 {
            if done() {
                return;
            }
            hint::spin_loop();
        }
        let patient = since.get_or_insert_with(Instant::now).elapsed() < SPIN_TIME;
        if patient { pause() } else { thread::park() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_whether_workers_spin_or_sleep() {
        let mut pool = Pool::<()>::new(5);
        for job in 0..3000 {
            let runs: Vec<AtomicUsize> = (0..job % 23).map(|_| AtomicUsize::new(0)).collect();
            pool.run(runs.len(), |_, task| {
                if (job + task) % 500 == 0 {
                    thread::sleep(SPIN_TIME * 5);
                }
                runs[task].fetch_add(1, Relaxed);
            });
            assert!(runs.into_iter().all(|runs| runs.into_inner() == 1));
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let mut pool = Pool::<()>::new(3);
        let failing = AssertUnwindSafe(|| pool.run(9, |_, task| assert_ne!(task, 7)));
        assert!(panic::catch_unwind(failing).is_err());
        pool.run(9, |_, _| {});
    }
}
