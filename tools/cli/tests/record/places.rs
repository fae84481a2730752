// SPDX-License-Identifier: MIT OR Apache-2.0

//! Filters and triggers, by name and under ASLR.

use crate::{Case, Guest};

pub static FILTERS: Guest = Guest {
    name: "filters",
    build: "",
    options: &[],
    cases: &[
        Case(
            "function",
            "record function -f fib -- ./work fib 15; record unheld -f fib --no-hold -- ./work fib 15",
            |run| {
                for name in ["function", "unheld"] {
                    assert_eq!(
                        run.report(name).is_exact(&[("fib", 1973)]).distinct("name"),
                        ["fib"]
                    );
                }
            },
        ),
        Case(
            "across_exec",
            "record across -f fib -- sh -c './work fib 10; ./work family 15'",
            |run| {
                assert_eq!(
                    run.report("across")
                        .is_exact(&[("fib", 2 * 177 + 4 * 1973)])
                        .distinct("name"),
                    ["fib"]
                );
            },
        ),
        Case("library", "record libc -f libc -- ./work fib 5", |run| {
            assert_eq!(
                run.report("libc").is_exact(&[]).distinct("module"),
                ["libc.so.6"]
            );
        }),
        Case(
            "late_library",
            "record late -f plugin.so -- ./work plugin 25; record leaf -f plugin_leaf -- ./work plugin 25",
            |run| {
                assert_eq!(
                    run.report("late")
                        .is_exact(&[("plugin_entry", 25), ("plugin_leaf", 50)])
                        .distinct("module"),
                    ["plugin.so"]
                );
                assert_eq!(
                    run.report("leaf")
                        .is_exact(&[("plugin_leaf", 50)])
                        .distinct("name"),
                    ["plugin_leaf"]
                );
            },
        ),
        Case(
            "stripped",
            r#"offset=$(nm work | sed -n 's/ T fib$//p'); strip -R .note.gnu.build-id -o bare work
            record bare -f bare+$offset -- ./bare fib 15"#,
            |run| {
                let report = run.report("bare");
                let [name] = report.distinct("name")[..] else {
                    panic!("{}", report.0)
                };
                assert!(name.starts_with("sub_") && report.calls(name) == 1973);
            },
        ),
        Case(
            "addresses",
            r#"set -- $(nm -S work | grep ' T fib$'); first=$((0x555555554000 + 0x$1))
            record fixed -f $(printf %X-%x $first $((first + 0x$2 - 1))) -- setarch -R ./work fib 15"#,
            |run| {
                assert_eq!(
                    run.report("fixed")
                        .is_exact(&[("fib", 1973)])
                        .distinct("name"),
                    ["fib"]
                )
            },
        ),
        Case(
            "running",
            "./work server 30 & ready; record running -p $! -f tock & recording running.data; go; wait",
            |run| {
                assert_eq!(
                    run.report("running")
                        .is_exact(&[("tock", 70)])
                        .distinct("name"),
                    ["tock"]
                );
            },
        ),
        Case(
            "kernel_symbol",
            "record symbol -k -f __x64_sys_getpgid -f tick -- ./work syscalls 40",
            |run| {
                let report = run.report("symbol");
                assert_eq!(
                    report
                        .is_exact(&[("__x64_sys_getpgid", 40), ("tick", 40)])
                        .distinct("name"),
                    ["__x64_sys_getpgid", "tick"]
                );
            },
        ),
        Case(
            "kernel_module",
            "modprobe cpuid; record module --kernel-only -f cpuid -- dd if=/dev/cpu/0/cpuid of=/dev/null bs=16 count=9",
            |run| {
                assert_eq!(
                    run.report("module")
                        .is_exact(&[("cpuid_read_f", 9)])
                        .distinct("module")
                        .len(),
                    1
                );
            },
        ),
        Case(
            "stop",
            "record stop -C 0 --stop end -- ./work phases 4",
            |run| {
                run.says(&["ended by --stop"]);
                run.report("stop").has(&[("tock", 5), ("tick", 1)]);
            },
        ),
        Case(
            "bad_places",
            r#"fails 1 record no -f tick -f begin -f fib -- ./work fib 1; fails 1 record no -f vfs_read@kernel -- true
            fails 1 record no -f SIGINT -- true; fails 2 record no -f 0x20-0x10 -- true; fails 1 record no -a -f fib -- true
            test ! -e no.data; fails 1 record typo -f fbi -- ./work fib 1"#,
            |run| {
                run.says(&[
                    "need 3 address ranges, and the processor has 2",
                    "only traced with --kernel",
                    "a signal is for triggers",
                ]);
                run.says(&[
                    "ends before it begins",
                    "needs a command or a process",
                    "fbi is not in the program",
                    "fbi was never found",
                ]);
            },
        ),
    ],
};

