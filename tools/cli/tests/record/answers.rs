// SPDX-License-Identifier: MIT OR Apache-2.0

//! `explain`, `diff`, inlined frames and the listings' options, on optimised programs.

use serde_json::Value;

use crate::{Case, Guest, Run};

/// The line of `faulty.c` that has a mark.
pub fn line(mark: &str) -> u64 {
    let mut lines = include_str!("programs/faulty.c").lines();
    1 + lines
        .position(|line| line.contains(&format!("/* {mark} */")))
        .unwrap() as u64
}

fn explain(run: &Run, arguments: &str) -> Value {
    let text = run.host(&format!("hypertrace explain {arguments}"));
    assert!(text.lines().count() <= 60, "{text}");
    run.value(&format!("hypertrace explain --json {arguments}"))
}

const CRASH: Case = Case(
    "crash",
    "for mode in ring stream stop; do fails 139 record $mode --mode $mode -b 16M -- ./faulty plain; done
    fails 139 record handler -- ./faulty handler; fails 139 record kernel --kernel --mode ring -- ./faulty handler
    fails 143 record terminated -- sh -c 'kill $$'
    fails 139 hypertrace lbr run -- ./faulty handler",
    |run| {
        for name in ["ring", "stream", "stop", "handler", "kernel"] {
            let story = explain(run, &format!("{name}.data"));
            let (signal, stack) = (&story["signal"], story["stack"].as_array().unwrap());
            assert_eq!([&signal["signal"], &signal["address"], &story["killed_by"]], ["SIGSEGV", "0x18", "SIGSEGV"], "{name}");
            assert_ne!(signal["tid"], signal["pid"]);
            assert_eq!(story["gap_in_stack"], false, "{name}");
            assert_eq!([&stack[0]["function"], &stack[1]["function"], &stack[2]["function"]], ["peek", "descend", "victim"], "{name}");
            assert_eq!([&stack[0]["line"], &stack[1]["repeats"]], [line("FAULT"), 301], "{name}");
            assert_eq!(story["lines"].as_array().unwrap().last().unwrap()["line"], line("FAULT"));
        }
        run.shows("hypertrace report terminated.data", &["was killed by SIGTERM"]);
        assert!(run.shows("hypertrace decode ring.data --last 10 -t $(hypertrace explain --json ring.data | sed -n 's/.*\"tid\": \\([0-9]*\\).*/\\1/p' | head -1)", &["more ongoing calls", "killed by SIGSEGV"]).lines().count() < 20);
        run.says(&["got SIGSEGV, which it handled", "descend+", "was killed by SIGSEGV"]);
    },
);

const FAILURE: Case = Case(
    "failure",
    "record refused --trigger store --returning error -- ./faulty store
    record fine --trigger check_size --returning null -- ./faulty store
    record denied --kernel --trigger __x64_sys_rmdir --returning error -- ./faulty store
    hypertrace lbr run --kernel --at __x64_sys_rmdir -- ./faulty store",
    |run| {
        let story = explain(run, "refused.data");
        assert_eq!(
            (&story["result"], &story["stack"][0]["function"]),
            (&(-22).into(), &"check_size".into())
        );
        assert_eq!(story["stack"][0]["line"], line("REFUSE"));
        assert_eq!(story["gap_in_stack"], false);
        run.report("refused").has(&[("store", 8)]);
        run.report("fine").has(&[("check_size", 1)]);
        let story = explain(run, "denied.data");
        assert_eq!(story["result"], -libc::EPERM);
        assert!(
            story["instruction"]["text"]
                .as_str()
                .unwrap()
                .ends_with("ffffffff"),
            "{story}"
        );
        let own = |options| {
            run.host(&format!("hypertrace decode denied.data {options}"))
                .contains("[hypertrace_rs]")
        };
        assert_eq!((own(""), own("--own-frames")), (false, true));
        run.says(&["Left out: ", "-> __x64_sys_rmdir+0x0"]);
    },
);

const SLOW: Case = Case(
    "slow",
    "record ledger -- ./ledger; record caught --trigger ledger::handle --slower-than 900ms -- ./ledger",
    |run| {
        for arguments in ["caught.data", "ledger.data --function ledger::handle"] {
            let story = explain(run, arguments);
            assert!(
                story["descheduled_ns"].as_u64() > Some(900_000_000),
                "{story}"
            );
            let new = &story["differences"][0];
            assert_eq!(
                new["path"],
                Value::from(["ledger::handle", "ledger::post", "ledger::audit"].as_slice())
            );
            assert_eq!(
                [&new["calls"], &new["typical_calls"], &new["others_with_it"]],
                [1, 0, 0]
            );
        }
        run.shows(
            "! hypertrace explain ledger.data",
            &["--mode ring", "--slower-than", "--returning"],
        );
        run.shows(
            "hypertrace decode --slowest ledger.data | head -1",
            &["(ledger)"],
        );
        run.shows(
            "hypertrace decode ledger.data --min-duration 900ms",
            &["ledger::handle", "descheduled for"],
        );
        assert_eq!(
            run.host("hypertrace decode ledger.data --min-duration 900ms | grep -c ::handle")
                .trim(),
            "1"
        );
    },
);

