// SPDX-License-Identifier: MIT OR Apache-2.0

//! Runs many cases in one guest, and makes each a test of its own.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use hypertrace_testing::{Scratch, checkout};
use libtest_mimic::{Arguments, Trial};

use crate::Run;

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

/// A name, a script for `sh -e` in the guest, and a check of what it leaves, on the host.
pub struct Case(pub &'static str, pub &'static str, pub fn(&Run));

/// Cases that share a boot. They run in this order, in one folder.
pub struct Guest {
    pub name: &'static str,
    /// A script for the host that builds further programs, from the sources in `$SOURCES`.
    pub build: &'static str,
    /// For `hypertrace vm`.
    pub options: &'static [&'static str],
    pub cases: &'static [Case],
}

fn workbench() -> Scratch {
    let scratch = Scratch::new();
    let include = format!("-I{}", checkout().join("selftests").display());
    scratch.compile(
        "work",
        include_str!("work.c"),
        &[&include, "-fno-stack-protector", "-w"],
    );
    scratch.compile("crowd", include_str!("crowd.c"), &["-O2", "-pthread"]);
    scratch.compile("plugin.so", PLUGIN, &["-shared", "-fPIC", "-Wl,-Bsymbolic"]);
    scratch
}

impl Guest {
    /// The folder that `cases` leave, or what went wrong with the guest itself.
    fn boot(&self, cases: &[&Case]) -> Result<Scratch, String> {
        let scratch = workbench();
        let sources = checkout().join("tools/cli/tests/record/programs");
        scratch.host(&format!("SOURCES={sources:?}\n{}", self.build));
        let mut script = String::new();
        for Case(name, commands, _) in cases {
            scratch.write(&format!("{name}.sh"), format!("{FUNCTIONS}{commands}"));
            script += &format!(
                "timeout -s KILL 300 sh -e {name}.sh >{name}.out 2>&1 && : >{name}.ok || true\n"
            );
        }
        let ended = scratch.try_guest(self.options, &script);
        let errors = String::from_utf8_lossy(&ended.stderr);
        match ended.status.success() {
            true => Ok(scratch),
            false => Err(format!("the guest failed, {}:\n{errors}", ended.status)),
        }
    }

    /// A test named `GUEST/CASE` for each case. The first to run boots the guest, for all that
    /// `arguments` select.
    pub fn trials(&'static self, arguments: &Arguments) -> Vec<Trial> {
        let name = |case: &Case| format!("{}/{}", self.name, case.0);
        let is_wanted =
            |case: &&Case| !arguments.is_filtered_out(&Trial::test(name(case), || Ok(())));
        let wanted: Vec<_> = self.cases.iter().filter(is_wanted).collect();
        let booted = Arc::new(OnceLock::new());
        let trial = |case: &'static Case| {
            let (booted, wanted) = (booted.clone(), wanted.clone());
            Trial::test(name(case), move || {
                let scratch = booted.get_or_init(|| self.boot(&wanted)).as_ref()?;
                let Err(output) = case.check(scratch) else {
                    return Ok(());
                };
                let folder = scratch.path("");
                // The files stay, to be looked at.
                std::mem::forget(booted.clone());
                Err(format!("{output}\nThe files are in {}", folder.display()).into())
            })
        };
        let mut trials = Vec::from_iter(self.cases.iter().map(trial));
        let everything = Trial::test(format!("{}/perf_reads_every_file", self.name), move || {
            let scratch = booted
                .get_or_init(|| self.boot(&Vec::from_iter(self.cases)))
                .as_ref()?;
            Run {
                scratch,
                output: String::new(),
            }
            .perf_reads_every_file();
            Ok(())
        });
        trials.extend(
            self.cases
                .iter()
                .any(|case| case.1.contains("record "))
                .then_some(everything),
        );
        trials
    }
}

impl Case {
    /// On failure, gives the script's output.
    fn check(&self, scratch: &Scratch) -> Result<(), String> {
        let Case(name, _, check) = self;
        let output = scratch.read(&format!("{name}.out"));
        let run = Run { scratch, output };
        if !scratch.path(&format!("{name}.ok")).exists() {
            return Err(format!("the script failed:\n{}", run.output));
        }
        catch_unwind(AssertUnwindSafe(|| check(&run)))
            .map_err(|_| format!("the check failed; the script wrote:\n{}", run.output))
    }
}
