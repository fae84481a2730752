// SPDX-License-Identifier: MIT OR Apache-2.0

//! Exports one recording in every format, and has other people's programs read the results.

mod coverage;
mod stacks;
mod timeline;

use hypertrace_testing::{Scratch, checkout};

/// The calls of `fib(10)`.
const FIB_CALLS: usize = 177;

/// The message of an export that must fail.
fn refusal(scratch: &Scratch, arguments: &str) -> String {
    let output = scratch
        .hypertrace(&["export"])
        .args(arguments.split(' '))
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1), "{arguments}");
    String::from_utf8(output.stderr).unwrap()
}

fn check_refusals(scratch: &Scratch) {
    scratch.write("kept", "precious");
    let cases = [
        ("timed --format folded -o timed", "the trace itself"),
        (
            "timed --format folded -o no/such/file",
            "cannot write no/such/file",
        ),
        ("timed --format folded -o /dev/full", "No space left"),
        (
            "timed --format drcov --weight wall -o kept",
            "--weight does not apply",
        ),
        (
            "timed --format drcov --module nothing -o kept",
            "no code of nothing ran",
        ),
        (
            "timed --format perfetto --function never -o kept",
            "no call of never",
        ),
        (
            "timeless --format folded --weight time -o kept",
            "has no time",
        ),
        ("program.c --format lcov -o kept", "not a perf.data file"),
    ];
    for (arguments, cause) in cases {
        let message = refusal(scratch, arguments);
        assert!(message.contains(cause), "{arguments}: {message}");
    }
    std::fs::remove_file(scratch.path("program.c")).unwrap();
    assert!(refusal(scratch, "timed --format lcov -m program -o kept").contains("--all-sources"));
    scratch.host("hypertrace export timed --format lcov -m program --all-sources -o - | grep -q FNDA:20,classify");
    assert_eq!(scratch.read("kept"), "precious");
}

fn check_any_thread_count(scratch: &Scratch) {
    scratch.host(
        "for format in perfetto folded flamegraph lcov drcov; do
            hypertrace export timed --format $format -j 1 -o one
            hypertrace export timed --format $format -j 4 -o - | cmp one
        done",
    );
}

#[test]
fn every_format() {
    let scratch = Scratch::new();
    scratch.compile("program", include_str!("program.c"), &["-O0", "-pthread"]);
    let include = format!("-I{}", checkout().join("selftests").display());
    scratch.compile("marks", include_str!("marks.c"), &["-O0", &include]);
    scratch.guest(
        &["--cpus", "1"],
        "echo 2 >/proc/sys/kernel/kptr_restrict
        hypertrace record -o timed -- ./program
        hypertrace record -o marked --ptwrite -- ./marks
        perf record -q --no-bpf-event --no-buildid -o timeless --per-thread -e intel_pt/tsc=0/u ./program",
    );
    timeline::check(&scratch);
    timeline::check_instants(&scratch);
    stacks::check(&scratch);
    coverage::check_lcov(&scratch);
    coverage::check_drcov(&scratch);
    check_any_thread_count(&scratch);
    check_refusals(&scratch);
}
