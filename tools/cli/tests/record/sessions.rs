// SPDX-License-Identifier: MIT OR Apache-2.0

//! `hypertrace pt`, one operation per invocation.

use crate::{Case, Guest};

pub static SESSIONS: Guest = Guest {
    name: "sessions",
    build: "",
    options: &[],
    cases: &[
        Case(
            "operations",
            r#"pt() { hypertrace pt "$@"; }
            fails 1 pt pause; pt filter --user -b 64k -m RING; pt enable -C 1 --paused; fails 1 pt enable
            pt size --json >empty; pt resume; taskset 2 ./work ticks 100000; pt pause; pt size --json >wrapped; pt dump
            dmesg | grep -q hypertrace_rs; fails 1 pt filter --range 20-10; pt size --json >unharmed
            pt flush; pt size --json >flushed; pt filter --user -b 4K; pt resume; taskset 2 ./work fib 15; pt size --json >full
            pt enable --new -C 0 --kernel; fails 1 pt size; fails 1 pt enable --new; hypertrace info --json >both
            for id in $(hypertrace info | sed -n 's/^Session *\([0-9]*\):.*/\1/p'); do pt disable -s $id; pt destroy -s $id; done
            hypertrace info --json >none"#,
            |run| {
                run.says(&[
                    "not enabled",
                    "already enabled",
                    "ring mode, 64 KiB",
                    "range 1 is backwards",
                    "choose one with --session",
                    "is using CPU 0",
                ]);
                let cpu = |name| {
                    let cpu = &run.json(name)[0]["cpus"][0];
                    format!(
                        "{} {} {} {}",
                        cpu["cpu"], cpu["state"], cpu["bytes"], cpu["conditions"]
                    )
                    .replace('"', "")
                };
                assert_eq!(["empty", "flushed"].map(cpu), ["1 paused 0 []"; 2]);
                assert_eq!(
                    ["wrapped", "unharmed"].map(cpu),
                    ["1 paused 65536 [wrapped]"; 2]
                );
                assert_eq!(cpu("full"), "1 stopped 4096 [full]");
                assert_eq!(
                    ["both", "none"]
                        .map(|name| run.json(name)[0]["sessions"].as_array().unwrap().len()),
                    [2, 0]
                );
            },
        ),
        crate::released::JSON_FIELDS,
        Case(
            "save_after_exit",
            r#"./work server 30 & ready; hypertrace pt enable --user --pid $!; go; wait
            hypertrace pt save -o process.data; hypertrace pt save -o again.data; hypertrace pt destroy
            hypertrace pt enable --user -b 16M; ./work fib 15; hypertrace pt pause; hypertrace pt save -o all.data; hypertrace pt destroy"#,
            |run| {
                for name in ["process", "again"] {
                    run.report(name).is_exact(&[("tick", 30), ("tock", 70)]);
                }
                assert_eq!(run.perf("process", "tock"), (70, 0));
                run.report("all").has(&[("fib", 1973)]);
            },
        ),
        Case(
            "keeper_leaves",
            r#"keepers() { grep -las 'hypertrace.kee[p]' /proc/[0-9]*/cmdline || true; }
            hypertrace pt enable; test -n "$(keepers)"; rmmod hypertrace_rs
            while [ -n "$(keepers)" ]; do sleep 0.2; done; modprobe hypertrace_rs; fails 1 hypertrace pt size"#,
            |run| run.says(&["PT is enabled for all tasks on CPUs 0-1", "not enabled"]),
        ),
    ],
};
