// SPDX-License-Identifier: MIT OR Apache-2.0

//! `hypertrace info` and `hypertrace selftest`.

use crate::{Case, Guest, Run};

pub fn problems(run: &Run, name: &str) -> Vec<String> {
    let info = run.json(name).remove(0);
    let problems = info["problems"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|problem| problem["remedy"] != "");
    problems
        .map(|problem| problem["code"].as_str().unwrap().to_owned())
        .collect()
}

pub static DIAGNOSES: Guest = Guest {
    name: "diagnoses",
    build: "",
    options: &["--cpu", "alderlake"],
    cases: &[
        Case("healthy", "hypertrace info --json >healthy", |run| {
            let info = &run.json("healthy")[0];
            assert!(
                info["pt"] == true && info["lbr"] == true && problems(run, "healthy").is_empty()
            );
        }),
        Case(
            "no_module",
            "rmmod hypertrace_rs; hypertrace info --json >unloaded; fails 1 record no -- true; modprobe hypertrace_rs",
            |run| {
                assert_eq!(problems(run, "unloaded"), ["no_module"]);
                run.says(&["modprobe hypertrace_rs"]);
            },
        ),
        Case(
            "no_device",
            "mv /dev/hypertrace /dev/away; hypertrace info --json >missing; mv /dev/away /dev/hypertrace",
            |run| assert_eq!(problems(run, "missing"), ["no_device"]),
        ),
        Case(
            "permissions",
            r#"cp "$(command -v hypertrace)" work /dev/shm; echo 3 >/proc/sys/kernel/perf_event_paranoid
            nobody() { HOME=/dev/shm setpriv --reuid 65534 --regid 65534 --clear-groups "$@"; }
            perfmon() { nobody --inh-caps +perfmon --ambient-caps +perfmon /dev/shm/hypertrace "$@"; }
            nobody /dev/shm/hypertrace info --json >denied; chmod 666 /dev/hypertrace
            perfmon info --json >paranoid; fails 1 perfmon record -o /dev/shm/user.data -- true
            echo 2 >/proc/sys/kernel/perf_event_paranoid; perfmon record -o /dev/shm/user.data -- /dev/shm/work fib 10; cp /dev/shm/user.data .
            cp -r /dev/shm/.debug ."#,
            |run| {
                assert_eq!(
                    problems(run, "denied"),
                    ["no_permission", "perf_event_paranoid"]
                );
                assert_eq!(problems(run, "paranoid"), ["perf_event_paranoid"]);
                run.says(&["sysctl kernel.perf_event_paranoid=2"]);
                run.report("user").is_exact(&[("fib", 177)]);
            },
        ),
        Case(
            "held_by_perf",
            "perf record -o /dev/shm/perf.data -e intel_pt//u -C 1 -- sh -c 'hypertrace info --json >busy; ! hypertrace record -- true'",
            |run| {
                assert_eq!(problems(run, "busy"), ["busy"]);
                run.says(&["perf or another driver holds"]);
            },
        ),
        Case(
            "selftest",
            "hypertrace selftest abi_test; fails 1 hypertrace selftest missing_test",
            |run| {
                run.says(&[
                    "### Machine",
                    "CPUID 0x14",
                    "### Failures\n\nNone.",
                    " passed, 0 failed",
                    "not ok 1 missing_test",
                    "0 passed, 1 failed",
                ]);
            },
        ),
        // This cannot be undone, so it comes last.
        Case(
            "lockdown",
            r#"mount -t securityfs none /sys/kernel/security || true; echo confidentiality >/sys/kernel/security/lockdown
            hypertrace info --json >locked; fails 1 record no -k -- true; record locked -- ./work fib 10"#,
            |run| {
                assert_eq!(problems(run, "locked"), ["lockdown"]);
                run.says(&["lockdown forbids"]);
                run.report("locked").is_exact(&[("fib", 177)]);
            },
        ),
    ],
};

pub static NO_TRACING: Guest = Guest {
    name: "no_tracing",
    build: "",
    options: &["--cpu", "none"],
    cases: &[
        Case(
            "hidden",
            "hypertrace info --json >hidden; fails 1 record no -- sh -c 'echo $0'; fails 1 hypertrace lbr run -- true",
            |run| {
                assert_eq!(problems(run, "hidden"), ["virtual_machine", "no_lbr"]);
                run.says(&[
                    "hypervisor hides Intel PT",
                    "hypertrace vm -- hypertrace record -o no.data -- sh -c 'echo $0'",
                    "hypertrace vm -- hypertrace lbr run -- true",
                ]);
            },
        ),
        Case(
            "no_modprobe",
            "rmmod hypertrace_rs; hypertrace info; fails 1 record no -- true; fails 1 hypertrace lbr run -- true",
            |run| {
                run.says(&["neither PT nor LBR", "hypervisor hides Intel PT"]);
                assert!(!run.output.contains("modprobe") && !run.output.contains("perf record"));
            },
        ),
    ],
};
