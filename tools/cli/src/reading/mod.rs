// SPDX-License-Identifier: MIT OR Apache-2.0

//! An open trace, and the ways in which commands go through it.

mod args;

use std::collections::BTreeSet;
use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
pub use args::{Args, Choice, SearchArgs};
use hypertrace_record::signal_name;
use hypertrace_trace::{
    Context, Event, Fold, Function, Last, Options, Sample, Selection, Signal, Snapshot, Thread,
    Trace, nearest_names,
};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::terminal;

/// Work that is done sooner shows no progress bar.
const PATIENCE: Duration = Duration::from_millis(400);

/// `snapshot 2: REASON`, safe for a terminal.
pub fn describe(snapshot: &Snapshot) -> String {
    let separator = if snapshot.reason.is_empty() { "" } else { ": " };
    let took = snapshot
        .duration
        .map(|ns| format!(", after a call of {}", terminal::duration(ns)));
    format!(
        "snapshot {}{separator}{}{}",
        snapshot.number,
        terminal::escape(&snapshot.reason),
        took.unwrap_or_default()
    )
}

pub fn is_kernel_crash(snapshot: &Snapshot) -> bool {
    matches!(&*snapshot.reason, "oops" | "panic")
}

/// `name (pid 1, tid 2)`.
pub fn describe_thread(thread: &Thread) -> String {
    let name = if thread.name.is_empty() {
        "a task"
    } else {
        &thread.name
    };
    match thread.pid.zip(thread.tid) {
        Some((pid, tid)) => format!("{} (pid {pid}, tid {tid})", terminal::escape(name)),
        None => terminal::escape(name).into(),
    }
}

/// When a walk has frames for inlined functions. Selecting one of them adds them too.
#[derive(Clone, Copy, PartialEq)]
pub enum Inline {
    Never,
    OnRequest,
    UnlessRefused,
}

/// What a command needs of a walk.
#[derive(Clone, Copy)]
pub struct Needs {
    /// The address of every block.
    pub blocks: bool,
    /// Every call since the start of the trace.
    pub stacks: bool,
    pub inline: Inline,
    /// Whether to warn of gaps, since the output cannot show them.
    pub warning_of_gaps: bool,
}

impl Needs {
    pub const CALLS: Self = Self {
        blocks: false,
        stacks: true,
        inline: Inline::OnRequest,
        warning_of_gaps: false,
    };
    pub const BLOCKS: Self = Self {
        blocks: true,
        stacks: false,
        ..Self::CALLS
    };
    pub const BLOCKS_IN_REAL_FRAMES: Self = Self {
        inline: Inline::Never,
        ..Self::BLOCKS
    };
    pub const INLINED_CALLS: Self = Self {
        inline: Inline::UnlessRefused,
        ..Self::CALLS
    };
}

/// What a walk has come across.
#[derive(Clone, Copy, Default)]
struct Seen {
    frame: bool,
    gaps: u64,
}

impl Seen {
    #[inline(always)]
    fn note(&mut self, event: &Event) {
        match event {
            Event::Enter(_) => self.frame = true,
            Event::Gap(_) => self.gaps += 1,
            _ => {}
        }
    }
}

struct Watched<F>(F, Seen);

impl<'t, F: Fold<'t>> Fold<'t> for Watched<F> {
    type Part = (F::Part, Seen);
    const SLICE: usize = F::SLICE;
    const SUMS: bool = F::SUMS;

    #[inline(always)]
    fn event(&mut self, context: &Context<'_, 't>, event: &Event<'t>) {
        self.1.note(event);
        self.0.event(context, event)
    }

    fn resume(&mut self, context: &Context<'_, 't>) {
        self.0.resume(context)
    }

    fn suspend(&mut self, context: &Context<'_, 't>) {
        self.0.suspend(context)
    }

    fn part(&mut self) -> Self::Part {
        (self.0.part(), std::mem::take(&mut self.1))
    }

    #[inline(always)]
    fn counts(&mut self, context: &Context<'_, 't>) -> bool {
        self.0.counts(context)
    }
}

