// SPDX-License-Identifier: MIT OR Apache-2.0

//! `decode` and `report` on what stock perf and we record in the guest. Each test boots once.

mod binaries;
mod calls;
mod time;

use hypertrace_testing::Scratch;
use serde_json::Value;

/// Without the ids in its mapping records, perf saves the binaries and the vDSO.
const RECORD: &str = "perf record -q -m 1024,16M --no-buildid-mmap";

fn report(scratch: &Scratch, arguments: &str) -> Value {
    serde_json::from_str(&scratch.host(&format!("hypertrace report --json {arguments}"))).unwrap()
}

fn function<'r>(report: &'r Value, name: &str) -> &'r Value {
    let mut functions = report["functions"].as_array().unwrap().iter();
    functions
        .find(|function| function["name"] == name)
        .unwrap_or(&Value::Null)
}

/// The standard error of a command that ends with `status`.
#[track_caller]
fn complaint(scratch: &Scratch, arguments: &str, status: i32) -> String {
    let output = scratch
        .hypertrace(&Vec::from_iter(arguments.split(' ')))
        .output()
        .unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(status), "{arguments}: {errors}");
    errors
}

/// Checks that both engines show the instructions that `perf script` does.
#[track_caller]
fn compare_with_perf(scratch: &Scratch, file: &str) {
    let perf = scratch.host(&format!(
        "perf script -i {file} --itrace=i1ie -F ip | tr -d ' '"
    ));
    assert!(perf.lines().count() > 100);
    for engine in ["cached", "libipt"] {
        let ours = scratch.host(&format!("hypertrace decode {file} --show instructions --engine {engine} | grep -v '^#' | cut -d ' ' -f 1"));
        let first = ours
            .lines()
            .zip(perf.lines())
            .enumerate()
            .find(|(_, (a, b))| a != b);
        assert!(
            ours == perf,
            "{file}, {engine}: {first:?}, {} against {}",
            ours.lines().count(),
            perf.lines().count()
        );
    }
}

#[test]
fn bad_requests_name_their_cause() {
    let scratch = Scratch::new();
    scratch.write("text", "not a trace at all");
    scratch.write("empty", "");
    scratch.write("header", b"PERFILE2\x68\0\0\0\0\0\0\0");
    scratch.write("psb", b"\x02\x82".repeat(8));
    for (arguments, status, cause) in [
        ("report absent", 1, "absent: No such file"),
        ("report .", 1, "Is a directory"),
        ("report /dev/zero", 1, "not a perf.data file"),
        ("report empty", 1, "not a perf.data file"),
        ("decode text", 1, "add --raw"),
        ("decode header", 1, "cut short at byte 16"),
        ("decode --raw text", 1, "no PSB"),
        ("decode --raw psb --elf text", 1, "text: not a valid ELF"),
        ("decode --raw psb --image text", 2, "FILE@ADDR"),
        ("decode --raw psb --cpu 6/x/1", 2, "FAMILY/MODEL/STEPPING"),
        ("decode --raw psb --cpu 3", 1, "on which CPU"),
        ("decode --raw psb --time 2ms..1ms", 2, "must end after"),
        ("decode --raw psb --time 1ms..", 1, "has no time"),
        ("decode --raw psb --snapshot 2", 1, "no snapshot 2"),
        ("decode --raw psb --thread 5", 1, "no thread 5"),
        ("decode --raw psb --function f", 1, "no call of f"),
        ("decode --raw psb --show branches", 1, "no LBR samples"),
    ] {
        let errors = complaint(&scratch, arguments, status);
        assert!(errors.contains(cause), "{arguments}: {errors}");
    }
}
