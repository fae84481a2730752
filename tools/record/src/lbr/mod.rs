// SPDX-License-Identifier: MIT OR Apache-2.0

//! Last branch records, with symbols and source lines.

mod names;
mod run;
pub(crate) mod snapshot;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use hypertrace_device::{Follow, LbrCause, LbrConditions, LbrFilter, LbrSnapshot, Session};
use hypertrace_perfdata::extra::Extra;
use hypertrace_perfdata::read::{Reader, Record};
use hypertrace_perfdata::write::{Clock, Stamp};
use rustix::time::{ClockId, clock_gettime};

use crate::keeper;
use crate::output::kernel::KERNEL_PID;
use crate::output::{self, Output};
use crate::sideband::{self, Entry};
use crate::system::kallsyms::{KERNEL, Kallsyms};
use crate::system::perf::Timebase;
use crate::target::Tasks;
use names::Names;
pub use run::{Options, run};
use snapshot::Raw;
pub use snapshot::{Branch, Occasion, Site, Snapshot};

/// Names the snapshots of this machine, and writes them to a file if there is one.
struct Live<'n> {
    names: Names,
    output: Option<Output<'n>>,
    knows_kernel: bool,
    note: &'n dyn Fn(String),
}

impl<'n> Live<'n> {
    fn new(session: &Session, path: Option<&Path>, note: &'n dyn Fn(String)) -> Result<Self> {
        let create = |path| Output::create(path, output::header(session, None)?, true, note);
        let mut names = Names::default();
        names.vdso = output::vdso();
        Ok(Self {
            names,
            output: path.map(create).transpose()?,
            knows_kernel: false,
            note,
        })
    }

    fn side_band(&mut self, entry: Entry) {
        if let Some(record) = entry.record() {
            self.names.observe(&record);
        }
        if let Some(output) = &mut self.output {
            output.side_band(entry);
        }
    }

    fn learn_kernel(&mut self) -> Result<()> {
        let symbols = Kallsyms::read()?;
        let (text, _) = symbols.select(|_| true);
        self.names.kernel.kernel(&text);
        if let (Some(output), Some(code)) = (&mut self.output, symbols.module(KERNEL)) {
            output
                .records
                .kernel_mapping(code.clone(), code.start, "[kernel.kallsyms]_stext");
            output.records.extra(Extra::Symbols {
                pid: KERNEL_PID,
                text: text.as_bytes(),
            });
        }
        Ok(())
    }

    fn add(&mut self, raw: Raw) -> Snapshot {
        if raw.has_kernel_address() && !std::mem::replace(&mut self.knows_kernel, true) {
            self.learn_kernel()
                .unwrap_or_else(|error| (self.note)(format!("{error:#}")));
        }
        if let Some(output) = &mut self.output {
            raw.write(&mut output.records);
        }
        self.names.name(raw)
    }

    fn finish(self) -> Result<()> {
        self.output.map(Output::finish).transpose().map(drop)
    }
}

/// Names `snapshots` of a persistent session, and writes them to `output`.
pub fn name(
    session: &Session,
    snapshots: &[LbrSnapshot],
    output: Option<&Path>,
    note: &dyn Fn(String),
) -> Result<Vec<Snapshot>> {
    let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
    let mut live = Live::new(session, output, note)?;
    // Without perf events there is no side band either, whose times would have to agree.
    let tsc_khz = session.info()?.tsc_khz;
    let clock = Timebase::new(tsc_khz).map_or(Clock::from_frequency(tsc_khz, 0, 0), |timebase| {
        timebase.clock
    });
    let side_band = match session.describe()?.follow {
        Follow::Process(_) | Follow::Thread(_) => keeper::side_band(session)?,
        _ => {
            let state =
                |pid| sideband::present_state(Tasks::running(Follow::Process(pid), false), &[]);
            snapshots
                .iter()
                .flat_map(|snapshot| state(snapshot.origin.pid).as_bytes().to_vec())
                .collect()
        }
    };
    let mut entries = Entry::all(&side_band).peekable();
    let mut by_time: Vec<_> = snapshots.iter().enumerate().collect();
    by_time.sort_by_key(|(_, snapshot)| snapshot.origin.time);
    let mut named = Vec::new();
    for (index, snapshot) in by_time {
        let mut raw = Raw::new(snapshot, clock);
        raw.occasion.age = Some(now.saturating_sub(Duration::from_nanos(snapshot.origin.time)));
        while let Some(entry) =
            entries.next_if(|entry| entry.stamp().time <= raw.occasion.stamp.time)
        {
            live.side_band(entry);
        }
        named.push((index, live.add(raw)));
    }
    live.finish()?;
    named.sort_by_key(|&(index, _)| index);
    Ok(named.into_iter().map(|(_, snapshot)| snapshot).collect())
}

