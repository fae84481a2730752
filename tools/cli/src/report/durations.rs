// SPDX-License-Identifier: MIT OR Apache-2.0

//! Quantiles of any number of durations, in bounded memory and whatever their order.
//!
//! The buckets are those of an HDR histogram with two digits. That crate's dense arrays would take tens
//! of kilobytes for each function on each thread, where a few buckets are in use.

/// Up to this many durations are kept as they are.
const EXACT: usize = 128;
/// How many leading bits of a duration count beyond that.
const PRECISION: u32 = 8;

#[derive(Clone, Default)]
pub struct Durations {
    /// Most calls are shorter than a tick of the clock.
    zeros: u64,
    recent: Vec<u64>,
    /// The greatest value of each bucket, in order, with its count.
    buckets: Vec<(u64, u64)>,
}

impl Durations {
    #[inline(always)]
    pub fn add(&mut self, duration: u64) {
        if duration == 0 {
            self.zeros += 1;
        } else {
            self.recent.push(duration);
            self.tidy();
        }
    }

    #[inline]
    fn tidy(&mut self) {
        if self.recent.len() > EXACT {
            self.fill_buckets();
        }
    }

    #[inline(never)]
    fn fill_buckets(&mut self) {
        let top = |value: u64| value | u64::MAX.unbounded_shr(value.leading_zeros() + PRECISION);
        for value in self.recent.drain(..).map(top) {
            add_to(&mut self.buckets, (value, 1));
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.zeros += other.zeros;
        self.recent.extend(other.recent);
        other
            .buckets
            .into_iter()
            .for_each(|bucket| add_to(&mut self.buckets, bucket));
        self.tidy();
    }

    /// The least duration that `percent` of them do not exceed.
    pub fn percentile(&self, percent: usize) -> Option<u64> {
        let mut all = self.clone();
        let count =
            all.zeros + all.recent.len() as u64 + all.buckets.iter().map(|it| it.1).sum::<u64>();
        if count > EXACT as u64 {
            all.fill_buckets();
        }
        all.recent.sort_unstable();
        let mut rank = (count * percent as u64).div_ceil(100).checked_sub(1)?;
        let mut ascending = [(0, all.zeros)]
            .into_iter()
            .chain(all.buckets)
            .chain(all.recent.into_iter().map(|it| (it, 1)));
        ascending.find_map(|(value, count)| match rank.checked_sub(count) {
            Some(rest) => {
                rank = rest;
                None
            }
            None => Some(value),
        })
    }
}

fn add_to(buckets: &mut Vec<(u64, u64)>, (value, count): (u64, u64)) {
    match buckets.binary_search_by_key(&value, |bucket| bucket.0) {
        Ok(index) => buckets[index].1 += count,
        Err(index) => buckets.insert(index, (value, count)),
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
            let mut rest = Durations::default();
            for &value in &values {
                if random.bool() {
                    &mut durations
                } else {
                    &mut rest
                }
                .add(value);
            }
            durations.merge(rest);
            values.sort();
            for percent in [50, 99] {
                let exact = values[(count * percent).div_ceil(100) - 1];
                let slack = if count > EXACT { exact / 100 } else { 0 };
                assert!(
                    durations.percentile(percent).unwrap().abs_diff(exact) <= slack,
                    "{count}"
                );
            }
        }
    }
}
