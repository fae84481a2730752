// SPDX-License-Identifier: MIT OR Apache-2.0

//! `hypertrace decode`: lists packets, instructions, calls or sampled branches.

mod flow;
mod listing;
mod packets;

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::process::ExitCode;

use anyhow::Result;
use clap::ValueEnum;
use hypertrace_record::lbr::Snapshot;
use hypertrace_trace::Last;

use crate::branches::{self, Lead};
use crate::reading;
use crate::terminal::escape;
use listing::Listing;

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
    #[command(flatten)]
    reading: reading::Args,
}

fn list_samples(listing: &mut Listing, last: Option<u64>) -> Result<()> {
    let trace = &listing.reading.trace;
    anyhow::ensure!(
        trace.has_samples(),
        "the file has no LBR samples; try --show calls"
    );
    for sample in listing.reading.samples(last)? {
        listing.put(b"#");
        listing.stamp(sample.time, sample.thread.tid);
        write!(listing, "  sample {}: ", sample.number)?;
        let snapshot = Snapshot::of(trace, sample);
        writeln!(
            listing,
            "{}; newest first",
            escape(&branches::heading(&snapshot.occasion))
        )?;
        branches::write_branches(listing, &snapshot, Lead::Columns)?;
        listing.flush()?;
    }
    Ok(())
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut reading = args.reading.open()?;
    let show = args.show.unwrap_or(if reading.trace.size() > 0 {
        Show::Calls
    } else {
        Show::Branches
    });
    anyhow::ensure!(
        show == Show::Calls || !args.returns,
        "--returns goes with --show calls"
    );
    if show == Show::Calls {
        reading.selection.last = args.reading.last.map(Last::Calls);
    }
    // Unlike `Stdout`, a file does not search its output for line ends.
    let out = std::fs::File::from(io::stdout().as_fd().try_clone_to_owned()?);
    // A bar would get in the way of a pager.
    reading.show_progress = out.metadata()?.is_file();

    let mut listing = Listing::new(&reading, out);
    let listed = match show {
        Show::Packets => packets::list(&mut listing, args.reading.last),
        Show::Instructions => flow::list_instructions(&mut listing),
        Show::Calls => flow::list_calls(&mut listing, args.returns),
        Show::Branches => list_samples(&mut listing, args.reading.last),
    };
    listing.flush()?;
    listed?;
    reading.warn();
    Ok(ExitCode::SUCCESS)
}
