// SPDX-License-Identifier: MIT OR Apache-2.0

//! Stacks that switch, and handlers that jump to one another.

use crate::{Case, Guest, Run};

/// The stacks that end in `function`, without their weights.
fn stacks(run: &Run, file: &str, function: &str) -> Vec<String> {
    let export = |jobs| {
        run.host(&format!(
            "hypertrace export {file}.data --format folded --weight instructions -j {jobs} -o -"
        ))
    };
    let (text, ending) = (export(1), format!(";{function}"));
    assert!(text == export(5), "{file}: the threads change the stacks");
    let stacks = text
        .lines()
        .filter_map(|line| Some(line.rsplit_once(' ')?.0.to_owned()));
    stacks.filter(|stack| stack.ends_with(&ending)).collect()
}

fn durations(run: &Run, file: &str, function: &str) -> Vec<u64> {
    let listing = run.host(&format!(
        "hypertrace decode {file}.data -f {function} --depth 1 --returns --json"
    ));
    let lines = listing
        .lines()
        .map(|line| line.parse::<serde_json::Value>().unwrap());
    lines
        .filter(|it| it["type"] == "return")
        .filter_map(|it| it["duration_ns"].as_u64())
        .collect()
}

const GO: Case = Case(
    "go",
    "record go -- ./waiting; record bare -- sh -c './bare; :'; record nameless --no-goroutines -- ./waiting
    record caught --trigger main.serve --slower-than 2s -- ./waiting",
    |run| {
        for file in ["go", "bare", "nameless"] {
            run.report(file).is_complete(&[("main.left", 40), ("main.right", 40), ("main.serve", 4)]);
            for (work, owner, other) in [("main.left", "main.lefty", "righty"), ("main.right", "main.righty", "lefty")] {
                let stacks = stacks(run, file, work);
                let is_own = |stack: &String| stack.ends_with(&format!("{owner};{work}")) && !stack.contains(other);
                assert!(!stacks.is_empty() && stacks.iter().all(is_own), "{file}: {stacks:?}");
            }
        }
        for file in ["go", "bare"] {
            let mut times = durations(run, file, "main.serve");
            times.sort_unstable();
            let least = [400, 400, 400, 3000].map(|ms| ms * 1_000_000);
            assert!(times.len() == 4 && times.iter().zip(least).all(|(&time, least)| time >= least), "{file}: {times:?}");
        }
        assert_eq!(durations(run, "nameless", "main.serve"), [0; 0]);
        run.shows("hypertrace decode bare.data -s instructions -f main.left --last 1", &["waiting.go:14"]);
        run.shows("hypertrace explain caught.data", &["main.serve took 3.", "time.Sleep", "[suspended]"]);
    },
);

const CONTEXTS: Case = Case(
    "contexts",
    "record noted --switch swapcontext -- ./coroutines; record unnoted -- ./coroutines",
    |run| {
        for (file, task) in ["noted", "unnoted"]
            .into_iter()
            .flat_map(|file| [0, 1, 2].map(|task| (file, task)))
        {
            let stacks = stacks(run, file, &format!("work_{task}"));
            assert_eq!(
                stacks,
                [format!("coroutines;task_{task};work_{task}")],
                "{file}"
            );
        }
        assert_eq!(
            [
                durations(run, "noted", "wait_here").len(),
                durations(run, "unnoted", "wait_here").len()
            ],
            [12, 0]
        );
    },
);

const DISPATCH: Case = Case("dispatch", "record dispatch -- ./dispatch", |run| {
    run.report("dispatch")
        .is_complete(&[("op_0", 101), ("op_3", 101), ("op_7", 100)]);
    let stacks = stacks(run, "dispatch", "op_7");
    assert!(
        stacks.len() == 1 && stacks[0].matches("op_").count() <= 2,
        "{stacks:?}"
    );
});

pub static COROUTINES: Guest = Guest {
    name: "switching",
    build: "go build $SOURCES/waiting.go; go build -ldflags='-s -w' -o bare $SOURCES/waiting.go
        for name in coroutines dispatch; do gcc -O2 -g -pthread -o $name $SOURCES/$name.c; done",
    options: &[],
    cases: &[GO, CONTEXTS, DISPATCH],
};
