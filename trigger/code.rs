// SPDX-License-Identifier: GPL-2.0

//! The trigger on new code, which lets a recorder save that code before it can run or vanish.

use kernel::{
    prelude::*,
    sync::{
        atomic::{
            Atomic,
            Relaxed, //
        },
        Arc, //
    }, //
};

use super::rule::{
    Hit,
    Rule, //
};
use crate::sys::{
    cpu::Local,
    probe::{
        Code,
        Probe, //
    },
    table_of,
    wait::TaskWork, //
};

/// How many files are remembered, as a power of two.
const FILE_BITS: u32 = 12;

/// Hashes of the files that were seen lately. One that is forgotten merely fires again.
struct Files(KVVec<Atomic<u64>>);

impl Files {
    fn is_new(&self, identity: [u64; 5]) -> bool {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let mix = |hash: u64, word: u64| (hash.rotate_left(29) ^ word).wrapping_mul(GOLDEN_RATIO);
        let hash = identity.into_iter().fold(1_u64, mix);
        let slot = self.0.get((hash >> (u64::BITS - FILE_BITS)) as usize);
        slot.is_none_or(|slot| slot.xchg(hash, Relaxed) != hash)
    }
}

/// The probe comes before perf's record of the mapping, and the task's work after it.
pub(super) fn watch(rule: &Arc<Rule>) -> Result<Probe> {
    let files = Files(table_of(1 << FILE_BITS, || Atomic::new(0))?);
    let afterwards = |fires| {
        let rule = rule.clone();
        TaskWork::new(move || {
            Local::with(|local| {
                rule.context.pt.sync_here(local);
                if fires {
                    rule.hit(local, Hit::default());
                }
            })
        })
    };
    let (fire, stamp, rule) = (afterwards(true)?, afterwards(false)?, rule.clone());
    Probe::on_code(move |local, code| {
        if !rule.concerns_current() {
            return;
        }
        // Each start of the trace writes a PSB, and with it the time.
        rule.context.pt.sync_here(local);
        let work = match code {
            Code::File(identity) if !files.is_new(identity) => &stamp,
            _ => &fire,
        };
        if work.queue(local).is_err() {
            rule.missed.add(1, Relaxed);
        }
    })
}
