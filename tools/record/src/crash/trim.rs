// SPDX-License-Identifier: MIT OR Apache-2.0

//! Cuts the handling of a crash off the end of a trace, which then ends where the trouble is.

use anyhow::Result;
use hypertrace_trace::{Input, Packet, Selection, Symbolizer, Trace};

/// A TIP.PGD without an address. In place of a TIP, it ends the trace at that transfer.
const DISABLE: u8 = 0x01;

/// How a CPU came to stop.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// It took an exception, and the handler oopsed.
    Fault,
    /// It reached the module's probe in `vpanic()`.
    Panic,
    /// The CPU that crashed sent it an NMI.
    Bystander,
}

impl Ending {
    fn begins_at(self, function: &str) -> bool {
        match self {
            Self::Fault => function
                .strip_prefix("asm_exc_")
                .is_some_and(|kind| !["nmi", "int3", "debug"].contains(&kind)),
            Self::Panic => function == "on_probe",
            Self::Bystander => function == "asm_exc_nmi",
        }
    }

    /// Ends `trace` at the last transfer that fits, if there is one.
    pub fn trim(self, trace: &mut Vec<u8>, kernel: &Symbolizer) -> Result<()> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, &trace)?;
        let mut input = Input::default();
        input.raw = true;
        // Too little may be left of a damaged log to find a packet in.
        let Ok(raw) = Trace::open_with(&file, &input) else {
            return Ok(());
        };
        let mut cut = None;
        raw.packets(&Selection::default(), |at| {
            if let Ok(Packet::Tip(Some(target))) = at.packet {
                let location = kernel.locate(target);
                let entered = location
                    .function
                    .filter(|function| function.offset() == location.offset);
                if entered.is_some_and(|function| self.begins_at(function.name())) {
                    cut = Some(at.offset as usize);
                }
            }
            Ok(())
        })?;
        if let Some(cut) = cut {
            trace.truncate(cut);
            trace.push(DISABLE);
        }
        Ok(())
    }
}
