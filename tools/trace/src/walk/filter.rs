// SPDX-License-Identifier: MIT OR Apache-2.0

//! Narrows the events down to a selection, and keeps what is left balanced.

use std::io;
use std::ops::Range;

use super::event::{Context, Entry, Event, Frame};
use super::{Selection, Visit};
use crate::Function;

/// Remembers the answer to one question about each function.
#[derive(Default)]
pub(super) struct Answers(Vec<Option<bool>>);

impl Answers {
    #[inline]
    pub fn get(&mut self, function: &Function, ask: impl FnOnce(&Function) -> bool) -> bool {
        if self.0.len() <= function.index() {
            self.0.resize(function.index() + 1, None);
        }
        *self.0[function.index()].get_or_insert_with(|| ask(function))
    }
}

/// One call, on whichever thread it goes on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Call(u64, u32, u32);

impl Call {
    pub fn of(frame: &Frame) -> Self {
        Self(frame.called, frame.serial, frame.index)
    }
}

/// The part of one thread's stack that is selected.
#[derive(Clone, Default)]
pub(super) struct Window {
    /// The depth of the outermost selected frame.
    pub root: Option<usize>,
    /// The frames that the visitor has been told of.
    pub shown: Range<usize>,
    /// Those below this depth were shown only after their calls.
    late: usize,
    /// The depth of the outermost frame that is the tracer's.
    hidden: Option<usize>,
}

impl Window {
    /// Tells the visitor of the frames from the root up to `depth`.
    fn show<'t>(
        &mut self,
        context: &Context<'_, 't>,
        depth: usize,
        visit: &mut impl Visit<'t>,
    ) -> io::Result<()> {
        let Some(root) = self.root else { return Ok(()) };
        if self.shown.is_empty() {
            (self.shown, self.late) = (root..root, depth);
        }
        while self.shown.end < depth {
            self.shown.end += 1;
            let stack = &context.stack[self.shown.clone()];
            visit.visit(
                &Context { stack, ..*context },
                &Event::Enter(Entry::Ongoing),
            )?;
        }
        Ok(())
    }

    /// Takes back the frames that the visitor was told of.
    fn hide<'t>(
        &mut self,
        context: &Context<'_, 't>,
        visit: &mut impl Visit<'t>,
    ) -> io::Result<()> {
        while !self.shown.is_empty() {
            let stack = &context.stack[self.shown.clone()];
            visit.visit(
                &Context { stack, ..*context },
                &Event::Leave { duration: None },
            )?;
            self.shown.end -= 1;
        }
        Ok(())
    }

    /// Shows a selected event, after the frames that it needs.
    pub fn pass<'t>(
        &mut self,
        context: &Context<'_, 't>,
        mut event: Event<'t>,
        visit: &mut impl Visit<'t>,
    ) -> io::Result<()> {
        let depth = context.stack.len();
        let (known, time) = match event {
            Event::Enter(_) => (depth - 1, context.time),
            Event::Elapsed(ns, _) => (depth, context.time.map(|now| now - ns)),
            _ => (depth, context.time),
        };
        self.show(&Context { time, ..*context }, known, visit)?;
        match &mut event {
            Event::Enter(_) => (self.shown.end, self.late) = (depth, self.late.min(depth - 1)),
            Event::Leave { duration } => {
                *duration = duration.filter(|_| depth > self.late);
                self.shown.end = depth - 1;
            }
            _ => {}
        }
        let stack = &context.stack[self.root.unwrap_or(depth)..];
        visit.visit(&Context { stack, ..*context }, &event)
    }
}

pub(super) struct Filter<'a> {
    selection: &'a Selection,
    /// The only call to show, if the slowest is selected.
    call: Option<Call>,
    is_selected: Answers,
    is_tracer: Answers,
}

impl<'a> Filter<'a> {
    /// `None` if all events of the snapshots that are walked would pass.
    pub fn new(selection: &'a Selection, call: Option<Call>) -> Option<Self> {
        let all = Selection {
            snapshot: selection.snapshot,
            last: selection.last,
            ..Selection::default()
        };
        (*selection != all).then(|| Self {
            selection,
            call,
            is_selected: Answers::default(),
            is_tracer: Answers::default(),
        })
    }

    fn is_root(&mut self, frame: &Frame) -> bool {
        match &self.selection.function {
            _ if self.selection.slowest => self.call == Some(Call::of(frame)),
            Some(name) => self
                .is_selected
                .get(frame.function, |it| it.is_called(name)),
            None => true,
        }
    }

    #[inline(never)]
    pub fn event<'t>(
        &mut self,
        window: &mut Window,
        mut context: Context<'_, 't>,
        mut event: Event<'t>,
        visit: &mut impl Visit<'t>,
    ) -> io::Result<()> {
        let (selection, depth) = (self.selection, context.stack.len());
        match (&mut event, context.stack.last()) {
            (Event::Snapshot(_), _) => return visit.visit(&context, &event),
            (Event::Enter(_), Some(frame)) if window.hidden.is_none() => {
                if selection.without_tracer
                    && self.is_tracer.get(frame.function, Function::is_tracer)
                {
                    window.hidden = Some(depth - 1);
                } else if window.root.is_none() && self.is_root(frame) {
                    window.root = Some(depth - 1);
                }
            }
            // A coroutine's call may have begun before the selection, and been resumed within it.
            (Event::Leave { duration }, Some(frame)) => {
                *duration = duration.filter(|_| selection.has_time(frame.called))
            }
            _ => {}
        }
        context = context.cut_to(window.hidden.unwrap_or(depth));
        let is_hidden = window.hidden.is_some()
            && matches!(event, Event::Enter(_) | Event::Leave { .. } | Event::Run(_));
        let placed = (window.root.is_some() || selection.function.is_none() && !selection.slowest)
            && selection.has_thread(context.thread)
            && selection.has_cpu(context.cpu);
        let at = |time| Context {
            time: Some(time),
            ..context
        };
        match (event, &selection.time, context.time) {
            // Time may pass into the selection, out of it, or both.
            (Event::Elapsed(ns, state), Some(time), Some(now)) if placed => {
                let (since, until) = ((now - ns).max(time.start), now.min(time.end));
                if since < until {
                    window.pass(&at(until), Event::Elapsed(until - since, state), visit)?;
                }
                if now >= time.end {
                    window.hide(&at(time.end), visit)?;
                }
            }
            _ if !(placed && selection.has_time(context.time.unwrap_or(0))) => {
                window.hide(&context, visit)?
            }
            _ if is_hidden => window.show(&context, context.stack.len(), visit)?,
            _ => window.pass(&context, event, visit)?,
        }
        if let Event::Leave { .. } = event {
            for outermost in [&mut window.root, &mut window.hidden] {
                outermost.take_if(|outermost| *outermost == depth - 1);
            }
        }
        Ok(())
    }
}
