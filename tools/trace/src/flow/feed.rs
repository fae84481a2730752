// SPDX-License-Identifier: MIT OR Apache-2.0

//! Has streams decoded ahead by a pool, and hands their steps back in order.

use std::collections::VecDeque;
use std::mem;
use std::sync::{Arc, Mutex, PoisonError};

use super::cache::Blocks;
use super::job::Job;
use super::pool::{Pool, Priority, Ticket};
use super::position::Position;
use super::step::Step;
use super::stride::{LONGEST_STRIDE, Stride, summarise};
use crate::recording::Stream;
use crate::{Options, Trace};

/// Buffers to use again, since fresh pages cost more than filling them does.
type Spares = Arc<Mutex<Vec<Vec<Step>>>>;

pub(crate) struct Batch {
    pub steps: Vec<Step>,
    pub strides: Vec<Stride>,
    /// The latest time after each `stride` steps.
    times: Vec<u64>,
    stride: usize,
    spares: Spares,
}

impl Batch {
    /// The latest time before step `end`, which is the last or a multiple of the longest stride.
    pub fn time_at(&self, end: usize) -> u64 {
        self.times[end.div_ceil(self.stride) - 1]
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.steps.clear();
        self.spares
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(mem::take(&mut self.steps));
    }
}

struct Order<'a, 't, W> {
    /// Where it begins, unless it is the rest of another.
    position: Option<Position>,
    size: u64,
    ticket: Ticket<'a, W, (Batch, Option<Job<'t>>)>,
}

struct Feed<'a, 't, W> {
    stream: &'t Stream,
    next: Position,
    orders: VecDeque<Order<'a, 't, W>>,
}

/// The steps of some streams.
pub(crate) struct Feeds<'a, 't, W> {
    trace: &'t Trace,
    options: Options<'static>,
    feeds: Vec<Feed<'a, 't, W>>,
    /// The feeds that the last batches came from. Each is decoded ahead by its share of these.
    recent: VecDeque<usize>,
    job_size: u64,
    /// The longest stride, if strides are wanted.
    stride: Option<usize>,
    spares: Spares,
}

impl<'a, 't: 'a, W: AsMut<Blocks<'t>> + Send> Feeds<'a, 't, W> {
    pub fn new(
        trace: &'t Trace,
        streams: &[(&'t Stream, Position)],
        options: Options<'static>,
        strides: bool,
    ) -> Self {
        let feed = |&(stream, next)| Feed {
            stream,
            next,
            orders: VecDeque::new(),
        };
        // Large jobs save on handing over, and small ones on memory.
        let is_dense = options.blocks || options.inline || streams.len() > 4;
        // Each slice ends within a stride of every stream, whose steps then count one by one.
        let stride =
            (2 * LONGEST_STRIDE / streams.len().next_power_of_two()).clamp(64, LONGEST_STRIDE);
        Self {
            trace,
            options,
            feeds: streams.iter().map(feed).collect(),
            recent: VecDeque::new(),
            job_size: if is_dense { 16 << 10 } else { 32 << 10 },
            stride: strides.then_some(stride),
            spares: Spares::default(),
        }
    }

    fn order(
        &self,
        pool: &Pool<'_, 'a, W>,
        job: Job<'t>,
        position: Option<Position>,
    ) -> Order<'a, 't, W> {
        let (options, stride, spares) = (self.options, self.stride, self.spares.clone());
        let (size, priority) =
            position.map_or((0, Priority::High), |_| (job.size(), Priority::Low));
        let ticket = pool.order(priority, move |worker| {
            let spare = spares.lock().unwrap_or_else(PoisonError::into_inner).pop();
            let (mut steps, mut strides) = (spare.unwrap_or_default(), Vec::new());
            let rest = job.work(worker.as_mut(), &options, &mut steps);
            let times = stride.map_or(Vec::new(), |longest| {
                summarise(&steps, longest, &mut strides)
            });
            (
                Batch {
                    steps,
                    strides,
                    times,
                    stride: stride.unwrap_or(1),
                    spares,
                },
                rest,
            )
        });
        Order {
            position,
            size,
            ticket,
        }
    }

    /// Notes that a batch of this feed is wanted, and tells how many should be on order.
    fn share(&mut self, index: usize, budget: usize) -> usize {
        self.recent.push_back(index);
        let ordered = || {
            self.feeds
                .iter()
                .map(|feed| feed.orders.len())
                .sum::<usize>()
        };
        if self.recent.len() > budget
            && let Some(idle) = self
                .recent
                .pop_front()
                .filter(|idle| !self.recent.contains(idle))
            && ordered() > 2 * budget + self.feeds.len()
        {
            // Otherwise a thread that visits every CPU would leave a pile of batches on each.
            let feed = &mut self.feeds[idle];
            let dropped = feed.orders.split_off(feed.orders.len().min(1));
            feed.next = dropped
                .front()
                .and_then(|order| order.position)
                .unwrap_or(feed.next);
        }
        1 + self
            .recent
            .iter()
            .filter(|&&recent| recent == index)
            .count()
    }

    /// The next steps of a stream, of which there are some. `progress` is told the bytes decoded.
    pub fn next(
        &mut self,
        index: usize,
        pool: &mut Pool<'_, 'a, W>,
        progress: impl Fn(u64),
    ) -> Option<Arc<Batch>> {
        loop {
            let share = self.share(index, 2 * pool.threads + 2);
            while let feed = &self.feeds[index]
                && feed.orders.len() < share
                && let Some((job, next)) =
                    Job::at(self.trace, feed.stream, feed.next, self.job_size)
            {
                let order = self.order(pool, job, Some(feed.next));
                self.feeds[index].orders.push_back(order);
                self.feeds[index].next = next;
            }
            let order = self.feeds[index].orders.pop_front()?;
            let (batch, rest) = order.ticket.wait(pool);
            progress(order.size);
            if let Some(rest) = rest {
                let order = self.order(pool, rest, None);
                self.feeds[index].orders.push_front(order);
            }
            if !batch.steps.is_empty() {
                return Some(Arc::new(batch));
            }
        }
    }
}
