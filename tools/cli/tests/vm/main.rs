// SPDX-License-Identifier: MIT OR Apache-2.0

//! `hypertrace vm` as a shell sees it. Most guests here need neither module nor model.

mod own_module;
mod series;
mod terminal;

use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::{MetadataExt, chown};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use hypertrace_testing::Scratch;

const PLAIN: &[&str] = &["--no-module", "--no-model"];

fn plain(scratch: &Scratch, script: &str) -> Command {
    let mut command = scratch.vm(PLAIN);
    command.args(["--", "sh", "-c", script]);
    command
}

fn with<'a>(options: &[&'a str]) -> Vec<&'a str> {
    [PLAIN, options].concat()
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Starts `script` and waits for its first line.
fn started(scratch: &Scratch, script: &str) -> (Child, impl BufRead + use<>) {
    let mut command = plain(scratch, script);
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut output = BufReader::new(child.stdout.take().unwrap());
    assert_ne!(output.read_line(&mut String::new()).unwrap(), 0);
    (child, output)
}

#[test]
fn streams_status_and_files_reach_the_host() {
    let (scratch, elsewhere) = (Scratch::new(), Scratch::new());
    let mut random = fastrand::Rng::with_seed(1);
    let input: Vec<u8> = (0..3 << 20).map(|_| random.u8(..)).collect();
    scratch.write("input", &input);
    elsewhere.write("file", "before");
    let script = r#"
        cat
        echo "$(id -u) $WORD $(ls /sys/class/net)" >&2
        modprobe msr && test -c /dev/cpu/1/msr || exit 1
        perf --version >/dev/null && hypertrace --version >/dev/null || exit 2
        cp "$OTHER" copy && echo after >"$OTHER" || exit 3
        busybox httpd -p 8080 && busybox wget -Y off -qO served http://127.0.0.1:8080/copy || exit 4
        sleep 1000 &
        exit 42"#;
    let output = plain(&scratch, script)
        .stdin(fs::File::open(scratch.path("input")).unwrap())
        .env("WORD", "a 'b'=c")
        .env("OTHER", elsewhere.path("file"))
        .output()
        .unwrap();
    assert_eq!(text(&output.stderr), "0 a 'b'=c lo\n");
    assert_eq!(output.status.code(), Some(42));
    assert!(output.stdout == input);
    assert_eq!(scratch.read("copy"), "before");
    assert_eq!(scratch.read("served"), "before");
    assert_eq!(elsewhere.read("file"), "before");
}

#[test]
fn a_program_that_only_the_guest_had_decodes_on_the_host() {
    let scratch = Scratch::new();
    scratch.compile("once", "void leaf(void) {} int main() { leaf(); }", &[]);
    let calls = scratch.host(
        "mkdir work; mv once work; cd work
        hypertrace vm -- sh -c 'mv once /tmp; hypertrace record -- /tmp/once'
        hypertrace decode --function leaf",
    );
    assert!(calls.contains("leaf (once)"), "{calls}");
}

#[test]
fn an_interrupt_and_a_closed_pipe_reach_the_command() {
    let scratch = Scratch::new();
    let script = "trap 'echo caught; exec yes' INT; echo ready; while :; do sleep 1; done";
    let (mut child, mut output) = started(&scratch, script);
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(child.id() as i32, libc::SIGINT) };
    let mut seen = [0; 9];
    output.read_exact(&mut seen).unwrap();
    assert_eq!(text(&seen), "caught\ny\n");
    drop(output);
    assert_eq!(child.wait().unwrap().code(), Some(128 + libc::SIGPIPE));
}

#[test]
fn nothing_outlives_a_killed_command() {
    let scratch = Scratch::new();
    let (mut child, _output) = started(&scratch, "echo ready; sleep 1000");
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", child.id())).unwrap();
    assert_eq!(children.split_whitespace().count(), 3);
    child.kill().unwrap();
    child.wait().unwrap();
    let is_alive = |pid| fs::read_link(format!("/proc/{pid}/exe")).is_ok();
    let start = Instant::now();
    while children.split_whitespace().any(is_alive) {
        assert!(start.elapsed() < Duration::from_secs(120));
        thread::sleep(Duration::from_millis(50));
    }
}

