// SPDX-License-Identifier: MIT OR Apache-2.0

//! Many threads through a stream that is far smaller than their trace.

use crate::{Case, Guest, Run};

fn is_complete(run: &Run, name: &str, calls: u64) {
    run.report(name).is_exact(&[("leaf", calls)]);
    assert!(!run.output.contains("dropped"));
}

static CASES: &[Case] = &[
    Case("a_thousand", "record many -- ./crowd 1000 1500", |run| {
        is_complete(run, "many", 1000 * 1500)
    }),
    Case(
        "small_buffer",
        "record small -b 64K -- ./crowd 200 2000",
        |run| {
            run.says(&["the target was held"]);
            is_complete(run, "small", 200 * 2000);
        },
    ),
];

pub static TWO_CPUS: Guest = Guest {
    name: "crowd_on_2",
    build: "",
    options: &["--cpus", "2"],
    cases: CASES,
};

pub static FOUR_CPUS: Guest = Guest {
    name: "crowd_on_4",
    build: "",
    options: &["--cpus", "4"],
    cases: CASES,
};

pub static LINUX_6_18: Guest = Guest {
    name: "slow::crowd_on_linux_6.18",
    build: "",
    options: &["--kernel", "6.18"],
    cases: CASES,
};

pub static LINUX_7_0: Guest = Guest {
    name: "slow::crowd_on_linux_7.0",
    build: "",
    options: &["--kernel", "7.0", "--cpus", "4"],
    cases: CASES,
};

pub static LINUX_7_2: Guest = Guest {
    name: "slow::crowd_on_linux_7.2",
    build: "",
    options: &["--kernel", "7.2"],
    cases: CASES,
};
