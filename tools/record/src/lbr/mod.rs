// SPDX-License-Identifier: MIT OR Apache-2.0

//! Last branch records, with symbols and source lines.

mod run;
pub(crate) mod snapshot;

use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::Result;
use hypertrace_device::{Follow, LbrSnapshot, Session};
use hypertrace_perfdata::extra::Extra;
use hypertrace_perfdata::write::Clock;
use hypertrace_trace::{Search, Selection, Trace};
use rustix::time::{ClockId, clock_gettime};

use crate::keeper;
use crate::output::kernel::KERNEL_PID;
use crate::output::{self, Keep, Output, Urgency};
use crate::sideband::{self, Entry};
use crate::system::kallsyms::{KERNEL, Kallsyms};
use crate::system::perf::Timebase;
use crate::target::Tasks;
pub use run::{Options, run};
use snapshot::Raw;
pub use snapshot::{Branch, Occasion, Site, Snapshot};

/// Writes the snapshots of this machine to a file, and names them as a reader of that file would.
struct Live<'n> {
    names: hypertrace_trace::Live,
    output: Output<'n>,
    knows_kernel: bool,
}

impl<'n> Live<'n> {
    fn new(
        session: &Session,
        path: Option<&Path>,
        clock: Clock,
        note: &'n dyn Fn(String),
    ) -> Result<Self> {
        let (header, keep) = (
            output::header(session, None)?,
            path.map_or(Keep::Hidden, |_| Keep::All),
        );
        let path = path.unwrap_or("/dev/null".as_ref());
        Ok(Self {
            names: hypertrace_trace::Live::new(Search::default()),
            output: Output::create(path, header, clock, keep, note)?,
            knows_kernel: false,
        })
    }

    fn flush(&mut self) -> Result<()> {
        self.output.copy_new_code(Urgency::Routine);
        // A mapping's record comes before that of its file's identity.
        let entries = || Entry::all(self.output.records.as_bytes());
        let is_identity =
            |entry: &Entry| matches!(entry.extra(), Some(Extra::FileId { .. } | Extra::Vdso(_)));
        let (first, rest) = (
            entries().filter(is_identity),
            entries().filter(|entry| !is_identity(entry)),
        );
        for entry in first.chain(rest) {
            if let Some(record) = entry.record() {
                self.names.add(entry.origin(), record);
            }
        }
        self.output.flush()
    }

    fn learn_kernel(&mut self) -> Result<()> {
        let (symbols, records) = (Kallsyms::read()?, &mut self.output.records);
        if let Some(code) = symbols.module(KERNEL) {
            records.build_id(
                b"[kernel.kallsyms]",
                &output::kernel::build_id().unwrap_or_default(),
            );
            records.kernel_mapping(code.clone(), code.start, "[kernel.kallsyms]_stext");
        }
        let (text, _) = symbols.select(|_| true);
        records.extra(Extra::Symbols {
            pid: KERNEL_PID,
            text: text.as_bytes(),
        });
        output::kernel::identify_modules(&symbols, records);
        Ok(())
    }

    fn add(&mut self, raw: Raw) -> Result<Snapshot> {
        if raw.has_kernel_address()
            && !std::mem::replace(&mut self.knows_kernel, true)
            && let Err(error) = self.learn_kernel()
        {
            self.output.warn(format!("{error:#}"));
        }
        raw.write(&mut self.output.records);
        self.flush()?;
        let (trace, view) = self
            .names
            .view(raw.occasion.stamp.pid, raw.occasion.stamp.time);
        Ok(raw.named(trace, view))
    }

    fn finish(self) -> Result<()> {
        self.output.finish().map(drop)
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
    // Without perf events there is no side band either, whose times would have to agree.
    let tsc_khz = session.info()?.tsc_khz;
    let clock = Timebase::new(tsc_khz).map_or(Clock::from_frequency(tsc_khz, 0, 0), |timebase| {
        timebase.clock
    });
    let mut live = Live::new(session, output, clock, note)?;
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
            live.output.side_band(entry);
        }
        named.push((index, live.add(raw)?));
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
    let trace = Trace::open(path)?;
    in_order_of_time(&trace).try_for_each(|snapshot| show(&snapshot))?;
    trace.warnings().into_iter().for_each(note);
    Ok(())
}

/// The same for a file that is open.
pub fn in_order_of_time(trace: &Trace) -> impl Iterator<Item = Snapshot> {
    static ALL: LazyLock<Selection> = LazyLock::new(Selection::default);
    let mut samples = Vec::from_iter(trace.all_samples(&ALL));
    samples.sort_by_key(|sample| sample.time);
    samples
        .into_iter()
        .map(|sample| Snapshot::of(trace, sample))
}