pub static TRIGGERS: Guest = Guest {
    name: "triggers",
    build: "",
    options: &[],
    cases: &[
        Case(
            "history",
            "record history --mode ring --trigger end -- ./work phases 4",
            |run| {
                run.report("history").has(&[("tock", 5), ("tick", 1)]);
                assert!(
                    run.host("hypertrace decode history.data --last 1")
                        .contains(" end ")
                );
            },
        ),
        Case(
            "rearm",
            "record rearm --trigger end --snapshots 3 -- ./work phases 5",
            |run| {
                assert_eq!(run.report("rearm").list("snapshots").len(), 3);
                for number in 1..=3 {
                    run.report(&format!("rearm --snapshot {number}"))
                        .has(&[("tock", 5), ("tick", number)]);
                }
            },
        ),
        Case(
            "start_and_pause",
            "record between --start-at begin --pause-at end -- ./work phases 300",
            |run| {
                run.report("between")
                    .has(&[("tick", 300 * 301 / 2), ("tock", 0)]);
            },
        ),
        Case(
            "slow_call",
            "record slow -b 16K --trigger request --slower-than 1400ms -- ./work requests 10000",
            |run| {
                let report = run.report("slow");
                assert!(
                    report.has(&[("detour", 1)]).list("snapshots")[0]["duration_ns"].as_u64()
                        >= Some(1_500_000_000)
                );
                assert!(
                    run.host("hypertrace decode slow.data --last 1 --show instructions")
                        .contains("request+")
                );
            },
        ),
        Case(
            "never",
            "record never --trigger end -- ./work ticks 3",
            |run| {
                run.says(&["the trigger never fired"]);
                run.report("never").has(&[("tick", 3)]);
            },
        ),
        Case(
            "signal",
            "record usr1 --trigger SIGUSR1 -- ./work signalled 8; fails 139 record fatal --trigger signal:fatal -- ./work crash",
            |run| {
                run.report("usr1").has(&[("tick", 8), ("tock", 0)]);
                assert_eq!(
                    run.report("fatal")
                        .has(&[("smash", 1)])
                        .list("snapshots")
                        .len(),
                    1
                );
            },
        ),
        Case(
            "in_the_kernel",
            "record entry --trigger __x64_sys_getpgid --snapshots 2 -- ./work syscalls 5",
            |run| {
                run.report("entry --snapshot 1")
                    .has(&[("tick", 0), ("move_to", 1)]);
                run.report("entry --snapshot 2")
                    .has(&[("tick", 1), ("move_to", 1)]);
            },
        ),
        Case(
            "in_a_late_library",
            "record plugin --trigger plugin_leaf -- ./work plugin 9",
            |run| {
                run.report("plugin").has(&[("plugin_entry", 1)]);
            },
        ),
        Case(
            "by_hand",
            r#"hypertrace record -o hand.data -m ring -- ./work rounds 2 & ready; kill -USR2 $!
            until grep -qa SIGUSR2 hand.data; do sleep 0.1; done; go; ready; go; wait $!"#,
            |run| _ = run.report("hand --snapshot 1").has(&[("tick", 100)]),
        ),
    ],
};
