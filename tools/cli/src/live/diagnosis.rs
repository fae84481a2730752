// SPDX-License-Identifier: MIT OR Apache-2.0

//! Why a machine cannot trace, and what to do about it.

use std::path::Path;
use std::{env, fs};

use hypertrace_device::Features;
use hypertrace_record::{cpuid, vendor};

use super::perf_line::{PerfLine, perf_has_lbr};

/// Something that stands in the way.
pub struct Problem {
    /// For programs.
    pub code: &'static str,
    pub cause: String,
    pub remedy: String,
}

impl Problem {
    pub fn new(code: &'static str, cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            code,
            cause: cause.into(),
            remedy: remedy.into(),
        }
    }
}

pub fn is_virtual() -> bool {
    cpuid(1)[2] >> 31 != 0
}

fn has_pt() -> bool {
    cpuid(7)[1] >> 25 & 1 != 0
}

fn has_amd_lbr() -> bool {
    cpuid(0x8000_0022)[0] & 2 != 0
}

/// Intel's older LBR has no CPUID bit. Every real processor has it, and few virtual ones.
fn has_lbr() -> bool {
    has_amd_lbr() || perf_has_lbr() || vendor() == "GenuineIntel" && !is_virtual()
}

/// Why a kernel cannot load the module, as far as its release and its configuration tell.
fn unfit_kernel(release: &str, config: Option<&str>) -> Option<String> {
    let mut numbers = release.split(['.', '-', '+']).map(str::parse::<u32>);
    let series = (numbers.next()?.ok()?, numbers.next()?.ok()?);
    if series < (6, 18) {
        return Some(format!("Linux {release} is older than 6.18"));
    }
    (!config?.lines().any(|line| line == "CONFIG_RUST=y"))
        .then(|| format!("Linux {release} was built without Rust"))
}

fn running_kernel_is_unfit() -> Option<String> {
    let release = hypertrace_proc::sysctl("kernel/osrelease")?;
    let config = fs::read_to_string(format!("/boot/config-{release}")).ok();
    unfit_kernel(&release, config.as_deref())
}

pub fn lacks_module(error: &hypertrace_device::Error) -> bool {
    error.is_absent() && error.reason() == 0
}

fn without_module(cause: &str, remedy: &str) -> Problem {
    if !has_pt() && !has_lbr() {
        let remedy = "it would find neither PT nor LBR here, so use `hypertrace vm`";
        return Problem::new("no_module", cause, remedy);
    }
    match running_kernel_is_unfit() {
        Some(reason) => Problem::new(
            "no_module",
            format!("the hypertrace_rs module cannot load, as {reason}"),
            "boot Linux 6.18 or later with CONFIG_RUST, or record with perf",
        ),
        None => Problem::new("no_module", cause, remedy),
    }
}

/// Why the processor shows no PT, which needs no module to tell.
pub fn without_pt() -> Option<Problem> {
    Some(match &*vendor() {
        _ if has_pt() => return None,
        "AuthenticAMD" | "HygonGenuine" if has_amd_lbr() => Problem::new(
            "amd",
            "AMD processors have no Intel PT",
            "use `hypertrace lbr`, which works on this one, or `hypertrace vm`",
        ),
        "AuthenticAMD" | "HygonGenuine" => Problem::new(
            "amd",
            format!(
                "AMD processors have no Intel PT, and {}",
                if is_virtual() {
                    "this virtual machine shows no LBR"
                } else {
                    "LBR only from Zen 4 on"
                }
            ),
            "use `hypertrace vm`",
        ),
        _ if is_virtual() => Problem::new(
            "virtual_machine",
            "this is a virtual machine, and its hypervisor hides Intel PT",
            "trace on the host or on a bare-metal instance, or use `hypertrace vm`",
        ),
        _ => Problem::new(
            "no_pt",
            "this processor has no Intel PT, which came with Broadwell",
            "see whether the firmware has a setting for Processor Trace, or use `hypertrace lbr` or `hypertrace vm`",
        ),
    })
}

/// The problem behind a failure to open the device.
pub fn without_device(error: &hypertrace_device::Error) -> Problem {
    if error.is_absent() && Path::new("/sys/module/hypertrace_rs").exists() {
        return Problem::new(
            "no_device",
            "the module is loaded, but /dev/hypertrace is missing",
            "in a container, pass the device in",
        );
    }
    let text = error.to_string();
    let (cause, remedy) = text
        .split_once("; ")
        .unwrap_or((&text, "see the kernel log"));
    match error.errno() {
        _ if error.is_absent() => without_module(cause, remedy),
        libc::EACCES | libc::EPERM => Problem::new("no_permission", cause, remedy),
        _ => Problem::new("no_device", cause, remedy),
    }
}

