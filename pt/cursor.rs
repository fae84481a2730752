// SPDX-License-Identifier: GPL-2.0

//! Positions in a buffer. A position counts bytes from the last rewind, through every lap.

/// Returns the first position from `head` on that lies at `offset` of a buffer of `size` bytes.
#[inline]
pub(super) fn advance(head: u64, offset: u64, size: u64) -> u64 {
    head.wrapping_add(offset.wrapping_sub(head) & size.wrapping_sub(1))
}

/// A stream's buffer, in quarters. The CPU raises an interrupt at the end of each.
///
/// ```text
///       tail                          limit = the tail's quarter, one lap on
///   |----+---|--------|--------|--------|
///                              `-- once the head is here, the task is held; the quarter that
///                                  remains is the headroom for a late interrupt
/// ```
#[derive(Clone, Copy)]
pub(super) struct Quarters {
    shift: u32,
}

impl Quarters {
    pub(super) fn of(size: u64) -> Self {
        Self {
            shift: (size / 4).trailing_zeros(),
        }
    }

    /// Returns how many quarters' ends lie after `from`, up to and including `to`.
    pub(super) fn ends_between(self, from: u64, to: u64) -> u64 {
        to.wrapping_shr(self.shift)
            .saturating_sub(from.wrapping_shr(self.shift))
    }

    /// Returns where output must stop so as not to overwrite `tail`.
    pub(super) fn limit(self, tail: u64) -> u64 {
        tail.wrapping_shr(self.shift)
            .wrapping_add(4)
            .wrapping_shl(self.shift)
    }

    /// Tells whether the head has entered the headroom.
    pub(super) fn is_starved(self, tail: u64, head: u64) -> bool {
        self.ends_between(tail, head) >= 3
    }
}

#[cfg(CONFIG_KUNIT = "y")]
#[kernel::prelude::kunit_tests(hypertrace_cursor)]
mod tests {
    use super::*;

    const SIZE: u64 = 0x4000;

    /// Seeded pairs of a tail and a distance below [`SIZE`].
    fn samples() -> impl Iterator<Item = (u64, u64)> {
        let step = |state: &u64| Some(state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1));
        core::iter::successors(Some(1), step)
            .map(|state| (state >> 24, (state >> 10) % SIZE))
            .take(10_000)
    }

    #[test]
    fn advance_recovers_any_distance_below_a_lap() {
        for (head, distance) in samples() {
            let moved = head.wrapping_add(distance);
            assert_eq!(advance(head, moved % SIZE, SIZE), moved);
        }
    }

    #[test]
    fn limit_spares_the_tail_and_leaves_a_quarter_of_headroom() {
        let quarters = Quarters::of(SIZE);
        for (tail, distance) in samples() {
            let (limit, head) = (quarters.limit(tail), tail.wrapping_add(distance));
            assert!(limit <= tail.wrapping_add(SIZE));
            let room = limit.saturating_sub(head);
            assert_eq!(quarters.is_starved(tail, head), room <= SIZE / 4);
        }
    }
}
