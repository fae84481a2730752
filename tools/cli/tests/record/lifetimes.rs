// SPDX-License-Identifier: MIT OR Apache-2.0

//! An address means the code that was there at that moment, or a gap.

use crate::{Case, Guest, Run};

const BUILD: &str = "gcc -O2 -g -pthread -o fleeting $SOURCES/fleeting.c
    for name in a b; do gcc -O2 -shared -fPIC -DLEAF=leaf_$name -o lib$name.so $SOURCES/library.c; done";

const LIBRARIES: Case = Case(
    "libraries",
    "record unseen_coarse --timing coarse -- ./fleeting libraries; record fine -- ./fleeting libraries
    record timeless --timing none -- ./fleeting libraries
    perf record -q -e intel_pt/mtc=0/u -o theirs.data ./fleeting libraries",
    |run| {
        for name in ["unseen_coarse", "fine"] {
            run.report(name).is_complete(&[("leaf_a", 2500), ("leaf_b", 2500)]);
        }
        for name in ["timeless", "theirs"] {
            let report = run.report(name);
            report.has_gap("uncertain code");
            assert!(report.calls("leaf_a") <= 2500 && report.calls("leaf_b") <= 2500);
        }
    },
);

const GENERATED: Case = Case(
    "generated",
    "record flipping -- ./fleeting flipping; record writable -- ./fleeting writable",
    |run| {
        let counts = [("one", 50), ("two", 50), ("to_one", 50), ("to_two", 50)];
        run.report("flipping").is_complete(&counts);
        run.report("flipping -f to_one")
            .has(&[("one", 50), ("two", 0)]);
        let writable = run.report("writable");
        writable.has_gap("uncertain code");
        assert!(
            counts
                .iter()
                .all(|&(name, count)| writable.calls(name) <= count)
        );
    },
);

const TEXT: Case = Case(
    "text",
    "record unseen_moved -- ./fleeting moved; record unseen_patched -- ./fleeting patched
    for way in moved patched; do
        ./fleeting $way wait & ready; record unseen_was_$way -p $! & recording unseen_was_$way.data; go; wait
    done",
    |run| {
        run.report("unseen_moved").is_complete(&[("alone", 200), ("one", 200)]);
        run.report("unseen_patched").is_complete(&[("alone", 200), ("one", 100), ("two", 100)]);
        run.report("unseen_was_moved").is_complete(&[("alone", 100), ("one", 100)]);
        run.report("unseen_was_patched").is_complete(&[("one", 0), ("two", 100)]);
    },
);

fn bpf_programs(run: &Run) {
    let report = run.report("unseen_bpf");
    let program = |name: &str| {
        let mut functions = report.list("functions").iter();
        let found = functions.find(|function| function["name"].as_str().unwrap().ends_with(name));
        ["calls", "instructions"].map(|key| found.unwrap()[key].as_u64().unwrap())
    };
    let ([early_calls, early], [late_calls, late]) = (program("_early"), program("_late"));
    assert_eq!((early_calls, late_calls), (25, 25));
    // Two more laps, of a subtraction, a test and a branch.
    assert_eq!(late - early, 25 * 2 * 3);
}

const KERNEL: Case = Case(
    "kernel",
    r#"record unseen_bpf --kernel-only -- ./fleeting bpf
    record unseen_modules --kernel-only -b 16M -- sh -c '
        modprobe msr; dd if=/dev/cpu/0/msr of=/dev/null bs=8 skip=2 count=1; rmmod msr
        modprobe cpuid; dd if=/dev/cpu/0/cpuid of=/dev/null bs=16 count=9; rmmod cpuid'"#,
    |run| {
        bpf_programs(run);
        run.report("unseen_modules --thread dd")
            .is_exact(&[("msr_read", 1), ("cpuid_read_f", 9)]);
    },
);

pub static WITH_MTC: Guest = Guest {
    name: "lifetimes",
    build: BUILD,
    options: &[],
    cases: &[LIBRARIES, GENERATED, TEXT, KERNEL],
};

pub static WITHOUT_MTC: Guest = Guest {
    name: "coarse_time",
    build: BUILD,
    options: &["--cpu", "broadwell"],
    cases: &[
        Case(
            "libraries",
            "record unseen_plain -- ./fleeting libraries",
            |run| {
                run.report("unseen_plain")
                    .is_complete(&[("leaf_a", 2500), ("leaf_b", 2500)]);
            },
        ),
        GENERATED,
        Case(
            "bpf",
            "record unseen_bpf --kernel-only -- ./fleeting bpf",
            bpf_programs,
        ),
    ],
};
