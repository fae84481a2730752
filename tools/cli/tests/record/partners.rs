// SPDX-License-Identifier: MIT OR Apache-2.0

//! gdb, AFL++ and LLVM's optimisers, as Debian has them.

use crate::answers::line;
use crate::{Case, Guest, Run};

fn gdb(run: &Run, arguments: &str, commands: &[&str], texts: &[&str]) {
    let commands = String::from_iter(commands.iter().map(|command| format!(" -ex '{command}'")));
    let output = run.shows(
        &format!("hypertrace debug {arguments} -- -batch{commands} || :"),
        texts,
    );
    assert!(!output.contains("corrupted"), "{output}");
}

pub static GDB: Guest = Guest {
    name: "gdb",
    build: "gcc -g -pthread -o faulty $SOURCES/faulty.c; gcc -O2 -g -pthread -fuse-ld=lld -o fast $SOURCES/faulty.c
        gcc -O1 -pthread -o gone $SOURCES/faulty.c",
    options: &[],
    cases: &[
        Case(
            "backwards",
            "ulimit -c unlimited; echo core.%e >/proc/sys/kernel/core_pattern; echo 0 >/proc/sys/kernel/core_uses_pid
            for name in faulty fast; do fails 139 record $name --mode ring -- ./$name plain; done",
            |run| {
                let [fault, prepare] = ["FAULT", "PREPARE"].map(|mark| format!("faulty.c:{}", line(mark)));
                let commands = ["bt 2", "p $rax", "p sink", "reverse-finish", "reverse-step", "break prepare", "reverse-continue", "bt 2", "info threads"];
                let texts = [&*fault, "#1 ", "descend", "<unavailable>", "$2 = <unavailable>", "descend", "Breakpoint 1, prepare", &prepare, "victim", "getppid"];
                gdb(run, "faulty.data", &commands, &texts);
                gdb(run, "faulty.data", &["reverse-finish", "reverse-next", "reverse-next", "frame"], &["#0  descend"]);
                gdb(run, "fast.data", &["record function-call-history 1,+400", "info sharedlibrary"], &["victim", "prepare", "descend", "libc.so.6"]);
                gdb(run, "faulty.data --core core.faulty", &["p place", "p sink", "bt -3", "reverse-stepi", "p $rax"], &["0x18", "= 3", "victim", "<unavailable>"]);
                run.shows("gdb -batch -ex 'target remote | hypertrace debug --stdio fast.data' -ex 'break prepare' -ex reverse-continue", &["Breakpoint 1, prepare"]);
                run.shows("! hypertrace debug faulty.data --core core.fast", &["not of this run of faulty"]);
                run.shows("! hypertrace debug faulty.data --core faulty", &["not a core file"]);
                run.shows("! hypertrace debug faulty.data --gdb no-such-gdb", &["install gdb"]);
            },
        ),
        Case("gaps", "record holed --no-cache -- ./gone store; rm gone", |run| {
            run.shows("hypertrace debug holed.data -- -batch -ex 'record function-call-history 1,+99999'", &["decode error"]);
        }),
    ],
};

fn statistic(run: &Run, folder: &str, name: &str) -> f64 {
    run.host(&format!(
        "sed -n 's/^{name} *: \\([0-9.]*\\).*/\\1/p' {folder}/fuzzer_stats"
    ))
    .trim()
    .parse()
    .unwrap()
}

pub static AFL: Guest = Guest {
    name: "afl",
    build: "gcc -O1 -w -fno-inline -o named $SOURCES/magic.c; strip -o magic named; gcc -O1 -w -s -static -o static $SOURCES/magic.c
        gcc -O1 -w -DPLUGIN -shared -fPIC -o libparser.so $SOURCES/magic.c; gcc -O1 -w -DHOST -o host $SOURCES/magic.c
        mkdir in; for text in aaa bbb Haa HTa; do echo $text >in/$text; done",
    options: &[],
    cases: &[
        Case(
            "maps",
            r#"maps() { out=$1; shift; afl-showmap -q -t 20000 -i in -o $out -- hypertrace afl "$@"; }
            maps file -- ./magic @@; maps stdin -- ./magic; maps fixed -- ./static @@
            maps late --module libparser -- ./host @@
            one() { printf $1 >one.in; out=$2; shift 2; afl-showmap -t 3000 -o $out -- hypertrace afl "$@" one.in; }
            one aaa whole -- ./named; one aaa deferred --start-at main -- ./named; one LLL cut --buffer 4K -- ./magic
            one HT! crash -- ./magic || :; one zzz hang -- ./magic || :
            AFL_ALLOW_TMP=1 afl-cmin -t 20000 -i in -o least -- $(command -v hypertrace) afl -- ./magic @@
            one aaa none --start-at nothing -- ./magic || :
            fails 1 hypertrace afl -- ./magic"#,
            |run| {
                for folder in ["file", "stdin", "fixed", "late"] {
                    let [a, b, h, t] = ["aaa", "bbb", "Haa", "HTa"].map(|name| run.host(&format!("cat {folder}/{name}")));
                    assert!(a == b && a != h && h != t && a.lines().count() > 2, "{folder}");
                }
                let edges = |name: &str| run.host(&format!("cat {name}")).lines().count();
                assert!(edges("whole") > edges("deferred") && edges("deferred") > 2);
                assert_eq!((edges("cut"), run.host("ls least").lines().count()), (0, 3));
                run.says(&["killed by signal 6", "timed off", "nothing, the function of --start-at", "for AFL++ to run"]);
            },
        ),
        Case(
            "parallel",
            "export AFL_NO_UI=1 AFL_SKIP_CPUFREQ=1 AFL_I_DONT_CARE_ABOUT_MISSING_CRASHES=1
            mkdir xml; echo '<a b=\"c\">d<e/>&amp;</a>' >xml/a
            fuzz() { afl-fuzz -b $1 -S $1 -s 1 -E 150 -t 20000 -i xml -o /tmp/out -- hypertrace afl -m xmllint,libxml2 -- xmllint @@ >$1.log; }
            fuzz 0 & fuzz 1; wait $!; cp -r /tmp/out out",
            |run| {
                for folder in ["out/0", "out/1"] {
                    assert!(statistic(run, folder, "stability") >= 99.0 && statistic(run, folder, "corpus_count") > 1.0);
                }
            },
        ),
    ],
};

