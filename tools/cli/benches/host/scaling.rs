// SPDX-License-Identifier: MIT OR Apache-2.0

//! How the work spreads over threads, and how time and memory grow with the trace.

use std::hash::{DefaultHasher, Hasher};
use std::path::Path;

use hypertrace_testing::stdout_of;

use crate::workloads::trace;
use crate::{best, hypertrace, read_chunks, report, row, seconds, usage};

const JOBS: f64 = 16.0;
const WORKS: [(&str, &str); 4] = [
    ("report", "report"),
    ("calls", "decode --show calls"),
    ("folded", "export --format folded -o -"),
    ("lcov", "export --format lcov --all-sources -o -"),
];

fn digest(arguments: &str, file: &Path) -> u64 {
    let mut hasher = DefaultHasher::new();
    read_chunks(&mut hypertrace(arguments, file), |chunk| {
        hasher.write(chunk);
        true
    });
    hasher.finish()
}

fn limit(work: &str, figure: f64, unit: &str, most: f64) {
    let digits = if most < 10.0 { 2 } else { 0 };
    row(
        work,
        &format!("{figure:.digits$}{unit}"),
        "",
        "",
        &format!("{most}{unit}"),
        figure <= most,
    );
}

pub fn threads() {
    let (mut with_two, mut per_job) = (0.0, 0.0);
    for name in ["gzip", "perl", "cc1", "threads"] {
        for (work, arguments) in WORKS {
            let (file, with) = (trace(name), |jobs| format!("{arguments} --jobs {jobs}"));
            assert_eq!(
                digest(&with(1.0), &file),
                digest(&with(JOBS), &file),
                "{name}: the threads change {work}"
            );
            let [one, two, many] =
                [1.0, 2.0, JOBS].map(|jobs| usage::of(&mut hypertrace(&with(jobs), &file)));
            with_two = two.memory.max(with_two);
            per_job = f64::max(per_job, (many.memory - two.memory) / (JOBS - 2.0));
            let (share, growth) = (
                100.0 * many.busiest_thread / many.total,
                many.total / one.total,
            );
            let [ours, peer] = [many, one].map(|usage| format!("{:.2} s", usage.total));
            let result = format!("{share:.0}%, {growth:.2}x");
            row(
                &format!("{work}, CPU of 16 jobs and of 1: {name}"),
                &ours,
                &peer,
                &result,
                "12%, 1.5x",
                share <= 12.0 && growth <= 1.5,
            );
        }
    }
    limit("memory with 2 jobs, worst", with_two, " MiB", 256.0);
    limit("memory for each further job, worst", per_job, " MiB", 32.0);
}

pub fn seeking() {
    let file = trace("gzip-x10");
    let (whole, results) = seconds(|| stdout_of(&mut hypertrace("report --json", &file)));
    let results: serde_json::Value = results.parse().unwrap();
    let length = ["on_cpu_ns", "descheduled_ns"]
        .map(|key| results[key].as_u64().unwrap())
        .iter()
        .sum::<u64>();
    let windows = [1, 5, 9]
        .map(|tenths| length / 10 * tenths)
        .map(|start| format!("--time {start}ns..{}ns", start + 1_000_000));
    for (show, most) in [("packets", 0.02), ("instructions", 0.02), ("calls", 1.0)] {
        for (title, selections) in [
            ("--last 20", &["--last 20".into()][..]),
            ("1 ms, worst", &windows),
        ] {
            let time = |selection| {
                let list = || digest(&format!("decode --show {show} {selection}"), &file);
                if show == "calls" {
                    seconds(list).0
                } else {
                    best(list).0
                }
            };
            let time = selections.iter().map(time).fold(0.0, f64::max);
            let work = format!(
                "{show} in {} MB, report: {title}",
                results["trace_bytes"].as_u64().unwrap() / 1_000_000
            );
            row(
                &work,
                &format!("{time:.3} s"),
                &format!("{whole:.2} s"),
                &format!("{:.3}x", time / whole),
                &format!("{most}x"),
                time <= most * whole,
            );
        }
    }
}

pub fn first_screen() {
    const LINES: usize = 50;
    for show in ["packets", "calls", "instructions"] {
        let times = ["gzip", "gzip-x10", "perl", "cc1"].map(|name| {
            let read = || {
                let mut lines = 0;
                read_chunks(
                    &mut hypertrace(&format!("decode --show {show}"), &trace(name)),
                    |chunk| {
                        lines += memchr::memchr_iter(b'\n', chunk).count();
                        lines < LINES
                    },
                )
            };
            best(read).0
        });
        limit(
            &format!("first screen of {show}, worst"),
            times.into_iter().fold(0.0, f64::max),
            " s",
            0.3,
        );
    }
}

pub fn pictures() {
    for name in ["fib.js", "recursion"] {
        let usage = usage::of(&mut hypertrace(
            "export --format flamegraph --weight instructions -o -",
            &trace(name),
        ));
        limit(
            &format!("memory of a flame graph: {name}"),
            usage.memory,
            " MiB",
            512.0,
        );
    }
}

pub fn inlining() {
    let file = trace("python");
    let [(plain, counts), (inline, same)] =
        ["report --json", "report --json --inline"].map(|it| report(it, &file));
    assert_eq!(counts["instructions"], same["instructions"]);
    assert!(
        same["functions"]
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["inlined"] == true && it["module"] != "libc.so.6")
    );
    let [ours, peer] = [inline, plain].map(|time| format!("{time:.2} s"));
    row(
        "report --inline, report: python",
        &ours,
        &peer,
        &format!("{:.1}x", inline / plain),
        "2x",
        inline <= 2.0 * plain,
    );
}
