// SPDX-License-Identifier: MIT OR Apache-2.0

//! `hypertrace decode`: lists packets, instructions, calls or sampled branches.

mod calls;
mod instructions;
mod json;
mod listing;
mod packets;
mod sieve;

use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use hypertrace_record::lbr::Snapshot;
use hypertrace_trace::Last;

use crate::branches::{self, Lead};
use crate::parse;
use crate::reading::{self, Needs};
use crate::terminal::escape;
use calls::Calls;
use instructions::Instructions;
use listing::{Listing, Output, put};
use sieve::Sieve;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Show {
    /// Intel PT packets, for which no binaries are needed
    Packets,
    /// Every instruction, with its symbol and source line
    Instructions,
    /// The call tree
    Calls,
    /// LBR samples
    Branches,
}

#[derive(clap::Args)]
pub struct Args {
    /// What to list [default: calls, or branches if the file has only those]
    #[arg(short, long, value_enum, ignore_case = true)]
    show: Option<Show>,
    /// List returns too, each with the duration of its call
    #[arg(long)]
    returns: bool,
    /// Only the outermost N levels of calls
    #[arg(long, value_name = "N")]
    depth: Option<NonZeroUsize>,
    /// Only the calls that took at least this long, such as 10us
    #[arg(long, value_name = "TIME", value_parser = parse::duration)]
    min_duration: Option<Duration>,
    /// Only the calls or instructions in these programs and libraries, by file name or path
    #[arg(short, long, value_name = "NAME", value_delimiter = ',')]
    module: Vec<String>,
    /// Write a JSON object for each line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    reading: reading::Args,
}

impl Args {
    fn check_options(&self, show: Show) -> Result<()> {
        let is_flow = matches!(show, Show::Calls | Show::Instructions);
        ensure!(
            show == Show::Calls || !self.returns,
            "--returns goes with --show calls"
        );
        ensure!(
            show == Show::Calls || self.min_duration.is_none(),
            "--min-duration goes with --show calls"
        );
        ensure!(
            is_flow || self.depth.is_none() && self.module.is_empty(),
            "--depth and --module go with --show calls or instructions"
        );
        Ok(())
    }
}

fn list_samples(listing: &mut Listing, choice: &reading::Choice) -> Result<()> {
    let trace = &listing.reading.trace;
    ensure!(
        trace.has_samples(),
        "the file has no LBR samples; try --show calls"
    );
    for sample in listing.reading.samples()? {
        let (number, time, tid) = (sample.number, sample.time, sample.thread.tid);
        let snapshot = Snapshot::of(trace, sample);
        if listing.is_json {
            listing.object(&branches::to_json(&snapshot));
        } else {
            listing.put(b"#");
            listing.stamp(time, tid);
            put!(
                listing,
                "  sample {number}: {}; newest first\n",
                escape(&branches::heading(&snapshot.occasion))
            );
            let style = branches::Style {
                lead: Lead::Columns,
                own_frames: choice.own_frames,
                inline: listing.reading.inline != Some(false),
            };
            branches::write_branches(&mut listing.buffer, &snapshot, style)?;
        }
        listing.flush()?;
    }
    Ok(())
}

fn list_deaths(listing: &mut Listing) {
    let reading = listing.reading;
    for (signal, text) in reading.deaths() {
        if listing.is_json {
            let mut object = crate::report::json::signal(reading, signal);
            object["type"] = "signal".into();
            listing.object(&object);
        } else {
            listing.put(b"#");
            listing.stamp(
                Some(signal.time),
                reading.trace.threads()[signal.thread].tid,
            );
            put!(listing, "  {text}\n");
        }
    }
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    let mut reading = args.reading.open()?;
    let show = args.show.unwrap_or(if reading.trace.size() > 0 {
        Show::Calls
    } else {
        Show::Branches
    });
    args.check_options(show)?;
    ensure!(
        reading.start.is_some() || args.min_duration.is_none(),
        "the trace has no time, which --min-duration needs"
    );
    reading.selection.last = args.reading.choice.last.map(match show {
        Show::Calls => Last::Calls,
        Show::Packets => Last::Packets,
        _ => Last::Instructions,
    });
    let output = Output::new()?;
    // A bar would get in the way of a pager.
    reading.show_progress = output.file.metadata()?.is_file();
    let listing = || Listing::new(&reading, &output, args.json);
    let sieve = || Sieve::new(args.depth.map(NonZeroUsize::get), &args.module);
    let calls = || Calls::new(listing(), sieve(), args.returns);
    let (mut own, write) = (listing(), |text| output.write(text));
    let listed = match (show, args.min_duration) {
        (Show::Packets, _) => packets::list(&mut own),
        (Show::Branches, _) => list_samples(&mut own, &args.reading.choice),
        (Show::Instructions, _) => {
            let needs = Needs {
                stacks: args.depth.is_some(),
                ..Needs::BLOCKS
            };
            reading
                .fold(needs, || Instructions::new(listing(), sieve()), write)
                .map(drop)
        }
        (Show::Calls, None) => reading.fold(Needs::CALLS, calls, write).map(drop),
        (Show::Calls, Some(shortest)) => calls().list_long(shortest.as_nanos() as u64),
    };
    if listed.is_ok() && matches!(show, Show::Calls | Show::Instructions) {
        list_deaths(&mut own);
    }
    own.flush()?;
    listed?;
    Sieve::check(&args.module, &reading.trace)?;
    reading.warn();
    Ok(ExitCode::SUCCESS)
}
