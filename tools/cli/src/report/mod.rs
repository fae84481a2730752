// SPDX-License-Identifier: MIT OR Apache-2.0

//! `hypertrace report`: calls, instructions and time for each function.

mod cost;
mod durations;
pub mod json;
mod profile;
mod relatives;
mod samples;
mod table;

use std::cmp::Reverse;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::ValueEnum;
use hypertrace_trace::Function;

use crate::reading::{self, Needs};
use profile::{FunctionProfile, Profile};
use relatives::Relation;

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
    /// Show who calls this function, and what those calls cost
    #[arg(long, value_name = "NAME")]
    callers: Option<String>,
    /// Show what this function calls, and what those calls cost
    #[arg(long, value_name = "NAME", conflicts_with = "callers")]
    callees: Option<String>,
    #[command(flatten)]
    reading: reading::Args,
}

/// Tells functions apart, in an order that is the same in every run.
fn identity(function: &Function) -> (&str, &Path, u64, bool) {
    (
        function.name(),
        function.module().path(),
        function.offset(),
        function.is_inlined(),
    )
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

pub fn run(mut args: Args) -> Result<ExitCode> {
    let reading = args.reading.open()?;
    let limit = match args.top {
        None if !args.json && io::stdout().is_terminal() => SCREENFUL,
        None | Some(0) => usize::MAX,
        Some(top) => top,
    };
    let mut out = BufWriter::new(io::stdout().lock());
    let callers = args.callers.as_ref().map(|name| (name, Relation::Callers));
    if let Some((name, relation)) =
        callers.or(args.callees.as_ref().map(|name| (name, Relation::Callees)))
    {
        let mut rows = relatives::find(&reading, name, relation)?;
        let order = if let Order::Own = args.sort {
            Order::Total
        } else {
            args.sort
        };
        rows.sort_by_key(|row| (rank(row, order), identity(row.function)));
        let shown = Vec::from_iter(rows.iter().take(limit));
        match args.json {
            true => json::write(&mut out, &json::relatives(&reading, relation, &shown))?,
            false => table::write_relatives(&mut out, &reading, relation, &shown, rows.len())?,
        }
    } else if reading.trace.size() == 0 {
        samples::write(&mut out, &reading, &args, limit)?;
    } else {
        let shares = reading.fold(Needs::CALLS, Profile::default, Ok)?;
        let profile = shares.into_iter().fold(Profile::default(), Profile::merge);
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
