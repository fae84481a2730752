// SPDX-License-Identifier: MIT OR Apache-2.0

//! Shows the end of a selection.
//!
//! One pass counts the calls or instructions of each slice and keeps the last slices, which are then
//! replayed. If no stacks are needed, it begins shortly before the end.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use super::event::{Context, Entry, Event, Run};
use super::filter::Window;
use super::slice::Slice;
use super::stitch::Stitcher;
use super::{Fold, Last, Origin, Selection, Visit, Walk};
use crate::flow::Position;

/// How many bytes of slices are kept. A longer end is decoded again.
const MOST_KEPT: usize = 64 << 20;

fn amount(last: Last, event: &Event) -> u64 {
    match (last, event) {
        (Last::Instructions(_), Event::Run(run)) => run.instructions.into(),
        (Last::Calls(_), Event::Enter(entry)) => (*entry != Entry::Ongoing).into(),
        _ => 0,
    }
}

struct Count<C> {
    last: Last,
    counts: C,
    /// `None` without any event.
    count: Option<u64>,
}

impl<'t, C: FnMut(&Context<'_, 't>) -> bool + Send> Fold<'t> for Count<C> {
    type Part = Option<u64>;

    #[inline(always)]
    fn event(&mut self, context: &Context<'_, 't>, event: &Event<'t>) {
        let count = self.count.get_or_insert(0);
        if let amount @ 1.. = amount(self.last, event)
            && (self.counts)(context)
        {
            *count += amount;
        }
    }

    fn resume(&mut self, _: &Context) {}

    fn suspend(&mut self, _: &Context) {}

    fn part(&mut self) -> Self::Part {
        self.count.take()
    }
}

/// Leaves events out until the end begins.
struct Tail<'v, V> {
    last: Last,
    skip: Option<u64>,
    windows: Vec<Window>,
    visit: &'v mut V,
}

impl<'t, V: Visit<'t>> Visit<'t> for Tail<'_, V> {
    fn visit(&mut self, context: &Context<'_, 't>, event: &Event<'t>) -> io::Result<()> {
        let mut event = *event;
        if let Some(skip) = &mut self.skip {
            let amount = amount(self.last, &event);
            if amount == 0 || !self.visit.counts(context) {
                return Ok(());
            }
            if let Some(rest) = skip.checked_sub(amount) {
                *skip = rest;
                return Ok(());
            }
            if let Event::Run(run) = event {
                let instructions = context.trace.instructions(context.view, &run);
                let address = instructions
                    .get(*skip as usize)
                    .map_or(run.address, |(first, _)| first.ip());
                let size = run.size - address.wrapping_sub(run.address) as u8;
                event = Event::Run(Run {
                    instructions: run.instructions - *skip as u32,
                    address,
                    size,
                    ..run
                });
            }
            self.skip = None;
        }
        let window = &mut self.windows[context.thread.index()];
        window.root = Some(0);
        window.pass(context, event, self.visit)
    }

    fn end_slice(&mut self) -> io::Result<()> {
        self.visit.end_slice()
    }
}

struct Kept<'t> {
    number: usize,
    count: u64,
    slice: Option<Arc<Slice<'t>>>,
}

impl<'a, 't> Walk<'a, 't> {
    /// The walk of about the last `distance` bytes of each stream, unless that is all of it.
    fn near_end(&self, distance: u64) -> Option<Self> {
        let (timing, window) = (self.trace.timing, self.selection.window());
        let snapshot = self.streams().last()?.snapshot;
        let back = |stream| Position::back_from(stream, timing, window.end, distance);
        let mut selection = Selection {
            snapshot: Some(snapshot),
            ..self.selection.clone()
        };
        let origin = if self.trace.start_time().is_some() {
            let streams = self.streams().filter(|stream| stream.snapshot == snapshot);
            let time = streams
                .filter_map(|stream| back(stream)?.time(stream, timing))
                .max();
            selection.time = Some(time.filter(|&time| time > window.start)?..window.end);
            Origin::Time(time?)
        } else {
            Origin::InLastStream(back(self.streams().last()?)?)
        };
        Some(Walk {
            selection,
            origin,
            ..*self
        })
    }

    /// The last slices that have more than `wanted` between them, or else all. Also gives their sum.
    fn survey<C>(
        &self,
        last: Last,
        wanted: u64,
        counts: &(impl Fn() -> C + Sync),
    ) -> io::Result<(VecDeque<Kept<'t>>, u64)>
    where
        C: FnMut(&Context<'_, 't>) -> bool + Send,
    {
        let (mut kept, mut sum, mut weight) = (VecDeque::<Kept>::new(), 0, 0);
        let weigh = |slice: Option<Arc<Slice>>| slice.map_or(0, |slice| slice.weight());
        let count = || Count {
            last,
            counts: counts(),
            count: None,
        };
        self.in_parallel(count, |number, slice, count| {
            let Some(count) = count else { return Ok(()) };
            (sum, weight) = (sum + count, weight + slice.weight());
            kept.push_back(Kept {
                number,
                count,
                slice: Some(slice),
            });
            while kept.front().is_some_and(|first| sum - first.count > wanted)
                && let Some(first) = kept.pop_front()
            {
                (sum, weight) = (sum - first.count, weight - weigh(first.slice));
            }
            while weight > MOST_KEPT {
                let oldest = kept.partition_point(|it| it.slice.is_none());
                weight -= weigh(kept[oldest].slice.take());
            }
            Ok(())
        })?;
        Ok((kept, sum))
    }

    /// `counts` makes a function that says what `visit` would of an event.
    pub(super) fn tail<C>(
        &self,
        last: Last,
        counts: impl Fn() -> C + Sync,
        visit: &mut impl Visit<'t>,
    ) -> io::Result<()>
    where
        C: FnMut(&Context<'_, 't>) -> bool + Send,
    {
        let (Last::Instructions(wanted) | Last::Calls(wanted) | Last::Packets(wanted)) = last;
        let distances = std::iter::successors(Some((wanted / 8).max(4 << 10)), |it: &u64| {
            it.checked_mul(16)
        });
        let near =
            distances.map_while(|distance| self.can_seek().then(|| self.near_end(distance))?);
        let mut attempts = near
            .chain([Walk {
                selection: self.selection.clone(),
                ..*self
            }])
            .peekable();
        while let Some(walk) = attempts.next() {
            let (kept, sum) = walk.survey(last, wanted, &counts)?;
            if sum <= wanted && attempts.peek().is_some() {
                continue;
            }
            let windows = vec![Window::default(); self.trace.threads().len()];
            let skip = (sum > wanted).then(|| sum - wanted);
            let mut stitcher = Stitcher::new(
                &walk,
                Tail {
                    last,
                    skip,
                    windows,
                    visit,
                },
            );
            return match kept.front() {
                Some(&Kept {
                    number: first,
                    slice: None,
                    ..
                }) => walk.with_pool(|pool| {
                    walk.plan(pool, |_, number, slice| {
                        if number < first {
                            Ok(())
                        } else {
                            stitcher.replay(&slice)
                        }
                    })
                }),
                _ => kept
                    .iter()
                    .flat_map(|it| &it.slice)
                    .try_for_each(|slice| stitcher.replay(slice)),
            };
        }
        Ok(())
    }
}
