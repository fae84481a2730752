// SPDX-License-Identifier: GPL-2.0-or-later
//! The model's cost, as the CPU time that QEMU takes for the same work with and without it.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use hypertrace_testing::{Scratch, cache};

use crate::{Target, heading, row};

const TRIES: usize = 5;

/// Each program's name and command. One has short blocks of code, the other many calls.
const WORK: [(&str, &str); 2] = [
    ("gzip", "gzip -6 <input >/dev/null"),
    (
        "shell loop",
        "i=0; while [ $i -lt 20000 ]; do i=$((i + 1)); done",
    ),
];

const PERF: &str = "echo 2 >/proc/sys/kernel/kptr_restrict
    perf record -q -o /dev/null --snapshot --no-bpf-event --no-buildid -e intel_pt//u";

/// The milliseconds for which the threads of a process and its descendants have run.
fn cpu_time(pid: &str) -> f64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task"))
        .into_iter()
        .flatten()
        .flatten();
    let times = threads.map(|thread| {
        let read = |name| fs::read_to_string(thread.path().join(name)).unwrap_or_default();
        let own: f64 = read("schedstat")
            .split(' ')
            .next()
            .and_then(|ns| ns.parse().ok())
            .unwrap_or(0.0);
        own / 1e6
            + read("children")
                .split_whitespace()
                .map(cpu_time)
                .sum::<f64>()
    });
    times.sum()
}

/// The least time of each piece of work, in a shell that `prefix` starts in a guest.
fn measure(scratch: &Scratch, options: &[&str], prefix: &str) -> [f64; WORK.len()] {
    let shell = format!("{prefix} /usr/bin/env PATH=\"$PATH\" /bin/sh");
    let mut command = scratch.hypertrace(&["vm", "--cpus", "1", "--no-module"]);
    command.args(options).args(["--", "sh", "-ec", &shell]);
    let mut guest = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut input, output) = (guest.stdin.take().unwrap(), guest.stdout.take().unwrap());
    let (mut lines, pid) = (BufReader::new(output).lines(), guest.id().to_string());
    let times = WORK.map(|(_, work)| {
        let once = |_| {
            let before = cpu_time(&pid);
            writeln!(input, "{work}; echo $?").unwrap();
            assert_eq!(lines.next().expect("the guest ended").unwrap(), "0");
            cpu_time(&pid) - before
        };
        (0..TRIES).map(once).fold(f64::INFINITY, f64::min)
    });
    drop(input);
    assert!(guest.wait().unwrap().success());
    times
}

pub fn run() {
    let scratch = Scratch::new();
    scratch.write(
        "input",
        &fs::read(cache().join("root/usr/bin/perf")).unwrap()[..2 << 20],
    );
    let plain = measure(&scratch, &["--no-model"], "");
    heading("The model, in milliseconds of host CPU time", "QEMU");
    for (state, prefix, target) in [("tracing off", "", 1.3), ("tracing on", PERF, 3.0)] {
        let modelled = measure(&scratch, &[], prefix);
        for (n, (name, _)) in WORK.iter().enumerate() {
            row(
                &format!("{name}, {state}"),
                modelled[n],
                plain[n],
                Target::Ratio(target),
            );
        }
    }
}
