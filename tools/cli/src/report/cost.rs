// SPDX-License-Identifier: MIT OR Apache-2.0

//! What threads and calls spend.

use hypertrace_trace::{Event, State};

/// Instructions, and nanoseconds in each state.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub instructions: u64,
    pub on_cpu: u64,
    pub descheduled: u64,
    pub held: u64,
}

impl Cost {
    #[inline(always)]
    fn zip(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            instructions: combine(self.instructions, other.instructions),
            on_cpu: combine(self.on_cpu, other.on_cpu),
            descheduled: combine(self.descheduled, other.descheduled),
            held: combine(self.held, other.held),
        }
    }

    #[inline(always)]
    pub fn plus(self, other: Self) -> Self {
        self.zip(other, u64::wrapping_add)
    }

    #[inline(always)]
    pub fn add(&mut self, event: &Event) {
        let (field, amount) = match *event {
            Event::Run(run) => (&mut self.instructions, run.instructions.into()),
            Event::Elapsed(ns, State::OnCpu) => (&mut self.on_cpu, ns),
            Event::Elapsed(ns, State::Descheduled) => (&mut self.descheduled, ns),
            Event::Elapsed(ns, State::Held) => (&mut self.held, ns),
            _ => return,
        };
        *field = field.wrapping_add(amount);
    }
}

/// Tells what each call of one thread has cost, with all that it called.
#[derive(Default)]
pub struct Meter {
    pub cost: Cost,
    /// For each frame, the cost at its start, and its key if it is the outermost with that.
    frames: Vec<(Cost, Option<u32>)>,
    /// A bit for each key that is on the stack.
    active: Vec<u64>,
}

impl Meter {
    /// `key` is the index of the function that the call is to count for.
    #[inline(always)]
    pub fn enter(&mut self, key: Option<usize>) {
        let key = key.filter(|key| {
            if self.active.len() <= key / 64 {
                self.active.resize(key / 64 + 1, 0);
            }
            let (word, bit) = (&mut self.active[key / 64], 1 << (key % 64));
            std::mem::replace(word, *word | bit) & bit == 0
        });
        self.frames.push((self.cost, key.map(|key| key as u32)));
    }

    /// Whether a call with this key is open.
    #[inline(always)]
    pub fn is_counting(&self, key: usize) -> bool {
        let word = self.active.get(key / 64);
        word.is_some_and(|word| word >> (key % 64) & 1 != 0)
    }

    /// The cost of the call that ends, unless it is part of another with its key.
    #[inline(always)]
    pub fn leave(&mut self) -> Option<Cost> {
        let (before, key) = self.frames.pop()?;
        let key = key? as usize;
        self.active[key / 64] &= !(1 << (key % 64));
        Some(self.cost.zip(before, u64::wrapping_sub))
    }
}