/// What the module does without, for the way its kernel was built.
pub fn missing_features(features: Features) -> Vec<Problem> {
    let mut problems = Vec::new();
    if !features.contains(Features::FOLLOW) {
        problems.push(Problem::new(
            "no_follow",
            "this kernel lacks the scheduler's tracepoints, so a task cannot be followed",
            "use --cr3 or --all, or a kernel with CONFIG_TRACEPOINTS",
        ));
    }
    if !features.contains(Features::HOLD) {
        problems.push(Problem::new(
            "no_hold",
            "this kernel cannot hold a target, so a slow recorder may lose data",
            match features.contains(Features::FOLLOW) {
                true => "use a larger --buffer, or build the module outside the kernel tree, where it needs no export of task_work_add()",
                false => "use a larger --buffer",
            },
        ));
    }
    if !features.contains(Features::KERNEL_TRIGGER) {
        problems.push(Problem::new(
            "no_kprobes",
            "this kernel lacks kprobes, which kernel triggers and the crash recorder need",
            "use a kernel with CONFIG_KPROBES",
        ));
    }
    problems
}

/// Debian's level 3 refuses perf events to all but CAP_SYS_ADMIN, and recording needs them.
pub fn paranoid() -> Option<Problem> {
    const CAP_SYS_ADMIN: u32 = 21;
    let level: i32 = hypertrace_proc::sysctl("kernel/perf_event_paranoid")?
        .parse()
        .ok()?;
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let capabilities = status
        .lines()
        .find_map(|line| line.strip_prefix("CapEff:"))?;
    let is_admin = u64::from_str_radix(capabilities.trim(), 16).ok()? >> CAP_SYS_ADMIN & 1 != 0;
    (level > 2 && !is_admin).then(|| {
        Problem::new(
            "perf_event_paranoid",
            format!("kernel.perf_event_paranoid is {level}, so even with CAP_PERFMON `record` and `lbr run` cannot learn of mappings"),
            "run as root, or run `sudo sysctl kernel.perf_event_paranoid=2`",
        )
    })
}

pub fn quoted(word: &str) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "+,-./:=@_".contains(c);
    match !word.is_empty() && word.chars().all(is_plain) {
        true => word.into(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

/// The message for a command that failed for lack of the module or of the hardware.
pub fn cannot_trace(error: &hypertrace_device::Error, perf: Option<&PerfLine>) -> String {
    let words: Vec<_> = env::args_os()
        .skip(1)
        .map(|word| quoted(&word.to_string_lossy()))
        .collect();
    let wants_pt = words.first().is_some_and(|command| command != "lbr");
    let lacks_module = lacks_module(error);
    let cause = match without_pt() {
        Some(problem) if wants_pt || lacks_module && !has_lbr() => problem.cause,
        _ if lacks_module => {
            let problem = without_device(error);
            format!("{}; {}", problem.cause, problem.remedy)
        }
        _ => error.to_string(),
    };
    let also = if lacks_module && !cause.contains("module") {
        ", and the hypertrace_rs module is not loaded"
    } else {
        ""
    };
    let perf = perf.map_or(String::new(), |line| format!("\n{line}"));
    format!(
        "{cause}{also}{perf}\nTo try it on an emulated processor, run:\n  hypertrace vm -- hypertrace {}",
        words.join(" ")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_that_cannot_load_the_module_is_named() {
        let with_rust = Some("CONFIG_SMP=y\nCONFIG_RUST=y\n");
        let cause = |release, config| unfit_kernel(release, config).unwrap_or_default();
        assert!(cause("6.12.48+deb13-amd64", with_rust).ends_with("older than 6.18"));
        assert!(cause("6.9-rc1", None).ends_with("older than 6.18"));
        assert!(cause("7.0.0-14-generic", Some("CONFIG_RUST_X=y")).ends_with("without Rust"));
        assert_eq!(cause("6.18.15-1-lts", with_rust), "");
        assert_eq!(cause("7.3.8", None), "");
    }

    #[test]
    fn each_missing_feature_is_explained() {
        let codes = |missing| {
            let problems = missing_features(Features::all() - missing);
            Vec::from_iter(problems.into_iter().map(|problem| problem.code))
        };
        assert_eq!(codes(Features::empty()), [""; 0]);
        assert_eq!(codes(Features::HOLD), ["no_hold"]);
        assert_eq!(
            codes(Features::FOLLOW | Features::HOLD),
            ["no_follow", "no_hold"]
        );
        assert_eq!(codes(Features::KERNEL_TRIGGER), ["no_kprobes"]);
    }

    #[test]
    fn words_survive_a_shell() {
        assert_eq!(
            ["./a.out", "", "it's a*"].map(quoted),
            ["./a.out", "''", r"'it'\''s a*'"]
        );
    }
}