pub static OPTIMISERS: Guest = Guest {
    name: "optimisers",
    build: "for kind in pie no-pie; do gcc -O2 -g -fno-inline -$kind -Wl,-q -o $kind $SOURCES/branchy.c; done",
    options: &[],
    cases: &[Case(
        "counts",
        "for kind in pie no-pie; do record $kind -- ./$kind; done; record kernel --kernel -- ./pie
        hypertrace lbr run -o sampled.data --at rare --hits 5 -- ./pie",
        |run| {
            let bolt = run.host("ls /usr/lib/llvm-*/bin/perf2bolt | sort -V | tail -1");
            let tools = bolt.trim().trim_end_matches("/perf2bolt");
            for (file, binary) in [("pie", "pie"), ("no-pie", "no-pie"), ("kernel", "pie")] {
                run.host(&format!("hypertrace export {file}.data -o a.bolt; hypertrace export {file}.data -o a.llvm"));
                run.shows(
                    &format!("{tools}/perf2bolt --pa -p a.bolt -o a.fdata {binary}"),
                    &["disassembled function contents: 0"],
                );
                run.shows("grep -v '^1 often' a.fdata", &["1 often 0 0 6000"]);
                run.shows("cat a.fdata", &["1 rare 0 0 1000"]);
                let profile = run.host(&format!("{tools}/llvm-profgen --binary={binary} --unsymbolized-profile=a.llvm --format=text -o -"));
                let calls = |name| {
                    profile
                        .lines()
                        .find_map(|line| line.strip_prefix(name)?.rsplit(':').next())
                };
                assert_eq!(
                    [calls("often:"), calls("rare:")],
                    [Some("6000"), Some("1000")],
                    "{profile}"
                );
            }
            run.host("hypertrace export sampled.data -o a.bolt");
            run.shows(
                &format!("{tools}/perf2bolt --pa -p a.bolt -o a.fdata pie; cat a.fdata"),
                &["disassembled function contents: 0", "1 often 0"],
            );
        },
    )],
};

pub static REAL: Guest = Guest {
    name: "slow::partners",
    build: "gcc -O1 -w -s -o magic $SOURCES/magic.c; mkdir in; printf abA >in/a; cp /usr/share/doc/zlib1g-dev/examples/enough.c .
        clang -O2 -g -fdebug-info-for-profiling -Wl,-q -o enough enough.c",
    options: &[],
    cases: &[
        Case(
            "magic",
            "export AFL_NO_UI=1 AFL_SKIP_CPUFREQ=1 AFL_I_DONT_CARE_ABOUT_MISSING_CRASHES=1 AFL_BENCH_UNTIL_CRASH=1
            afl-fuzz -D -s 1 -G 3 -V 280 -t 5000 -i in -o /tmp/out -- hypertrace afl -- ./magic >log; cp -r /tmp/out out",
            |run| assert_eq!(run.host("head -qc3 out/default/crashes/id*"), "HT!"),
        ),
        Case("rebuilt", "record enough -- ./enough 40 7 12 >expected", |run| {
            let script = "tools=$(dirname $(ls /usr/lib/llvm-*/bin/perf2bolt | sort -V | tail -1))
                hypertrace export enough.data -o a.bolt; hypertrace export enough.data -o a.llvm
                $tools/perf2bolt --pa -p a.bolt -o a.fdata enough
                $tools/llvm-bolt enough -o bolted -data a.fdata -reorder-blocks=ext-tsp -reorder-functions=hfsort -split-functions
                $tools/llvm-profgen --binary=enough --unsymbolized-profile=a.llvm --format=text -o a.prof
                clang -O2 -g -fprofile-sample-use=a.prof -S -emit-llvm -o - enough.c | grep -m1 function_entry_count
                clang -O2 -g -fprofile-sample-use=a.prof -o guided enough.c
                for name in bolted guided; do ./$name 40 7 12 | cmp - expected; done; echo both run";
            run.shows(script, &["disassembled function contents: 0", "function_entry_count", "both run"]);
        }),
    ],
};
