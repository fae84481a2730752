// SPDX-License-Identifier: MIT OR Apache-2.0

//! The report of a file that has only LBR samples: where the sampled branches led.

use std::cmp::Reverse;
use std::io::Write;

use anyhow::Result;
use foldhash::HashMap;
use hypertrace_trace::Function;
use serde_json::{Value, json};

use super::table::{self, Column};
use super::{Args, Order, identity, json};
use crate::reading::Reading;

struct Row<'t> {
    function: &'t Function,
    branches: u64,
    calls: u64,
    mispredicted: u64,
}

pub fn write(out: &mut impl Write, reading: &Reading, args: &Args, limit: usize) -> Result<()> {
    let trace = &reading.trace;
    let (mut rows, mut samples, mut branches, mut unnamed) = (HashMap::default(), 0u64, 0u64, 0u64);
    for sample in reading.samples()? {
        samples += 1;
        for branch in &sample.branches {
            branches += 1;
            let to = trace.locate(sample.view, branch.to);
            let Some(function) = to.function else {
                unnamed += 1;
                continue;
            };
            let row = rows.entry(function.index()).or_insert(Row {
                function,
                branches: 0,
                calls: 0,
                mispredicted: 0,
            });
            row.branches += 1;
            row.calls += u64::from(to.offset == function.offset());
            row.mispredicted += u64::from(branch.mispredicted == Some(true));
        }
    }
    let mut rows: Vec<_> = rows.into_values().collect();
    rows.sort_by_key(|row| {
        let figure = match args.sort {
            Order::Name => 0,
            Order::Calls => row.calls,
            _ => row.branches,
        };
        (Reverse(figure), identity(row.function))
    });
    let shown = &rows[..rows.len().min(limit)];

    if args.json {
        let functions = shown.iter().map(|row| {
            let figures = json!({"calls": row.calls, "instructions": null, "branches": row.branches, "mispredicted": row.mispredicted});
            json::function(row.function, figures)
        });
        let report = json!({
            "functions": Value::from_iter(functions),
            "samples": samples,
            "branches": branches,
            "gaps": 0,
            "warnings": trace.warnings(),
        });
        return Ok(json::write(out, &report)?);
    }
    let columns: [Column<Row>; 4] = [
        ("branches", &|row| Some(row.branches.to_string())),
        ("calls", &|row| Some(row.calls.to_string())),
        ("mispredicted", &|row| Some(row.mispredicted.to_string())),
        ("function", &|row| Some(table::label(row.function))),
    ];
    table::write_columns(out, &columns, shown)?;
    table::write_omitted(out, shown.len(), rows.len())?;
    writeln!(
        out,
        "\n{branches} branches in {samples} LBR samples, {unnamed} of them into no known function"
    )?;
    Ok(())
}
