// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds the slowest call of a selection.

use std::io;

use super::event::{Context, Event};
use super::filter::{Answers, Call};
use super::{Fold, Selection, Walk};

struct Survey<'a> {
    selection: &'a Selection,
    is_selected: Answers,
    slowest: Option<(u64, Call)>,
}

impl<'t> Fold<'t> for Survey<'_> {
    type Part = Option<(u64, Call)>;

    #[inline(always)]
    fn event(&mut self, context: &Context<'_, 't>, event: &Event<'t>) {
        let selection = self.selection;
        if let (
            &Event::Leave {
                duration: Some(duration),
            },
            Some(frame),
        ) = (event, context.stack.last())
            && self.slowest.is_none_or(|(longest, _)| duration > longest)
            && (selection.function.as_ref()).is_none_or(|name| {
                self.is_selected
                    .get(frame.function, |it| it.is_called(name))
            })
            && selection.has_thread(context.thread)
            && selection.has_cpu(context.cpu)
            && selection.has_time(frame.called)
            && selection.has_time(context.time.unwrap_or(0))
        {
            self.slowest = Some((duration, Call::of(frame)));
        }
    }

    fn part(&mut self) -> Self::Part {
        self.slowest.take()
    }
}

impl Walk<'_, '_> {
    pub(super) fn slowest_call(&self) -> io::Result<Option<Call>> {
        let selection = Selection {
            snapshot: self.selection.snapshot,
            time: self.selection.time.clone(),
            ..Selection::default()
        };
        let mut all = Walk { selection, ..*self };
        (all.options.blocks, all.options.inline) = (false, false);
        let survey = || Survey {
            selection: &self.selection,
            is_selected: Answers::default(),
            slowest: None,
        };
        let mut slowest: Option<(u64, Call)> = None;
        all.in_parallel(survey, |_, _, found| {
            slowest = found
                .filter(|found| slowest.is_none_or(|(longest, _)| found.0 > longest))
                .or(slowest);
            Ok(())
        })?;
        Ok(slowest.map(|(_, call)| call))
    }
}
