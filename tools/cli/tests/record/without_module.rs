// SPDX-License-Identifier: MIT OR Apache-2.0

//! The `perf record` lines that are advised where the module is missing, run as printed.

use crate::{Case, Guest};

/// `follow COMMAND` runs the two lines that COMMAND advises, and keeps the second's output.
macro_rules! following_advice {
    ($script:literal) => {
        concat!(
            r#"follow() { fails 1 "$@" 2>said; cat said; grep -A1 '^  .*perf record' said >advice; sh -e advice >followed; }
            "#,
            $script
        )
    };
}

const LBR: Case = Case(
    "lbr",
    following_advice!("follow hypertrace lbr run -- ./work fib 25"),
    |run| {
        run.says(&["only with its samples"]);
        assert!(run.scratch.read("followed").contains("fib+0x"));
    },
);

pub static INTEL: Guest = Guest {
    name: "perf_on_intel",
    build: "",
    options: &["--no-module"],
    cases: &[
        Case(
            "record",
            following_advice!(
                r#"follow record "it's" -- sh -c './work fib 15; date'; mv "it's.data" user.data"#
            ),
            |run| {
                run.says(&["modprobe hypertrace_rs", "cannot make the target wait"]);
                run.report("user").is_exact(&[("fib", 1973)]);
            },
        ),
        LBR,
        Case(
            "info",
            r"hypertrace info --json >info; hypertrace info | sed -n 's|^perf, PT *\(.*\)COMMAND|\1./work fib 10|p' | sh -e",
            |run| {
                assert!(run.json("info")[0]["perf"]["lbr"]["record"].is_string());
                run.report("hypertrace").is_exact(&[("fib", 177)]);
            },
        ),
    ],
};

pub static AMD: Guest = Guest {
    name: "perf_on_amd",
    build: "",
    options: &["--no-module", "--cpu", "zen4"],
    cases: &[LBR],
};

/// perf takes long to copy the kernel.
pub static KERNEL: Guest = Guest {
    name: "slow::perf_with_kernel",
    build: "",
    options: &["--no-module"],
    cases: &[Case(
        "record",
        following_advice!("follow record kernel -k --cycles -- ./work fib 10"),
        |run| {
            let report = run.report("kernel");
            assert!(report.has(&[("fib", 177)]).calls("do_exit") > 0);
        },
    )],
};
