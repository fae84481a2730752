// SPDX-License-Identifier: MIT OR Apache-2.0

//! What triggers tell of that the trace cannot: signals, and which coroutine runs.

use hypertrace_device::Event;
use hypertrace_perfdata::extra::Extra;
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

#[derive(Default)]
pub struct Signals {
    /// The last processes whose deaths have been noted. Several of their threads may fault.
    dead: Vec<u32>,
}

impl Signals {
    fn is_first_death(&mut self, pid: u32) -> bool {
        const REMEMBERED: usize = 256;
        let is_first = !self.dead.contains(&pid);
        if is_first {
            self.dead.truncate(REMEMBERED);
            self.dead.insert(0, pid);
        }
        is_first
    }

    pub fn fault(&mut self, event: &Event, time: u64) -> Option<Extra<'static>> {
        let (pid, tid, is_fatal) = (event.origin.pid, event.origin.tid, event.is_fatal);
        let (number, code, ip, address) = (
            event.argument as i32,
            event.signal_code,
            event.ip,
            event.value,
        );
        (!is_fatal || self.is_first_death(pid)).then_some(Extra::Signal {
            pid,
            tid,
            time,
            number,
            code,
            ip,
            address,
            is_fatal,
        })
    }

    /// The death of the command by a signal that dumps no core. The kernel delivers those as SIGKILL, so
    /// only the status names them. A trigger on exits would flood the queue as a crowd of threads ends.
    pub fn death(&mut self, pid: u32, time: u64) -> Option<Extra<'static>> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = waitid(WaitId::Pid(Pid::from_raw(pid as i32)?), options).ok()??;
        let number = status.terminating_signal()?;
        self.is_first_death(pid).then_some(Extra::Signal {
            pid,
            tid: pid,
            time,
            number,
            code: 0,
            ip: 0,
            address: 0,
            is_fatal: true,
        })
    }
}

pub fn coroutine(event: &Event, time: u64, is_left: bool) -> Extra<'static> {
    Extra::Coroutine {
        pid: event.origin.pid,
        tid: event.origin.tid,
        time,
        id: event.value,
        is_left,
    }
}
