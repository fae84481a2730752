// SPDX-License-Identifier: MIT OR Apache-2.0

//! What `record` follows, and that it leaves it undisturbed.

use crate::{Case, Guest};

const FIB: Case = Case("fib", "record fib -- ./work fib 15", |run| {
    run.says(&["610\n", "recorded"]);
    run.report("fib").is_exact(&[("fib", 1973)]);
    assert_eq!(run.perf("fib", "fib"), (1973, 0));
});

const FAMILY: Case = Case(
    "family",
    "record family -- ./work family 15; record alone --no-children -- ./work family 15",
    |run| {
        let report = run.report("family");
        assert_eq!(
            report
                .is_exact(&[("fib", 4 * 1973 + 177)])
                .list("threads")
                .len(),
            6
        );
        assert_eq!(run.perf("family", "fib"), (4 * 1973 + 177, 0));
        run.report("alone").is_exact(&[("fib", 3 * 1973)]);
    },
);

const WITH_KERNEL: Case = Case(
    "kernel",
    "record kernel --kernel -- ./work syscalls 40",
    |run| {
        run.report("kernel")
            .is_exact(&[("tick", 40), ("__x64_sys_getpgid", 40)]);
        assert_eq!(run.perf("kernel", "tick"), (40, 0));
    },
);

pub static TARGETS: Guest = Guest {
    name: "targets",
    build: "",
    options: &[],
    cases: &[
        FIB,
        FAMILY,
        WITH_KERNEL,
        Case(
            "migration",
            "./work spin & record migration -- ./work migrate 40; kill $!",
            |run| {
                run.report("migration")
                    .is_exact(&[("tick", 20), ("tock", 20), ("spin", 0)]);
                let calls = run.host("hypertrace decode migration.data | grep -Eo 't[io]ck '");
                assert_eq!(calls, "tick \ntock \n".repeat(20));
            },
        ),
        Case(
            "chosen_cpus",
            "record pinned -C 1 -- grep Cpus_allowed_list /proc/self/status; record half -C 0 -- ./work migrate 10",
            |run| {
                run.says(&["Cpus_allowed_list:\t1\n", "on CPUs that were not traced"]);
                run.report("half")
                    .has(&[("tick", 5), ("tock", 0)])
                    .has_gap("CPU");
            },
        ),
        Case(
            "attach",
            r#"attach() { ./work server 30 & ready; eval "record $1 $2 &"; recording $1.data; go; wait; }
            attach pid '--pid $!'; attach name '--name WORK'; attach tid '--tid $(cat tid)'"#,
            |run| {
                run.report("pid").is_exact(&[("tick", 30), ("tock", 70)]);
                run.report("name").is_exact(&[("tick", 30), ("tock", 70)]);
                run.report("tid").is_exact(&[("tick", 0), ("tock", 70)]);
            },
        ),
        Case(
            "busy_target",
            r#"taskset 2 ./work busy & target=$!; ./work watch 1; record brief -p $target -d 100ms -m stop -b 16K
            hypertrace record -o busy.data -p $target -m stop -b 16K & recording busy.data; ./work watch 100; kill -INT $!; wait $!; kill $target"#,
            |run| {
                assert_eq!(run.report("busy").distinct("name"), ["busy", "tock"]);
            },
        ),
        Case(
            "page_table",
            r#"./work server 30 & ready; target=$!
            cr3=$(hypertrace pt filter --user --cr3-of $target | sed 's/.*CR3 //'); hypertrace pt destroy
            hypertrace record -o cr3.data --cr3 $cr3 & recording cr3.data; ./work fib 5; go; wait $target; kill $!; wait"#,
            |run| {
                _ = run
                    .report("cr3")
                    .has(&[("tick", 30), ("tock", 70), ("fib", 0)])
            },
        ),
        Case(
            "system",
            "record system --all -b 16M -- sh -c './work fib 10; ./work ticks 9'",
            |run| {
                run.report("system").has(&[("fib", 177), ("tick", 9)]);
            },
        ),
        Case(
            "undisturbed",
            r#"probe='ls /proc/self/fd; grep -E "Sig(Blk|Ign)" /proc/self/status; ulimit -n; cat; echo error >&2; exit 7'
            echo input | fails 7 sh -c "$probe" >plain 2>&1
            echo input | fails 7 record quiet -q -- sh -c "$probe" >traced 2>&1
            cmp plain traced; fails 139 record segv -- ./work crash"#,
            |run| _ = run.report("segv").has(&[("smash", 1)]),
        ),
        Case(
            "interrupted",
            r#"./work rounds 3 & ready; target=$!
            hypertrace record -o left.data -p $target & recording left.data; go; ready; kill -INT $!; wait $!
            go; ready; go; wait $target
            hypertrace record -o ended.data -- ./work rounds 3 & ready; kill $!; fails 143 wait $!"#,
            |run| {
                for name in ["left", "ended"] {
                    assert!(
                        run.report(name)
                            .is_exact(&[("tick", 100)])
                            .list("warnings")
                            .is_empty()
                    );
                }
            },
        ),
        Case(
            "refusals",
            r#"echo precious >keep.data
            fails 127 record keep -- ./missing; fails 126 record keep -- ./work.c; fails 1 record keep
            fails 1 record keep -p 999999; fails 1 record keep --name nobody; fails 1 record keep -C 7 -- echo ran
            fails 2 record keep -b 5K -- echo ran; fails 1 record keep -b 4K -- echo ran
            fails 1 record missing/folder -- echo ran; fails 1 record keep -m stop --trigger fib -- echo ran
            cat keep.data; ls keep*; record keep -- true; cat keep.data.old"#,
            |run| {
                run.says(&[
                    "cannot run ./missing",
                    "nothing to trace",
                    "no task 999999",
                    "no process is called nobody",
                    "CPU 7",
                ]);
                run.says(&[
                    "power of two from 4K",
                    "from 16 KiB",
                    "cannot write missing",
                    "need ring mode",
                ]);
                run.says(&["precious\nkeep.data\nhypertrace: recorded", "precious"]);
                assert!(!run.output.contains("ran\n"));
            },
        ),
    ],
};

pub static PAGE_TABLE_ISOLATION: Guest = Guest {
    name: "page_table_isolation",
    build: "",
    options: &["--cpu", "skylake", "--kaslr"],
    cases: &[FAMILY, WITH_KERNEL, crate::silicon::INFO_WHILE_TRACING],
};

pub static BROADWELL: Guest = Guest {
    name: "broadwell",
    build: "",
    options: &["--cpu", "broadwell"],
    cases: &[
        FIB,
        Case(
            "lacks",
            "fails 1 record no --cycles -- true; fails 1 record no -f fib -- true; fails 1 record no -m stream -- true; record yes -- true",
            |run| {
                run.says(&[
                    "lacks cycle packets",
                    "cannot filter or stop by address",
                    "streaming needs",
                    "cannot stream",
                ])
            },
        ),
    ],
};
