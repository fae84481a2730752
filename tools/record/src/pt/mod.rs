// SPDX-License-Identifier: MIT OR Apache-2.0

//! Records an Intel PT trace to a file.

mod absence;
pub mod buffers;
mod events;
pub mod guests;
mod notes;
mod options;

use std::os::fd::AsFd;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Context, Result};
use hypertrace_device::{Action, PtMode, PtOptions, Session};
use hypertrace_perfdata::extra::Extra;
use hypertrace_perfdata::read::Record;
use hypertrace_perfdata::write::Stamp;

use crate::config;
use crate::output::{self, Keep, Output, Urgency};
use crate::place::{Placer, Setting};
use crate::sideband::{self, Entry, RecentSwitches, SideBand};
use crate::system::kallsyms::Kallsyms;
use crate::system::perf::{Reports, Timebase};
use crate::system::proc;
use crate::target::{Step, Subject};
use absence::Absences;
use buffers::{Buffers, NO_TASK, Yield};
use guests::GuestWatch;
pub use options::Options;

/// How a recording went.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    /// How the command ended, if there was one.
    pub status: Option<ExitStatus>,
    /// The mode that was used.
    pub mode: Option<PtMode>,
    /// Whether times are only as fine as those of [`Timing::Sparse`](crate::Timing::Sparse).
    pub has_sparse_timing: bool,
    /// The trace data.
    pub trace: Yield,
    /// The size of the file.
    pub file_size: u64,
    /// How many snapshots triggers and SIGUSR2 took.
    pub snapshots: u32,
    /// How many hits of their triggers came while the ring was being copied, and so took none.
    pub missed_hits: u64,
    /// How often a thread was held.
    pub holds: u64,
    /// For how long, over all threads.
    pub held: Duration,
    /// The time that the target spent on CPUs that were not traced.
    pub elsewhere: Duration,
    /// How many records of mappings, switches, holds and hits the kernel had to drop.
    pub lost_records: u64,
    /// What went wrong once the recording was under way. The file holds what came before.
    pub failure: Option<anyhow::Error>,
}

struct Recorder<'r> {
    options: &'r Options,
    session: &'r Session,
    mode: PtMode,
    buffers: Buffers<'r>,
    band: SideBand,
    placer: Placer<'r>,
    output: Output<'r>,
    absences: Option<Absences>,
    guests: GuestWatch,
    signals: notes::Signals,
    /// A ring may run for days, so its switches wait here until it is copied.
    switches: Option<RecentSwitches>,
    summary: Summary,
    dropped_events: u64,
    /// Whether the trace is over, although the target is not.
    is_done: bool,
    note: &'r dyn Fn(String),
}

/// Records until the command or the target ends, the time is up, or a signal arrives. `note` is
/// told what the user should know at once.
///
/// Meanwhile the calling thread blocks SIGINT, SIGTERM, SIGHUP, SIGQUIT and SIGUSR2, and acts on
/// them; other threads must block them too.
pub fn record(options: &Options, note: &dyn Fn(String)) -> Result<Summary> {
    let session = Session::open()?;
    let mut subject = Subject::new(&options.scope, &session, Some(&options.output), note)?;
    let mut recorder = Recorder::new(options, &session, &subject, note)?;
    recorder.start(&mut subject)?;

    let ran = recorder.run(&mut subject);
    if ran.is_err() && recorder.placer.abandon(&subject) {
        subject.finish(note)?;
        return ran.map(|()| Summary::default());
    }
    let command = subject.child.as_ref().filter(|_| subject.tasks.launched);
    let mut summary = recorder.finish(ran, command.map(|child| child.pid));
    drop(session);
    summary.status = subject.finish(note)?;
    Ok(summary)
}

/// Enables PT, paused. With `on_all_cpus`, those that are offline get buffers too, if there is room.
fn enable(session: &Session, on_all_cpus: bool) -> Result<()> {
    let (chosen, present) = (session.describe()?.cpus, proc::cpus::present()?);
    if on_all_cpus && chosen != present && session.set_cpus_online_or_not(&present).is_ok() {
        if session.pt_enable_paused().is_ok() {
            return Ok(());
        }
        session.set_cpus_online_or_not(&chosen)?;
    }
    Ok(session.pt_enable_paused()?)
}

