// SPDX-License-Identifier: MIT OR Apache-2.0

//! Walks through a trace in the order of time, with each thread's call stack.

mod absence;
mod block;
mod coroutines;
mod event;
mod filter;
mod fold;
mod inlined;
mod lane;
mod result;
mod select;
mod slice;
mod slowest;
mod stack;
mod stitch;
mod tail;
mod thread;

use std::io;
use std::num::NonZeroUsize;

pub use block::Exit;
pub use event::{Cause, Context, Entry, Event, Frame, Gap, Run, State};
use filter::Call;
pub use fold::Fold;
use fold::{Whole, Worker};
use lane::Lane;
pub use select::{Last, Selection};
use slice::{Phase, Planner, Slice};
use stitch::Stitcher;
use thread::Common;

use crate::Trace;
use crate::flow::{Blocks, Cache, Feeds, Pool, Position};
use crate::recording::Stream;

/// What follows the flow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Engine {
    /// Our block-caching decoder. Where it loses the flow, libipt gets a try.
    #[default]
    Cached,
    /// Intel's libipt, which is far slower.
    Libipt,
}

/// How to walk. The events are the same for any number of threads.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Options<'a> {
    /// Whether each [`Run`] is one block, with its address. Otherwise they are only counts.
    pub blocks: bool,
    /// Whether inlined functions get frames.
    pub inline: bool,
    /// Whether stacks must be whole. Otherwise a walk may jump to the selected time or the end, and
    /// knows nothing of the calls before.
    pub stacks: bool,
    /// How many threads decode: one for each CPU by default.
    pub threads: NonZeroUsize,
    /// What follows the flow.
    pub engine: Engine,
    /// Is told of each further number of bytes decoded. See [`Selection::passes`].
    pub progress: Option<&'a (dyn Fn(u64) + Sync)>,
}

impl Default for Options<'_> {
    fn default() -> Self {
        let threads = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        Self {
            blocks: false,
            inline: false,
            stacks: true,
            threads,
            engine: Engine::default(),
            progress: None,
        }
    }
}

