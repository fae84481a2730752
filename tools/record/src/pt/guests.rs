// SPDX-License-Identifier: MIT OR Apache-2.0

//! Virtual machines whose code would be taken for the host's.
//!
//! KVM leaves the trace running in a guest. Only PIP packets tell where that begins and ends, and
//! a trace without the kernel has none.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use hypertrace_device::PtOptions;
use hypertrace_perfdata::read::Record;

use crate::system::proc;
use crate::target::Tasks;

const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
/// A search is followed by a pause this many times as long, since it may cover the whole system.
const PAUSE_PER_SEARCH: u32 = 50;

/// Watches the traced processes for one that runs a virtual machine.
pub struct GuestWatch {
    /// `None` stands for all.
    processes: Option<BTreeSet<u32>>,
    children: bool,
    /// `None` once there is nothing more to say.
    next_search: Option<Instant>,
}

fn has_kvm() -> bool {
    ["/dev/kvm", "/sys/class/misc/kvm"]
        .iter()
        .any(|path| Path::new(path).exists())
}

impl GuestWatch {
    pub fn new(tasks: Tasks, options: PtOptions) -> Self {
        let is_user_only =
            options.contains(PtOptions::USER) && !options.contains(PtOptions::KERNEL);
        Self {
            processes: tasks.pid().map(|pid| [pid].into()),
            children: tasks.children,
            next_search: is_user_only.then(Instant::now),
        }
    }

    pub fn observe(&mut self, record: &Record) {
        if let (Some(processes), &Record::Fork { pid, .. }) = (&mut self.processes, record)
            && self.children
            && self.next_search.is_some()
        {
            processes.insert(pid);
        }
    }

    /// Searches if it is time to, and gives a warning for the first virtual machine.
    pub fn search(&mut self) -> Option<String> {
        let began = Instant::now();
        if self.next_search.is_none_or(|due| began < due) {
            return None;
        }
        if let Some(processes) = &mut self.processes {
            processes.retain(|&pid| proc::exists(pid));
        }
        let candidates = match &self.processes {
            _ if !has_kvm() => Vec::new(),
            Some(processes) => processes.iter().copied().collect(),
            None => proc::processes(),
        };
        let pause = |took: Duration| SHORTEST_PAUSE.max(took * PAUSE_PER_SEARCH);
        let host = candidates.into_iter().find(|&pid| proc::has_vcpu(pid));
        self.next_search = host
            .is_none()
            .then(|| Instant::now() + pause(began.elapsed()));
        host.map(|pid| {
            format!(
                "process {pid} runs a virtual machine, and a trace of user mode alone cannot tell the \
                 guest's code and clock from the host's; trace with --kernel too"
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use hypertrace_device::Follow;

    use super::*;

    #[test]
    fn a_trace_with_the_kernel_needs_no_warning() {
        let (user, kernel) = (PtOptions::USER, PtOptions::KERNEL);
        let searches = [user, kernel, user | kernel, PtOptions::empty()].map(|options| {
            let watch = GuestWatch::new(Tasks::running(Follow::Everything, false), options);
            watch.next_search.is_some()
        });
        assert_eq!(searches, [true, false, false, false]);
    }
}
