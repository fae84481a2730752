// SPDX-License-Identifier: MIT OR Apache-2.0

//! From a real crash, through the serial console, back to a trace.

use hypertrace_testing::{Scratch, build_folder, checkout};

const OOPS: &str = "#include \"client/client.h\"
int main(void) { struct client_call call = { CLIENT_OOPS }; ioctl(open(\"/dev/hypertrace_client\", O_RDWR), CLIENT_CALL, &call); }";

fn crash(scratch: &Scratch, cpu: &str, script: &str) -> String {
    let options = [
        "--cpu",
        cpu,
        "--kaslr",
        "--expect-crash",
        "--console",
        "console.log",
    ];
    scratch.guest(&options, script);
    scratch.host("hypertrace crash convert console.log --state saved -o crash.data 2>&1")
}

/// The functions in which the crashing CPU, number 1, ran its last instructions, oldest first.
fn last_functions(scratch: &Scratch) -> Vec<String> {
    let listing = scratch.host("hypertrace decode crash.data --cpu 1 --show instructions");
    let function = |line: &str| {
        Some(
            line.split_whitespace()
                .nth(3)?
                .split_once(['.', '+'])?
                .0
                .to_owned(),
        )
    };
    let mut functions: Vec<_> = listing.lines().filter_map(function).collect();
    functions.dedup();
    functions
}

#[test]
fn an_old_processor_logs_its_branches() {
    let scratch = Scratch::new();
    let script = "hypertrace crash arm --state saved; echo c >/proc/sysrq-trigger";
    let summary = crash(&scratch, "nehalem", script);
    assert!(
        summary.contains("0 B of trace and 2 LBR snapshots"),
        "{summary}"
    );
    let branches = scratch.host("hypertrace lbr dump --own-frames crash.data");
    // Without a call stack, an interrupt may have replaced the way to the panic.
    assert_eq!(branches.matches(" -> ").count(), 2 * 16, "{branches}");
}

#[test]
fn a_panic() {
    let scratch = Scratch::new();
    let script = "hypertrace crash arm --state saved; hypertrace crash disarm; hypertrace crash arm --state saved --tail 4K
        taskset 2 sh -c 'echo c >/proc/sysrq-trigger'";
    let summary = crash(&scratch, "sapphirerapids", script);
    assert_eq!(
        summary,
        "hypertrace: converted: panic on CPU 1: 8 KiB of trace and 2 LBR snapshots in crash.data\n"
    );
    let story = scratch.host("hypertrace explain crash.data");
    let stack = story
        .lines()
        .skip_while(|line| !line.starts_with("Stack"))
        .skip(1)
        .take(3);
    let stack = Vec::from_iter(stack.filter_map(|line| line.split_whitespace().next()));
    assert_eq!(stack, ["vpanic", "panic", "sysrq_handle_crash"], "{story}");
    assert!(
        scratch
            .host("hypertrace lbr dump crash.data")
            .contains("-> sysrq_handle_crash+0x0")
    );

    // pstore keeps only the end, and a serial line drops some.
    let damaged = scratch.host("grep -v 'crash begin\\|cpu=1 offset=60 ' console.log | hypertrace crash convert - --state saved -o crash.data 2>&1");
    assert!(
        damaged.contains("lost the start") && damaged.contains("lost 96 of CPU 1's 4096 bytes"),
        "{damaged}"
    );
    assert!(last_functions(&scratch).contains(&"vpanic".into()));
    let unrelated = scratch.host("! echo Oops | hypertrace crash convert - 2>&1");
    assert!(unrelated.contains("no lines of the crash recorder"));
}

#[test]
fn an_oops_in_a_module() {
    let (scratch, tests) = (Scratch::new(), build_folder().join("selftests"));
    let module = tests.join("client/hypertrace_client.ko");
    assert!(module.exists(), "run make selftests");
    let includes = [checkout().join("selftests"), tests.join("include")]
        .map(|folder| format!("-I{}", folder.display()));
    scratch.compile("oops", OOPS, &[&includes[0], &includes[1], "-D_GNU_SOURCE"]);
    let script = format!(
        "hypertrace crash arm --state saved; insmod {}; hypertrace crash refresh --state saved; taskset 2 ./oops",
        module.display()
    );
    assert!(crash(&scratch, "skylake", &script).contains("oops on CPU 1"));
    assert_eq!(last_functions(&scratch).last().unwrap(), "client_oops");
    let story = scratch.host("hypertrace explain crash.data");
    let fault = story.lines().nth(1).unwrap();
    assert!(
        fault.starts_with("Faulting instruction") && fault.contains("client_oops"),
        "{story}"
    );
    scratch.host("hypertrace crash convert console.log --state saved --whole -o crash.data");
    let functions = last_functions(&scratch);
    let after = functions
        .rsplit(|name| name == "client_oops")
        .next()
        .unwrap();
    assert!(
        after.len() < functions.len() && after[0] == "asm_exc_page_fault",
        "{after:?}"
    );
}
