// SPDX-License-Identifier: MIT OR Apache-2.0

//! Writes what a persistent session holds to a file.

use std::path::Path;

use anyhow::Result;
use hypertrace_device::{PtOptions, Session, SessionState};
use hypertrace_perfdata::read::Record;

use crate::config::note_of_lag;
use crate::keeper;
use crate::output::{self, Keep, Output, Urgency};
use crate::pt::buffers::{Buffers, Yield};
use crate::pt::guests::GuestWatch;
use crate::sideband::Entry;
use crate::system::kallsyms::Kallsyms;
use crate::system::perf::Timebase;
use crate::target::Tasks;

/// Saves the trace of `session` as a file that decodes, and leaves the session as it was. A
/// running trace is paused while its buffers are copied.
pub fn save(
    session: &Session,
    path: &Path,
    use_cache: bool,
    note: &dyn Fn(String),
) -> Result<Yield> {
    let timebase = Timebase::new(session.info()?.tsc_khz)?;
    let mut buffers = Buffers::map(session, timebase.clock)?;
    let mut output = Output::create(
        path,
        output::header(session, Some(timebase.clock))?,
        timebase.clock,
        Keep::all_if(use_cache),
        note,
    )?;

    output.note_ranges(&session.pt_setup()?.config.ranges);
    let was_paused = session.describe()?.state.contains(SessionState::PT_PAUSED);
    let copied = buffers.copy(&mut output);
    if !was_paused {
        session.pt_resume()?;
    }
    copied?;

    let side_band = keeper::side_band(session)?;
    let mut has_code = false;
    for entry in Entry::all(&side_band) {
        has_code |= matches!(entry.record(), Some(Record::Mapping(_)));
        output.side_band(entry);
    }
    output.copy_new_code(Urgency::Last);

    let (config, follow) = (session.pt_setup()?.config, session.describe()?.follow);
    let options = config.options;
    note_of_lag(&config, follow, note);
    if let Some(warning) = GuestWatch::new(Tasks::running(follow, false), options).search() {
        output.warn(warning);
    }
    if !has_code && options.contains(PtOptions::USER) {
        note("the target has exited and its mappings were not kept, so only the packets can be decoded".into());
    }
    if !options.contains(PtOptions::TSC) {
        note(
            "the trace has no time stamps, so its threads and processes cannot be told apart"
                .into(),
        );
    }
    if options.contains(PtOptions::KERNEL) || !options.contains(PtOptions::USER) {
        match Kallsyms::read() {
            Ok(symbols) => output.include_kernel(&symbols)?,
            Err(error) => note(format!("the kernel's part will not decode: {error:#}")),
        }
    }
    output.finish()?;
    Ok(buffers.total)
}
