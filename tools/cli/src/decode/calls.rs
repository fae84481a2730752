// SPDX-License-Identifier: MIT OR Apache-2.0

//! Lists calls, indented by their depth.

use anyhow::Result;
use hypertrace_trace::{Context, Entry, Event, Fold, Function, State};
use serde_json::json;

use super::json;
use super::listing::{Listing, put};
use super::sieve::Sieve;
use crate::labels::{ByIndex, label};
use crate::reading::Needs;
use crate::terminal::{self, escape};

/// Deeper calls show their depth as a number.
const MAX_INDENT: usize = 48;
/// How many lines stay of a long run that is no call, at its start and at its end.
const KEPT: [usize; 2] = [1, 3];

/// Lines of which the end of a trace may have one for each frame of a deep stack.
#[derive(Clone, Copy, PartialEq)]
enum Filler {
    Ongoing,
    Return,
}

pub struct Calls<'r> {
    listing: Listing<'r>,
    sieve: Sieve<'r>,
    lists_returns: bool,
    labels: ByIndex<Box<str>>,
    /// Whether runs of fillers are cut short.
    is_brief: bool,
    /// The kind of the last lines, and where each begins.
    run: Option<(Filler, Vec<usize>)>,
}

impl<'r> Calls<'r> {
    pub fn new(listing: Listing<'r>, sieve: Sieve<'r>, lists_returns: bool) -> Self {
        let is_brief = listing.reading.selection.last.is_some();
        Self {
            listing,
            sieve,
            lists_returns,
            labels: ByIndex::default(),
            is_brief,
            run: None,
        }
    }

    /// Prepares for a line that is a `filler`, or any other.
    #[inline(never)]
    fn abridge(&mut self, filler: Option<Filler>) {
        let ended = self.run.take_if(|(kind, _)| Some(*kind) != filler);
        if let Some((kind, starts)) =
            ended.filter(|(_, starts)| starts.len() > KEPT[0] + KEPT[1] + 1)
        {
            let count = starts.len() - KEPT[0] - KEPT[1];
            let what = if kind == Filler::Ongoing {
                "ongoing calls"
            } else {
                "returns"
            };
            let remark = match self.listing.is_json {
                true => format!("{}\n", json!({"type": "omitted", "count": count})),
                false => format!("# ... {count} more {what}\n"),
            };
            self.listing
                .buffer
                .splice(starts[KEPT[0]]..starts[KEPT[0] + count], remark.bytes());
        }
        if let Some(filler) = filler {
            self.run
                .get_or_insert((filler, Vec::new()))
                .1
                .push(self.listing.buffer.len());
        }
    }

    #[inline(always)]
    fn begin(&mut self, context: &Context, function: &Function, prefix: &str) {
        let (listing, depth) = (&mut self.listing, context.stack.len());
        listing.stamp(context.time, context.thread.tid);
        // A copy of a fixed size takes no call.
        let end = listing.buffer.len() + 2 * depth.min(MAX_INDENT);
        listing.put(&[b' '; 2 * MAX_INDENT]);
        listing.buffer.truncate(end);
        if depth > MAX_INDENT {
            put!(listing, "[{depth}] ");
        }
        listing.put(prefix.as_bytes());
        listing.put(
            self.labels
                .get(function.index(), || escape(&label(function)).into())
                .as_bytes(),
        );
    }

    #[inline(always)]
    fn enter(&mut self, context: &Context, function: &Function, entry: Entry) {
        if self.is_brief {
            self.abridge((entry == Entry::Ongoing).then_some(Filler::Ongoing));
        }
        if self.listing.is_json {
            return self.listing.object(&json::call(
                self.listing.reading,
                context,
                function,
                entry,
            ));
        }
        self.begin(context, function, "");
        match entry {
            Entry::TailCall => self.listing.put(b" [tail call]"),
            Entry::Interrupt => self.listing.put(b" [interrupt]"),
            Entry::Inlined => self.listing.put(b" [inlined]"),
            Entry::Ongoing if function.is_inlined() => self.listing.put(b" [inlined] [ongoing]"),
            Entry::Ongoing => self.listing.put(b" [ongoing]"),
            _ => {}
        }
        self.listing.end_line();
    }

    #[inline(never)]
    fn leave(&mut self, context: &Context, function: &Function, duration: Option<u64>) {
        if self.is_brief {
            self.abridge(Some(Filler::Return));
        }
        if self.listing.is_json {
            return self.listing.object(&json::end_of_call(
                self.listing.reading,
                context,
                function,
                duration,
            ));
        }
        self.begin(context, function, "<- ");
        if let Some(duration) = duration {
            put!(self.listing, " {}", terminal::duration(duration));
        }
        self.listing.end_line();
    }

    /// Lists the calls that took at least `shortest` nanoseconds, each as soon as that is certain.
    pub fn list_long(mut self, shortest: u64) -> Result<()> {
        let reading = self.listing.reading;
        // For each thread, how and when its frames began, and how many of them have been listed.
        let mut threads = ByIndex::<(Vec<(Entry, Option<u64>)>, usize)>::default();
        let walked = reading.walk(&reading.selection, Needs::CALLS, |context, event| {
            let (open, listed) = threads.get(context.thread.index(), Default::default);
            let is_long = match *event {
                Event::Enter(entry) => {
                    open.push((entry, context.time));
                    false
                }
                Event::Leave { duration } => {
                    let lasted = open
                        .last()
                        .and_then(|(_, since)| context.time?.checked_sub((*since)?));
                    *listed == open.len() || duration.or(lasted) >= Some(shortest)
                }
                Event::Elapsed(ns, state) => state != State::OnCpu && ns >= shortest,
                Event::Run(_) => false,
                _ => true,
            };
            while is_long && let Some(&(entry, time)) = open.get(*listed) {
                *listed += 1;
                let mut then = context.cut_to(*listed);
                then.time = time;
                self.event(&then, &Event::Enter(entry));
            }
            if is_long {
                self.event(context, event);
            }
            if let Event::Leave { .. } = event {
                open.pop();
                *listed = open.len().min(*listed);
            }
            if self.run.is_some() {
                Ok(())
            } else {
                self.listing.flush_if_full()
            }
        });
        self.abridge(None);
        self.listing.flush()?;
        walked
    }
}

impl<'t> Fold<'t> for Calls<'_> {
    type Part = Vec<u8>;
    const SLICE: usize = 32 << 10;

    #[inline(always)]
    fn event(&mut self, context: &Context<'_, 't>, event: &Event<'t>) {
        match (*event, context.stack.last()) {
            (Event::Enter(entry), Some(top)) if self.sieve.lets_through(context) => {
                self.enter(context, top.function, entry)
            }
            (Event::Leave { duration }, Some(top))
                if self.lists_returns && self.sieve.lets_through(context) =>
            {
                self.leave(context, top.function, duration)
            }
            (
                Event::Enter(_)
                | Event::Leave { .. }
                | Event::Run(_)
                | Event::Elapsed(_, State::OnCpu),
                _,
            ) => {}
            _ => {
                self.abridge(None);
                self.listing.remark(context, event);
            }
        }
    }

    fn resume(&mut self, _: &Context) {}

    fn suspend(&mut self, _: &Context) {}

    fn part(&mut self) -> Vec<u8> {
        self.abridge(None);
        self.listing.take()
    }

    #[inline(always)]
    fn counts(&mut self, context: &Context) -> bool {
        self.sieve.lets_through(context)
    }
}
