// SPDX-License-Identifier: MIT OR Apache-2.0

//! Shows the last branches of a target as it crashes, exits or reaches a place.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;

use anyhow::Result;
use hypertrace_device::{Action, Event, EventKind, LbrCause, LbrFilter, On, Session, Trigger};

use super::snapshot::Raw;
use super::{Live, Snapshot};
use crate::place::{Hit, Placer, Purpose, Setting};
use crate::sideband::{self, Entry, SideBand};
use crate::system::perf::{Reports, Timebase};
use crate::target::{Step, Subject};
use crate::{Place, Scope};

/// The signals by which a process crashes, as opposed to being told to go.
const CRASHES: [i32; 7] = [
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGFPE,
    libc::SIGABRT,
    libc::SIGTRAP,
    libc::SIGSYS,
];

/// What to watch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Whose branches.
    pub scope: Scope,
    /// Which branches.
    pub filter: LbrFilter,
    /// Take a snapshot at each of these places, in place of the one at a normal exit.
    pub at: Vec<Place>,
    /// How many such hits to show at most, or 0 for all.
    pub hits: u32,
    /// Also write the snapshots to this file.
    pub output: Option<PathBuf>,
}

impl Options {
    /// The user-mode branches before a crash or the exit.
    pub fn new(scope: Scope) -> Self {
        Self {
            scope,
            filter: LbrFilter::HIDE_KERNEL,
            at: Vec::new(),
            hits: 0,
            output: None,
        }
    }
}

struct Watcher<'w> {
    options: &'w Options,
    session: &'w Session,
    band: SideBand,
    placer: Placer<'w>,
    live: Live<'w>,
    /// The process whose end is shown.
    pid: Option<u32>,
    fatal_trigger: u32,
    fault_trigger: u32,
    /// The last fault that each thread has handled, and where it was.
    handled: HashMap<u32, (u64, Raw)>,
    /// Its first fatal signal, and the exit of its main thread. Which counts depends on its status.
    signalled: Option<Raw>,
    exited: Option<Raw>,
    hits: u32,
    has_crashed: bool,
    dropped: u64,
    note: &'w dyn Fn(String),
    show: &'w mut dyn FnMut(&Snapshot) -> Result<()>,
}

/// Calls `show` for each hit, for each process of the target that crashes, and for the target's
/// own end. Gives the command's status. Signals are treated as [`record`](crate::record) does.
pub fn run(
    options: &Options,
    note: &dyn Fn(String),
    show: &mut dyn FnMut(&Snapshot) -> Result<()>,
) -> Result<Option<ExitStatus>> {
    let session = Session::open()?;
    let mut subject = Subject::new(&options.scope, &session, None, note)?;
    let filter = session.lbr_filter(options.filter)?;
    session.lbr_enable()?;
    let pid = subject.tasks.pid();
    let at_end = |on| {
        pid.map_or(Ok(0), |_| {
            session.add_trigger(&Trigger::new(on, Action::SaveLbr))
        })
    };
    let fatal_trigger = at_end(On::FatalSignal)?;
    let fault_trigger = at_end(On::Fault)?;
    at_end(On::Exit)?;
    let mut trigger = Trigger::new(On::Exit, Action::SaveLbr);
    trigger.limit = options.hits;
    let wishes = options
        .at
        .iter()
        .map(|place| (place.clone(), Purpose::Trigger(trigger)))
        .collect();
    let setting = Setting {
        traces_kernel: !filter.contains(LbrFilter::HIDE_KERNEL),
        ..Setting::default()
    };
    let timebase = Timebase::new(session.info()?.tsc_khz)?;
    let mut watcher = Watcher {
        options,
        session: &session,
        band: SideBand::open(timebase, subject.tasks, Reports::default())?,
        live: Live::new(&session, options.output.as_deref(), timebase.clock, note)?,
        placer: Placer::new(&session, &subject, setting, wishes, None, note)?,
        pid,
        fatal_trigger,
        fault_trigger,
        handled: HashMap::new(),
        signalled: None,
        exited: None,
        hits: 0,
        has_crashed: false,
        dropped: 0,
        note,
        show,
    };
    watcher.side_band(sideband::present_state(subject.tasks, &[]).as_bytes());
    watcher.live.output.code.binaries.holds = watcher.placer.holds_at_code();
    watcher.placer.launch(&mut subject)?;

    // `show` may block, even on a pipe that the held target reads.
    let release = || _ = session.destroy();
    let ran = subject
        .ending
        .clone()
        .enforce(release, || watcher.watch(&mut subject));
    if ran.is_err() {
        watcher.placer.abandon(&subject);
    }
    let placed = watcher.placer.finish();
    session.destroy()?;
    let status = subject.finish(note)?;
    ran?;
    if watcher.dropped > 0 {
        note(format!(
            "{} snapshots were lost, as they came faster than they could be shown",
            watcher.dropped
        ));
    }
    watcher.show_end(status)?;
    watcher.live.finish().and(placed)?;
    Ok(status)
}

