// SPDX-License-Identifier: MIT OR Apache-2.0

//! The kernel crash recorder: arming it, and turning its log back into a trace.
//!
//! The log holds no code, so arming also saves the running kernel's, in a file that is named after
//! the address of `_printk`. The log has that address too.

mod log;
mod text;
mod trim;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hypertrace_device::{
    LbrCause, LbrConditions, LbrFilter, PtConfig, PtMode, PtOptions, Session, SessionState,
};
use hypertrace_perfdata::extra::Extra;
use hypertrace_perfdata::read::{Reader, Record};
use hypertrace_perfdata::write::{Clock, Header, PtHeader, Records, Stamp};
use hypertrace_trace::Symbolizer;

use crate::lbr::Occasion;
use crate::lbr::snapshot::{Raw, entry};
use crate::output::{self, Keep, Output};
use crate::pt::buffers::NO_TASK;
use crate::system::kallsyms::Kallsyms;
use crate::system::{cpus, read_file};
use log::{Crash, Fields};
use trim::Ending;

/// How many boots' code the folder keeps.
const KEPT_KERNELS: usize = 4;
/// IA32_RTIT_CTL as [`arm`] sets it, for a log that has lost its first lines.
const ARMED_CONTROL: u64 = 1 << 2 | 1 << 8 | 1 << 10 | 1 << 13;

fn kernel_file(folder: &Path, anchor: u64) -> PathBuf {
    folder.join(format!("kernel-{anchor:016x}.data"))
}

/// The saved kernels, newest first.
fn kernel_files(folder: &Path) -> Vec<PathBuf> {
    let is_ours =
        |name: &str| name.len() == 28 && name.starts_with("kernel-ffff") && name.ends_with(".data");
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut files: Vec<_> = entries
        .filter(|entry| entry.file_name().to_str().is_some_and(is_ours))
        .map(|entry| entry.path())
        .collect();
    files.sort_by_key(|path| {
        std::cmp::Reverse(path.metadata().and_then(|data| data.modified()).ok())
    });
    files
}

/// The sessions that are crash recorders.
pub fn recorders() -> Result<Vec<u32>> {
    let sessions = Session::open()?.sessions()?.into_iter();
    let state = SessionState::CRASH_RECORDER | SessionState::PERSISTENT;
    Ok(sessions
        .filter(|session| session.state.contains(state))
        .map(|session| session.id)
        .collect())
}

/// Sets the closest filter to a call stack that the processor has: the way from a fault to the
/// oops takes more branches than there are records, but few calls that stay open.
fn keep_calls(session: &Session) -> hypertrace_device::Result<()> {
    let calls_and_jumps =
        LbrFilter::HIDE_USER | LbrFilter::HIDE_CONDITIONAL | LbrFilter::HIDE_RETURN;
    let set = |filter| session.lbr_filter(filter).map(drop);
    set(LbrFilter::HIDE_USER | LbrFilter::CALL_STACK)
        .or_else(|_| set(calls_and_jumps | LbrFilter::HIDE_DIRECT_JUMP))
        // Nehalem cannot hide jumps without calls, and its predecessors hide nothing.
        .or_else(|_| set(calls_and_jumps))
        .or_else(|_| set(LbrFilter::empty()))
}

/// Starts a persistent session that traces the kernel with PT, LBR or both, whichever `cpus` can,
/// and logs `tail` bytes per CPU at a crash. Saves the kernel's code in `folder`.
pub fn arm(
    cpus: Option<&[u32]>,
    tail: u32,
    folder: &Path,
    note: &dyn Fn(String),
) -> Result<Session> {
    let session = Session::open()?;
    if let Some(cpus) = cpus {
        session.set_cpus(cpus)?;
    }
    let config = PtConfig::new(
        PtMode::Ring,
        u64::from(tail).next_power_of_two().max(64 << 10),
        PtOptions::KERNEL | PtOptions::TSC | PtOptions::RETURN_COMPRESSION,
    );
    let pt = session.pt_filter(&config).and_then(|_| session.pt_enable());
    if let Err(error) = pt
        && !error.is_absent()
    {
        return Err(error.into());
    }
    let filtered = keep_calls(&session);
    match (pt, filtered.and_then(|()| session.lbr_enable())) {
        (Err(_), Err(error)) => return Err(error.into()),
        (Err(error), _) => note(format!("recording LBR only: {error}")),
        (_, Err(error)) => note(format!("recording PT only: {error}")),
        _ => {}
    }
    session.record_crash(tail)?;
    // Only now, because arming patches the kernel.
    save_kernel(&session, folder, note)?;
    session.persist()?;
    Ok(session)
}

