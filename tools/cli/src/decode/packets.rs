// SPDX-License-Identifier: MIT OR Apache-2.0

//! Lists Intel PT packets.

use std::io::Write;

use anyhow::{Result, ensure};
use hypertrace_trace::Packet;

use super::listing::Listing;

pub fn list(listing: &mut Listing, last: Option<u64>) -> Result<()> {
    let (trace, selection) = (&listing.reading.trace, &listing.reading.selection);
    ensure!(
        trace.size() > 0,
        "the file has only LBR samples; try --show branches"
    );
    ensure!(
        selection.function.is_none() && !selection.slowest,
        "packets cannot be selected by function or by call"
    );
    let mut skip = 0u64;
    if let Some(last) = last {
        trace.packets(selection, |at| {
            skip += u64::from(at.packet != Ok(Packet::Pad));
            Ok(())
        })?;
        skip = skip.saturating_sub(last);
    }
    trace.packets(selection, |at| {
        match at.packet {
            Ok(Packet::Pad) => return Ok(()),
            _ if skip > 0 => {
                skip -= 1;
                return Ok(());
            }
            Ok(packet) => {
                write!(listing, "{:08x}", at.offset)?;
                listing.stamp(at.time, at.cpu);
                write!(listing, "  {packet}")?;
            }
            Err((cause, bytes)) => {
                write!(listing, "# at {:x}, ", at.offset)?;
                listing.gap(cause, Some(bytes).filter(|&bytes| bytes != 0))?;
            }
        }
        listing.end_line()
    })?;
    Ok(())
}
