// SPDX-License-Identifier: MIT OR Apache-2.0

//! Code is saved while it exists. The checks run after the guest, and its files, have gone.

use crate::{Case, Guest, Run};

const COUNTS: &[(&str, u64)] = &[("outer", 7), ("inner", 77)];

fn has_lines(run: &Run, name: &str) {
    let listing = format!("hypertrace decode {name}.data --show instructions --function inner");
    assert!(run.host(&listing).contains("counted.c:9"), "{name}");
}

pub static CAPTURED: Guest = Guest {
    name: "captured",
    build: r#"mkdir stock; cd stock
        for name in contained wrapped deleted overwritten memfd uncached; do
            gcc -O2 -g -Wl,--build-id=uuid -o $name -fno-inline $SOURCES/counted.c
        done
        objcopy --only-keep-debug contained contained.debug; strip contained
        objcopy --add-gnu-debuglink=contained.debug contained
        for name in inner other; do gcc -O2 -g -Dinner=$name -Wl,--build-id=none -o $name -fno-inline $SOURCES/counted.c; done
        gcc -O2 -shared -fPIC -DLEAF=leaf -o library.so $SOURCES/library.c
        cd ..; gcc -O2 -g -pthread -o fleeting $SOURCES/fleeting.c
        echo 'int time(int *); int main(void) { return !time(0); }' >narrow.c; gcc -m32 -O2 -o narrow narrow.c"#,
    options: &[],
    cases: &[
        Case(
            "containers",
            r#"record unshared -- unshare -m sh -c 'mount -t tmpfs none /mnt; cp stock/contained* /mnt; /mnt/contained'
            record wrapped -- bwrap --ro-bind / / --tmpfs /mnt --unshare-pid --file 3 /mnt/app sh -c 'chmod +x /mnt/app; /mnt/app' 3<stock/wrapped
            rm stock/contained* stock/wrapped"#,
            |run| {
                for name in ["unshared", "wrapped"] {
                    run.report(name).is_complete(COUNTS);
                    has_lines(run, name);
                }
            },
        ),
        Case(
            "as_configure_does",
            r#"record configure -- sh -c 'cp stock/deleted test; ./test; rm test
                cp stock/overwritten test; ./test; echo >test'
            record unseen_ids -- sh -c 'for name in inner other inner inner; do cp stock/$name test; ./test; ./test; done; rm test'"#,
            |run| {
                run.report("configure")
                    .is_complete(&[("outer", 14), ("inner", 154)]);
                run.report("unseen_ids").is_complete(&[
                    ("outer", 56),
                    ("inner", 6 * 77),
                    ("other", 2 * 77),
                ]);
                has_lines(run, "unseen_ids");
            },
        ),
        Case(
            "memfd_and_library",
            "record unseen_memfd -- ./fleeting memfd stock/memfd; record library -- ./fleeting truncated stock/library.so",
            |run| {
                run.report("unseen_memfd").is_complete(COUNTS);
                has_lines(run, "unseen_memfd");
                run.report("library").is_complete(&[("leaf", 40)]);
            },
        ),
        Case(
            "leader_has_exited",
            r#"attach() { ./fleeting leaderless & ready; eval "record $*" & recording $1.data; go; wait; }
            attach by_pid -p '$(pidof -z fleeting)'; attach by_name --name fleeting -f one
            attach by_tid -t '$(ls /proc/$(pidof -z fleeting)/task | sort -n | tail -1)'
            attach by_trigger --name fleeting --trigger one"#,
            |run| {
                for name in ["by_pid", "by_name", "by_tid"] {
                    run.report(name).is_complete(&[("one", 30)]);
                }
                assert_eq!(
                    run.report("by_trigger").list("snapshots")[0]["reason"],
                    "one"
                );
            },
        ),
        Case(
            "what_is_not_saved_is_named",
            "record uncached --no-cache -- sh -c 'cp stock/uncached /dev/shm/brief; /dev/shm/brief; rm /dev/shm/brief'",
            |run| {
                run.says(&["/dev/shm/brief is not at that path any more", "--no-cache"]);
                assert!(
                    run.report("uncached").has_gap("missing code").0["warnings"]
                        .to_string()
                        .contains("was not saved")
                );
            },
        ),
        Case("vdso_of_32_bits", "record narrow -- ./narrow", |run| {
            assert!(
                run.report("narrow")
                    .is_complete(&[("main", 1)])
                    .distinct("module")
                    .contains(&"[vdso]")
            )
        }),
        Case(
            "for_perf",
            r#"record listed -- ./work fib 5; record filtered -f outer -- stock/memfd
            hypertrace record -o - -f outer -- stock/memfd | cat >piped.data
            perf record -q -z --no-buildid-mmap -e intel_pt//u -o packed.data ./work fib 15"#,
            |run| {
                let listed = run.host("perf buildid-list -i listed.data");
                assert!(
                    ["/work\n", "/libc.so.6\n", "/ld-linux"]
                        .iter()
                        .all(|name| listed.contains(name)),
                    "{listed}"
                );
                for name in ["filtered", "piped"] {
                    run.report(name).is_complete(&[("outer", 7)]);
                    assert_eq!(run.perf(name, "inner").1, 0, "{name}");
                }
                assert!(
                    run.host("perf report --header-only -i packed.data")
                        .contains("compressed")
                );
                run.report("packed").is_complete(&[("fib", 1973)]);
            },
        ),
        Case(
            "killed_while_starting",
            r#"mkdir start; hypertrace record -k -o start/trace -- true &
            until ls -l /proc/$!/fd | grep -q /start/; do kill -0 $!; done; kill -KILL $!; wait; ls start >left"#,
            |run| assert!(matches!(&*run.scratch.read("left"), "" | "trace\n")),
        ),
    ],
};
