// SPDX-License-Identifier: MIT OR Apache-2.0

//! Quantiles of any number of durations, in bounded memory.

use hdrhistogram::Histogram;

/// Up to this many durations are kept as they are. Taking them in batches is also much kinder to
/// the cache than touching a histogram at every return.
const BATCH: usize = 128;
/// The precision beyond that, in decimal digits.
const DIGITS: u8 = 2;

#[derive(Clone, Default)]
pub struct Durations {
    recent: Vec<u64>,
    earlier: Option<Box<Histogram<u32>>>,
}

impl Durations {
    #[inline]
    pub fn add(&mut self, duration: u64) {
        if self.recent.len() == BATCH {
            self.fold();
        }
        self.recent.push(duration);
    }

    fn fold(&mut self) -> &Histogram<u32> {
        let new = || Box::new(Histogram::new(DIGITS).expect("the precision is valid"));
        let histogram = self.earlier.get_or_insert_with(new);
        for duration in self.recent.drain(..) {
            // It grows to hold any duration below 2^63 ns.
            let _ = histogram.record(duration);
        }
        histogram
    }

    /// The least duration that `percent` of them do not exceed.
    pub fn percentile(&self, percent: usize) -> Option<u64> {
        let mut all = self.clone();
        if all.earlier.is_some() {
            return Some(all.fold().value_at_percentile(percent as f64));
        }
        let rank = (all.recent.len() * percent).div_ceil(100).checked_sub(1)?;
        Some(*all.recent.select_nth_unstable(rank).1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_exact_for_few_and_within_one_percent_for_many() {
        let mut random = fastrand::Rng::with_seed(1);
        assert_eq!(Durations::default().percentile(50), None);
        for count in [1usize, 2, 3, 100, 128, 129, 1001, 9999] {
            let mut values: Vec<_> = (0..count)
                .map(|_| random.u64(..1 << 40) >> random.u8(..40))
                .collect();
            let mut durations = Durations::default();
            values.iter().for_each(|&value| durations.add(value));
            values.sort();
            for percent in [50, 99] {
                let exact = values[(count * percent).div_ceil(100) - 1];
                let slack = if count > BATCH { exact / 100 } else { 0 };
                assert!(
                    durations.percentile(percent).unwrap().abs_diff(exact) <= slack,
                    "{count}"
                );
            }
        }
    }
}
