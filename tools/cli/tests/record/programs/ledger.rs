// SPDX-License-Identifier: MIT OR Apache-2.0

//! Of 300 calls of `handle`, one runs the inlined `audit`, which sleeps.

use std::hint::black_box;

#[inline(always)]
fn audit(entries: &[u64]) -> u64 {
    std::thread::sleep(std::time::Duration::from_secs(1));
    entries.iter().map(|entry| black_box(*entry)).sum()
}

#[inline(always)]
fn post(entries: &mut Vec<u64>, entry: u64) {
    entries.push(entry);
    if entries.len() == 250 {
        black_box(audit(entries));
    }
}

#[inline(never)]
fn handle(entries: &mut Vec<u64>, entry: u64) {
    post(entries, black_box(entry));
}

fn main() {
    let mut entries = Vec::with_capacity(300);
    (0..300).for_each(|entry| handle(&mut entries, entry));
}
