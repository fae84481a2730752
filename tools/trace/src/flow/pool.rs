// SPDX-License-Identifier: MIT OR Apache-2.0

//! Threads that each have some state, and do tasks with it.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

type Task<'a, W, T = ()> = Box<dyn FnOnce(&mut W) -> T + Send + 'a>;

#[derive(Clone, Copy)]
pub(crate) enum Priority {
    /// For tasks that free memory.
    High,
    Low,
}

struct Queue<'a, W> {
    /// By priority. `None` once nobody waits for results.
    tasks: Mutex<Option<[VecDeque<Task<'a, W>>; 2]>>,
    changed: Condvar,
}

impl<'a, W> Queue<'a, W> {
    fn lock(&self) -> MutexGuard<'_, Option<[VecDeque<Task<'a, W>>; 2]>> {
        self.tasks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn next(&self) -> Option<Task<'a, W>> {
        let mut tasks = self.lock();
        loop {
            if let Some(task) = tasks.as_mut()?.iter_mut().find_map(VecDeque::pop_front) {
                return Some(task);
            }
            tasks = self
                .changed
                .wait(tasks)
                .unwrap_or_else(PoisonError::into_inner);
        }
    }
}

/// Ends the work when any of its threads ends, be it by a panic.
struct Closer<'q, 'a, W>(&'q Queue<'a, W>);

impl<W> Drop for Closer<'_, '_, W> {
    fn drop(&mut self) {
        *self.0.lock() = None;
        self.0.changed.notify_all();
    }
}

pub(crate) struct Pool<'q, 'a, W> {
    queue: &'q Queue<'a, W>,
    /// The calling thread's state, if there are no others.
    own: Option<W>,
    pub threads: usize,
}

/// A result that is to come.
pub(crate) enum Ticket<'a, W, T> {
    Unstarted(Task<'a, W, T>),
    Ordered(Receiver<T>),
}

impl<W, T> Ticket<'_, W, T> {
    /// The result, if that takes no waiting for another thread.
    pub fn poll(self, pool: &mut Pool<W>) -> Result<T, Self> {
        match self {
            Self::Ordered(result) => result.try_recv().map_err(|_| Self::Ordered(result)),
            ticket => Ok(ticket.wait(pool)),
        }
    }

    pub fn wait(self, pool: &mut Pool<W>) -> T {
        match self {
            Self::Ordered(result) => result.recv().expect("a decoding thread panicked"),
            Self::Unstarted(task) => task(pool.own.as_mut().expect("threads start every task")),
        }
    }
}

impl<'a, W: Send> Pool<'_, 'a, W> {
    /// Runs `body` with up to `threads` threads, and gives their states back too.
    pub fn with<R>(
        threads: usize,
        state: impl Fn() -> W + Sync,
        body: impl FnOnce(&mut Pool<'_, 'a, W>) -> R,
    ) -> (R, Vec<W>) {
        let queue = Queue {
            tasks: Mutex::new(Some(Default::default())),
            changed: Condvar::new(),
        };
        let work = || {
            let (_closer, mut state) = (Closer(&queue), state());
            while let Some(task) = queue.next() {
                task(&mut state);
            }
            state
        };
        thread::scope(|scope| {
            let closer = Closer(&queue);
            let wanted = if threads > 1 { threads } else { 0 };
            let spawn = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
            let workers = Vec::from_iter((0..wanted).map_while(spawn));
            let mut pool = Pool {
                queue: &queue,
                own: workers.is_empty().then(&state),
                threads: workers.len().max(1),
            };
            let result = body(&mut pool);
            drop(closer);
            let states = workers
                .into_iter()
                .map(|it| it.join().expect("a decoding thread panicked"));
            (result, states.chain(pool.own).collect())
        })
    }

    pub fn order<T: Send + 'a>(
        &self,
        priority: Priority,
        task: impl FnOnce(&mut W) -> T + Send + 'a,
    ) -> Ticket<'a, W, T> {
        if self.own.is_some() {
            return Ticket::Unstarted(Box::new(task));
        }
        let (reply, result) = mpsc::sync_channel(1);
        if let Some(tasks) = &mut *self.queue.lock() {
            // Nobody listens after an early end.
            tasks[priority as usize].push_back(Box::new(move |state| _ = reply.send(task(state))));
        }
        self.queue.changed.notify_one();
        Ticket::Ordered(result)
    }
}
