// SPDX-License-Identifier: GPL-2.0-or-later
//! The guest's clocks. QEMU's time-stamp counter is the host's plus an offset.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// TSC ticks to one tick of the crystal that drives MTC packets.
pub const TSC_PER_CRYSTAL: u64 = 100;

static OFFSET: AtomicI64 = AtomicI64::new(i64::MIN);

fn host() -> u64 {
    // SAFETY: Every x86-64 processor has RDTSC.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// Learns from a value that the guest has just read. It is already a little old, so the
/// largest offset seen is the best.
pub fn observe(guest: u64) {
    OFFSET.fetch_max(guest.wrapping_sub(host()) as i64, Relaxed);
}

/// The guest's time-stamp counter.
pub fn tsc() -> u64 {
    host().wrapping_add_signed(OFFSET.load(Relaxed))
}

/// The TSC's frequency in units of the 100 MHz bus clock. The core runs at the same rate.
pub fn bus_ratio() -> u8 {
    static RATIO: OnceLock<u8> = OnceLock::new();
    *RATIO.get_or_init(|| {
        let measure = |_| {
            let (time, ticks) = (Instant::now(), host());
            std::thread::sleep(Duration::from_millis(1));
            ((host() - ticks) as f64 / time.elapsed().as_secs_f64() / 1e8).round() as u8
        };
        // The median, since being preempted between the two clocks spoils a sample.
        let mut samples: [u8; 3] = std::array::from_fn(measure);
        samples.sort_unstable();
        samples[1].max(1)
    })
}
