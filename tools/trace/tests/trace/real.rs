// SPDX-License-Identifier: MIT OR Apache-2.0

//! Recordings from real processors. The expected values come from perf 6.1 and libipt 2.3.

use std::collections::BTreeMap;

use hypertrace_testing::real_recording;
use hypertrace_trace::{Cause, Engine, Input, Packet, Selection, Trace};

use crate::{options, outcome};

fn packets(trace: &Trace, selection: &Selection) -> Vec<Packet> {
    let mut packets = Vec::new();
    let listed = trace.packets(selection, |at| {
        packets.push(at.packet.unwrap());
        Ok(())
    });
    listed.unwrap();
    packets
}

#[test]
#[ignore = "needs HYPERTRACE_TEST_DATA"]
fn skylake_packets() {
    let path = real_recording("intel_pt-4.14.cpu0.pt");
    let mut input = Input::default();
    input.raw = true;
    let raw = packets(
        &Trace::open_with(path, &input).unwrap(),
        &Selection::default(),
    );
    let mut counts = BTreeMap::new();
    for packet in &raw {
        *counts
            .entry(packet.to_string().split(' ').next().unwrap().to_owned())
            .or_insert(0) += 1;
    }
    let counts = ["PSB", "TNT", "TIP", "FUP", "PIP", "TSC", "MTC"].map(|name| counts[name]);
    assert_eq!(counts, [1, 8242, 505, 10, 15, 1, 325]);

    let trace = Trace::open(real_recording("perf.data.intel_pt-4.14")).unwrap();
    assert_eq!(trace.cpus(), [0, 3]);
    let mut selection = Selection::default();
    selection.cpus = vec![0];
    assert!(packets(&trace, &selection) == raw);

    // It comes without binaries.
    let walked = outcome(
        &trace,
        &Selection::default(),
        &options(Engine::Cached, false, 2),
    );
    assert!(
        !walked.gaps.is_empty() && walked.gaps.iter().all(|&cause| cause == Cause::MissingCode)
    );
    assert!(
        trace
            .warnings()
            .contains(&"/lib64/libc-2.23.so was not found".to_owned())
    );
}

#[test]
#[ignore = "needs HYPERTRACE_TEST_DATA"]
fn skylake_branches() {
    let path = real_recording("perf.data.branch-4.14");
    let (trace, selection) = (Trace::open(path).unwrap(), Selection::default());
    let samples: Vec<_> = trace.samples(&selection).collect();
    assert_eq!(samples.len(), 13);
    assert!(
        samples
            .iter()
            .map(|sample| sample.branches.len())
            .sum::<usize>()
            == 387
    );
    let first = samples[0].branches[0];
    assert_eq!(
        (first.from, first.to),
        (0xffff_ffff_b420_8e16, 0xffff_ffff_b420_71e3)
    );
    assert_eq!((first.mispredicted, first.cycles), (Some(false), Some(4)));
}
