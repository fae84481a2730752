// SPDX-License-Identifier: MIT OR Apache-2.0

//! Lists Intel PT packets.

use anyhow::{Result, ensure};
use hypertrace_trace::Packet;

use super::json;
use super::listing::{Listing, put};

pub fn list(listing: &mut Listing) -> Result<()> {
    let (trace, selection) = (&listing.reading.trace, &listing.reading.selection);
    ensure!(
        trace.size() > 0,
        "the file has only LBR samples; try --show branches"
    );
    ensure!(
        selection.function.is_none() && !selection.slowest,
        "packets cannot be selected by function or by call"
    );
    trace.packets(selection, |at| {
        match at.packet {
            Ok(Packet::Pad) => return Ok(()),
            _ if listing.is_json => put!(listing, "{}", json::packet(listing.reading, at)),
            Ok(packet) => {
                put!(listing, "{:08x}", at.offset);
                listing.stamp(at.time, at.cpu);
                put!(listing, "  {packet}");
            }
            Err((cause, bytes)) => {
                put!(listing, "# at {:x}, ", at.offset);
                listing.gap(cause, Some(bytes).filter(|&bytes| bytes != 0));
            }
        }
        listing.end_line();
        listing.flush_if_full()
    })?;
    Ok(())
}