const INLINED: Case = Case("inlined", "record frames -- ./ledger", |run| {
    let (plain, inline) = (run.report("frames"), run.report("frames --inline"));
    assert_eq!(plain.number("instructions"), inline.number("instructions"));
    assert_eq!(
        [
            plain.calls("ledger::audit"),
            inline.calls("ledger::audit"),
            inline.calls("ledger::post")
        ],
        [0, 1, 300]
    );
    // Under a selection every inlined function gets a frame, and otherwise few do.
    let sums = |selection| run.value(&format!("hypertrace report frames.data --json {selection}"));
    assert_eq!(sums("--inline"), sums("--inline --time 0.."));
    run.report("frames --function audit")
        .has(&[("ledger::audit", 1), ("ledger::handle", 0)]);
    run.shows(
        "hypertrace export frames.data --inline --weight instructions -o a.folded; cat a.folded",
        &["ledger::handle;ledger::post;ledger::audit"],
    );
    run.shows(
        "hypertrace export frames.data --inline -o a.info; cat a.info",
        &["FNDA:300,ledger::post"],
    );
    run.shows(
        "hypertrace export frames.data --weight wall -o a.svg; cat a.svg",
        &["ledger::audit"],
    );

    // Each instruction's frames are as many as llvm-symbolizer finds, and end at the same line.
    let listing = run.host(
        "hypertrace decode frames.data --inline -s instructions -f ledger::handle -m ledger --json",
    );
    let mut lines = Vec::from_iter(
        listing
            .lines()
            .map(|line| line.parse::<Value>().unwrap())
            .filter(|it| it["type"] == "instruction"),
    );
    lines.sort_by_key(|it| it["offset"].to_string());
    lines.dedup_by_key(|it| it["offset"].clone());
    let offsets = Vec::from_iter(lines.iter().map(|it| it["offset"].as_str().unwrap())).join(" ");
    let theirs = run.value(&format!(
        "llvm-symbolizer --output-style=JSON --obj=ledger {offsets}"
    ));
    assert!(lines.len() > 40);
    for (ours, theirs) in lines.iter().zip(theirs.as_array().unwrap()) {
        let (inlined, frames) = (
            ours["inlined"].as_array().unwrap(),
            theirs["Symbol"].as_array().unwrap(),
        );
        assert_eq!(
            (inlined.len() + 1, ours["line"].as_u64().unwrap_or(0)),
            (frames.len(), frames[0]["Line"].as_u64().unwrap()),
            "{ours}"
        );
    }
});

const DIFF: Case = Case(
    "diff",
    "for build in faulty bare; do for word in abcd abxd; do record $build-$word -- ./$build compare $word; done; done
    record again --kernel -- ./bare compare abcd",
    |run| {
        let part = format!("faulty.c:{}", line("PART"));
        run.shows("hypertrace diff faulty-abcd.data faulty-abxd.data || echo status $?", &[&part, "Only B ran 1 function", "reward", "status 1"]);
        run.shows("hypertrace diff bare-abcd.data bare-abxd.data || echo status $?", &["Branch: j", "Only B ran 1 function", "status 1"]);
        run.shows("hypertrace diff bare-abcd.data again.data", &["the same"]);
        run.shows("hypertrace diff -f reward faulty-abxd.data faulty-abxd.data", &["the same"]);
        run.shows("hypertrace diff again.data nothing || echo status $?", &["nothing", "status 2"]);
    },
);

const LISTINGS: Case = Case(
    "listings",
    "record listed -- ./faulty store; fails 2 hypertrace lbr filter kernel jcc",
    |run| {
        run.says(&["hypertrace lbr filter --hide kernel,jcc"]);
        let calls = |relation: &str, name: &str| {
            let rows = run.value(&format!(
                "hypertrace report listed.data --json --{relation} {name}"
            ));
            let row = |row: &Value| format!("{} {}", row["name"].as_str().unwrap(), row["calls"]);
            let mut rows = Vec::from_iter(rows[relation].as_array().unwrap().iter().map(row));
            rows.sort();
            rows
        };
        assert_eq!(calls("callers", "prepare"), ["check_size 7", "store 9"]);
        assert_eq!(calls("callees", "store"), ["check_size 9", "prepare 9"]);
        let count = |options: &str| {
            run.host(&format!(
                "hypertrace decode listed.data -f store {options} | grep -vc '^#'"
            ))
            .trim()
            .to_owned()
        };
        assert_eq!(
            [
                count("--depth 1"),
                count("--depth 2"),
                count("--module faulty")
            ],
            ["9", "27", "34"]
        );
        run.shows(
            "hypertrace decode listed.data -f store --json --returns",
            &[
                r#""type":"call""#,
                r#""name":"store""#,
                r#""type":"return""#,
            ],
        );
        run.shows(
            "hypertrace export listed.data -o a.json; grep -m1 '\"store\"' a.json",
            &[r#""module":"faulty""#, r#""line":"#],
        );
        run.shows(
            "! hypertrace export listed.data -o a.xyz",
            &["--format", ".svg"],
        );
    },
);

pub static ANSWERS: Guest = Guest {
    name: "answers",
    build: "gcc -O2 -g -pthread -o faulty $SOURCES/faulty.c; strip -o bare faulty; rustc -O -g $SOURCES/ledger.rs",
    options: &[],
    cases: &[CRASH, FAILURE, SLOW, INLINED, DIFF, LISTINGS],
};
