// SPDX-License-Identifier: MIT OR Apache-2.0

//! The `perf record` command that does most of a job without the module.

use std::fmt;
use std::path::Path;

use hypertrace_device::PtOptions;
use hypertrace_record::{Options, Scope, Target, Timing};

use super::cpu_list;
use super::diagnosis::quoted;

const PT_LOSES: &str = "perf cannot make the target wait, so a busy one leaves gaps in the trace; \
    and this line has no --filter, --trigger or --mode";
const LBR_LOSES: &str = "perf takes the records only with its samples, so they are not those \
    at a crash, an exit or a place";

/// Larger than perf's default, since nothing holds the target.
const PT_BUFFER: u64 = 16 << 20;

#[derive(Debug)]
pub struct PerfLine {
    pub record: String,
    /// Our command for the file.
    pub read: String,
    pub loses: &'static str,
}

/// What perf's drivers have found, which takes no module to tell.
pub fn perf_has_pt() -> bool {
    Path::new("/sys/bus/event_source/devices/intel_pt").exists()
}

pub fn perf_has_lbr() -> bool {
    ["cpu", "cpu_core"].into_iter().any(|pmu| {
        std::fs::read_to_string(format!("/sys/bus/event_source/devices/{pmu}/caps/branches"))
            .is_ok_and(|depth| depth.trim() != "0")
    })
}

fn sudo() -> &'static str {
    // SAFETY: The function requires nothing.
    match unsafe { libc::geteuid() } {
        0 => "",
        _ => "sudo ",
    }
}

fn record(event: &str, scope: &Scope, file: &str) -> String {
    let mut line = String::new();
    if let Some(duration) = scope.duration {
        line += &format!("timeout -s INT {} ", duration.as_secs_f64());
    }
    line += &format!("perf record {event} --no-buildid-mmap -o {file}");
    line += &match &scope.target {
        Target::Command => String::new(),
        Target::Process(pid) => format!(" -p {pid}"),
        Target::Thread(tid) => format!(" -t {tid}"),
        Target::Named(name) => format!(" -p \"$(pgrep -d, -x {})\"", quoted(name)),
        _ => " -a".into(),
    };
    if let Some(cpus) = &scope.cpus {
        line += &format!(" -C {}", cpu_list(cpus));
    }
    if !scope.command.is_empty() {
        line += " --";
    }
    for word in &scope.command {
        line += &format!(" {}", quoted(&word.to_string_lossy()));
    }
    line
}

fn pt_event(options: &Options) -> String {
    let has = |option| options.packets.contains(option);
    let terms = [
        (options.timing == Timing::Cycles, "cyc"),
        (has(PtOptions::PTWRITE), "ptw,fup_on_ptw"),
        (has(PtOptions::NO_BRANCHES), "branch=0"),
        (!has(PtOptions::RETURN_COMPRESSION), "noretcomp"),
    ];
    let terms = Vec::from_iter(
        terms
            .into_iter()
            .filter_map(|(on, term)| on.then_some(term)),
    );
    let rings = match (has(PtOptions::USER), has(PtOptions::KERNEL)) {
        (_, false) => "u",
        (false, true) => "k --kcore",
        (true, true) => " --kcore",
    };
    let kibibytes = Some(options.buffer_size).filter(|&size| size != 0);
    let kibibytes = kibibytes.unwrap_or(PT_BUFFER) >> 10;
    format!("-e intel_pt/{}/{rings} -m,{kibibytes}K", terms.join(","))
}

impl PerfLine {
    pub fn for_pt(options: &Options) -> Option<Self> {
        let file = quoted(&options.output.to_string_lossy());
        perf_has_pt().then(|| Self {
            record: sudo().to_owned() + &record(&pt_event(options), &options.scope, &file),
            read: format!("{}hypertrace report {file}", sudo()),
            loses: PT_LOSES,
        })
    }

    pub fn for_lbr(scope: &Scope, kernel: bool, output: Option<&Path>) -> Option<Self> {
        let file = output.map_or("lbr.data".into(), |path| quoted(&path.to_string_lossy()));
        let event = match kernel {
            true => "-e cycles -j any",
            false => "-e cycles:u -j any,u",
        };
        perf_has_lbr().then(|| Self {
            record: sudo().to_owned() + &record(event, scope, &file),
            read: format!("{}hypertrace lbr dump {file}", sudo()),
            loses: LBR_LOSES,
        })
    }
}

impl fmt::Display for PerfLine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "Without the module, perf can record a file that hypertrace reads:\n  {}\n  {}\nBut {}.",
            self.record, self.read, self.loses
        )
    }
}

/// Lets `explained` offer `line`, if the module turns out to be missing.
pub fn offering<T>(
    line: impl FnOnce() -> Option<PerfLine>,
    result: anyhow::Result<T>,
) -> anyhow::Result<T> {
    result.map_err(|error| {
        let lacks_module = error
            .downcast_ref()
            .is_some_and(super::diagnosis::lacks_module);
        match lacks_module.then(line).flatten() {
            Some(line) => error.context(line),
            None => error,
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_target_and_the_packets_carry_over() {
        let mut scope = Scope::new(Target::Named("my server".into()), vec![]);
        scope.cpus = Some(vec![0, 1, 2, 8]);
        scope.duration = Some(std::time::Duration::from_millis(1500));
        let mut options = Options::new(scope, "out.data");
        options.packets = PtOptions::KERNEL | PtOptions::RETURN_COMPRESSION;
        options.timing = Timing::Cycles;
        options.buffer_size = 64 << 10;
        assert_eq!(
            record(&pt_event(&options), &options.scope, "out.data"),
            "timeout -s INT 1.5 perf record -e intel_pt/cyc/k --kcore -m,64K --no-buildid-mmap \
             -o out.data -p \"$(pgrep -d, -x 'my server')\" -C 0-2,8"
        );
    }
}
