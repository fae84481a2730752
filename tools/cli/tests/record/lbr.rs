// SPDX-License-Identifier: MIT OR Apache-2.0

//! `hypertrace lbr`.

use serde_json::Value;

use crate::{Case, Guest, silicon};

/// The functions at both ends of each branch, newest first, as `from>to`.
fn path(snapshot: &Value) -> Vec<String> {
    let name = |site: &Value| site["function"].as_str().unwrap_or("?").to_owned();
    let branches = snapshot["branches"].as_array().unwrap().iter();
    branches
        .map(|branch| format!("{}>{}", name(&branch["from"]), name(&branch["to"])))
        .collect()
}

const SMASHED: Case = Case(
    "smashed_stack",
    "fails 139 hypertrace lbr run --json -o crash.data -- ./work crash >crash.json; fails 139 hypertrace lbr run -- sh -c './work crash; exit'",
    |run| {
        let [crash] = &run.json("crash.json")[..] else {
            panic!()
        };
        assert_eq!([&crash["cause"], &crash["signal"]], ["signal", "SIGSEGV"]);
        // A return to an address that is not canonical faults before it is recorded.
        assert!(
            path(crash)
                .iter()
                .take(2)
                .any(|branch| branch.ends_with(">smash")),
            "{:?}",
            path(crash)
        );
        let call = crash["branches"].as_array().unwrap().iter().find(|branch| {
            branch["from"]["function"] == "smash" && branch["to"]["function"] == "memset@plt"
        });
        let line = include_str!("work.c")
            .lines()
            .position(|line| line.contains("'A', 256"))
            .unwrap()
            + 1;
        assert_eq!(
            call.map_or(line.into(), |call| call["from"]["line"].clone()),
            line
        );
        assert!(!crash.to_string().contains("0xffff"));
        run.says(&[
            "work (pid",
            "was killed by SIGSEGV",
            "smash+",
            "work.c:",
            "sh (pid",
            "exited",
        ]);

        run.host("hypertrace lbr dump crash.data --json >file.json");
        assert_eq!(run.json("file.json")[0], *crash);
        let newest = &crash["branches"][0];
        let pair =
            format!("{}/{}/", newest["from"]["address"], newest["to"]["address"]).replace('"', "");
        assert!(
            run.host("perf script -i crash.data -F brstack")
                .trim_start()
                .starts_with(&pair)
        );
    },
);

const HITS: Case = Case(
    "hits",
    "hypertrace lbr run --json --at end --only rel_call,ind_call -- ./work phases 3 >hits.json",
    |run| {
        let hits = run.json("hits.json");
        assert_eq!(hits.len(), 3);
        for (hit, ticks) in hits.iter().zip(1..) {
            let expected = [
                vec!["phases>end"],
                vec!["repeat>tick"; ticks],
                vec!["phases>repeat", "phases>begin"],
            ]
            .concat();
            assert_eq!(path(hit)[..expected.len()], expected);
        }
    },
);

pub static ARCHITECTURAL_LBR: Guest = Guest {
    name: "architectural_lbr",
    build: "",
    options: &[],
    cases: &[
        SMASHED,
        HITS,
        silicon::HIDDEN_SOURCES,
        Case(
            "many_hits",
            "hypertrace lbr run --at tick -- ./work ticks 600 | grep -c reached; hypertrace lbr run --at tick -n 2 -- ./work ticks 9 | grep -c reached",
            |run| {
                assert_eq!(run.output, "600\n2\n");
            },
        ),
        Case(
            "call_stack",
            "hypertrace lbr run --json --call-stack --at plugin_leaf -n 1 -- ./work plugin 1 >stack.json",
            |run| {
                assert_eq!(
                    path(&run.json("stack.json")[0])[..4],
                    [
                        "plugin_entry>plugin_leaf",
                        "repeat>plugin_entry",
                        "call_library>repeat",
                        "main>call_library"
                    ]
                );
            },
        ),
        // This call is made with interrupts off. One would push it out of the records.
        Case(
            "in_the_kernel",
            "hypertrace lbr run --json --kernel --at __hrtimer_get_remaining -- ./work timers 2 >kernel.json",
            |run| {
                let hits = run.json("kernel.json");
                assert!(
                    hits.len() == 2
                        && path(&hits[0]).contains(&"do_getitimer>__hrtimer_get_remaining".into()),
                    "{:?}",
                    path(&hits[0])
                );
            },
        ),
        Case(
            "terminated",
            "fails 143 hypertrace lbr run -- sh -c 'kill $$'",
            |run| run.says(&["was killed by SIGTERM", "kill+"]),
        ),
        Case(
            "step_by_step",
            r#"lbr() { hypertrace lbr "$@"; }
            fails 1 lbr check; fails 1 lbr dump; fails 1 lbr save; fails 1 lbr filter --call-stack --hide return; fails 2 lbr filter kernel
            ./work rounds 2 & ready; lbr enable --pid $! --only IND_CALL; lbr check; go; ready; lbr dump --json >live.json; lbr dump
            lbr restore; lbr restore --hide jcc -C 0; go; wait; lbr disable; fails 1 lbr check; lbr dump --json >gone.json
            lbr flush; fails 1 lbr dump; lbr destroy
            lbr enable --only kernel; fails 1 lbr dump; lbr save -o all.data; lbr dump --json >all.json; lbr print -C 1; lbr destroy"#,
            |run| {
                run.says(&[
                    "not recording",
                    "lbr enable` first",
                    "not enabled",
                    "cannot be hidden",
                    "hiding kernel, jcc, rel_call, return",
                ]);
                run.says(&[
                    "LBR is recording",
                    " ago. Its last branches",
                    "not recording",
                    "no snapshot",
                    "lbr save`",
                    "saved 2 snapshots",
                    "CPU 1)",
                ]);
                assert_eq!(path(&run.json("live.json")[0]), ["repeat>tick"; 32]);
                let gone = &run.json("gone.json")[0];
                assert!(
                    gone["cause"] == "exit" && gone["branches"][0]["from"]["location"].is_string()
                );
                let all = run.json("all.json");
                assert!(
                    all.len() == 2
                        && all
                            .iter()
                            .flat_map(path)
                            .all(|branch| !branch.ends_with('?'))
                );
                assert_eq!(
                    run.host("hypertrace lbr dump all.data | grep -c 'last branches'"),
                    "2\n"
                );
            },
        ),
    ],
};

pub static LEGACY_LBR: Guest = Guest {
    name: "legacy_lbr",
    build: "",
    options: &["--cpu", "haswell"],
    cases: &[SMASHED, HITS],
};

const WITHOUT_PT: Case = Case(
    "without_pt",
    "hypertrace info; fails 1 record no -- ./work fib 1",
    |run| {
        run.says(&[
            "amd_v2, 16 records",
            "AMD processors have no Intel PT",
            "hypertrace lbr",
            "hypertrace vm -- hypertrace record -o no.data -- ./work fib 1",
        ]);
    },
);

pub static AMD_LBR: Guest = Guest {
    name: "amd_lbr",
    build: "",
    options: &["--cpu", "zen4"],
    cases: &[SMASHED, HITS, WITHOUT_PT, silicon::WRONG_PATHS],
};
