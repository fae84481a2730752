// SPDX-License-Identifier: MIT OR Apache-2.0

//! A count is exact, or the report says that something is missing.

use crate::{Case, Guest};

const ROUNDS: u64 = 16;

pub static HOLES: Guest = Guest {
    name: "holes",
    build: "gcc -O2 -g -pthread -o hopping $SOURCES/hopping.c",
    // The second CPU stays offline, so the module has never seen it.
    options: &["--append", "maxcpus=1"],
    cases: &[
        Case(
            "late_cpu",
            "test $(nproc) = 1; record late -- ./hopping late
            echo 0 >/sys/devices/system/cpu/cpu1/online; record late_all -a -- ./hopping late",
            |run| {
                run.report("late").is_complete(&[("leaf", 1200)]);
                assert!(
                    run.report("late_all").0["warnings"]
                        .to_string()
                        .contains("CPU 1 came online")
                );
            },
        ),
        Case(
            "wrapped_ring",
            "record wrap --trigger mark -b 32K -- ./hopping wrap",
            |run| {
                let report = run.report("wrap");
                assert!(report.0["warnings"].to_string().contains("has wrapped"));
                let holes = report.has_gap("overwritten").list("gap_causes");
                let hole = holes
                    .iter()
                    .find(|gap| gap["cause"] == "overwritten")
                    .unwrap();
                assert!(hole["count"].as_u64() >= Some(3));
                // No time is counted twice, or as a function's.
                let taken = report.list("snapshots")[0]["time_ns"].as_u64().unwrap();
                let known: u64 = ["on_cpu_ns", "descheduled_ns", "held_ns"]
                    .map(|key| report.number(key))
                    .iter()
                    .sum();
                assert!(known + hole["duration_ns"].as_u64().unwrap() <= taken + 1_000_000);
            },
        ),
        Case(
            "missed_hits",
            "record crowd --trigger mark --snapshots 8 -- ./hopping crowd",
            |run| {
                let report = run.report("crowd");
                let (taken, missed) = (
                    report.list("snapshots").len() as u64,
                    report.number("missed_hits"),
                );
                assert_eq!(taken + missed, 8);
                assert_eq!(
                    missed > 0,
                    run.output.contains(&format!("missed {missed} hit"))
                );
            },
        ),
        Case(
            "uncounted",
            "fails 139 record bottomless -m ring -- ./hopping bottomless",
            |run| {
                run.report("bottomless").has_gap("uncounted loop");
                run.shows(
                    "hypertrace explain bottomless.data",
                    &["frames may be missing"],
                );
            },
        ),
        Case(
            "cpu_leaves_at_the_start",
            r#"cpu=/sys/devices/system/cpu/cpu1/online
            while [ ! -e /dev/shm/enough ]; do echo 0 >$cpu; echo 1 >$cpu; done &
            for round in 1 2 3 4 5 6; do record restless$round -- ./work fib 10; done; : >/dev/shm/enough; wait"#,
            |run| {
                (1..=6).for_each(|round| {
                    _ = run
                        .report(&format!("restless{round}"))
                        .is_complete(&[("fib", 177)])
                })
            },
        ),
        Case(
            "exact_or_marked",
            r#"for round in $(seq 16); do
                seed=$((${HYPERTRACE_SEED:-1} * 16 + round))
                set -- stream ring stop 'stream --no-hold'; shift $((seed % 4)); mode=$1
                set -- 16K 32K 64K 1M; shift $((seed / 4 % 4))
                echo $((seed * 7 / 3 % 2)) >/sys/devices/system/cpu/cpu1/online
                record roam$round -m $mode -b $1 -- ./hopping $seed >roam$round.calls
            done"#,
            |run| {
                let is_exact = |&round: &u64| {
                    let report = run.report(&format!("roam{round}"));
                    let calls: u64 = run
                        .scratch
                        .read(&format!("roam{round}.calls"))
                        .trim()
                        .parse()
                        .unwrap();
                    let is_marked =
                        report.number("gaps") > 0 || !report.list("warnings").is_empty();
                    assert!(report.calls("leaf") <= calls);
                    assert!(report.calls("leaf") == calls || is_marked, "round {round}");
                    !is_marked
                };
                assert!((4..ROUNDS as usize).contains(&(1..=ROUNDS).filter(is_exact).count()));
            },
        ),
    ],
};