/// An open trace, and the part of it that is wanted.
pub struct Reading {
    pub trace: Trace,
    pub selection: Selection,
    /// Whether a walk may draw a progress bar, if the standard error is a terminal.
    pub show_progress: bool,
    /// The time that output counts from, if the trace has time.
    pub start: Option<u64>,
    /// Whether the user wants inlined functions.
    pub inline: Option<bool>,
    options: Options<'static>,
}

impl Reading {
    /// Nanoseconds since the start of the trace.
    #[inline]
    pub fn since_start(&self, time: Option<u64>) -> Option<u64> {
        Some(time?.saturating_sub(self.start?))
    }

    pub fn jobs(&self) -> usize {
        self.options.threads.get()
    }

    /// Has `pass` go through `selection`, and makes sure that it saw something.
    fn go_through<T>(
        &self,
        selection: &Selection,
        needs: Needs,
        mut pass: impl FnMut(&Options) -> io::Result<(T, Seen)>,
    ) -> Result<T> {
        ensure!(
            self.trace.size() > 0,
            "the file has only LBR samples; this needs an Intel PT trace"
        );
        let style =
            ProgressStyle::with_template("decoding {wide_bar} {bytes}/{total_bytes}, {eta} left")?;
        let bar = ProgressBar::hidden().with_style(style);
        bar.set_length(self.trace.size() * selection.passes());
        let advance = |bytes| {
            if bar.is_hidden() && bar.elapsed() > PATIENCE {
                bar.set_draw_target(ProgressDrawTarget::stderr());
            }
            bar.inc(bytes);
        };
        let mut options: Options = self.options;
        (options.blocks, options.stacks) = (needs.blocks, needs.stacks);
        options.inline = match needs.inline {
            Inline::Never => false,
            Inline::OnRequest => self.inline == Some(true),
            Inline::UnlessRefused => self.inline != Some(false),
        };
        if self.show_progress && io::stderr().is_terminal() {
            options.progress = Some(&advance);
        }
        let mut passed = pass(&options);
        let is_empty = matches!(selection.last, Some(Last::Calls(0) | Last::Instructions(0)));
        let may_be_inlined = selection.function.is_some()
            && !(options.inline || self.inline == Some(false) || is_empty);
        if may_be_inlined && passed.as_ref().is_ok_and(|(_, seen)| !seen.frame) {
            options.inline = true;
            bar.set_position(0);
            passed = pass(&options);
        }
        bar.finish_and_clear();
        let (result, seen) = passed?;
        if !(seen.frame || is_empty) {
            self.complain_of_nothing(selection)?;
        }
        if needs.warning_of_gaps && seen.gaps > 0 {
            terminal::warn(format_args!(
                "what ran during gaps in the trace is missing ({} in all); `hypertrace report` lists them",
                seen.gaps
            ));
        }
        self.warn_of_namesakes();
        Ok(result)
    }

    fn complain_of_nothing(&self, selection: &Selection) -> Result<()> {
        let Some(name) = &selection.function else {
            terminal::warn("no instruction could be decoded in the selection");
            return Ok(());
        };
        self.warn();
        let complete = if selection.slowest { "complete " } else { "" };
        bail!(
            "the selection has no {complete}call of {name}; {}",
            self.advice_on(name)
        );
    }

    /// What to do about a function that was not found.
    pub fn advice_on(&self, name: &str) -> String {
        let (inlined, real): (Vec<_>, Vec<_>) = self
            .trace
            .functions()
            .filter(|it| it.is_called(name))
            .partition(|it| it.is_inlined());
        if real.is_empty() && !inlined.is_empty() {
            return "it is inlined, and only real calls have a duration".into();
        }
        let names = self
            .trace
            .functions()
            .map(|function| function.name().to_owned());
        match &Vec::from_iter(
            nearest_names(name, names)
                .into_iter()
                .filter(|it| it != name),
        )[..]
        {
            [] => "`hypertrace report` lists the functions that ran".into(),
            similar => format!("did you mean {}?", similar.join(" or ")),
        }
    }

