// SPDX-License-Identifier: MIT OR Apache-2.0

//! Durations against the traced program's own clock, threads, and the selection.

use hypertrace_testing::Scratch;
use serde_json::Value;

use crate::{function, report};

/// What the clocks may disagree by: a packet's time lags, and the TSC's rate is an estimate.
fn tolerance(ns: u64) -> u64 {
    50_000 + ns / 500
}

fn number(value: &Value) -> u64 {
    value
        .as_u64()
        .unwrap_or_else(|| panic!("{value} is no number"))
}

fn check_durations(report: &Value, printed: &str) {
    for (name, field, rank) in [
        ("spin", "slowest_ns", 0),
        ("nap", "slowest_ns", 2),
        ("nap", "p99_ns", 2),
        ("nap", "median_ns", 1),
    ] {
        let column = |index| {
            let lines = printed.lines().filter(|line| line.starts_with(name));
            let mut values: Vec<u64> = lines
                .map(|line| line.split(' ').nth(index).unwrap().parse().unwrap())
                .collect();
            values.sort();
            values[rank]
        };
        let (inside, around, ours) = (column(1), column(2), number(&function(report, name)[field]));
        let rounding = if field == "slowest_ns" {
            0
        } else {
            around / 100
        };
        assert!(
            (inside - tolerance(inside)..around + tolerance(around) + rounding).contains(&ours),
            "{name} {field} is {ours}:\n{printed}"
        );
    }
    let nap = function(report, "nap");
    let [on_cpu, descheduled, held] =
        ["on_cpu_ns", "descheduled_ns", "held_ns"].map(|field| number(&nap["slowest_call"][field]));
    assert_eq!(
        (on_cpu + descheduled, held),
        (number(&nap["slowest_ns"]), 0)
    );
    assert!(descheduled > on_cpu && descheduled > 200_000_000, "{nap}");
    let own: u64 = report["functions"]
        .as_array()
        .unwrap()
        .iter()
        .map(|function| number(&function["self_ns"]))
        .sum();
    assert_eq!(own, report["on_cpu_ns"]);
}

fn check_selection(scratch: &Scratch, file: &str) {
    let select = |options: &str| report(scratch, &format!("{file} {options}"));
    let ticks = |options| function(&select(options), "tick")["calls"].clone();
    assert_eq!(
        [
            ticks(""),
            ticks("--thread wanderer"),
            ticks("--thread timed")
        ],
        [27, 20, 7]
    );
    assert_eq!(
        [
            ticks("--thread wanderer --cpu 0"),
            ticks("--thread wanderer --cpu 1")
        ],
        [10, 10]
    );
    assert_eq!(ticks("--function wanderer"), 20);

    let (all, slowest) = (select(""), select("--slowest nap"));
    assert_eq!(function(&slowest, "nap")["calls"], 1);
    assert_eq!(
        function(&slowest, "nap")["slowest_call"],
        function(&all, "nap")["slowest_call"]
    );

    // A cut in the middle of the long nap loses nothing, and counts nothing twice.
    let cut = number(&function(&all, "nap")["slowest_call"]["start_ns"])
        + number(&function(&all, "nap")["slowest_ns"]) / 2;
    let (before, after) = (
        select(&format!("--time ..{cut}ns")),
        select(&format!("--time {cut}ns..")),
    );
    assert_eq!(
        [
            &function(&before, "nap")["calls"],
            &function(&after, "nap")["calls"]
        ],
        [2, 1]
    );
    assert_eq!(
        number(&before["instructions"]) + number(&after["instructions"]),
        all["instructions"]
    );
    for field in ["total_ns", "descheduled_ns"] {
        let [before, after, all] =
            [&before, &after, &all].map(|report| number(&function(report, "nap")[field]));
        assert_eq!(before + after, all, "{field}");
    }
}

#[test]
fn time_and_threads() {
    let scratch = Scratch::new();
    scratch.compile(
        "timed",
        include_str!("programs/timed.c"),
        &["-O2", "-pthread"],
    );
    let script = "hypertrace record -q --cycles -o user.data -- ./timed >user.txt
         hypertrace record -q --all --kernel --buffer 32M -o all.data -- ./timed >all.txt
         perf record -q -b -e instructions:u -c 2000 -o lbr.data ./timed >/dev/null";
    scratch.guest(&[], script);
    for name in ["user", "all"] {
        let file = format!("{name}.data");
        check_durations(
            &report(&scratch, &file),
            &scratch.read(&format!("{name}.txt")),
        );
        check_selection(&scratch, &file);
    }

    let ours = scratch.host("hypertrace decode lbr.data | awk '!/^#/ { print $1, $2 }' | sort");
    let perf = scratch.host(r"perf script -i lbr.data -F brstack | grep -o '0x[^/]*/0x[^/]*'  | sed 's/0x//g; s,/, ,' | sort");
    assert!(ours.lines().count() > 100 && ours == perf);
    assert_eq!(
        report(&scratch, "lbr.data")["branches"],
        ours.lines().count()
    );
}