/// Shows each snapshot of a perf.data file, ours or perf's, in the order of time.
pub fn read(
    path: &Path,
    note: &dyn Fn(String),
    show: &mut dyn FnMut(&Snapshot) -> Result<()>,
) -> Result<()> {
    let bytes = crate::system::read_file(path)?;
    let mut names = Names::default();
    let (mut timeline, mut occasion, mut kallsyms) = (Vec::new(), None, Vec::new());
    for entry in Reader::new(&bytes).with_context(|| path.display().to_string())? {
        match entry {
            Err(error) => note(format!("{}: {error}", path.display())),
            Ok((_, Record::Other { kind, body, .. })) => match Extra::parse(kind, body) {
                Some(Extra::Symbols {
                    pid: KERNEL_PID,
                    text,
                }) => kallsyms.extend(text),
                Some(Extra::Vdso(image)) => names.vdso = Some(image.into()),
                Some(Extra::Lbr {
                    cause,
                    signal,
                    filter,
                    conditions,
                    name,
                }) => {
                    occasion = Some(Occasion {
                        name: String::from_utf8_lossy(name).into(),
                        cause: LbrCause::from_raw(cause),
                        signal: signal as i32,
                        filter: LbrFilter::from_bits_retain(filter),
                        conditions: LbrConditions::from_bits_retain(conditions),
                        ..Occasion::default()
                    });
                }
                _ => {}
            },
            Ok((origin, record @ Record::Sample(_))) => {
                timeline.push((origin, record, occasion.take().map(Box::new)))
            }
            Ok((
                origin,
                record @ (Record::Mapping(_)
                | Record::Fork { .. }
                | Record::Name { .. }
                | Record::BuildId { .. }),
            )) => {
                timeline.push((origin, record, None));
            }
            Ok(_) => {}
        }
    }
    names.kernel.kernel(&String::from_utf8_lossy(&kallsyms));
    timeline.sort_by_key(|(origin, record, _)| {
        (origin.time, !matches!(record, Record::BuildId { .. }))
    });
    let mut thread_names = std::collections::HashMap::new();
    for (origin, record, occasion) in timeline {
        names.observe(&record);
        match record {
            Record::Name { tid, name, .. } => _ = thread_names.insert(tid, name),
            Record::Sample(sample) if occasion.is_some() || sample.branches().next().is_some() => {
                let [pid, tid, cpu] =
                    [origin.pid, origin.tid, origin.cpu].map(|id| id.unwrap_or(u32::MAX));
                let name =
                    String::from_utf8_lossy(thread_names.get(&tid).copied().unwrap_or_default())
                        .into();
                let mut occasion = occasion.map_or(
                    Occasion {
                        name,
                        ..Occasion::default()
                    },
                    |ours| *ours,
                );
                occasion.stamp = Stamp {
                    pid,
                    tid,
                    cpu,
                    time: origin.time,
                };
                show(&names.name(Raw {
                    occasion,
                    branches: sample.branches().collect(),
                }))?;
            }
            _ => {}
        }
    }
    Ok(())
}