    /// Walks `selection` in order. Fails if the function that it names never ran.
    pub fn walk<'t>(
        &'t self,
        selection: &Selection,
        needs: Needs,
        mut visit: impl FnMut(&Context<'_, 't>, &Event<'t>) -> io::Result<()>,
    ) -> Result<()> {
        self.go_through(selection, needs, |options| {
            let mut seen = Seen::default();
            self.trace.walk(selection, options, |context, event| {
                seen.note(event);
                visit(context, event)
            })?;
            Ok(((), seen))
        })
    }

    /// The same for the user's selection, on all the threads.
    pub fn fold<'t, F: Fold<'t>>(
        &'t self,
        needs: Needs,
        make: impl Fn() -> F + Sync,
        mut sink: impl FnMut(F::Part) -> io::Result<()>,
    ) -> Result<Vec<F>> {
        self.go_through(&self.selection, needs, |options| {
            // Until the function has been found, there may yet be another pass.
            let (mut all, mut held) = (Seen::default(), Vec::new());
            let folds = self.trace.fold(
                &self.selection,
                options,
                || Watched(make(), Seen::default()),
                |(part, seen)| {
                    (all.frame, all.gaps) = (all.frame | seen.frame, all.gaps + seen.gaps);
                    held.push(part);
                    match all.frame || self.selection.function.is_none() {
                        true => held.drain(..).try_for_each(&mut sink),
                        false => Ok(()),
                    }
                },
            )?;
            Ok((folds.into_iter().map(|watched| watched.0).collect(), all))
        })
    }

    /// The thread that caused a snapshot.
    pub fn thread_of(&self, snapshot: &Snapshot) -> Option<&Thread> {
        self.trace
            .threads()
            .iter()
            .rfind(|thread| thread.tid.is_some() && thread.tid == snapshot.tid)
    }

    /// The faults and fatal signals of the selected threads and time.
    pub fn signals(&self) -> impl DoubleEndedIterator<Item = &Signal> {
        self.trace.signals().iter().filter(|signal| {
            self.selection
                .has_thread(&self.trace.threads()[signal.thread])
                && self
                    .selection
                    .time
                    .as_ref()
                    .is_none_or(|time| time.contains(&signal.time))
        })
    }

    /// A line for each process that a signal killed.
    pub fn deaths(&self) -> impl Iterator<Item = (&Signal, String)> {
        self.signals()
            .filter(|signal| signal.is_fatal)
            .map(|signal| {
                let (thread, name) = (
                    describe_thread(&self.trace.threads()[signal.thread]),
                    signal_name(signal.number),
                );
                (
                    signal,
                    format!("{thread} was killed by {name}; `hypertrace explain` shows how"),
                )
            })
    }

    fn warn_of_namesakes(&self) {
        const MOST_LISTED: usize = 8;
        let Some(name) = &self.selection.function else {
            return;
        };
        let called = self.trace.functions().filter(|function| {
            function.was_shown() && !function.is_inlined() && function.is_called(name)
        });
        let label = |it: &Function| {
            format!(
                "{} (sub_{:x}@{})",
                it.signature(),
                it.offset(),
                it.module().name()
            )
        };
        let labels = BTreeSet::from_iter(called.map(label));
        if let count @ 2.. = labels.len() {
            let listed = Vec::from_iter(labels.into_iter().take(MOST_LISTED)).join("; ");
            let more = if count > MOST_LISTED { "; ..." } else { "" };
            terminal::warn(format!(
                "{name} is {count} functions, and all are selected: {listed}{more}"
            ));
        }
    }

    /// The LBR samples of the selection, whose `last` counts them.
    pub fn samples(&self) -> Result<impl Iterator<Item = Sample<'_>>> {
        ensure!(
            !self.selection.slowest,
            "LBR samples do not tell how long a call took"
        );
        let all = || self.trace.samples(&self.selection);
        let skipped = match self.selection.last {
            Some(Last::Instructions(last)) => all().count().saturating_sub(last as usize),
            _ => 0,
        };
        Ok(all().skip(skipped))
    }

    /// Tells of damage to the file and of missing binaries. Call it after decoding.
    pub fn warn(&self) {
        for warning in self.trace.warnings() {
            terminal::warn(terminal::escape(&warning));
        }
    }
}
