// SPDX-License-Identifier: MIT OR Apache-2.0

//! The read-only mappings: trace buffers and status pages.

use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use memmap2::{MmapOptions, MmapRaw};

use crate::uapi::*;
use crate::{Error, PtConditions, Result, Session};

enumeration! {
    /// What one CPU's PT is doing.
    PtState {
        /// The session has no buffer on this CPU.
        Off = HYPERTRACE_PT_STATE_OFF as "off",
        /// It traces, or will when a followed task runs.
        Tracing = HYPERTRACE_PT_STATE_TRACING as "tracing",
        /// It waits to be resumed.
        Paused = HYPERTRACE_PT_STATE_PAUSED as "paused",
        /// The buffer is full, or a stop range was reached.
        Stopped = HYPERTRACE_PT_STATE_STOPPED as "stopped",
        /// The trace ended in an error.
        Error = HYPERTRACE_PT_STATE_ERROR as "error",
        /// The CPU is offline.
        Offline = HYPERTRACE_PT_STATE_OFFLINE as "offline",
    }
}

/// One CPU's trace, as of its last start, stop, interrupt or [`Session::pt_size`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PtStatus {
    /// Changes when the buffer is replaced and must be mapped anew.
    pub generation: u64,
    /// What the CPU is doing.
    pub state: PtState,
    /// What has befallen the trace.
    pub conditions: PtConditions,
    /// The size of the buffer.
    pub buffer_size: u64,
    /// The position after the newest byte.
    pub head: u64,
    /// The position of the oldest valid byte.
    pub tail: u64,
    /// How often output stopped for lack of room.
    pub losses: u64,
}

/// The status of all of a session's CPUs, readable without a system call.
#[derive(Debug)]
pub struct StatusPages(MmapRaw);

impl StatusPages {
    /// The status of `cpu`, which is off for one that is not the session's.
    pub fn get(&self, cpu: u32) -> PtStatus {
        let raw = self.read(cpu as usize).unwrap_or_default();
        PtStatus {
            generation: raw.generation,
            state: PtState::from_raw(raw.state).unwrap_or(PtState::Error),
            conditions: PtConditions::from_bits_retain(raw.conditions),
            buffer_size: raw.buffer_size,
            head: raw.head,
            tail: raw.tail,
            losses: raw.losses,
        }
    }

    fn read(&self, index: usize) -> Option<hypertrace_pt_status> {
        if index >= self.0.len() / size_of::<hypertrace_pt_status>() {
            return None;
        }
        let entry = self
            .0
            .as_ptr()
            .cast::<hypertrace_pt_status>()
            .wrapping_add(index);
        // SAFETY: The entry lies within the mapping, is aligned, and consists of integers.
        let sequence = || unsafe { (&raw const (*entry).sequence).read_volatile() };
        loop {
            let before = sequence();
            fence(Ordering::Acquire);
            // SAFETY: As above. A torn copy is thrown away.
            let status = unsafe { entry.read_volatile() };
            fence(Ordering::Acquire);
            if before.is_multiple_of(2) && before == sequence() {
                return Some(status);
            }
            std::hint::spin_loop();
        }
    }
}

/// One CPU's trace buffer. After a disable or a resize it goes on showing the old trace.
#[derive(Debug)]
pub struct Buffer {
    map: MmapRaw,
    generation: u64,
    regions: u32,
}

impl Buffer {
    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.map.len() as u64
    }

    /// The [`PtStatus::generation`] that this mapping shows.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// How many physically contiguous pieces it consists of.
    pub fn regions(&self) -> u32 {
        self.regions
    }

    /// Appends the bytes at `positions`, such as `tail..head`, to `bytes`.
    ///
    /// # Panics
    ///
    /// If the range is longer than the buffer.
    pub fn copy(&self, positions: Range<u64>, bytes: &mut Vec<u8>) {
        for piece in offsets(positions, self.size()) {
            bytes.reserve(piece.len());
            // SAFETY: The piece lies within the mapping and the room was reserved. No reference
            // to the mapping is made, so the processor's writes can at worst garble the copy.
            unsafe {
                let end = bytes.as_mut_ptr().add(bytes.len());
                end.copy_from_nonoverlapping(self.map.as_ptr().add(piece.start), piece.len());
                bytes.set_len(bytes.len() + piece.len());
            }
        }
    }

    /// The bytes at `positions` in place. The second slice is empty unless they wrap around.
    ///
    /// # Safety
    ///
    /// The processor must not write to them while the slices live: the trace is paused, or they
    /// are a stream's unread bytes.
    ///
    /// # Panics
    ///
    /// If the range is longer than the buffer.
    #[inline]
    pub unsafe fn slices(&self, positions: Range<u64>) -> [&[u8]; 2] {
        offsets(positions, self.size()).map(|piece| {
            // SAFETY: The piece lies within the mapping, and the caller rules out writes.
            unsafe { std::slice::from_raw_parts(self.map.as_ptr().add(piece.start), piece.len()) }
        })
    }
}

/// Where `positions` lie in a circular buffer of `size` bytes.
fn offsets(positions: Range<u64>, size: u64) -> [Range<usize>; 2] {
    let length = positions.end.saturating_sub(positions.start);
    assert!(
        length <= size,
        "{length} bytes are more than the buffer's {size}"
    );
    let start = positions.start % size;
    let end = (start + length).min(size);
    [
        start as usize..end as usize,
        0..(start + length - end) as usize,
    ]
}

impl Session {
    fn layout(&self, cpu: u32) -> Result<hypertrace_pt_mmap> {
        self.request(HYPERTRACE_CMD_PT_MMAP, 0, |raw: &mut hypertrace_pt_mmap| {
            raw.cpu = cpu
        })
    }

    fn map(&self, offset: u64, size: u64) -> Result<MmapRaw> {
        let mut options = MmapOptions::new();
        options.offset(offset).len(size as usize);
        options
            .map_raw_read_only(&self.file)
            .map_err(Error::mapping)
    }

    /// Maps the buffer of one of the session's CPUs. PT must be enabled.
    pub fn pt_map(&self, cpu: u32) -> Result<Buffer> {
        let layout = self.layout(cpu)?;
        Ok(Buffer {
            map: self.map(layout.buffer_offset, layout.buffer_size)?,
            generation: layout.generation,
            regions: layout.regions,
        })
    }

    /// Maps the status pages. PT must be enabled, but they last as long as the session.
    pub fn pt_map_status(&self) -> Result<StatusPages> {
        let any = self.describe()?.cpus.first().copied().unwrap_or_default();
        let layout = self.layout(any)?;
        self.map(layout.status_offset, layout.status_size)
            .map(StatusPages)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_wrap_around() {
        for start in 0..40 {
            for end in start..=start + 16 {
                let found = offsets(start..end, 16).into_iter().flatten();
                assert!(found.eq((start..end).map(|position| position as usize % 16)));
            }
        }
    }
}
