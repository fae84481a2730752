// SPDX-License-Identifier: MIT OR Apache-2.0

//! Names from the usual toolchains, which mean the same code to every option.

use crate::{Case, Guest};

const TOOLCHAINS: [&str; 12] = [
    "bfd",
    "bfd_ibt",
    "gold",
    "lld",
    "lld_now",
    "mold",
    "mold_now",
    "gcc_thunk",
    "gcc_inline",
    "clang_thunk",
    "clang_thunk_now",
    "minimal",
];

pub static NAMES: Guest = Guest {
    name: "names",
    build: r#"mkdir bin; build() { name=$1; shift; "$@" -O2 -g -o bin/$name -fno-inline $SOURCES/counted.c; }
        for linker in bfd gold lld mold; do build $linker gcc -fuse-ld=$linker; done
        for linker in lld mold; do build ${linker}_now gcc -fuse-ld=$linker -Wl,-z,now; done
        build bfd_ibt gcc -fcf-protection -Wl,-z,ibtplt
        build gcc_thunk gcc -fcf-protection=none -mindirect-branch=thunk -mfunction-return=thunk
        build gcc_inline gcc -fcf-protection=none -mindirect-branch=thunk-inline -mfunction-return=thunk-inline
        build clang_thunk clang -mretpoline -fuse-ld=lld -Wl,-z,retpolineplt
        build clang_thunk_now clang -mretpoline -fuse-ld=lld -Wl,-z,retpolineplt,-z,now
        build minimal gcc -Wl,--build-id=uuid; objcopy --only-keep-debug bin/minimal symbols; strip -g symbols; xz symbols
        strip bin/minimal; objcopy --add-section .gnu_debugdata=symbols.xz bin/minimal
        latin=$(printf 'caf\351'); mkdir $latin; cp $SOURCES/counted.c $latin
        gcc -g -o odd $latin/counted.c
        objcopy --redefine-sym "outer=$(printf 'out\357\277\276er')" odd
        g++ -O2 -g -o parts $SOURCES/parts.cc"#,
    options: &[],
    cases: &[
        Case("linkers_and_thunks", "for name in bin/*; do record ${name#bin/} -- $name; done", |run| {
            for name in TOOLCHAINS {
                run.report(name).is_complete(&[("outer", 7), ("inner", 77), ("getppid@plt", 7), ("getppid", 7)]);
                let stacks = run.host(&format!("hypertrace export {name}.data --format folded --weight instructions -o -"));
                for callee in ["inner", "getppid"] {
                    let mut found = stacks.lines().filter(|line| line.contains(&format!(";{callee} ")));
                    let is_right = |line: &str| line.contains(&format!(";main;outer;{callee} "));
                    assert!(found.next().is_some_and(is_right) && found.next().is_none(), "{name}: {stacks}");
                }
            }
        }),
        Case(
            "cold_parts",
            "nm parts | grep -q split.cold; record whole -- ./parts; record split -f split -- ./parts
            record widened -f split -f main -- ./parts",
            |run| {
                let own = |name| {
                    let report = run.report(name);
                    let mut functions = report.is_exact(&[("split", 100)]).list("functions").iter();
                    functions.find(|function| function["name"] == "split").unwrap()["instructions"].clone()
                };
                assert_eq!([own("split"), own("widened")], [own("whole"), own("whole")]);
            },
        ),
        Case(
            "overloads",
            r#"fails 1 record no --trigger shop::handle --slower-than 1ns --start-at main -- ./parts
            record picked -f 'shop::handle(const char*)' -- ./parts; fails 1 record typo -f shop::hanlde -- ./parts
            fails 1 record no -a --trigger vfs_raed -- true"#,
            |run| {
                run.says(&["is 2 functions", "shop::handle(int)", "shop::handle(char const*)", "signature"]);
                run.says(&["did you mean shop::handle?", "did you mean vfs_read"]);
                run.report("picked").is_exact(&[("shop::handle", 1)]);
                run.report("whole -f 'handle(int)'").is_exact(&[("shop::handle", 3)]);
                let both = run.host("hypertrace report whole.data -f handle 2>&1; hypertrace report whole.data -f spilt 2>&1 || :");
                assert!(both.contains("is 2 functions") && both.contains("did you mean split"), "{both}");
            },
        ),
        Case("other_encodings", "record odd -- ./odd", |run| {
            run.host("hypertrace export odd.data --format flamegraph --weight instructions -f main -o odd.svg; xmllint --noout odd.svg");
            run.host("hypertrace export odd.data --format lcov -m odd -o odd.info; test -f \"$(sed -n 's/^SF://p' odd.info)\"");
            assert!(run.scratch.read("odd.info").contains("DA:9,77\n"));
        }),
        Case("module_lines", "record unseen_module --kernel-only -- sleep 0.01", |run| {
            let folder = hypertrace_testing::build_folder().join("stock");
            let listing = run.host(&format!("hypertrace decode unseen_module.data --show instructions --debug-dir {folder:?} | grep -F ' ([hypertrace_rs])'"));
            let line = listing.lines().find(|line| line.contains(" on_sched_switch+") && line.contains("task.c:")).unwrap();
            let offset = line.split_once("on_sched_switch+").unwrap().1.split(' ').next().unwrap();
            let theirs = run.host(&format!(
                "addr2line -e {folder:?}/hypertrace_rs.ko -j .text $(printf %x $((0x$(nm {folder:?}/hypertrace_rs.ko | sed -n 's/ t on_sched_switch$//p') + {offset})))"
            ));
            assert!(line.ends_with(theirs.trim().rsplit('/').next().unwrap()), "{line} against {theirs}");
        }),
    ],
};
