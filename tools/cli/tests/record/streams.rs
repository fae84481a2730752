// SPDX-License-Identifier: MIT OR Apache-2.0

//! The three modes, and what a slow reader does to a stream.

use crate::{Case, Guest};

/// Each tick makes more than three bytes of trace, so these fill 16 KiB over a hundred times.
const TICKS: u64 = 600_000;

pub static STREAMS: Guest = Guest {
    name: "streams",
    build: "",
    options: &["--append", "nmi_watchdog=1"],
    cases: &[
        Case(
            "slow_reader",
            r#"after() { until eval "$1"; do sleep 0.1; done; ./work trickle; }
            hypertrace record -o - -b 16K -- sh -c 'echo $$ >/dev/shm/pid; exec ./work ticks 600000' |
                after 'grep -qs hypertrace /proc/$(cat /dev/shm/pid 2>&-)/stack' >held.data
            hypertrace record -o - -b 16K --no-hold -- sh -c './work ticks 600000; : >ours' | after 'test -e ours' >lossy.data
            perf record -o - -e intel_pt//u -m 8,4 -- sh -c './work ticks 600000; : >theirs' | after 'test -e theirs' >peer.data"#,
            |run| {
                let held = run.report("held");
                held.is_exact(&[("tick", TICKS)]);
                assert!(
                    held.number("trace_bytes") > 100 * (16 << 10) && held.number("held_ns") > 0
                );
                run.says(&["the target was held", "trace was lost"]);
                assert!(run.report("lossy").has_gap("lost").calls("tick") < TICKS);
                assert!(run.report("peer").calls("tick") < TICKS);
            },
        ),
        Case(
            "held_target",
            r#"stuck() { mkfifo /dev/shm/$1; exec 3<>/dev/shm/$1; ./work spin 3>&- & target=$!; hypertrace record -o /dev/shm/$1 -b 16K -p $target &
                until grep -q hypertrace /proc/$target/stack && grep -qs pipe_write /proc/$!/task/*/wchan; do sleep 0.1; done; }
            stuck killed; ! rmmod hypertrace_rs || exit; kill -KILL $target; fails 137 wait $target; kill -KILL $!; wait
            stuck orphaned; kill -KILL $!; until grep -q 'State:.R' /proc/$target/status; do sleep 0.1; done; kill $target; wait"#,
            |run| run.says(&["rmmod"]),
        ),
        Case(
            "blocked_output",
            r#"mkfifo /dev/shm/full; exec 3<>/dev/shm/full; cat /dev/zero >&3 &
            until grep -q pipe_write /proc/$!/wchan; do sleep 0.1; done; filler=$!
            ./work busy 3>&- & target=$!; ./work watch 1
            blocked() { hypertrace "$@" -p $target >&3 & }
            held() { until grep -q hypertrace /proc/$target/stack; do sleep 0.1; done; }
            blocked lbr run --at tock; held; kill $!; fails 143 wait $!; ./work watch 1000
            kill $filler; fails 143 wait $filler; exec 3>&-; exec 3<>/dev/shm/full; blocked record -o - -b 16K; held; kill $!; fails 1 wait $!
            kill $target; wait"#,
            |run| run.says(&["its reader takes no more"]),
        ),
        Case(
            "duration_of_blocked_output",
            r#"./work busy & target=$!; ./work watch 1
            hypertrace record -o - -b 16K -d 3s -p $target | {
                head -c 4096; ./work watch 1000000; cat; } >timed.data; kill $target; wait"#,
            |run| assert!(run.report("timed").is_exact(&[]).calls("tock") > 0),
        ),
        Case(
            "target_reads_the_trace",
            r#"mkfifo /dev/shm/loop; exec 3<>/dev/shm/loop; cat <&3 >/dev/null & reader=$!
            hypertrace record -o - -b 16K -d 1s -p $reader >&3; kill $reader; wait"#,
            |run| run.says(&["the target reads the recorder's output", "recorded"]),
        ),
        Case(
            "late_interrupt",
            "record late -b 16K -- ./work late 26",
            |run| {
                run.says(&["trace was lost"]);
                run.report("late").has_gap("lost");
            },
        ),
        Case("overflow", "record overflow -- ./work overflow 15", |run| {
            assert_eq!(run.report("overflow").has_gap("overflow").number("gaps"), 1);
        }),
        Case(
            "stop_mode",
            "record start -C 0 -m stop -b 64K -- ./work ticks 100000",
            |run| {
                run.says(&["a buffer filled up"]);
                let report = run.report("start");
                assert!(
                    report
                        .has(&[("main", 1), ("exit", 0)])
                        .has_gap("lost")
                        .number("trace_bytes")
                        <= 64 << 10
                );
            },
        ),
        Case(
            "ring_mode",
            "record end -C 0 -m ring -b 16K -- ./work ticks 100000",
            |run| {
                let report = run.report("end");
                assert!(report.has(&[("main", 0), ("exit", 1)]).calls("tick") > 100);
                assert_eq!(run.perf("end", "tick").0 as u64, report.calls("tick"));
            },
        ),
        Case("cycles", "record cycles --cycles -- ./work fib 10", |run| {
            run.report("cycles").is_exact(&[("fib", 177)]);
            assert!(
                run.host("hypertrace decode cycles.data --show packets")
                    .contains("CYC")
            );
            assert_eq!(run.perf("cycles", "fib"), (177, 0));
        }),
        Case(
            "ptwrite",
            "record values -- ./work ptwrite 3; record alone --ptwrite --no-branches -- ./work ptwrite 3",
            |run| {
                for listing in [
                    "hypertrace decode values.data --show instructions",
                    "hypertrace decode alone.data --show packets",
                    "perf script -i values.data --itrace=w",
                ] {
                    assert_eq!(
                        run.host(&format!("{listing} | grep -o '0xfeed000[1-9]'")),
                        "0xfeed0001\n0xfeed0002\n0xfeed0003\n",
                        "{listing}"
                    );
                }
            },
        ),
    ],
};
