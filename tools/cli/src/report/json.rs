// SPDX-License-Identifier: MIT OR Apache-2.0

//! The report as JSON. The manual lists the fields.

use std::io::{self, Write};

use hypertrace_record::signal_name;
use hypertrace_trace::{Function, Signal};
use serde_json::{Value, json};

use super::profile::{FunctionProfile, Profile};
use super::relatives::Relation;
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
        "offset": (!function.is_inlined()).then(|| format!("{:#x}", function.offset())),
        "inlined": function.is_inlined(),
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
            let cost = call.cost();
            json!({
                "tid": call.thread.tid,
                "start_ns": reading.since_start(Some(call.start)),
                "on_cpu_ns": cost.on_cpu,
                "descheduled_ns": cost.descheduled,
                "held_ns": cost.held,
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
    let threads = profile.threads().map(|(thread, cost)| {
        json!({
            "pid": thread.pid,
            "tid": thread.tid,
            "name": thread.name,
            "instructions": cost.instructions,
            "on_cpu_ns": time(cost.on_cpu),
            "descheduled_ns": time(cost.descheduled),
            "held_ns": time(cost.held),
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
        json!({"number": snapshot.number, "time_ns": reading.since_start(snapshot.time), "tid": snapshot.tid, "duration_ns": snapshot.duration, "reason": snapshot.reason, "result": snapshot.result})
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
        "signals": Value::from_iter(reading.signals().map(|it| signal(reading, it))),
        "missed_hits": reading.trace.missed().iter().fold(0u64, |sum, missed| sum.saturating_add(missed.count)),
        "trace_bytes": reading.trace.size(),
        "start_time_ns": reading.start,
        "warnings": reading.trace.warnings(),
    })
}

pub fn signal(reading: &Reading, signal: &Signal) -> Value {
    let thread = &reading.trace.threads()[signal.thread];
    json!({
        "signal": signal_name(signal.number),
        "code": signal.code,
        "fatal": signal.is_fatal,
        "pid": thread.pid,
        "tid": thread.tid,
        "time_ns": reading.since_start(Some(signal.time)),
        "ip": signal.ip.map(|ip| format!("{ip:#x}")),
        "address": (signal.code > 0).then(|| format!("{:#x}", signal.address)),
    })
}

pub fn relatives(reading: &Reading, relation: Relation, rows: &[&FunctionProfile]) -> Value {
    let time = |ns: u64| reading.start.map(|_| ns);
    let rows = rows.iter().map(|row| {
        let figures = json!({
            "calls": row.calls,
            "total_instructions": row.total.instructions,
            "total_ns": time(row.total.on_cpu),
            "descheduled_ns": time(row.total.descheduled),
            "held_ns": time(row.total.held),
            "median_ns": row.percentile(50),
            "p99_ns": row.percentile(99),
            "slowest_ns": row.slowest.map(|call| call.duration),
        });
        function(row.function, figures)
    });
    let key = if relation == Relation::Callers {
        "callers"
    } else {
        "callees"
    };
    json!({key: Value::from_iter(rows), "warnings": reading.trace.warnings()})
}