#[test]
fn a_kernel_complaint_fails_the_run_unless_expected() {
    let scratch = Scratch::new();
    let warned = scratch.try_guest(PLAIN, "echo '<4>WARNING: on purpose' >/dev/kmsg");
    assert_eq!(warned.status.code(), Some(125));
    assert!(text(&warned.stderr).contains("WARNING: on purpose"));

    let options = with(&["--expect-crash", "--console", "log"]);
    scratch.guest(&options, "echo c >/proc/sysrq-trigger");
    let log = scratch.read("log");
    assert!(log.contains("Kernel panic - not syncing: sysrq triggered crash\r\n"));
}

#[test]
fn the_guest_can_unplug_a_cpu_and_suspend() {
    let script = "
        cd /sys/devices/system/cpu
        echo 0 >cpu2/online; cat online; echo 1 >cpu2/online
        echo +15 >/sys/class/rtc/rtc0/wakealarm
        echo mem >/sys/power/state
        cat /sys/power/suspend_stats/success online";
    let output = Scratch::new().guest(&with(&["--suspend", "--cpus", "3"]), script);
    assert_eq!(output, "0-1\n1\n0-2\n");
}

#[test]
fn it_needs_no_root() {
    let scratch = Scratch::new();
    let mut command = plain(&scratch, "id -u >made");
    let mut user = fs::metadata(scratch.path("")).unwrap().uid();
    if user == 0 {
        // Root's cache and build may lie where nobody else can look, so mount them in the open.
        user = 65534;
        chown(scratch.path(""), Some(user), Some(user)).unwrap();
        let script = r#"
            mkdir cache
            cp "$(command -v hypertrace)" .
            mount --bind "$HYPERTRACE_CACHE" cache
            mkdir bin
            for program in cache/bin/*; do
                case $program in
                */busybox) cp "$program" bin ;;
                *) sed "s|^root=.*|root=$PWD/cache/root|" "$program" >"${program#cache/}" ;;
                esac
            done
            chmod +x bin/*
            ln -s cache/kernels .
            export HYPERTRACE_CACHE="$PWD"
            exec setpriv --reuid 65534 --regid 65534 --clear-groups ./hypertrace "$@""#;
        let mut wrapper = scratch.command("unshare");
        wrapper.args(["--mount", "sh", "-ec", script, "sh"]);
        wrapper.args(command.get_args());
        command = wrapper;
    }
    hypertrace_testing::stdout_of(&mut command);
    assert_eq!(scratch.read("made"), "0\n");
    assert_eq!(fs::metadata(scratch.path("made")).unwrap().uid(), user);
}

#[test]
fn bad_requests_are_refused_with_their_cause() {
    let scratch = Scratch::new();
    let long = "x".repeat(3000);
    for (options, status, cause) in [
        (["--cpu", "pentium"], 2, "the profiles are nehalem"),
        (["--cpus", "0"], 125, "1 to 255 CPUs"),
        (["--cpus", "256"], 125, "1 to 255 CPUs"),
        (["--memory", "1M"], 125, "at least 256 MiB"),
        (["--share", "missing"], 125, "cannot share \"missing\""),
        (["--share", "/"], 125, "needs its own"),
        (["--console", "missing/log"], 125, "cannot create"),
        (["--build-module", "missing"], 125, "no Kbuild or Makefile"),
        (["--append", &long], 125, "its limit is 2047"),
        (["--timeout", "1ms"], 124, "ran out of time"),
        (["--guest-init", "--kaslr"], 1, "only a guest's kernel"),
    ] {
        let mut command = scratch.hypertrace(&["vm"]);
        let output = command.args(with(&options)).arg("true").output().unwrap();
        let message = text(&output.stderr);
        assert!(message.contains(cause), "{options:?}: {message}");
        assert_eq!(output.status.code(), Some(status), "{options:?}");
    }
}

mod slow {
    #[test]
    fn upstreams_kernels_lack_debians_export() {
        crate::series::upstreams_kernels_lack_debians_export();
    }
}
