// SPDX-License-Identifier: GPL-2.0-or-later
//! The driver's cost in guest instructions and MSR accesses, which `driver.c` counts.

use std::collections::HashMap;

use hypertrace_testing::{Scratch, checkout};

use crate::{Target, heading, row};

/// Stopping and starting, the top-of-stack index, and three registers for each of 32 records.
const LEAST_LBR_ACCESSES: f64 = 2.0 + 1.0 + 3.0 * 32.0;

/// A figure differs by a few instructions from one process to the next, so each has several.
/// perf's switch comes last, since it leaves hooks in the scheduler for a while.
const SCRIPT: &str = "
    mountpoint -q /sys/kernel/tracing || mount -t tracefs none /sys/kernel/tracing
    measure() { for run in 1 2 3; do ./driver $@; done; }
    rmmod hypertrace_rs
    measure syscall bare-syscall
    measure switch bare-switch
    modprobe hypertrace_rs
    for work in syscall switch cr3-switch follow-switch perf-switch \
        empty-cycle perf-cycle our-cycle lbr-save; do measure $work; done";

/// For one CPU. With more, most of the count is spinning while the host runs something else.
const STREAM_SCRIPT: &str = "
    echo 2 >/proc/sys/kernel/kptr_restrict
    for run in 1 2 3 4 5; do
        hypertrace record -q -o /dev/null --buffer 4M -- ./driver stream our-stream
        perf record -q -o /dev/null -m,4M --no-bpf-event --no-buildid --no-switch-events \
            -e intel_pt//u ./driver stream perf-stream
    done
    hypertrace record -q -o /dev/null --buffer 64K -- ./driver crowd held-crowd
    hypertrace record -q -o /dev/null --buffer 32M -- ./driver crowd free-crowd";

/// Each copy has a build id of its own, so that every one of them has to be saved.
const EXEC_SCRIPT: &str = "
    cp true.* /tmp
    for work in execs new-execs; do
        ./driver $work bare-$work
        PERF_BUILDID_DIR=/tmp/$work hypertrace record -q -o /dev/null -- ./driver $work our-$work
        perf record -q -o /dev/null --no-bpf-event -e intel_pt//u ./driver $work perf-$work
    done
    echo '<a b=\"c\">d<e/>&amp;</a>' >/tmp/a.xml
    target='xmllint --noout /tmp/a.xml'
    ./driver fork-server plain-afl env LD_PRELOAD=./afl.so $target
    ./driver fork-server our-afl hypertrace afl --module xmllint,libxml2 -- $target";

pub fn run() {
    let scratch = Scratch::new();
    let [model, uapi] =
        ["selftests", "uapi"].map(|folder| format!("-I{}", checkout().join(folder).display()));
    scratch.compile(
        "driver",
        include_str!("driver.c"),
        &["-O2", "-Wall", "-pthread", &model, &uapi],
    );
    for copy in 0..=100 {
        let build_id = format!("-Wl,--build-id=0x{copy:040x}");
        scratch.compile(&format!("true.{copy}"), "int main(void) {}", &[&build_id]);
    }
    // AFL++'s own fork server, for a program that has none.
    scratch.host("gcc -shared -o afl.so /usr/lib/afl/afl-compiler-rt.o");
    // That memory monitor would be counted with the recorders.
    let options = [
        "--cpu",
        "skylake",
        "--append",
        "damon_stat.enabled=0",
        "--cpus",
    ];
    let run = |cpus, script| scratch.guest(&[&options[..], &[cpus]].concat(), script);
    let output = run("2", SCRIPT) + &run("1", STREAM_SCRIPT) + &run("1", EXEC_SCRIPT);
    let mut figures = HashMap::new();
    for (name, value) in output.lines().filter_map(|line| line.split_once(' ')) {
        let least = figures.entry(name).or_insert(f64::INFINITY);
        *least = least.min(value.parse().unwrap());
    }
    let figure = |work: &str, unit: &str| figures[format!("{work}.{unit}").as_str()];
    let instructions = |work: &str| figure(work, "instructions");
    let per_switch = |work, without| (instructions(work) - instructions(without)) / 2.0;

    heading("The driver, in guest instructions unless named", "perf");
    row(
        "Fuzzer's cycle",
        instructions("our-cycle"),
        instructions("perf-cycle"),
        Target::Ratio(0.45),
    );
    row(
        "  MSR accesses",
        figure("our-cycle", "msrs"),
        figure("perf-cycle", "msrs"),
        Target::Ratio(1.0),
    );
    row("  IPIs", figure("our-cycle", "ipis"), 0.0, Target::Zero);
    row(
        "  allocations",
        figure("our-cycle", "allocations"),
        0.0,
        Target::Zero,
    );
    println!(
        "{:<52} {:>9}",
        "  of which two ioctls that do nothing",
        instructions("empty-cycle")
    );
    let perf_switch = per_switch("perf-switch", "switch");
    row(
        "Added per switch, by CR3",
        per_switch("cr3-switch", "switch"),
        perf_switch,
        Target::Zero,
    );
    row(
        "Added per switch, following tasks",
        per_switch("follow-switch", "switch"),
        perf_switch,
        Target::Ratio(0.5),
    );
    row(
        "Per MiB streamed, in the kernel",
        instructions("our-stream"),
        instructions("perf-stream"),
        Target::Ratio(1.0),
    );
    row(
        "200 threads held (peer: a buffer that never fills)",
        instructions("held-crowd"),
        instructions("free-crowd"),
        Target::Ratio(2.0),
    );
    row(
        "  context switches",
        figure("held-crowd", "switches"),
        figure("free-crowd", "switches"),
        Target::Ratio(3.0),
    );
    for (title, work) in [
        ("Added per exec of a known program", "execs"),
        (
            "Added per exec of a new program, which we save",
            "new-execs",
        ),
    ] {
        let [ours, perf, bare] =
            ["our", "perf", "bare"].map(|side| instructions(&format!("{side}-{work}")));
        row(title, ours - bare, perf - bare, Target::None);
        println!("{:<52} {bare:>9}", "  to an untraced fork, exec and exit");
    }
    let [ours, plain] = ["our-afl", "plain-afl"].map(instructions);
    row(
        "A run of xmllint (peer: AFL++'s plain fork server)",
        ours,
        plain,
        Target::None,
    );
    row(
        "LBR save, MSR accesses (peer: the least possible)",
        figure("lbr-save", "msrs"),
        LEAST_LBR_ACCESSES,
        Target::Ratio(1.1),
    );
    row(
        "Loaded and idle, added per system call",
        instructions("syscall") - instructions("bare-syscall"),
        0.0,
        Target::Zero,
    );
    row(
        "Loaded and idle, added per switch",
        per_switch("switch", "bare-switch"),
        0.0,
        Target::Zero,
    );
}
