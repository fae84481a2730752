// SPDX-License-Identifier: MIT OR Apache-2.0

//! One job stitches every step in turn, and more skip and replay. They must agree, and so must a
//! walk that jumps to a time and one that goes there.

use crate::{Case, Guest, Run};

fn digest(run: &Run, command: &str) -> String {
    run.host(&format!(
        "hypertrace {command} >output 2>/dev/null; test -s output; cksum <output"
    ))
}

fn check(run: &Run, name: &str) {
    let report = run.report(name);
    let threads = report.list("threads").iter();
    let busiest = threads
        .max_by_key(|it| it["instructions"].as_u64())
        .unwrap();
    let last = run.value(&format!("hypertrace decode {name}.data -s instructions --last 9000 --json | grep -m1 '\"instruction\"'"));
    let (end, tid) = (last["time_ns"].as_u64().unwrap(), &busiest["tid"]);
    let window = format!("--time {}ns..{}ns", end / 2, end);
    for selection in [
        "",
        &window,
        &format!("-t {tid}"),
        "--cpu 0,1",
        "-f malloc",
        "--slowest malloc",
        "--inline",
    ] {
        for work in [
            "report --json",
            "decode --returns",
            "export --format folded --weight wall --depth 30 -o -",
        ] {
            let [one, many] = [1, 7]
                .map(|jobs| digest(run, &format!("{work} {name}.data {selection} -j {jobs}")));
            assert_eq!(one, many, "{name}: {work} {selection}");
        }
    }
    let [one, many] = [1, 7].map(|jobs| {
        digest(
            run,
            &format!("export {name}.data --format lcov -o - -j {jobs}"),
        )
    });
    assert_eq!(one, many, "{name}: lcov");

    // A limit of depth needs the stacks, and so the whole trace.
    for selection in [
        format!("--time {}ns..{}ns", end - 3_000_000, end + 1),
        "--last 20".into(),
        "--last 50000".into(),
    ] {
        let list = |options| {
            run.host(&format!(
                "hypertrace decode {name}.data -s instructions {selection} {options} | grep -v '^#'"
            ))
        };
        assert!(list("") == list("--depth 999999"), "{name}: {selection}");
    }
    for (show, count) in [("packets", 7), ("packets", 30_000), ("calls", 20_000)] {
        let list = |options| {
            let lines = format!(
                "hypertrace decode {name}.data -s {show} {options} | grep -v '^#\\|ongoing'"
            );
            run.host(&format!("{lines} | tail -n {count} | cksum"))
        };
        assert_eq!(
            list(format!("--last {count}")),
            list(String::new()),
            "{name}: {show}"
        );
    }
}

pub static PARALLEL: Guest = Guest {
    name: "jobs",
    build: "gcc -O2 -g -pthread -o sorting $SOURCES/sorting.c",
    options: &["--cpus", "4"],
    cases: &[
        Case("user", "record user -- ./sorting", |run| {
            run.report("user").is_complete(&[("make", 12 * 1500)]);
            check(run, "user");
        }),
        Case(
            "sparse",
            "record sparse --kernel --timing sparse -- ./sorting",
            |run| check(run, "sparse"),
        ),
    ],
};
