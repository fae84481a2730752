// SPDX-License-Identifier: MIT OR Apache-2.0

//! What a release wrote opens for good. Its files are in the folder of its commit, and never change.

use std::fs;
use std::path::PathBuf;

use hypertrace_testing::{Scratch, build_folder, checkout, released};
use serde_json::Value;

fn folder() -> PathBuf {
    checkout().join("tools/cli/tests/released/bfa7e74")
}

/// The output of a script, in which `$THEN` is the release's folder.
fn run(scratch: &Scratch, script: &str) -> String {
    scratch.host(&format!("THEN={:?}; {script}", folder()))
}

#[track_caller]
fn assert_same_json(name: &str, now: &str) {
    let then: Value = fs::read_to_string(folder().join(name))
        .unwrap()
        .parse()
        .unwrap();
    let differences = released::differences(&then, &now.parse().unwrap());
    assert!(differences.is_empty(), "{name}: {differences:#?}");
}

#[test]
fn recordings_give_the_same_reports() {
    let scratch = Scratch::new();
    for name in ["stream", "ring", "lbr"] {
        let report = format!(r#"hypertrace report --json --symfs "$THEN" "$THEN/{name}.data""#);
        assert_same_json(&format!("{name}.json"), &run(&scratch, &report));
    }
}

#[test]
fn recordings_are_listed_and_exported_whole() {
    let scratch = Scratch::new();
    let read = |command: &str, name: &str| {
        run(
            &scratch,
            &format!(r#"hypertrace {command} --symfs "$THEN" "$THEN/{name}.data""#),
        )
    };
    for (name, instructions) in [("stream", 31_579), ("ring", 31_576)] {
        for engine in ["cached", "libipt"] {
            let listing = read(
                &format!("decode --show instructions --engine {engine}"),
                name,
            );
            let listed = listing.lines().filter(|line| !line.starts_with('#'));
            assert_eq!(listed.count(), instructions, "{name}, {engine}");
        }
        let folded = read("export --format folded --weight instructions -o -", name);
        let weight = |line: &str| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap();
        assert_eq!(folded.lines().map(weight).sum::<usize>(), instructions);
        let coverage = read("export --format lcov --all-sources -o -", name);
        assert!(coverage.contains("FNDA:1973,fib"), "{coverage}");
    }
    let branches = read("decode", "lbr");
    let newest = branches
        .lines()
        .find(|line| !line.starts_with('#'))
        .unwrap();
    assert!(
        newest.contains("begin+") && newest.contains("crash+0x0"),
        "{newest}"
    );
}

#[test]
fn a_crash_log_converts() {
    let scratch = Scratch::new();
    let convert = r#"hypertrace crash convert "$THEN/console.log" --state . -o crash.data 2>&1"#;
    let summary = run(&scratch, convert);
    assert!(
        summary.contains("panic on CPU 1: 32 KiB of trace and 2 LBR snapshots"),
        "{summary}"
    );
    assert!(!summary.contains("lost"), "{summary}");
    assert_same_json(
        "console.json",
        &scratch.host("hypertrace report --json crash.data"),
    );
    let log = fs::read_to_string(folder().join("console.log")).unwrap();
    let branches = scratch.host("hypertrace lbr dump crash.data");
    assert_eq!(
        branches.matches(" -> ").count(),
        log.matches("crash branch ").count()
    );
}

#[test]
fn a_crash_log_converts_as_people_save_it() {
    let scratch = Scratch::new();
    let convert = |filter: &str| {
        let convert = "hypertrace crash convert - --state . -o crash.data 2>&1";
        run(
            &scratch,
            &format!(r#"{filter} <"$THEN/console.log" | {convert} || echo refused"#),
        )
    };
    for filter in ["fold -w 80", "iconv -f latin1 -t utf-16"] {
        let summary = convert(filter);
        assert!(
            !summary.contains("lost") && !summary.contains("refused"),
            "{summary}"
        );
        assert_same_json(
            "console.json",
            &scratch.host("hypertrace report --json crash.data"),
        );
    }
    for (filter, message) in [
        ("gzip", "is not text"),
        (
            "grep -av 'cpu=1 offset=60 '",
            "lost 96 of CPU 1's 16384 bytes",
        ),
        (
            "grep -av 'crash pt cpu=1'",
            "lost the \"crash pt\" line of CPU 1",
        ),
        (
            "grep -av 'crash branch cpu=1 index=0 '",
            "lost 1 of CPU 1's",
        ),
    ] {
        let summary = convert(filter);
        assert!(summary.contains(message), "{summary}");
    }
}

#[test]
fn the_fuzzer_library_keeps_its_c_interface() {
    let scratch = Scratch::new();
    let include = format!("-I{}", checkout().join("tools/fuzz/include").display());
    let library = build_folder().join("lib/libhypertrace_fuzz.so");
    scratch.compile(
        "pins",
        include_str!("fuzz_header.c"),
        &[&include, library.to_str().unwrap()],
    );
    scratch.host("./pins");
}

#[test]
fn a_lost_or_changed_field_is_noticed() {
    let then = serde_json::json!({"a": [{"b": 1, "c": null}], "d": "x"});
    let grown = serde_json::json!({"a": [{"b": 1, "c": null, "new": 2}], "d": "x"});
    let broken = serde_json::json!({"a": [{"b": "1"}], "d": "x"});
    assert!(released::differences(&then, &grown).is_empty());
    assert!(released::fields(&then).is_subset(&released::fields(&grown)));
    assert_eq!(
        released::differences(&then, &broken),
        [".a[0].b was 1, and is \"1\"", ".a[0].c is missing"]
    );
    let lost = &released::fields(&then) - &released::fields(&broken);
    assert_eq!(Vec::from_iter(lost), [".a[].b: number", ".a[].c"]);
}
