// SPDX-License-Identifier: MIT OR Apache-2.0

//! lcov against gcov and genhtml, and drcov against the `drcov` crate and nm.

use std::collections::BTreeMap;

use hypertrace_testing::Scratch;

use crate::FIB_CALLS;

pub fn check_lcov(scratch: &Scratch) {
    let ours = scratch
        .host("hypertrace export timed --format lcov --module program -o out.info; cat out.info");
    let counts: BTreeMap<_, _> = ours
        .lines()
        .filter_map(|line| line.strip_prefix("DA:")?.split_once(','))
        .collect();
    let gcov = scratch.host(
        "gcc -O0 --coverage -pthread -c program.c
        gcc --coverage -pthread -o instrumented program.o
        ./instrumented
        gcov --stdout program.c",
    );
    let mut compared = 0;
    for line in gcov.lines() {
        let [count, number, text] = line.splitn(3, ':').map(str::trim).collect::<Vec<_>>()[..]
        else {
            continue;
        };
        // gcov counts labels too, which have no code.
        if count != "-" && !text.starts_with("case") {
            // It gives a function's entry to its heading, and the debug information to its brace.
            let is_heading =
                text.starts_with(['i', 'v']) && text.ends_with(')') && !text.starts_with("if");
            let number = number.parse::<u32>().unwrap() + u32::from(is_heading);
            assert_eq!(
                counts.get(&*number.to_string()),
                Some(&count.replace("#####", "0").trim_matches('*')),
                "{line}"
            );
            compared += 1;
        }
    }
    assert!(compared > 25, "{gcov}");
    for function in [
        &format!("FNDA:{FIB_CALLS},fib"),
        "FNDA:20,classify",
        "FNDA:0,never",
    ] {
        assert!(
            ours.lines().any(|line| line == function),
            "{function} in {ours}"
        );
    }

    let summary = scratch.host(
        "hypertrace export timed --format lcov -o all.info
        genhtml -o html all.info; find html -name program.c.gcov.html",
    );
    assert!(
        summary.contains("5 of 6 functions") && summary.contains("program.c.gcov.html"),
        "{summary}"
    );
}

pub fn check_drcov(scratch: &Scratch) {
    scratch.host("hypertrace export timed --format drcov -o out.drcov");
    let coverage = drcov::from_file(scratch.path("out.drcov")).unwrap();
    let module = |name| {
        coverage
            .modules
            .iter()
            .find(|module| module.path.ends_with(name))
            .unwrap()
    };
    assert!(module("/libc.so.6").size() > 1 << 20);
    let program = module("/program");
    let blocks: Vec<_> = coverage
        .basic_blocks
        .iter()
        .filter(|block| u32::from(block.module_id) == program.id)
        .collect();

    let symbols = scratch.host("nm --print-size program");
    let covered = |name: &str| {
        let line = symbols
            .lines()
            .find(|line| line.ends_with(&format!(" T {name}")))
            .unwrap();
        let [start, size] =
            [0, 1].map(|n| u32::from_str_radix(line.split(' ').nth(n).unwrap(), 16).unwrap());
        let ran = |byte: &u32| {
            blocks
                .iter()
                .any(|block| (block.start..block.start + u32::from(block.size)).contains(byte))
        };
        ((start..start + size).filter(ran).count(), size as usize)
    };
    for name in ["fib", "spin", "main"] {
        assert_eq!(covered(name).0, covered(name).1, "{name}");
    }
    assert_eq!(covered("never").0, 0);
    assert!((1..covered("classify").1).contains(&covered("classify").0));
}
