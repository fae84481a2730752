// SPDX-License-Identifier: MIT OR Apache-2.0

//! `hypertrace info`: what this machine can trace, and if nothing, why and what to do.

use std::fs;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use hypertrace_device::{
    Cpu, CpuInfo, Features, Info, LbrSupport, PtCapabilities, PtConfig, PtMode, PtOptions, Session,
    SessionInfo, System,
};
use hypertrace_record::{Options, Scope, Target, online_cpus, vendor};
use serde_json::{Value, json};

use super::diagnosis::{self, Problem};
use super::perf_line::PerfLine;
use super::{DEFAULT_OUTPUT, cpu_list, session};
use crate::terminal::{self, escape};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// CPUs that are alike.
struct Group {
    cpus: Vec<u32>,
    info: CpuInfo,
    lbr: Option<LbrSupport>,
}

#[derive(Default)]
pub struct Survey {
    module: Option<Info>,
    groups: Vec<Group>,
    sessions: Vec<SessionInfo>,
    problems: Vec<Problem>,
    /// For PT and for LBR, if the module is missing.
    perf: [Option<PerfLine>; 2],
}

/// The numbers of the bits that are set.
fn bits(mask: u32) -> Vec<u32> {
    (0..32).filter(|bit| mask >> bit & 1 != 0).collect()
}

fn pt_json(info: &CpuInfo) -> Value {
    let has_pt = info.pt.contains(PtCapabilities::PRESENT);
    json!(has_pt.then(|| json!({
        "capabilities": (info.pt - PtCapabilities::PRESENT).names(),
        "ranges": info.pt_ranges,
        "mtc_periods": bits(info.mtc_periods),
        "cyc_thresholds": bits(info.cyc_thresholds),
        "psb_periods": bits(info.psb_periods),
    })))
}

fn lbr_fields(lbr: &LbrSupport) -> Vec<&'static str> {
    let fields = [
        ("prediction", lbr.has_prediction),
        ("cycles", lbr.has_cycles),
        ("type", lbr.has_type),
    ];
    fields
        .into_iter()
        .filter_map(|(name, has)| has.then_some(name))
        .collect()
}

fn first_line(path: &str, key: &str) -> String {
    let text = fs::read_to_string(path).unwrap_or_default();
    let value = text.lines().find_map(|line| line.strip_prefix(key));
    value
        .unwrap_or("unknown")
        .trim_start_matches(['\t', ' ', ':'])
        .to_owned()
}

fn processor() -> String {
    let field = |key| first_line("/proc/cpuinfo", key);
    format!(
        "{} ({} {}/{}/{})",
        field("model name"),
        vendor(),
        field("cpu family"),
        field("model\t"),
        field("stepping")
    )
}

fn kernel() -> String {
    hypertrace_proc::sysctl("kernel/osrelease").unwrap_or_default()
}

/// Whether perf or another driver has the PT of `cpu`. Only an attempt to claim it can tell.
fn is_taken(cpu: u32) -> hypertrace_device::Result<Option<hypertrace_device::Error>> {
    let probe = Session::open()?;
    probe.set_cpus(&[cpu])?;
    probe.pt_filter(&PtConfig::new(PtMode::Stop, 4096, PtOptions::USER))?;
    Ok(probe
        .pt_enable_paused()
        .err()
        .filter(|error| error.errno() == libc::EBUSY))
}

impl Survey {
    pub fn new() -> Result<Self> {
        let mut survey = Self::default();
        survey.problems.extend(diagnosis::without_pt());
        match Session::open() {
            Ok(session) => survey.ask(&session)?,
            Err(error) => {
                survey.problems.push(diagnosis::without_device(&error));
                if diagnosis::lacks_module(&error) {
                    let scope = Scope::new(Target::Command, vec!["COMMAND".into()]);
                    let options = Options::new(scope, DEFAULT_OUTPUT);
                    let lbr = PerfLine::for_lbr(&options.scope, false, None);
                    survey.perf = [PerfLine::for_pt(&options), lbr];
                }
            }
        }
        survey.problems.extend(diagnosis::paranoid());
        Ok(survey)
    }