/// Saves the kernel's code as it is now, which is due again after a module has been loaded.
pub fn save_kernel(session: &Session, folder: &Path, note: &dyn Fn(String)) -> Result<PathBuf> {
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let symbols = Kallsyms::read()?;
    let path = kernel_file(
        folder,
        symbols
            .address("_printk")
            .context("/proc/kallsyms lacks _printk")?,
    );
    let mut output = Output::create(
        &path,
        output::header(session, None)?,
        Clock::default(),
        Keep::All,
        note,
    )?;
    output.include_kernel(&symbols)?;
    output.finish()?;
    let _ = fs::remove_file(path.with_extension("data.old"));
    // The crash that it is for leaves no time to write it back.
    for synced in [&path, folder] {
        fs::File::open(synced)?.sync_all()?;
    }
    kernel_files(folder)
        .into_iter()
        .skip(KEPT_KERNELS)
        .try_for_each(fs::remove_file)?;
    Ok(path)
}

/// What a log told of a crash.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Converted {
    /// `oops` or `panic`, or `crash` if the log has lost that line.
    pub cause: String,
    /// The CPU that crashed.
    pub cpu: Option<u32>,
    /// Bytes of PT, over all CPUs.
    pub trace_bytes: u64,
    /// The number of CPUs with LBR records.
    pub lbr_snapshots: usize,
}

/// Copies the code of a saved kernel, and gives its symbols.
fn copy_kernel(path: &Path, header: &mut Header, records: &mut Records) -> Result<Symbolizer> {
    let mut kallsyms = Vec::new();
    let bytes = read_file(path)?;
    for entry in Reader::new(&bytes)? {
        match entry?.1 {
            Record::BuildId { path, id } if path.starts_with(b"[kernel") => {
                header.build_ids = vec![(String::from_utf8_lossy(path).into(), id.into())];
            }
            Record::Mapping(code) => {
                let range = code.start..code.start.saturating_add(code.size);
                records.kernel_mapping(range, code.offset, &String::from_utf8_lossy(code.path));
            }
            Record::Other { kind, body, .. } => {
                let Some(extra) = Extra::parse(kind, body) else {
                    continue;
                };
                if let Extra::Symbols { text, .. } = extra {
                    kallsyms.extend(text);
                }
                records.extra(extra);
            }
            _ => {}
        }
    }
    let mut symbols = Symbolizer::new();
    symbols.kernel(&String::from_utf8_lossy(&kallsyms));
    Ok(symbols)
}

fn header(crash: &Crash, clock: Clock) -> Header {
    let has_pt = crash.cpus.values().any(|cpu| !cpu.pieces().is_empty());
    let pt = crash
        .cpus
        .values()
        .find_map(|cpu| cpu.pt)
        .unwrap_or_default();
    let number = |key| pt.number(key).unwrap_or(0);
    let mut header = Header::default();
    header.vendor = cpus::vendor();
    header.signature = pt.number("signature").unwrap_or(cpus::cpuid(1)[0]);
    header.cpu_count = crash.cpus.keys().last().map_or(1, |last| last + 1);
    header.lbr = crash.cpus.values().any(|cpu| !cpu.branches.is_empty());
    if has_pt {
        header.vendor = "GenuineIntel".into();
        let setup = header.pt.insert(PtHeader::default());
        setup.control = pt.number("control").unwrap_or(ARMED_CONTROL);
        setup.clock = clock;
        setup.tsc_per_crystal = (number("tsc_numerator"), number("tsc_denominator"));
        setup.nominal_ratio = number("nominal_ratio");
        setup.ring = true;
    }
    header
}

