// SPDX-License-Identifier: MIT OR Apache-2.0

//! Decodes ahead on several threads, and hands the steps back in order.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread::Scope;

use super::block::Blocks;
use super::job::{Batch, Job};
use super::step::Step;
use crate::recording::Stream;
use crate::{Options, Trace};

/// How many blocks all threads together may cache, at about 100 bytes each.
const CACHED_BLOCKS: usize = 900_000;
/// How many batches all streams together may have waiting.
const WAITING_BATCHES: usize = 24;

type Order<'t> = (Job<'t>, Sender<Batch<'t>>);

pub(crate) enum Pool<'t> {
    /// Works on the calling thread.
    Inline(Box<Blocks<'t>>),
    /// The threads end when this is dropped.
    Threads(Sender<Order<'t>>),
}

enum Ticket<'t> {
    Unstarted(Job<'t>),
    Ordered(Receiver<Batch<'t>>),
}

impl<'t> Pool<'t> {
    pub fn new<'scope>(
        scope: &'scope Scope<'scope, '_>,
        trace: &'t Trace,
        options: Options<'static>,
    ) -> Self
    where
        't: 'scope,
    {
        let threads = options.threads.get();
        let blocks = || Blocks::new(&trace.code, CACHED_BLOCKS / threads);
        if threads == 1 {
            return Self::Inline(Box::new(blocks()));
        }
        let (orders, queue) = mpsc::channel::<Order>();
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..threads {
            let (queue, mut blocks) = (queue.clone(), blocks());
            let next = move || queue.lock().ok()?.recv().ok();
            scope.spawn(move || {
                while let Some((job, reply)) = next() {
                    // Nobody listens after an early end.
                    let _ = reply.send(job.work(&mut blocks, &options));
                }
            });
        }
        Self::Threads(orders)
    }

    fn order(&self, job: Job<'t>) -> Ticket<'t> {
        let Self::Threads(orders) = self else {
            return Ticket::Unstarted(job);
        };
        let (reply, batch) = mpsc::channel();
        orders
            .send((job, reply))
            .expect("the decoding threads panicked");
        Ticket::Ordered(batch)
    }

    fn collect(&mut self, ticket: Ticket<'t>, options: &Options) -> Batch<'t> {
        match (self, ticket) {
            (_, Ticket::Ordered(batch)) => batch.recv().expect("a decoding thread panicked"),
            (Self::Inline(blocks), Ticket::Unstarted(job)) => job.work(blocks, options),
            (Self::Threads(_), Ticket::Unstarted(_)) => unreachable!("threads start every job"),
        }
    }
}

/// The steps of one stream.
pub(crate) struct Feed<'t> {
    jobs: Box<dyn Iterator<Item = Job<'t>> + 't>,
    /// Each with the size of the job that it begins.
    tickets: VecDeque<(Ticket<'t>, u64)>,
    ahead: usize,
    options: Options<'static>,
}

impl<'t> Feed<'t> {
    /// `streams` is the number of feeds that share the pool.
    pub fn new(
        trace: &'t Trace,
        stream: &'t Stream,
        options: Options<'static>,
        streams: usize,
    ) -> Self {
        // Large jobs save on handing over, and small ones on memory.
        let size = if options.blocks || streams > 4 {
            16 << 10
        } else {
            64 << 10
        };
        Self {
            jobs: Box::new(Job::split(trace, stream, size)),
            tickets: VecDeque::new(),
            ahead: (WAITING_BATCHES / streams).clamp(1, 4 * options.threads.get()),
            options,
        }
    }

    /// The next steps, and about how many bytes of trace they stand for.
    pub fn next(&mut self, pool: &mut Pool<'t>) -> Option<(Vec<Step>, u64)> {
        while self.tickets.len() <= self.ahead
            && let Some(job) = self.jobs.next()
        {
            let size = job.size();
            self.tickets.push_back((pool.order(job), size));
        }
        let (ticket, size) = self.tickets.pop_front()?;
        let Batch { steps, rest } = pool.collect(ticket, &self.options);
        if let Some(rest) = rest {
            self.tickets.push_front((pool.order(rest), 0));
        }
        Some((steps, size))
    }
}