impl<'r> Recorder<'r> {
    /// Sets everything up, with the trace paused.
    fn new(
        options: &'r Options,
        session: &'r Session,
        subject: &Subject,
        note: &'r dyn Fn(String),
    ) -> Result<Self> {
        let (config, most_ranges) = options.config(session, note)?;
        let config = session.pt_filter(&config)?.config;
        enable(session, options.scope.cpus.is_none())?;
        config::note_of_lag(&config, subject.tasks.follow, note);
        let has_sparse_timing = config::is_sparse(&config);
        let (mode, ring_size) = (config.mode, config.buffer_size);
        let traces_kernel = config.options.contains(PtOptions::KERNEL);

        let timebase = Timebase::new(session.info()?.tsc_khz)?;
        if !timebase.is_exact {
            note(
                "the kernel's clock is not the TSC, so threads may be mixed up in a long recording"
                    .into(),
            );
        }
        let mut header = output::header(session, Some(timebase.clock))?;
        if let Some(pt) = &mut header.pt {
            pt.is_filtered = options.is_filtered();
        }
        let (ending, keep) = (Some(&subject.ending), Keep::all_if(options.cache));
        let mut output =
            Output::create_until(ending, &options.output, header, timebase.clock, keep, note)?;
        let reports = Reports {
            tasks: true,
            switches: true,
            kernel_code: traces_kernel,
        };
        let band = SideBand::open(timebase, subject.tasks, reports)?;
        // Text that is patched after this copy is in the side band.
        let kallsyms = traces_kernel.then(Kallsyms::read).transpose()?;
        if let Some(symbols) = &kallsyms {
            output.include_kernel(symbols)?;
        }
        let guests = GuestWatch::new(subject.tasks, config.options);
        let follows = subject.tasks.pid().is_some();
        if follows {
            output.records.extra(Extra::StampedTurns);
        }
        if let Some(place) = &options.switch {
            let name = place
                .name()
                .context("--switch takes the name of a function")?;
            output.records.extra(Extra::Switcher(name.as_bytes()));
        }
        let has_user_flow = config.options.contains(PtOptions::USER)
            && !config.options.contains(PtOptions::NO_BRANCHES);
        let setting = Setting {
            traces_kernel,
            notes_signals: follows,
            notes_goroutines: follows && options.goroutines && has_user_flow,
            pt: Some((config, most_ranges)),
        };
        Ok(Self {
            options,
            session,
            mode,
            buffers: Buffers::map(session, timebase.clock)?,
            band,
            placer: Placer::new(
                session,
                subject,
                setting,
                options.wishes(subject.holds),
                kallsyms,
                note,
            )?,
            output,
            absences: None,
            guests,
            signals: Default::default(),
            switches: (mode == PtMode::Ring).then(|| RecentSwitches::new(ring_size)),
            summary: Summary {
                mode: Some(mode),
                has_sparse_timing,
                ..Summary::default()
            },
            dropped_events: 0,
            is_done: false,
            note,
        })
    }

    fn start(&mut self, subject: &mut Subject) -> Result<()> {
        let traced = self.session.describe()?.cpus;
        let present = match subject.tasks.pid() {
            Some(_) => sideband::present_state(subject.tasks, &proc::cpus::online()?),
            None => sideband::present_state(subject.tasks, &traced),
        };
        self.absences = subject
            .tasks
            .pid()
            .map(|_| Absences::new(traced, self.band.timebase.now()));
        self.side_band(present.as_bytes())?;
        self.output.code.binaries.holds = self.placer.holds_at_code();
        self.output.copy_new_code(Urgency::Last);
        self.output.flush()?;
        self.search_for_guests();
        if !self.options.has_trigger(Action::Start) {
            self.session.pt_resume()?;
        }
        self.placer.launch(subject)
    }

    fn run(&mut self, subject: &mut Subject) -> Result<()> {
        loop {
            if !self.placer.is_starting {
                self.output.commit()?;
            }
            let step = subject.wait(self.band.files().chain([self.session.as_fd()]))?;
            self.collect()?;
            self.search_for_guests();
            if self.output.code.is_volatile() {
                subject.stay_alert();
            }
            match step {
                Step::Snapshot if self.mode == PtMode::Ring && !self.is_done => {
                    let stamp = Stamp {
                        pid: NO_TASK,
                        tid: NO_TASK,
                        cpu: NO_TASK,
                        time: self.band.timebase.now(),
                    };
                    self.snapshot(stamp, Duration::ZERO, "SIGUSR2")?;
                }
                Step::Snapshot => (self.note)("SIGUSR2 takes a snapshot in ring mode only".into()),
                _ => {}
            }
            if step == Step::Finish || self.is_done {
                return Ok(());
            }
        }
    }

    fn search_for_guests(&mut self) {
        if let Some(warning) = self.guests.search() {
            self.output.warn(warning);
        }
    }

