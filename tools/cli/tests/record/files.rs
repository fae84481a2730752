// SPDX-License-Identifier: MIT OR Apache-2.0

//! Files decode later, after the guest and its programs have gone.

use crate::{Case, Guest};

pub static FILES: Guest = Guest {
    name: "files",
    build: "",
    options: &[],
    cases: &[
        Case(
            "vdso",
            "record vdso --no-cache -- ./work clocks 12",
            |run| {
                let report = run.report("vdso");
                assert!(report.is_exact(&[]).distinct("module").contains(&"[vdso]"));
            },
        ),
        Case(
            "generated_code",
            "record jit -- ./work jit 33; record wrapped -- env ./work jit 33",
            |run| {
                for name in ["jit", "wrapped"] {
                    run.report(name).is_exact(&[("jitted", 33), ("tick", 33)]);
                }
            },
        ),
        Case(
            "rebuilt",
            "cp work old; record old -- ./old fib 10; cp /bin/true old",
            |run| {
                run.report("old").is_exact(&[("fib", 177)]);
                assert_eq!(run.perf("old", "fib"), (177, 0));
                let without_cache =
                    run.host("PERF_BUILDID_DIR=none hypertrace report old.data 2>&1");
                assert!(
                    without_cache.contains("/old")
                        && without_cache.contains("changed")
                        && !without_cache.contains(" fib ")
                );
            },
        ),
        Case(
            "deleted",
            "cp work gone; ./gone server 30 & ready; rm gone; record gone -p $! & recording gone.data; go; wait",
            |run| _ = run.report("gone").is_exact(&[("tick", 30)]),
        ),
        Case(
            "killed",
            r#"hypertrace record -o killed.data -- ./work rounds 1 & ready
            until [ "$(hypertrace decode killed.data 2>&1 | grep -c 'tick ')" = 100 ]; do sleep 0.2; done; kill -KILL $!; go"#,
            |run| {
                assert!(
                    run.report("killed").has(&[("tick", 100)]).0["warnings"]
                        .to_string()
                        .contains("cut short")
                )
            },
        ),
        Case(
            "full_disk",
            r#"mkdir /dev/shm/small; mount -t tmpfs -o size=128k none /dev/shm/small
            fails 1 record /dev/shm/small/full -b 16K -- ./work fib 28; cp /dev/shm/small/full.data ."#,
            |run| {
                run.says(&["317811\n", "No space left on device"]);
                assert!(run.report("full").calls("fib") > 10_000);
            },
        ),
        Case(
            "changing_kernel",
            r#"record changing --kernel-only -b 16M -- sh -c 'modprobe msr; dd if=/dev/cpu/0/msr of=/dev/null bs=8 skip=2 count=1
                echo 1 >/proc/sys/kernel/sched_schedstats; sleep 0.1; echo 0 >/proc/sys/kernel/sched_schedstats; sleep 0.1'
            ./work filtered 21 & ready; hypertrace record -o unseen.data --kernel-only -p $! & recording unseen.data; go; ready
            kill $!; wait $!; go; wait"#,
            |run| {
                // Not modprobe: a module's initialisation is freed before it can be copied.
                run.report("changing --thread dd")
                    .is_exact(&[("msr_read", 1)]);
                run.report("changing --thread sh")
                    .is_exact(&[("sysctl_schedstats", 2)]);
                let report = run.report("unseen");
                assert!(
                    report
                        .is_exact(&[("__x64_sys_getpgid", 21)])
                        .distinct("name")
                        .iter()
                        .any(|name| name.ends_with("_loaded_late"))
                );
            },
        ),
    ],
};
