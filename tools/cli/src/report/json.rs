// SPDX-License-Identifier: MIT OR Apache-2.0

//! The report as JSON. The manual lists the fields.

use std::io::{self, Write};

use hypertrace_trace::Function;
use serde_json::{Value, json};

use super::profile::{FunctionProfile, Profile};
use crate::reading::Reading;

pub fn write(out: &mut impl Write, report: &Value) -> io::Result<()> {
    serde_json::to_writer_pretty(&mut *out, report)?;
    writeln!(out)
}

/// The fields that name a function, followed by those of `figures`.
pub fn function(function: &Function, mut figures: Value) -> Value {
    let mut fields = json!({
        "name": function.name(),
        "symbol": function.symbol(),
        "module": function.module().name(),
        "path": function.module().path().to_string_lossy(),
        "offset": format!("{:#x}", function.offset()),
    });
    if let (Some(fields), Some(figures)) = (fields.as_object_mut(), figures.as_object_mut()) {
        fields.append(figures);
    }
    fields
}

pub fn report(reading: &Reading, profile: &Profile, functions: &[&FunctionProfile]) -> Value {
    let time = |ns: u64| reading.start.map(|_| ns);
    let functions = functions.iter().map(|profile| {
        let slowest = profile.slowest.map(|call| {
            json!({
                "tid": call.tid,
                "start_ns": reading.since_start(call.start),
                "on_cpu_ns": call.cost.on_cpu,
                "descheduled_ns": call.cost.descheduled,
                "held_ns": call.cost.held,
            })
        });
        let figures = json!({
            "calls": profile.calls,
            "instructions": profile.own.instructions,
            "total_instructions": profile.total.instructions,
            "self_ns": time(profile.own.on_cpu),
            "total_ns": time(profile.total.on_cpu),
            "descheduled_ns": time(profile.total.descheduled),
            "held_ns": time(profile.total.held),
            "median_ns": profile.percentile(50),
            "p99_ns": profile.percentile(99),
            "slowest_ns": profile.slowest.map(|call| call.duration),
            "slowest_call": slowest,
        });
        function(profile.function, figures)
    });
    let threads = profile.threads().map(|profile| {
        json!({
            "pid": profile.thread.pid,
            "tid": profile.thread.tid,
            "name": profile.thread.name,
            "instructions": profile.cost.instructions,
            "on_cpu_ns": time(profile.cost.on_cpu),
            "descheduled_ns": time(profile.cost.descheduled),
            "held_ns": time(profile.cost.held),
        })
    });
    let gaps = profile.gaps.iter().map(|((cause, module), totals)| {
        json!({
            "cause": cause.to_string(),
            "module": module,
            "count": totals.count,
            "bytes": totals.bytes,
            "duration_ns": time(totals.duration),
        })
    });
    let snapshots = reading.trace.snapshots().iter().map(|snapshot| {
        json!({"number": snapshot.number, "time_ns": reading.since_start(snapshot.time), "tid": snapshot.tid, "duration_ns": snapshot.duration, "reason": snapshot.reason})
    });
    let cost = profile.cost();
    json!({
        "functions": Value::from_iter(functions),
        "threads": Value::from_iter(threads),
        "instructions": cost.instructions,
        "on_cpu_ns": time(cost.on_cpu),
        "descheduled_ns": time(cost.descheduled),
        "held_ns": time(cost.held),
        "gaps": profile.gap_count(),
        "gap_causes": Value::from_iter(gaps),
        "snapshots": Value::from_iter(snapshots),
        "missed_hits": reading.trace.missed().iter().fold(0u64, |sum, missed| sum.saturating_add(missed.count)),
        "trace_bytes": reading.trace.size(),
        "start_time_ns": reading.start,
        "warnings": reading.trace.warnings(),
    })
}