/// Writes the last crash in the files `logs` to `path`, with the kernel's code from `folder`.
/// Unless it is to be `whole`, each trace ends before the kernel began to handle the crash.
pub fn convert(
    logs: &[PathBuf],
    folder: &Path,
    path: &Path,
    whole: bool,
    note: &dyn Fn(String),
) -> Result<Converted> {
    let text = logs
        .iter()
        .map(|log| text::read(log))
        .collect::<Result<Vec<_>>>()?
        .join("\n");
    let crashes = log::crashes(&text);
    let Some(crash) = crashes.last() else {
        bail!(
            "the log has no lines of the crash recorder, which begin with \"hypertrace_rs: crash\"; was it armed?"
        );
    };
    if crashes.len() > 1 {
        note(format!(
            "the log has {} crashes; this is the last",
            crashes.len()
        ));
    }
    let begin = crash.begin.unwrap_or_default();
    let version = begin.number("version").unwrap_or(1u64);
    ensure!(
        version == 1,
        "the log is of version {version}, which takes a newer hypertrace"
    );
    let clock = Clock::from_frequency(begin.number("tsc_khz").unwrap_or(3_000_000), 0, 0);
    let mut header = header(crash, clock);
    ensure!(
        header.pt.is_some() || header.lbr,
        "the crash recorder's lines hold neither trace nor branches"
    );
    let kernel = match begin.number("anchor") {
        Some(anchor) => Some(kernel_file(folder, anchor)),
        None => kernel_files(folder).into_iter().next(),
    };
    let mut records = Records::default();
    let copied = kernel
        .context("none was saved")
        .and_then(|kernel| copy_kernel(&kernel, &mut header, &mut records));
    if let Err(error) = &copied {
        note(format!(
            "the code of the kernel that crashed is missing from {}, so only packets will decode: {error:#}",
            folder.display()
        ));
    }
    let mut output = Output::create(path, header, clock, Keep::Nothing, note)?;
    output.records = records;
    crash
        .losses()
        .into_iter()
        .for_each(|loss| output.warn(loss));
    let converted = write(crash, clock, copied.ok().filter(|_| !whole), &mut output)?;
    output.finish()?;
    Ok(converted)
}

fn write(
    crash: &Crash,
    clock: Clock,
    trim_by: Option<Symbolizer>,
    output: &mut Output,
) -> Result<Converted> {
    let begin = crash.begin.unwrap_or_default();
    let cause = begin.text("cause").unwrap_or("crash");
    let mut converted = Converted {
        cause: cause.into(),
        cpu: begin.number("cpu"),
        trace_bytes: 0,
        lbr_snapshots: 0,
    };
    let tsc = begin.number("tsc").unwrap_or(0);
    let stamp = |cpu, fields: Option<Fields>| {
        let id = |key| fields.and_then(|fields| fields.number(key)).unwrap_or(0);
        Stamp {
            pid: id("pid"),
            tid: id("tid"),
            cpu,
            time: clock.time(tsc),
        }
    };
    let culprit = converted
        .cpu
        .and_then(|cpu| Some(stamp(cpu, crash.cpus.get(&cpu)?.pt)));
    let Stamp {
        pid,
        tid,
        cpu,
        time,
    } = culprit.unwrap_or(stamp(NO_TASK, None));
    output.records.extra(Extra::Snapshot {
        number: 1,
        time,
        cpu,
        pid,
        tid,
        duration: 0,
        reason: cause.as_bytes(),
    });

    for (&number, cpu) in &crash.cpus {
        let mut pieces = cpu.pieces();
        let size: u64 = pieces.iter().map(|(_, bytes)| bytes.len() as u64).sum();
        converted.trace_bytes += size;
        if !pieces.is_empty() {
            let stamp = Stamp {
                time: 0,
                ..stamp(number, cpu.pt)
            };
            output
                .records
                .thread(stamp, format!("cpu{number}").as_bytes());
            output.records.running(stamp);
        }
        // Without its end, a trace would be cut at some earlier fault.
        if let (Some(kernel), Some(culprit), Some((_, last)), false) =
            (&trim_by, converted.cpu, pieces.last_mut(), cpu.lacks_end())
        {
            let ending = match cause {
                _ if number != culprit => Ending::Bystander,
                "oops" => Ending::Fault,
                _ => Ending::Panic,
            };
            ending.trim(last, kernel)?;
        }
        for (offset, bytes) in pieces {
            output.trace(number, offset, tsc, [&bytes, &[]])?;
        }
        if !cpu.branches.is_empty() {
            let flags = |key| cpu.lbr.and_then(|lbr| lbr.number(key)).unwrap_or(0);
            let occasion = Occasion {
                stamp: stamp(number, cpu.lbr),
                cause: Some(LbrCause::Crash),
                filter: LbrFilter::from_bits_retain(flags("filter")),
                conditions: LbrConditions::from_bits_retain(flags("conditions")),
                ..Occasion::default()
            };
            Raw {
                occasion,
                branches: cpu.branches.values().map(entry).collect(),
            }
            .write(&mut output.records);
            converted.lbr_snapshots += 1;
        }
    }
    Ok(converted)
}