    fn ask(&mut self, session: &Session) -> Result<()> {
        let (module, own) = (session.info()?, session.describe()?.id);
        self.module = Some(module);
        self.sessions = session
            .sessions()?
            .into_iter()
            .filter(|other| other.id != own)
            .collect();
        let (mut taken, mut refusal, mut without_lbr) = (Vec::new(), None, None);
        let mut keeps_lbr_off = false;
        for cpu in online_cpus()? {
            let info = session.cpu_info(cpu)?;
            let lbr = session
                .lbr_support(Cpu::Number(cpu))
                .map_err(|error| without_lbr = Some(error))
                .ok();
            let is_free = info.pt.contains(PtCapabilities::PRESENT)
                && info.pt_owner.is_none()
                && info.lbr_owner.is_none();
            if let Some(Ok(Some(error))) = is_free.then(|| is_taken(cpu)) {
                taken.push(cpu);
                refusal.get_or_insert(error);
            }
            keeps_lbr_off |= info.pt_owner.is_some() && !info.pt.contains(PtCapabilities::WITH_LBR);
            match self
                .groups
                .iter_mut()
                .find(|group| group.lbr == lbr && pt_json(&group.info) == pt_json(&info))
            {
                Some(group) => group.cpus.push(cpu),
                None => self.groups.push(Group {
                    cpus: vec![cpu],
                    info,
                    lbr,
                }),
            }
        }
        let mut add = |code, error: hypertrace_device::Error, prefix: String, otherwise| {
            let text = error.to_string();
            let (cause, remedy) = text.split_once("; ").unwrap_or((&text, otherwise));
            self.problems
                .push(Problem::new(code, prefix + cause, remedy));
        };
        if let Some(error) = refusal {
            add(
                "busy",
                error,
                format!("PT is busy on CPUs {}: ", cpu_list(&taken)),
                "wait",
            );
        }
        if let Some(error) = without_lbr {
            add("no_lbr", error, String::new(), "use `hypertrace vm`");
        }
        if keeps_lbr_off && self.groups.iter().any(|group| group.lbr.is_some()) {
            self.problems.push(Problem::new(
                "lbr_excluded",
                "a session has PT, and this processor cannot use LBR at the same time",
                "end that session before using LBR",
            ));
        }
        let could_stream = |group: &Group| group.info.pt.contains(PtCapabilities::MULTI_REGION);
        if !module.features.contains(Features::STREAM) && self.groups.iter().any(could_stream) {
            self.problems.push(Problem::new(
                "no_stream",
                "perf has no driver for PT or for the counters, so a buffer cannot interrupt and a trace ends when it is full",
                "use a larger --buffer or --mode ring; \"Performance Events\" in the kernel log tells why",
            ));
        }
        if module.system.contains(System::LOCKDOWN) {
            let cause = "kernel lockdown forbids tracing the kernel, kernel triggers and the crash recorder";
            self.problems.push(Problem::new(
                "lockdown",
                cause,
                "trace user mode only, or boot without lockdown=confidentiality",
            ));
        }
        self.problems
            .extend(diagnosis::missing_features(module.features));
        Ok(())
    }

