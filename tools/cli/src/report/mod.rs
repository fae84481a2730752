// SPDX-License-Identifier: MIT OR Apache-2.0

//! `hypertrace report`: calls, instructions and time for each function.

mod durations;
mod json;
mod profile;
mod samples;
mod table;

use std::cmp::Reverse;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::ValueEnum;
use hypertrace_trace::Function;

use crate::reading;
use profile::{FunctionProfile, Profile};

/// How many functions a terminal gets, unless more are asked for.
const SCREENFUL: usize = 40;

#[derive(Clone, Copy, ValueEnum)]
enum Order {
    #[value(name = "self")]
    Own,
    Total,
    Calls,
    Instructions,
    Slowest,
    Name,
}

#[derive(clap::Args)]
pub struct Args {
    /// Write JSON
    #[arg(long)]
    json: bool,
    /// The column to sort by
    #[arg(long, value_enum, default_value = "self", ignore_case = true)]
    sort: Order,
    /// Show only the first N functions, or all for 0 [default: 40 in a terminal's table, else all]
    #[arg(long, value_name = "N")]
    top: Option<usize>,
    #[command(flatten)]
    reading: reading::Args,
}

/// Tells functions apart, in an order that is the same in every run.
fn identity(function: &Function) -> (&str, &Path, u64) {
    (function.name(), function.module().path(), function.offset())
}

fn rank(profile: &FunctionProfile, order: Order) -> Reverse<[u64; 3]> {
    let FunctionProfile {
        own,
        total,
        calls,
        slowest,
        ..
    } = profile;
    Reverse(match order {
        Order::Own => [own.on_cpu, own.instructions, *calls],
        Order::Total => [total.on_cpu, total.instructions, *calls],
        Order::Calls => [*calls, own.instructions, 0],
        Order::Instructions => [own.instructions, *calls, 0],
        Order::Slowest => [
            slowest.map_or(0, |call| call.duration),
            own.instructions,
            *calls,
        ],
        Order::Name => [0; 3],
    })
}

pub fn run(args: Args) -> Result<ExitCode> {
    let reading = args.reading.open()?;
    let limit = match args.top {
        None if !args.json && io::stdout().is_terminal() => SCREENFUL,
        None | Some(0) => usize::MAX,
        Some(top) => top,
    };
    let mut out = BufWriter::new(io::stdout().lock());
    if reading.trace.size() == 0 {
        samples::write(&mut out, &reading, &args, limit)?;
    } else {
        let mut profile = Profile::default();
        reading.walk(false, |context, event| {
            profile.add(context, event);
            Ok(())
        })?;
        let mut functions = profile.functions();
        functions.sort_by_key(|profile| (rank(profile, args.sort), identity(profile.function)));
        functions.truncate(limit);
        match args.json {
            true => json::write(&mut out, &json::report(&reading, &profile, &functions))?,
            false => table::write(&mut out, &reading, &profile, &functions)?,
        }
    }
    out.flush()?;
    reading.warn();
    Ok(ExitCode::SUCCESS)
}
