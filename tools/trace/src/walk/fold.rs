// SPDX-License-Identifier: MIT OR Apache-2.0

//! Has many threads see the events of a walk, each those of some slices.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use super::event::{Context, Entry, Event};
use super::slice::Slice;
use super::stitch::Stitcher;
use super::{Visit, Walk};
use crate::flow::{Blocks, Cache, Pool, Priority, Ticket};

/// A visitor of which there may be one for each decoding thread. See [`Trace::fold`](crate::Trace::fold).
///
/// A walk is cut into *slices*, and each goes to any one of them. The result must not depend on
/// where the cuts are, or on who gets which slice.
pub trait Fold<'t>: Send {
    /// What a slice yields that has to be kept in order, such as text.
    type Part: Send;

    /// How many blocks or calls a slice has, roughly. It must be a multiple of 1024.
    const SLICE: usize = 64 << 10;

    /// Whether it only adds costs up. Inlined functions may then come in [`Context::unframed`] and
    /// [`Event::Unframed`] in place of frames, which is much quicker.
    const SUMS: bool = false;

    /// Takes an event, as the visitor of [`Trace::walk`](crate::Trace::walk) does.
    fn event(&mut self, context: &Context<'_, 't>, event: &Event<'t>);

    /// Takes a thread's stack before a slice that continues another visitor's. By default the frames
    /// are entered, as ongoing.
    fn resume(&mut self, context: &Context<'_, 't>) {
        for depth in 1..=context.stack.len() {
            self.event(&context.cut_to(depth), &Event::Enter(Entry::Ongoing));
        }
    }

    /// Takes the stack after such a slice. By default the frames are left, without a duration.
    fn suspend(&mut self, context: &Context<'_, 't>) {
        for depth in (1..=context.stack.len()).rev() {
            self.event(&context.cut_to(depth), &Event::Leave { duration: None });
        }
    }

    /// Gives the part for the slice that has just ended.
    fn part(&mut self) -> Self::Part;

    /// Whether a call or instructions count towards [`Selection::last`](crate::Selection::last).
    fn counts(&mut self, _context: &Context<'_, 't>) -> bool {
        true
    }
}

#[inline(always)]
pub(super) fn note_shown(context: &Context, event: &Event) {
    if let (Event::Enter(_), Some(frame)) = (event, context.stack.last()) {
        frame.function.note_shown();
    }
}

/// A fold that sees all the slices, and where its parts go.
pub(super) struct Whole<F, S>(pub F, pub S);

impl<'t, F: Fold<'t>, S: FnMut(F::Part) -> io::Result<()>> Visit<'t> for Whole<F, S> {
    const SUMS: bool = F::SUMS;

    #[inline(always)]
    fn visit(&mut self, context: &Context<'_, 't>, event: &Event<'t>) -> io::Result<()> {
        note_shown(context, event);
        self.0.event(context, event);
        Ok(())
    }

    fn end_slice(&mut self) -> io::Result<()> {
        self.1(self.0.part())
    }

    fn counts(&mut self, context: &Context<'_, 't>) -> bool {
        self.0.counts(context)
    }
}

/// A fold that sees some of them.
struct Share<F>(F);

impl<'t, F: Fold<'t>> Visit<'t> for Share<F> {
    const SUMS: bool = F::SUMS;

    #[inline(always)]
    fn visit(&mut self, context: &Context<'_, 't>, event: &Event<'t>) -> io::Result<()> {
        note_shown(context, event);
        self.0.event(context, event);
        Ok(())
    }

    fn resume(&mut self, context: &Context<'_, 't>) {
        self.0.resume(context)
    }

    fn suspend(&mut self, context: &Context<'_, 't>) {
        self.0.suspend(context)
    }
}

/// The state of a decoding thread.
pub(super) struct Worker<'t, T>(pub Blocks<'t>, pub T);

impl<'t, T> AsMut<Blocks<'t>> for Worker<'t, T> {
    fn as_mut(&mut self) -> &mut Blocks<'t> {
        &mut self.0
    }
}

type Replayer<'a, 't, F> = Worker<'t, Stitcher<'a, 't, Share<F>>>;

impl<'t> Walk<'_, 't> {
    /// Has the slices replayed by the pool's threads. `sink` gets each with its number and its part.
    pub(super) fn in_parallel<'w, F: Fold<'t> + 'w>(
        &'w self,
        make: impl Fn() -> F + Sync,
        mut sink: impl FnMut(usize, Arc<Slice<'t>>, F::Part) -> io::Result<()>,
    ) -> io::Result<Vec<F>> {
        let cache = Cache::new(&self.trace.code, self.options.inline);
        let worker = || Worker(Blocks::new(&cache), Stitcher::new(self, Share(make())));
        let (result, workers) = Pool::with(self.options.threads.get(), worker, |pool| {
            let mut waiting = VecDeque::<(_, Ticket<'w, _, (_, io::Result<_>)>)>::new();
            let mut hand_on = |waiting: &mut VecDeque<(_, Ticket<'w, _, (_, io::Result<_>)>)>,
                               pool: &mut Pool<'_, 'w, _>,
                               most| {
                while let Some((number, ticket)) = waiting.pop_front() {
                    match if waiting.len() >= most {
                        Ok(ticket.wait(pool))
                    } else {
                        ticket.poll(pool)
                    } {
                        Ok((slice, part)) => sink(number, slice, part?)?,
                        Err(ticket) => {
                            waiting.push_front((number, ticket));
                            break;
                        }
                    }
                }
                io::Result::Ok(())
            };
            self.plan(pool, |pool, number, slice| {
                let replay = |Worker(_, stitcher): &mut Replayer<'w, 't, F>| {
                    let part = stitcher.replay(&slice).map(|()| stitcher.visit.0.part());
                    (Arc::new(slice), part)
                };
                waiting.push_back((number, pool.order(Priority::High, replay)));
                hand_on(&mut waiting, pool, pool.threads + 2)
            })?;
            hand_on(&mut waiting, pool, 0)
        });
        result.map(|()| {
            workers
                .into_iter()
                .map(|Worker(_, stitcher)| stitcher.visit.0)
                .collect()
        })
    }
}
