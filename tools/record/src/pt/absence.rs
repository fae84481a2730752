// SPDX-License-Identifier: MIT OR Apache-2.0

//! Time that followed threads spend on CPUs which are not traced.

use std::collections::HashMap;

use hypertrace_perfdata::extra::{Extra, GapCause};
use hypertrace_perfdata::read::Record;
use hypertrace_perfdata::write::{Records, Stamp};

pub struct Absences {
    /// In ascending order.
    traced: Vec<u32>,
    /// By CPU, the thread that is there and since when.
    present: HashMap<u32, Stamp>,
    began: u64,
    pub nanoseconds: u64,
}

impl Absences {
    pub fn new(traced: Vec<u32>, began: u64) -> Self {
        Self {
            traced,
            present: HashMap::new(),
            began,
            nanoseconds: 0,
        }
    }

    pub fn observe(&mut self, record: &Record, stamp: Stamp, records: &mut Records) {
        if self.traced.binary_search(&stamp.cpu).is_err() {
            match record {
                Record::Switch { out: false } => _ = self.present.entry(stamp.cpu).or_insert(stamp),
                Record::Switch { out: true } | Record::Exit { .. } => {
                    self.leave(stamp.cpu, stamp.time, records)
                }
                _ => {}
            }
        }
    }

    fn leave(&mut self, cpu: u32, end: u64, records: &mut Records) {
        if let Some(Stamp { pid, tid, time, .. }) =
            self.present.remove(&cpu).filter(|_| end > self.began)
        {
            let start = time.max(self.began);
            self.nanoseconds += end.saturating_sub(start);
            records.extra(Extra::Gap {
                cause: GapCause::OtherCpu,
                cpu,
                pid,
                tid,
                start,
                end,
            });
        }
    }

    pub fn finish(&mut self, time: u64, records: &mut Records) {
        for cpu in self.present.keys().copied().collect::<Vec<_>>() {
            self.leave(cpu, time, records);
        }
    }
}
