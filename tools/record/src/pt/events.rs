// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the recorder does about the module's events: holds, hits, and tasks that it had to let go.

use anyhow::Result;
use hypertrace_device::{Action, Event, EventKind};
use hypertrace_perfdata::extra::{Extra, GapCause};
use hypertrace_perfdata::write::{Records, Stamp};

use super::{Recorder, notes};
use crate::output::Urgency;
use crate::place::{Hit, Note};
use crate::sideband::Entry;

impl Recorder<'_> {
    pub(super) fn event(&mut self, event: &Event) -> Result<()> {
        let (pid, tid, cpu) = (event.origin.pid, event.origin.tid, event.origin.cpu);
        let start = self.band.timebase.clock.time(event.origin.tsc);
        self.dropped_events = event.dropped;
        match event.kind {
            EventKind::Hold => {
                let end = start + event.duration.as_nanos() as u64;
                self.output.records.extra(Extra::Hold {
                    pid,
                    tid,
                    start,
                    end,
                });
                self.summary.holds += 1;
                self.summary.held += event.duration;
            }
            EventKind::Unfollowed => {
                let cause = GapCause::Unfollowed;
                self.output.records.extra(Extra::Gap {
                    cause,
                    cpu,
                    pid,
                    tid,
                    start,
                    end: start,
                });
                (self.note)(format!(
                    "process {pid} ({}) gained privileges by exec, and is no longer traced",
                    event.origin.name
                ));
            }
            EventKind::Trigger => {
                if let Some(hit) = self.placer.note(event) {
                    self.note_hit(hit, event, start);
                    return Ok(());
                }
                // The placer must know of the forks before the hit.
                self.take_side_band()?;
                match self.placer.handle(event)? {
                    Hit::Trigger(place, Action::Snapshot) if !self.is_done => {
                        let reason = place.to_string();
                        self.snapshot(
                            Stamp {
                                pid,
                                tid,
                                cpu,
                                time: start,
                            },
                            event.duration,
                            &reason,
                        )?;
                        if let Some(wanted) = &self.options.returning {
                            // An `int` leaves the upper half of the register zero.
                            let is_int = !wanted.contains(&(event.value as i64));
                            let result = if is_int {
                                (event.value as i32).into()
                            } else {
                                event.value as i64
                            };
                            self.output.records.extra(Extra::Result(result));
                        }
                    }
                    // Starts and pauses come in floods, and hold nobody.
                    Hit::Trigger(_, Action::Start | Action::Pause) => return Ok(()),
                    Hit::Exiting => {
                        self.output.copy_new_code(Urgency::Last);
                        self.output.code.generated.seen_off(pid);
                    }
                    Hit::KernelCode => self.output.copy_new_code(Urgency::Last),
                    _ => self.output.copy_new_code(Urgency::Routine),
                }
                self.output.note_ranges(self.placer.ranges());
                self.session.release()?;
            }
            _ => {}
        }
        Ok(())
    }

    fn note_hit(&mut self, note: Note, event: &Event, time: u64) {
        let extra = match note {
            Note::Fault => self.signals.fault(event, time),
            Note::Coroutine { is_left } => Some(notes::coroutine(event, time, is_left)),
        };
        match (extra, &mut self.switches) {
            (None, _) => {}
            // These age with the ring.
            (
                Some(
                    extra @ (Extra::Coroutine { .. }
                    | Extra::Signal {
                        is_fatal: false, ..
                    }),
                ),
                Some(recent),
            ) => {
                let mut records = Records::default();
                records.extra(extra);
                recent.push(event.origin.cpu, Entry(records.as_bytes()));
            }
            (Some(extra), _) => self.output.records.extra(extra),
        }
    }
}