    /// Empties the event queue, the side band and the streams.
    fn collect(&mut self) -> Result<()> {
        // Bounded, so that a flood of hits cannot starve the streams.
        for _ in 0..Session::MAX_EVENTS {
            let Some(event) = self.session.next_event()? else {
                break;
            };
            self.event(&event)?;
        }
        self.take_side_band()?;
        for cpu in self.band.watch_new_cpus()? {
            self.output.warn(format!(
                "CPU {cpu} came online, and perf's events could not report what it did in its first moments"
            ));
        }
        // A stop range only stops the CPU that reaches it.
        self.is_done |= self.buffers.has_stopped();
        self.output.copy_new_code(Urgency::Routine);
        self.output.note_ranges(self.placer.ranges());
        if self.mode == PtMode::Stream {
            self.buffers.drain(&mut self.output)?;
        }
        if self.switches.is_some() {
            self.output.flush()
        } else {
            self.output.flush_round()
        }
    }

    fn take_side_band(&mut self) -> Result<()> {
        self.side_band(&self.band.take(u64::MAX))
    }

    fn side_band(&mut self, records: &[u8]) -> Result<()> {
        self.output.code.binaries.expect(records);
        for entry in Entry::all(records) {
            let Some(record) = entry.record() else {
                continue;
            };
            self.placer.observe(&record);
            self.guests.observe(&record);
            if let Some(absences) = &mut self.absences {
                absences.observe(&record, entry.stamp(), &mut self.output.records);
            }
            if let (Record::Switch { .. }, Some(switches)) = (record, &mut self.switches) {
                switches.push(entry.stamp().cpu, entry);
            } else if let Some(generator) = self.output.side_band(entry) {
                self.placer.watch_exit(generator)?;
            }
        }
        Ok(())
    }

    /// Copies the rings, and goes on if more snapshots are wanted.
    fn snapshot(
        &mut self,
        Stamp {
            pid,
            tid,
            cpu,
            time,
        }: Stamp,
        duration: Duration,
        reason: &str,
    ) -> Result<()> {
        self.summary.snapshots += 1;
        let (number, duration, reason) = (
            self.summary.snapshots,
            duration.as_nanos() as u64,
            reason.as_bytes(),
        );
        self.output.records.extra(Extra::Snapshot {
            number,
            time,
            cpu,
            pid,
            tid,
            duration,
            reason,
        });
        self.copy_buffers()?;
        self.is_done |=
            self.options.has_trigger(Action::Snapshot) && number >= self.options.snapshots;
        if !self.is_done {
            self.session.pt_restart()?;
            if self.options.has_trigger(Action::Start) {
                self.session.pt_pause()?;
            }
        }
        Ok(())
    }

    fn copy_buffers(&mut self) -> Result<()> {
        self.buffers.copy(&mut self.output)?;
        self.take_side_band()?;
        if let Some(switches) = &mut self.switches {
            switches
                .entries()
                .for_each(|entry| self.output.records.forward(entry.0));
            switches.clear();
        }
        self.output.copy_new_code(Urgency::Last);
        self.output.flush()
    }

    fn collect_rest(&mut self) -> Result<()> {
        self.session.pt_pause()?;
        self.collect()?;
        let now = self.band.timebase.now();
        if self.summary.snapshots == 0 {
            self.copy_buffers()?;
        } else if !self.options.has_trigger(Action::Snapshot) {
            self.snapshot(
                Stamp {
                    pid: NO_TASK,
                    tid: NO_TASK,
                    cpu: NO_TASK,
                    time: now,
                },
                Duration::ZERO,
                "end",
            )?;
        }
        if let Some(absences) = &mut self.absences {
            absences.finish(now, &mut self.output.records);
            self.summary.elsewhere = Duration::from_nanos(absences.nanoseconds);
        }
        Ok(())
    }

    /// Completes the file as far as `ran` and the disk allow, and lets the target go.
    fn finish(mut self, ran: Result<()>, command: Option<u32>) -> Summary {
        let collected = ran.and_then(|()| self.collect_rest());
        if let Some(death) =
            command.and_then(|pid| self.signals.death(pid, self.band.timebase.now()))
        {
            self.output.records.extra(death);
        }
        let placed = self.placer.finish();
        let _ = self.session.destroy();
        // Hits after the only snapshot were never wanted.
        if self.options.snapshots > 1 || self.summary.snapshots == 0 {
            for (place, count) in self.placer.missed(Action::Snapshot) {
                let place = place.to_string();
                self.output.records.extra(Extra::Missed {
                    count,
                    place: place.as_bytes(),
                });
                self.summary.missed_hits += count;
            }
        }
        if self.dropped_events > 0 {
            let warning = format!(
                "the module dropped {} records of holds and hits",
                self.dropped_events
            );
            self.output
                .records
                .extra(Extra::Warning(warning.as_bytes()));
        }
        let mut summary = self.summary;
        summary.trace = self.buffers.total;
        summary.lost_records = self.output.lost_records + self.dropped_events;
        // After a failed write the file ends in mid-record, and must go on looking cut short.
        let finished = collected.and_then(|()| self.output.finish());
        summary.failure = finished
            .map(|size| summary.file_size = size)
            .and(placed)
            .err();
        summary
    }
}
