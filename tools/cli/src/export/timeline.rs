// SPDX-License-Identifier: MIT OR Apache-2.0

//! Calls as slices of time, on a track for each thread.

use std::io;
use std::rc::Rc;

use anyhow::{Result, ensure};
use hypertrace_trace::{Context, Event, Gap, SourceLine, Sources, Thread};

use super::absence;
use crate::labels::ByIndex;
use crate::reading::{Needs, Reading};
use crate::terminal;

/// What a slice stands for.
#[derive(Default, PartialEq, Eq, Hash)]
pub struct Subject {
    pub name: String,
    pub module: Option<String>,
    /// Where the function begins.
    pub source: Option<SourceLine>,
}

/// Something on a thread's track.
#[derive(Clone, Copy)]
pub enum Mark<'a> {
    /// A slice begins.
    Begin(&'a Rc<Subject>),
    /// The innermost slice ends.
    End,
    Instant(&'a str),
}

/// A track's process and thread ids.
pub type Ids = [u32; 2];

/// A file format. Times are nanoseconds, and never go back on one track.
pub trait Sink {
    /// Comes before the first mark of the track.
    fn track(&mut self, ids: Ids, name: &str) -> io::Result<()>;
    fn mark(&mut self, ids: Ids, time: u64, mark: Mark) -> io::Result<()>;
    fn finish(self) -> io::Result<()>;
}

/// Viewers take 0 for the idle task, so code of no known thread gets an id that none can have.
fn ids(thread: &Thread) -> Ids {
    const UNKNOWN: u32 = i32::MAX as u32;
    [thread.pid, thread.tid].map(|id| id.unwrap_or(UNKNOWN))
}

#[derive(Default)]
struct Track {
    announced: bool,
    now: u64,
    /// The subject and start of each open slice.
    open: Vec<(Rc<Subject>, u64)>,
    /// How many of them are written. The others may yet turn out too short.
    written: usize,
}

struct Timeline<S> {
    sink: S,
    shortest: u64,
    depth: usize,
    tracks: Vec<Track>,
    functions: ByIndex<Rc<Subject>>,
    absences: ByIndex<Rc<Subject>>,
}

fn describe(gap: &Gap) -> String {
    let sizes = [
        gap.bytes.map(terminal::size),
        gap.duration.map(terminal::duration),
    ];
    sizes
        .into_iter()
        .flatten()
        .fold(format!("gap: {}", gap.cause), |text, size| {
            format!("{text}, {size}")
        })
}

impl<S: Sink> Timeline<S> {
    /// Writes `mark`, after the beginnings of the slices around it.
    fn write(&mut self, thread: &Thread, mark: Mark) -> io::Result<()> {
        let (track, ids) = (&mut self.tracks[thread.index()], ids(thread));
        if !std::mem::replace(&mut track.announced, true) {
            self.sink.track(
                ids,
                if thread.name.is_empty() {
                    "[unknown]"
                } else {
                    &thread.name
                },
            )?;
        }
        for (subject, start) in &track.open[track.written..] {
            self.sink.mark(ids, *start, Mark::Begin(subject))?;
        }
        track.written = track.open.len();
        self.sink.mark(ids, track.now, mark)
    }

    fn close(&mut self, thread: &Thread) -> io::Result<()> {
        let track = &self.tracks[thread.index()];
        let Some(&(_, start)) = track.open.last() else {
            return Ok(());
        };
        if track.written == track.open.len() || track.now - start >= self.shortest {
            self.write(thread, Mark::End)?;
        }
        let track = &mut self.tracks[thread.index()];
        track.open.pop();
        track.written = track.written.min(track.open.len());
        Ok(())
    }

    fn add(&mut self, context: &Context, event: &Event, time: u64) -> io::Result<()> {
        let thread = context.thread;
        let track = &mut self.tracks[thread.index()];
        // Snapshots may overlap, but the slices of a track may not.
        let before = track.now;
        track.now = before.max(time);
        match (event, context.stack.last()) {
            (Event::Enter(_) | Event::Leave { .. }, _) if context.stack.len() > self.depth => {}
            (Event::Enter(_), Some(frame)) => {
                let function = frame.function;
                let subject = self.functions.get(function.index(), || {
                    let source = context.inlined_lines(frame)[1]
                        .cloned()
                        .or_else(|| Sources::default().first_line(function));
                    Rc::new(Subject {
                        name: function.name().into(),
                        module: Some(function.module().name().into()),
                        source,
                    })
                });
                track.open.push((subject.clone(), track.now));
            }
            (Event::Leave { .. }, _) => self.close(thread)?,
            (&Event::Elapsed(ns, state), _) => {
                if let Some(name) = absence(state) {
                    let subject = self.absences.get(state as usize, || {
                        Rc::new(Subject {
                            name: name.into(),
                            ..Subject::default()
                        })
                    });
                    track
                        .open
                        .push((subject.clone(), before.max(time.saturating_sub(ns))));
                    self.close(thread)?;
                }
            }
            (Event::Gap(gap), _) => self.write(thread, Mark::Instant(&describe(gap)))?,
            (Event::Ptwrite { payload, .. }, _) => {
                self.write(thread, Mark::Instant(&format!("ptwrite {payload:#x}")))?
            }
            _ => {}
        }
        Ok(())
    }
}

/// Writes the calls that took at least `shortest` nanoseconds.
pub fn write(
    reading: &Reading,
    shortest: u64,
    depth: Option<usize>,
    sink: impl Sink,
) -> Result<()> {
    if reading.start.is_none() {
        ensure!(
            shortest == 0,
            "the trace has no time, which --min-duration needs"
        );
        terminal::warn("the trace has no time, so each instruction is drawn as one nanosecond");
    }
    let tracks = reading
        .trace
        .threads()
        .iter()
        .map(|_| Track::default())
        .collect();
    let mut timeline = Timeline {
        sink,
        shortest,
        depth: depth.unwrap_or(usize::MAX),
        tracks,
        functions: ByIndex::default(),
        absences: ByIndex::default(),
    };
    let mut instructions = 0;
    reading.walk(
        &reading.selection,
        Needs::INLINED_CALLS,
        |context, event| {
            if let (Event::Run(run), None) = (event, reading.start) {
                instructions += u64::from(run.instructions);
            }
            timeline.add(
                context,
                event,
                reading.since_start(context.time).unwrap_or(instructions),
            )
        },
    )?;
    Ok(timeline.sink.finish()?)
}
