// SPDX-License-Identifier: MIT OR Apache-2.0

//! What real processors, and the kernels on them, do that a tidy one would not.

use serde_json::Value;

use crate::info::problems;
use crate::{Case, Guest};

fn branches(snapshot: &Value) -> &[Value] {
    snapshot["branches"].as_array().unwrap()
}

/// Half of the kernel's indirect branches go through thunks without symbols, and the counters are
/// broken. The decoder would make up for missing code from the cache, so there is none.
pub static ICE_LAKE: Guest = Guest {
    name: "icelake",
    build: "",
    options: &["--cpu", "icelake", "--model-option", "counters=off"],
    cases: &[
        Case(
            "as_a_real_machine_boots",
            "cd /sys/devices/system/cpu/vulnerabilities; cat meltdown spectre_v2 indirect_target_selection
            grep -e ^overlay -e ^hypertrace_rs /proc/modules",
            |run| {
                run.says(&["Not affected", "Enhanced", "Aligned branch/return thunks"]);
                let addresses = run.output.split(" 0x").skip(1);
                let pool = |text: &str| u64::from_str_radix(&text[..16], 16).unwrap() >> 21;
                let pools = Vec::from_iter(addresses.map(pool));
                assert!(pools.len() == 2 && pools[0] != pools[1]);
            },
        ),
        // The thunks are there from the start. The module and the filter come later.
        Case(
            "code_without_symbols",
            "sh -c ': >ready; cat go; modprobe msr; dd if=/dev/cpu/0/msr of=/dev/null bs=8 skip=2 count=1; exec ./work filtered 21' &
            ready; hypertrace record -o unnamed.data --no-cache --kernel-only -b 16M -p $! & recording unnamed.data
            go; ready; go; ready; kill $!; wait $!; go; wait",
            |run| {
                run.report("unnamed --thread dd").is_exact(&[("msr_read", 1)]);
                let report = run.report("unnamed --thread work");
                report.is_exact(&[("__x64_sys_getpgid", 21)]);
                assert!(report.calls("__seccomp_filter") >= 21);
            },
        ),
        Case(
            "no_interrupt_no_stream",
            "hypertrace info --json >broken; fails 1 record no --mode stream -- true; record whole -- ./work fib 20",
            |run| {
                assert_eq!(problems(run, "broken"), ["no_stream"]);
                run.says(&["whose interrupt streaming needs", "cannot stream"]);
                run.report("whole").is_exact(&[("fib", 21891)]);
            },
        ),
    ],
};

/// For a processor on which PT excludes LBR.
pub const INFO_WHILE_TRACING: Case = Case(
    "info_while_tracing",
    "hypertrace pt enable --mode ring; hypertrace info --json >tracing; hypertrace pt destroy",
    |run| {
        assert_eq!(run.json("tracing")[0]["cpus"][0]["lbr"]["depth"], 32);
        assert_eq!(problems(run, "tracing"), ["lbr_excluded"]);
    },
);

/// For architectural LBR.
pub const HIDDEN_SOURCES: Case = Case(
    "hidden_sources",
    "hypertrace lbr run --kernel --only kernel,far --json -o hidden.data -- ./work syscalls 40 >hidden.json",
    |run| {
        let is_entry = |branch: &&Value| branch["to"]["function"] == "entry_SYSCALL_64";
        let snapshot = &run.json("hidden.json")[0];
        let mut entries = branches(snapshot).iter().filter(is_entry).peekable();
        assert!(entries.peek().is_some());
        assert!(entries.all(|entry| entry["from"]["address"].is_null()));
        for command in ["lbr dump hidden.data", "decode hidden.data --show branches"] {
            let listing = run.host(&format!("hypertrace {command}"));
            assert!(listing.contains("(hidden)"), "{listing}");
            assert!(!listing.contains(&"f".repeat(16)), "{listing}");
        }
    },
);

/// For AMD. perf keeps the records of abandoned paths in its files, and marks them.
pub const WRONG_PATHS: Case = Case(
    "wrong_paths",
    "echo 2 >/proc/sys/kernel/kptr_restrict
    perf record -q --no-bpf-event --no-buildid -b -e instructions:u -c 100003 -o paths.data ./work fib 24
    echo 0 >/proc/sys/kernel/kptr_restrict",
    |run| {
        let theirs = run.host("perf script -i paths.data -F brstack");
        let (all, wrong) = (theirs.split_whitespace(), theirs.matches("WRONG_PATH"));
        let (all, wrong) = (all.count(), wrong.count());
        assert!(wrong > 0);
        run.host("hypertrace lbr dump --json paths.data >paths.json");
        let ours = run.json("paths.json");
        assert_eq!(ours.iter().flat_map(branches).count(), all - wrong);
        assert_eq!(run.report("paths").number("branches") as usize, all - wrong);
    },
);
