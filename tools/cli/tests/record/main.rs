// SPDX-License-Identifier: MIT OR Apache-2.0

//! The commands that use the module, run in guests. Expected counts come from the arithmetic of
//! `work.c`. A guest runs many cases; `CASE=word` picks those whose name contains the word.

mod crash;
mod files;
mod info;
mod lbr;
mod places;
mod sessions;
mod streams;
mod targets;

use std::panic::{AssertUnwindSafe, catch_unwind};

use hypertrace_testing::{Scratch, checkout};
use serde_json::Value;

const PLUGIN: &str =
    "void plugin_leaf(void) {} void plugin_entry(void) { plugin_leaf(); plugin_leaf(); }";

/// `fails N COMMAND` expects that status. `ready` and `go` talk to `await()` in `work.c`.
/// `recording FILE` waits until a recorder in the background has started.
const FUNCTIONS: &str = r#"
fails() { want=$1; shift; got=0; "$@" || got=$?; [ $got = $want ] || { echo "status $got: $*" >&2; exit 1; }; }
ready() { cat ready; }
go() { : >go; }
recording() { until [ -s "$1" ]; do kill -0 $!; sleep 0.1; done; }
record() { file=$1; shift; hypertrace record -o "$file.data" "$@"; }
ln -sf /dev/shm/ready /dev/shm/go .; rm -f /dev/shm/ready /dev/shm/go; mkfifo /dev/shm/ready /dev/shm/go
"#;

/// A script for `sh -e` in the guest, and a check of what it leaves, on the host.
struct Case(&'static str, &'static str, fn(&Run));

struct Run<'s> {
    scratch: &'s Scratch,
    /// Standard output and error together.
    output: String,
}

fn workbench() -> Scratch {
    let scratch = Scratch::new();
    let include = format!("-I{}", checkout().join("selftests").display());
    scratch.compile(
        "work",
        include_str!("work.c"),
        &[&include, "-fno-stack-protector", "-w"],
    );
    scratch.compile("plugin.so", PLUGIN, &["-shared", "-fPIC", "-Wl,-Bsymbolic"]);
    scratch
}

/// Runs all the cases in one guest, and fails with the names of those that fail.
fn run_cases(options: &[&str], cases: &[Case]) {
    let wanted = std::env::var("CASE").unwrap_or_default();
    let cases: Vec<_> = cases
        .iter()
        .filter(|case| case.0.contains(&wanted))
        .collect();
    if cases.is_empty() {
        return;
    }
    let scratch = workbench();
    let mut script = String::new();
    for Case(name, commands, _) in &cases {
        scratch.write(&format!("{name}.sh"), format!("{FUNCTIONS}{commands}"));
        script += &format!(
            "timeout -s KILL 300 sh -e {name}.sh >{name}.out 2>&1 && touch {name}.ok || true\n"
        );
    }
    scratch.guest(options, &script);
    let fails = |Case(name, _, check): &&&Case| {
        let run = Run {
            scratch: &scratch,
            output: scratch.read(&format!("{name}.out")),
        };
        let passes = scratch.path(&format!("{name}.ok")).exists()
            && catch_unwind(AssertUnwindSafe(|| check(&run))).is_ok();
        if !passes {
            eprintln!("--- {name} failed; its output was:\n{}", run.output);
        }
        !passes
    };
    let failed: Vec<_> = cases.iter().filter(fails).map(|case| case.0).collect();
    if !failed.is_empty() {
        let kept = std::mem::ManuallyDrop::new(scratch).path("");
        panic!("{failed:?}; the files are in {}", kept.display());
    }
}

impl Run<'_> {
    fn host(&self, script: &str) -> String {
        self.scratch.host(script)
    }

    /// `hypertrace report` of `NAME.data`, which options may follow.
    fn report(&self, name: &str) -> Report {
        let (name, options) = name.split_once(' ').unwrap_or((name, ""));
        Report(
            serde_json::from_str(
                &self.host(&format!("hypertrace report --json {name}.data {options}")),
            )
            .unwrap(),
        )
    }

    /// The calls of `function` that stock perf finds in `NAME.data`, and its decoding errors.
    fn perf(&self, name: &str, function: &str) -> (usize, usize) {
        let calls = self.host(&format!(
            "perf script -i {name}.data --itrace=ce -F flags,ip,sym,addr"
        ));
        let is_call = |line: &&str| {
            line.trim_start().starts_with("call") && line.ends_with(&format!(" {function}"))
        };
        (
            calls.lines().filter(is_call).count(),
            calls.matches("trace error").count(),
        )
    }

    /// The JSON values in a file.
    fn json(&self, name: &str) -> Vec<Value> {
        let text = self.scratch.read(name);
        serde_json::Deserializer::from_str(&text)
            .into_iter()
            .map(Result::unwrap)
            .collect()
    }

    /// The output has these texts, in this order.
    #[track_caller]
    fn says(&self, texts: &[&str]) {
        let mut rest = &*self.output;
        for text in texts {
            rest = rest
                .split_once(text)
                .unwrap_or_else(|| panic!("{text:?} is missing"))
                .1;
        }
    }
}

struct Report(Value);

impl Report {
    fn list(&self, key: &str) -> &[Value] {
        self.0[key].as_array().unwrap()
    }

    fn number(&self, key: &str) -> u64 {
        self.0[key].as_u64().unwrap()
    }

    fn calls(&self, name: &str) -> u64 {
        let named = self
            .list("functions")
            .iter()
            .filter(|function| function["name"] == name);
        named
            .map(|function| function["calls"].as_u64().unwrap())
            .sum()
    }

    /// The distinct values of a field, over the functions that ran instructions.
    fn distinct(&self, field: &str) -> Vec<&str> {
        let ran = self
            .list("functions")
            .iter()
            .filter(|function| function["instructions"] != 0);
        let mut values: Vec<_> = ran
            .map(|function| function[field].as_str().unwrap())
            .collect();
        values.sort();
        values.dedup();
        values
    }

    /// There is no gap, and these functions have these calls.
    #[track_caller]
    fn is_exact(&self, expected: &[(&str, u64)]) -> &Self {
        assert_eq!(
            self.number("gaps"),
            0,
            "{} {}",
            self.0["gap_causes"],
            self.0["warnings"]
        );
        self.has(expected)
    }

    #[track_caller]
    fn has(&self, expected: &[(&str, u64)]) -> &Self {
        assert_eq!(
            Vec::from_iter(expected.iter().map(|&(name, _)| (name, self.calls(name)))),
            expected
        );
        self
    }

    #[track_caller]
    fn has_gap(&self, word: &str) -> &Self {
        let causes = self.0["gap_causes"].to_string();
        assert!(causes.contains(word), "no gap for {word:?} in {causes}");
        self
    }
}
