// SPDX-License-Identifier: MIT OR Apache-2.0

//! Moves trace data from a session's buffers to a file.

use anyhow::Result;
use hypertrace_device::{Buffer, PtConditions, PtStatus, Session, StatusPages};
use hypertrace_perfdata::extra::{Extra, GapCause};
use hypertrace_perfdata::write::{Clock, Stamp};

use crate::output::Output;
use crate::system::cpus::tsc;

/// The `pid` and `tid` of a record that concerns no task in particular.
pub const NO_TASK: u32 = u32::MAX;

struct Cpu {
    number: u32,
    buffer: Buffer,
    /// Where position 0 of the buffer is in the file's stream. Rings start afresh, streams do not.
    base: u64,
    losses: u64,
    failed: bool,
}

/// What the buffers have yielded.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Yield {
    /// Bytes of trace.
    pub bytes: u64,
    /// How often a buffer was full, so that trace was lost.
    pub losses: u64,
    /// How many CPUs ended their trace with an error.
    pub errors: u32,
    /// Whether a stop range was reached.
    pub stopped: bool,
}

pub struct Buffers<'s> {
    session: &'s Session,
    status: StatusPages,
    cpus: Vec<Cpu>,
    clock: Clock,
    pub total: Yield,
}

impl<'s> Buffers<'s> {
    pub fn map(session: &'s Session, clock: Clock) -> Result<Self> {
        let cpu = |number| {
            Ok(Cpu {
                number,
                buffer: session.pt_map(number)?,
                base: 0,
                losses: 0,
                failed: false,
            })
        };
        let cpus = session
            .describe()?
            .cpus
            .into_iter()
            .map(cpu)
            .collect::<Result<_>>()?;
        Ok(Self {
            session,
            status: session.pt_map_status()?,
            cpus,
            clock,
            total: Yield::default(),
        })
    }

    pub fn has_stopped(&self) -> bool {
        self.cpus.iter().any(|cpu| {
            self.status
                .get(cpu.number)
                .conditions
                .contains(PtConditions::STOPPED)
        })
    }

    /// Writes what a CPU holds, and marks what it has lost.
    fn write(&mut self, index: usize, output: &mut Output) -> Result<PtStatus> {
        let cpu = &mut self.cpus[index];
        let status = self.status.get(cpu.number);
        let (tsc, is_full) = (tsc(), status.conditions.contains(PtConditions::FULL));
        let stamp = Stamp {
            pid: NO_TASK,
            tid: NO_TASK,
            cpu: cpu.number,
            time: self.clock.time(tsc),
        };
        let new_losses = status
            .losses
            .saturating_sub(cpu.losses)
            .max(u64::from(is_full && status.head > status.tail));
        // The buffer filled up just as the last piece was handed back.
        if new_losses > u64::from(is_full) {
            output.records.trace_lost(stamp, cpu.base + status.tail);
        }
        if status.head > status.tail {
            // SAFETY: These are the unread bytes of a stream, or else the trace is paused.
            let bytes = unsafe { cpu.buffer.slices(status.tail..status.head) };
            output.trace(cpu.number, cpu.base + status.tail, tsc, bytes)?;
        }
        if is_full && new_losses > 0 {
            output.records.trace_lost(stamp, cpu.base + status.head);
        }
        if status.conditions.contains(PtConditions::ERROR)
            && !std::mem::replace(&mut cpu.failed, true)
        {
            let (start, end) = (stamp.time, stamp.time);
            output.records.extra(Extra::Gap {
                cause: GapCause::Error,
                cpu: cpu.number,
                pid: NO_TASK,
                tid: NO_TASK,
                start,
                end,
            });
            self.total.errors += 1;
        }
        cpu.losses = status.losses;
        self.total.bytes += status.head - status.tail;
        self.total.losses += new_losses;
        self.total.stopped |= status.conditions.contains(PtConditions::STOPPED);
        Ok(status)
    }

    /// Writes the unread bytes of streams, and hands them back.
    pub fn drain(&mut self, output: &mut Output) -> Result<()> {
        for index in 0..self.cpus.len() {
            let status = self.write(index, output)?;
            if status.head > status.tail || status.conditions.contains(PtConditions::FULL) {
                self.session
                    .pt_advance(self.cpus[index].number, status.head)?;
            }
        }
        Ok(())
    }

    /// Pauses the trace, and writes all that the buffers hold. Restart before the next copy.
    pub fn copy(&mut self, output: &mut Output) -> Result<()> {
        self.session.pt_pause()?;
        for index in 0..self.cpus.len() {
            let head = self.write(index, output)?.head;
            self.cpus[index].base += head;
        }
        Ok(())
    }
}
