// SPDX-License-Identifier: MIT OR Apache-2.0

//! The calls between one function and its callers, or its callees.

use anyhow::{Result, ensure};
use hypertrace_trace::{Context, Entry, Event, Fold, Function};

use super::cost::Meter;
use super::profile::FunctionProfile;
use crate::labels::ByIndex;
use crate::reading::{Inline, Needs, Reading};

#[derive(Clone, Copy, PartialEq)]
pub enum Relation {
    Callers,
    Callees,
}

struct Relatives<'a, 't> {
    name: &'a str,
    relation: Relation,
    is_named: ByIndex<bool>,
    was_found: bool,
    rows: ByIndex<FunctionProfile<'t>>,
    threads: ByIndex<Meter>,
}

impl<'t> Relatives<'_, 't> {
    /// The function that the call of the last frame counts for.
    fn relative(&mut self, context: &Context<'_, 't>) -> Option<&'t Function> {
        let mut is_named =
            |it: &Function| *self.is_named.get(it.index(), || it.is_called(self.name));
        let callee = context.stack.last()?.function;
        self.was_found |= is_named(callee);
        let caller = context.stack[context.stack.len().checked_sub(2)?].function;
        match self.relation {
            Relation::Callers => is_named(callee).then_some(caller),
            Relation::Callees => is_named(caller).then_some(callee),
        }
    }
}

impl<'t> Fold<'t> for Relatives<'_, 't> {
    type Part = ();

    fn event(&mut self, context: &Context<'_, 't>, event: &Event<'t>) {
        let relative = matches!(event, Event::Enter(_) | Event::Leave { .. })
            .then(|| self.relative(context))
            .flatten();
        let meter = self.threads.get(context.thread.index(), Meter::default);
        let row = relative.map(|it| self.rows.get(it.index(), || FunctionProfile::new(it)));
        match (*event, row) {
            (Event::Enter(entry), row) => {
                meter.enter(relative.map(Function::index));
                row.into_iter()
                    .for_each(|row| row.calls += u64::from(entry != Entry::Ongoing));
            }
            (Event::Leave { duration }, Some(row)) => {
                row.total = row.total.plus(meter.leave().unwrap_or_default());
                duration
                    .into_iter()
                    .for_each(|duration| row.add_duration(context, duration));
            }
            (Event::Leave { .. }, None) => _ = meter.leave(),
            _ => meter.cost.add(event),
        }
    }

    fn part(&mut self) {}
}

/// For each relative, the calls between it and the function `name`. They have no cost of their own.
pub fn find<'t>(
    reading: &'t Reading,
    name: &str,
    relation: Relation,
) -> Result<Vec<FunctionProfile<'t>>> {
    let make = || Relatives {
        name,
        relation,
        is_named: ByIndex::default(),
        was_found: false,
        rows: ByIndex::default(),
        threads: ByIndex::default(),
    };
    let pass = |inline| {
        reading.fold(
            Needs {
                inline,
                warning_of_gaps: inline == Inline::OnRequest,
                ..Needs::CALLS
            },
            make,
            Ok,
        )
    };
    let was_found = |folds: &[Relatives]| folds.iter().any(|fold| fold.was_found);
    let mut folds = pass(Inline::OnRequest)?;
    if !was_found(&folds) && reading.inline.is_none() {
        folds = pass(Inline::UnlessRefused)?;
    }
    ensure!(
        was_found(&folds),
        "the selection has no call of {name}; {}",
        reading.advice_on(name)
    );
    let mut rows = ByIndex::default();
    folds
        .into_iter()
        .for_each(|fold| rows.merge(fold.rows, FunctionProfile::merge));
    Ok(rows.into_values().collect())
}