/// Where a stitcher's events go. The methods are those of [`Fold`].
trait Visit<'t> {
    /// Whether only the state after each slice is wanted, and not the events.
    const PLANS: bool = false;
    const SUMS: bool = false;

    fn visit(&mut self, context: &Context<'_, 't>, event: &Event<'t>) -> io::Result<()>;

    fn resume(&mut self, _context: &Context<'_, 't>) {}

    fn suspend(&mut self, _context: &Context<'_, 't>) {}

    fn end_slice(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn counts(&mut self, _context: &Context<'_, 't>) -> bool {
        true
    }
}

type Visitor<'a, 't> = dyn FnMut(&Context<'_, 't>, &Event<'t>) -> io::Result<()> + 'a;

impl<'t> Visit<'t> for &mut Visitor<'_, 't> {
    #[inline]
    fn visit(&mut self, context: &Context<'_, 't>, event: &Event<'t>) -> io::Result<()> {
        fold::note_shown(context, event);
        self(context, event)
    }
}

/// Where a walk begins.
#[derive(Clone, Copy)]
enum Origin {
    Start,
    Time(u64),
    /// For a trace without time, whose streams come one after the other.
    InLastStream(Position),
}

/// One pass over a trace.
struct Walk<'a, 't> {
    trace: &'t Trace,
    selection: Selection,
    options: Options<'a>,
    origin: Origin,
    /// The slowest call, if that is selected.
    call: Option<Call>,
    /// See [`Fold::SLICE`].
    slice: usize,
}

impl Trace {
    /// Shows `visit` the selected events of the Intel PT data. Its error ends the walk.
    pub fn walk<'t>(
        &'t self,
        selection: &Selection,
        options: &Options,
        mut visit: impl FnMut(&Context<'_, 't>, &Event<'t>) -> io::Result<()>,
    ) -> io::Result<()> {
        self.walk_with(selection, options, &mut visit)
    }

    fn walk_with<'t>(
        &'t self,
        selection: &Selection,
        options: &Options,
        mut visit: &mut Visitor<'_, 't>,
    ) -> io::Result<()> {
        let walk = Walk::new(self, selection, options, 64 << 10)?;
        match selection.last {
            Some(last) => walk.tail(last, || |_: &Context| true, &mut visit),
            None => walk.in_turn(visit).map(drop),
        }
    }

    /// Shares the events of a [`walk`](Self::walk) out among visitors from `make`, one for each
    /// thread, and returns those. `sink` gets their parts in order, and its error ends the walk.
    pub fn fold<'t, F: Fold<'t>>(
        &'t self,
        selection: &Selection,
        options: &Options,
        make: impl Fn() -> F + Sync,
        mut sink: impl FnMut(F::Part) -> io::Result<()>,
    ) -> io::Result<Vec<F>> {
        let walk = Walk::new(self, selection, options, F::SLICE)?;
        match selection.last {
            Some(last) => {
                let counts = || {
                    let mut fold = make();
                    move |context: &Context<'_, 't>| fold.counts(context)
                };
                let mut whole = Whole(make(), sink);
                walk.tail(last, counts, &mut whole).map(|()| vec![whole.0])
            }
            None if options.threads.get() == 1 => Ok(vec![walk.in_turn(Whole(make(), sink))?.0]),
            None => walk.in_parallel(make, |_, _, part| sink(part)),
        }
    }
}

impl<'a, 't> Walk<'a, 't> {
    fn new(
        trace: &'t Trace,
        selection: &Selection,
        options: &Options<'a>,
        slice: usize,
    ) -> io::Result<Self> {
        let mut walk = Self {
            trace,
            selection: selection.clone(),
            options: *options,
            origin: Origin::Start,
            call: None,
            slice,
        };
        if selection.slowest {
            walk.call = walk.slowest_call()?;
        }
        if let Some(time) = selection.time.as_ref().filter(|_| walk.can_seek()) {
            walk.origin = Origin::Time(time.start);
        }
        Ok(walk)
    }

    fn can_seek(&self) -> bool {
        !(self.options.stacks || self.selection.needs_stacks())
    }

    fn streams(&self) -> impl Iterator<Item = &'t Stream> {
        self.trace
            .streams
            .iter()
            .filter(|stream| self.selection.has_snapshot(stream))
    }

    fn with_pool<R>(&self, body: impl FnOnce(&mut Pool<'_, 't, Worker<'t, ()>>) -> R) -> R {
        let cache = Cache::new(&self.trace.code, self.options.inline);
        Pool::with(
            self.options.threads.get(),
            || Worker(Blocks::new(&cache), ()),
            body,
        )
        .0
    }

    /// Shows `visit` all the events on this thread, while others decode.
    fn in_turn<V: Visit<'t>>(&self, visit: V) -> io::Result<V> {
        let mut stitcher = Stitcher::new(self, visit);
        self.with_pool(|pool| {
            self.drive(pool, &mut stitcher, |_, stitcher, phase, lanes| {
                stitcher.perform(phase, lanes)
            })
        })?;
        Ok(stitcher.visit)
    }

    /// Gives `each` the slices that reach the selected time, with their numbers.
    fn plan<'q, 'p, W: AsMut<Blocks<'t>> + Send>(
        &self,
        pool: &mut Pool<'q, 'p, W>,
        mut each: impl FnMut(&mut Pool<'q, 'p, W>, usize, Slice<'t>) -> io::Result<()>,
    ) -> io::Result<()>
    where
        't: 'p,
    {
        let (window, mut number) = (self.selection.window(), 0);
        self.drive(
            pool,
            &mut Stitcher::new(self, Planner),
            |pool, planner, phase, lanes| {
                let slice = planner.plan(phase, lanes, &window)?;
                number += 1;
                if slice.end < window.start {
                    Ok(())
                } else {
                    each(pool, number, slice)
                }
            },
        )
    }

    /// Keeps the lanes of each snapshot filled, and has `perform` take `stitcher` through the slices.
    fn drive<'q, 'p, 's, W: AsMut<Blocks<'t>> + Send, V: Visit<'t>>(
        &self,
        pool: &mut Pool<'q, 'p, W>,
        stitcher: &mut Stitcher<'s, 't, V>,
        mut perform: impl FnMut(
            &mut Pool<'q, 'p, W>,
            &mut Stitcher<'s, 't, V>,
            Phase,
            &mut [Lane<'t>],
        ) -> io::Result<()>,
    ) -> io::Result<()>
    where
        't: 'p,
    {
        let trace = self.trace;
        let streams = match self.origin {
            Origin::Start => {
                Vec::from_iter(self.streams().map(|stream| (stream, Position::default())))
            }
            Origin::Time(time) => Vec::from_iter(
                self.streams()
                    .map(|stream| (stream, Position::before_time(stream, trace.timing, time))),
            ),
            Origin::InLastStream(position) => {
                Vec::from_iter(self.streams().last().map(|stream| (stream, position)))
            }
        };
        let Options {
            blocks,
            inline,
            stacks,
            threads,
            engine,
            progress,
        } = self.options;
        let options = Options {
            blocks,
            inline,
            stacks,
            threads,
            engine,
            progress: None,
        };
        for streams in streams.chunk_by(|a, b| a.0.snapshot == b.0.snapshot) {
            stitcher.threads.fill(None);
            stitcher.common = self.common(streams);
            perform(pool, stitcher, Phase::Opening, &mut [])?;
            let mut feeds = Feeds::new(trace, streams, options, V::PLANS);
            let mut lanes = Vec::from_iter(
                streams
                    .iter()
                    .enumerate()
                    .map(|(index, (stream, _))| Lane::new(trace, stream, index)),
            );
            while !lanes.is_empty() {
                for lane in &mut lanes {
                    let index = lane.index;
                    lane.refill(self.slice, || {
                        feeds.next(index, pool, |bytes| {
                            _ = progress.inspect(|tell| tell(bytes))
                        })
                    });
                }
                perform(pool, stitcher, Phase::Running, &mut lanes)?;
                lanes.retain(|lane| !lane.is_done);
            }
            perform(pool, stitcher, Phase::Closing, &mut [])?;
        }
        Ok(())
    }

    fn common(&self, streams: &[(&Stream, Position)]) -> Common<'t> {
        let snapshot = streams[0].0.snapshot;
        let begin = streams
            .iter()
            .filter_map(|(stream, _)| self.trace.first_time(stream))
            .min();
        let begin = begin.filter(|_| snapshot != 0).unwrap_or(0);
        Common {
            snapshot,
            origin: if let Origin::Time(time) = self.origin {
                Some(time)
            } else {
                None
            },
            has_wrapped: streams.iter().any(|(stream, _)| stream.has_wrapped),
            untraced: self
                .trace
                .tasks
                .untraced
                .partition_point(|gap| gap.time.start < begin),
            ..Common::default()
        }
    }
}
