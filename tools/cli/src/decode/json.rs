// SPDX-License-Identifier: MIT OR Apache-2.0

//! The lines of `decode --json`. The manual lists the fields.

use hypertrace_trace::{Context, Entry, Event, Function, Location, PacketAt, SourceLine, State};
use serde_json::{Value, json};

use crate::reading::Reading;

/// `fields`, after those that all the lines of a thread have.
pub fn line(reading: &Reading, context: &Context, kind: &str, mut fields: Value) -> Value {
    let mut line = json!({
        "type": kind,
        "time_ns": reading.since_start(context.time),
        "pid": context.thread.pid,
        "tid": context.thread.tid,
        "cpu": context.cpu,
    });
    if let (Some(line), Some(fields)) = (line.as_object_mut(), fields.as_object_mut()) {
        line.append(fields);
    }
    line
}

fn frame(context: &Context, function: &Function) -> Value {
    json!({"depth": context.stack.len(), "name": function.name(), "module": function.module().name(), "inlined": function.is_inlined()})
}

pub fn call(reading: &Reading, context: &Context, function: &Function, entry: Entry) -> Value {
    let mut fields = frame(context, function);
    fields["entry"] = json!(match entry {
        Entry::TailCall => "tail call",
        Entry::Interrupt => "interrupt",
        Entry::Ongoing => "ongoing",
        Entry::Inlined => "inlined",
        _ => "call",
    });
    line(reading, context, "call", fields)
}

pub fn end_of_call(
    reading: &Reading,
    context: &Context,
    function: &Function,
    duration: Option<u64>,
) -> Value {
    let mut fields = frame(context, function);
    fields["duration_ns"] = json!(duration);
    line(reading, context, "return", fields)
}

pub fn instruction(
    location: &Location,
    text: &str,
    source: Option<SourceLine>,
    inlined: Option<Vec<String>>,
) -> Value {
    json!({
        "address": format!("{:#x}", location.address),
        "module": location.module.name(),
        "offset": format!("{:#x}", location.offset),
        "name": location.function.map(Function::name),
        "text": text,
        "file": source.as_ref().map(|source| &source.file),
        "line": source.as_ref().map(|source| source.line),
        "inlined": inlined,
    })
}

pub fn packet(reading: &Reading, at: &PacketAt) -> Value {
    let (cpu, offset, time) = (at.cpu, at.offset, reading.since_start(at.time));
    match at.packet {
        Ok(packet) => {
            json!({"type": "packet", "time_ns": time, "cpu": cpu, "offset": offset, "text": packet.to_string()})
        }
        Err((cause, bytes)) => {
            let bytes = Some(bytes).filter(|&bytes| bytes != 0);
            json!({"type": "gap", "time_ns": time, "cpu": cpu, "offset": offset, "cause": cause.to_string(), "bytes": bytes})
        }
    }
}

pub fn remark(reading: &Reading, context: &Context, event: &Event) -> Option<Value> {
    let (kind, fields) = match *event {
        Event::Gap(gap) => {
            let address = gap.address.map(|address| format!("{address:#x}"));
            (
                "gap",
                json!({"cause": gap.cause.to_string(), "bytes": gap.bytes, "duration_ns": gap.duration, "address": address}),
            )
        }
        Event::Elapsed(ns, state) => {
            let since = reading.since_start(context.time.map(|end| end - ns));
            (
                if state == State::Held {
                    "held"
                } else {
                    "descheduled"
                },
                json!({"time_ns": since, "duration_ns": ns}),
            )
        }
        Event::Ptwrite { payload, .. } => ("ptwrite", json!({"payload": format!("{payload:#x}")})),
        Event::Snapshot(it) => {
            let time = reading.since_start(it.time);
            (
                "snapshot",
                json!({"time_ns": time, "tid": it.tid, "number": it.number, "reason": it.reason, "duration_ns": it.duration}),
            )
        }
        _ => return None,
    };
    Some(line(reading, context, kind, fields))
}