    fn to_json(&self) -> Value {
        let group = |group: &Group| {
            let lbr = group.lbr.map(|lbr| {
                json!({"kind": lbr.kind.map(|kind| kind.name()), "depth": lbr.depth, "filters": lbr.filters.names(), "fields": lbr_fields(&lbr)})
            });
            json!({"cpus": group.cpus, "pt": pt_json(&group.info), "lbr": lbr})
        };
        let session = |other: &SessionInfo| {
            json!({
                "id": other.id, "state": other.state.names(), "uid": other.uid, "pid": other.pid, "name": other.name,
                "target": session::target(other.follow), "cpus": other.cpus,
            })
        };
        let problem = |problem: &Problem| json!({"code": problem.code, "cause": problem.cause, "remedy": problem.remedy});
        let [perf_pt, perf_lbr] = self.perf.each_ref().map(|line| {
            line.as_ref()
                .map(|line| json!({"record": line.record, "read": line.read, "loses": line.loses}))
        });
        json!({
            "pt": self.groups.iter().any(|group| group.info.pt.contains(PtCapabilities::PRESENT)),
            "lbr": self.groups.iter().any(|group| group.lbr.is_some()),
            "processor": processor(),
            "virtual_machine": diagnosis::is_virtual(),
            "kernel": kernel(),
            "module": self.module.map(|module| json!({
                "abi_version": module.abi_version,
                "features": module.features.names(),
                "system": module.system.names(),
                "memory_limit": module.memory_limit,
                "memory_used": module.memory_used,
            })),
            "cpus": self.groups.iter().map(group).collect::<Vec<_>>(),
            "sessions": self.sessions.iter().map(session).collect::<Vec<_>>(),
            "problems": self.problems.iter().map(problem).collect::<Vec<_>>(),
            "perf": {"pt": perf_pt, "lbr": perf_lbr},
        })
    }

    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let mut row = |label: &str, text: String| writeln!(out, "{label:<11}{}", escape(&text));
        row("Processor", processor())?;
        let facts = self
            .module
            .map(|module| module.system.names())
            .unwrap_or_default();
        row("Kernel", [vec![kernel()], facts].concat().join(", "))?;
        if let Some(module) = self.module {
            row(
                "Module",
                format!(
                    "ABI {}; {}",
                    module.abi_version,
                    module.features.names().join(", ")
                ),
            )?;
            row(
                "Buffers",
                format!(
                    "{} of {} in use",
                    terminal::size(module.memory_used),
                    terminal::size(module.memory_limit)
                ),
            )?;
        }
        for Group { cpus, info, lbr } in &self.groups {
            row("CPUs", cpu_list(cpus))?;
            if info.pt.contains(PtCapabilities::PRESENT) {
                let capabilities = (info.pt - PtCapabilities::PRESENT).names().join(", ");
                row(
                    "  Intel PT",
                    format!("{} address ranges; {capabilities}", info.pt_ranges),
                )?;
                let list = |mask| {
                    if mask == 0 {
                        "none".into()
                    } else {
                        cpu_list(&bits(mask))
                    }
                };
                let [mtc, cyc, psb] =
                    [info.mtc_periods, info.cyc_thresholds, info.psb_periods].map(list);
                row(
                    "",
                    format!("MTC periods {mtc}; CYC thresholds {cyc}; PSB periods {psb}"),
                )?;
            } else {
                row("  Intel PT", "none".into())?;
            }
            row(
                "  LBR",
                lbr.map_or("none".into(), |lbr| {
                    let call_stack = lbr
                        .filters
                        .contains(hypertrace_device::LbrFilter::CALL_STACK)
                        .then_some("call_stack");
                    let abilities: Vec<_> =
                        lbr_fields(&lbr).into_iter().chain(call_stack).collect();
                    format!(
                        "{}, {} records; {}",
                        lbr.kind.map_or("unknown", |kind| kind.name()),
                        lbr.depth,
                        abilities.join(", ")
                    )
                }),
            )?;
        }
        for other in &self.sessions {
            let state = if other.state.is_empty() {
                "idle".into()
            } else {
                other.state.names().join(", ")
            };
            let (target, cpus) = (session::target(other.follow), cpu_list(&other.cpus));
            row(
                "Session",
                format!(
                    "{}: {state}; {target} on CPUs {cpus}; by {} (pid {}, uid {})",
                    other.id, other.name, other.pid, other.uid
                ),
            )?;
        }
        for problem in &self.problems {
            row("Problem", problem.cause.clone())?;
            row("  Remedy", problem.remedy.clone())?;
        }
        for (label, line) in ["perf, PT", "perf, LBR"].into_iter().zip(&self.perf) {
            if let Some(line) = line {
                row(label, line.record.clone())?;
                row("  Then", line.read.clone())?;
                row("  But", line.loses.into())?;
            }
        }
        if self
            .groups
            .iter()
            .all(|group| group.info.pt.is_empty() && group.lbr.is_none())
        {
            row("Try", "hypertrace vm -- hypertrace record -- ls".into())?;
        }
        Ok(())
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let survey = Survey::new()?;
    if args.json {
        writeln!(io::stdout(), "{:#}", survey.to_json())?;
    } else {
        survey.write(&mut io::stdout())?;
    }
    Ok(ExitCode::SUCCESS)
}