impl Watcher<'_> {
    fn watch(&mut self, subject: &mut Subject) -> Result<()> {
        let mut is_last = false;
        loop {
            // A snapshot is named with the mappings of its time, so the side band never runs ahead.
            let now = self.band.timebase.now();
            let mut events = 0;
            while let Some(event) = self.session.next_event()? {
                self.event(&event)?;
                events += 1;
                if events == Session::MAX_EVENTS {
                    break;
                }
            }
            if events < Session::MAX_EVENTS {
                self.side_band(&self.band.take(now));
            }
            self.band.watch_new_cpus()?;
            self.live.flush()?;
            let has_enough =
                subject.child.is_none() && self.options.hits != 0 && self.hits >= self.options.hits;
            if is_last || has_enough {
                return Ok(());
            }
            is_last =
                subject.wait(self.band.files().chain([self.session.as_fd()]))? == Step::Finish;
        }
    }

    fn side_band(&mut self, records: &[u8]) {
        self.live.output.code.binaries.expect(records);
        for entry in Entry::all(records) {
            self.live.output.side_band(entry);
            if let Some(record) = entry.record() {
                self.placer.observe(&record);
            }
        }
    }

    fn event(&mut self, event: &Event) -> Result<()> {
        self.dropped = event.dropped;
        if event.kind == EventKind::Unfollowed {
            (self.note)(format!(
                "process {} gained privileges by exec, and is no longer watched",
                event.origin.pid
            ));
        }
        if event.kind != EventKind::Trigger {
            return Ok(());
        }
        let clock = self.band.timebase.clock;
        self.side_band(&self.band.take(clock.time(event.origin.tsc)));
        let place = match self.placer.handle(event)? {
            Hit::Trigger(place, _) => Some(place.to_string()),
            _ => None,
        };
        let Some(mut raw) = event.lbr.as_ref().map(|snapshot| Raw::new(snapshot, clock)) else {
            self.live.flush()?;
            return Ok(self.session.release()?);
        };
        let (origin, occasion) = (&event.origin, &mut raw.occasion);
        if place.is_some() {
            occasion.trigger = place;
            self.hits += 1;
            return if self.options.hits == 0 || self.hits <= self.options.hits {
                self.show(raw)
            } else {
                Ok(())
            };
        }
        let is_target = Some(origin.pid) == self.pid;
        if event.trigger == self.fault_trigger {
            // Any other code means that a process has sent it.
            if event.signal_code > 0 && !event.is_fatal {
                (occasion.cause, occasion.signal) =
                    (Some(LbrCause::Trigger), event.argument as i32);
                self.handled.insert(origin.tid, (event.ip, raw));
            }
            return Ok(());
        }
        // A handler may end the process in any way, or let the same instruction fault again.
        if let Some((ip, fault)) = self.handled.remove(&origin.tid) {
            let fails = match event.trigger == self.fatal_trigger {
                true => {
                    CRASHES.contains(&(event.argument as i32))
                        && (event.signal_code <= 0 || event.ip != ip)
                }
                false => event.argument != 0,
            };
            if fails {
                self.show(fault)?;
            }
        }
        if event.trigger == self.fatal_trigger {
            (occasion.cause, occasion.signal) = (Some(LbrCause::Signal), event.argument as i32);
            if CRASHES.contains(&occasion.signal) {
                self.has_crashed |= is_target;
                return self.show(raw);
            }
            if is_target && (self.signalled.is_none() || origin.tid == origin.pid) {
                self.signalled = Some(raw);
            }
        } else if is_target && (self.exited.is_none() || origin.tid == origin.pid) {
            occasion.cause = Some(LbrCause::Exit);
            self.exited = Some(raw);
        }
        Ok(())
    }

    fn show(&mut self, raw: Raw) -> Result<()> {
        (self.show)(&self.live.add(raw)?)
    }

    fn show_end(&mut self, status: Option<ExitStatus>) -> Result<()> {
        let end = match status.and_then(|status| status.signal()) {
            _ if self.has_crashed => None,
            // The kernel turns most fatal signals into SIGKILL before it delivers them.
            Some(signal) => self.signalled.take().map(|mut raw| {
                raw.occasion.signal = signal;
                raw
            }),
            None => self.exited.take().filter(|_| self.options.at.is_empty()),
        };
        if !self.options.at.is_empty() && self.hits == 0 {
            (self.note)("the target reached none of the places".into());
        }
        end.map_or(Ok(()), |raw| self.show(raw))
    }
}
