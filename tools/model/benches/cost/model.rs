// SPDX-License-Identifier: GPL-2.0-or-later
//! The model's cost, as the CPU time that QEMU takes for the same work with and without it.

use std::fs;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Stdio};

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

/// A shell in a guest.
struct Shell {
    guest: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Shell {
    /// `prefix` is the command that starts the shell.
    fn start(scratch: &Scratch, options: &[&str], prefix: &str) -> Self {
        let shell = format!("{prefix} /usr/bin/env PATH=\"$PATH\" /bin/sh");
        let mut command = scratch.hypertrace(&["vm", "--cpus", "1", "--no-module"]);
        command.args(options).args(["--", "sh", "-ec", &shell]);
        let mut guest = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let lines = BufReader::new(guest.stdout.take().unwrap()).lines();
        Self { guest, lines }
    }

    fn time(&mut self, work: &str) -> f64 {
        let pid = self.guest.id().to_string();
        let before = cpu_time(&pid);
        writeln!(self.guest.stdin.as_ref().unwrap(), "{work}; echo $?").unwrap();
        assert_eq!(self.lines.next().expect("the guest ended").unwrap(), "0");
        cpu_time(&pid) - before
    }
}

pub fn run() {
    let scratch = Scratch::new();
    scratch.write(
        "input",
        &fs::read(cache().join("root/usr/bin/perf")).unwrap()[..2 << 20],
    );
    let mut shells = [(&["--no-model"][..], ""), (&[], ""), (&[], PERF)]
        .map(|(options, prefix)| Shell::start(&scratch, options, prefix));
    heading("The model, in milliseconds of host CPU time", "QEMU");
    for (name, work) in WORK {
        // The guests take turns, so that a change in the host's load affects them alike.
        let mut least = [f64::INFINITY; 3];
        for _ in 0..TRIES {
            for (least, shell) in least.iter_mut().zip(&mut shells) {
                *least = least.min(shell.time(work));
            }
        }
        let [plain, off, on] = least;
        row(
            &format!("{name}, tracing off"),
            off,
            plain,
            Target::Ratio(1.3),
        );
        row(
            &format!("{name}, tracing on"),
            on,
            plain,
            Target::Ratio(3.0),
        );
    }
    for mut shell in shells {
        assert!(shell.guest.wait().unwrap().success());
    }
}
