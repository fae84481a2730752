// SPDX-License-Identifier: MIT OR Apache-2.0

//! What perf recorded on real hardware.

use hypertrace_testing::{Scratch, real_recording};
use serde_json::Value;

#[test]
#[ignore = "needs HYPERTRACE_TEST_DATA"]
fn branch_stacks() {
    let file = real_recording("perf.data.branch-4.14");
    let listing = Scratch::new().host(&format!("hypertrace lbr dump --json {file:?}"));
    let samples: Vec<Value> = listing.lines().map(|line| line.parse().unwrap()).collect();
    let depth = |sample: &Value| sample["branches"].as_array().unwrap().len();
    // Of the 416 slots, 29 are empty.
    assert_eq!((samples.len(), samples.iter().map(depth).sum()), (13, 387));
    let report = Scratch::new().host(&format!("hypertrace report --json {file:?}"));
    assert_eq!(report.parse::<Value>().unwrap()["branches"], 387);
    let first = &samples[0]["branches"][0];
    assert_eq!(
        [&first["from"]["address"], &first["to"]["address"]],
        ["0xffffffffb4208e16", "0xffffffffb42071e3"]
    );
    assert!(first["cycles"] == 4 && first["mispredicted"] == false);
}
