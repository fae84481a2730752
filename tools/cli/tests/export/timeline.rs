// SPDX-License-Identifier: MIT OR Apache-2.0

//! Both forms of the timeline, read by serde_json and by protoc.

use std::collections::HashMap;

use hypertrace_testing::Scratch;
use serde_json::Value;

use crate::FIB_CALLS;

/// A finished slice: its thread's name, the names from the outermost to its own, and nanoseconds.
type Slice = (String, Vec<String>, u64);

#[derive(Default)]
struct Tracks {
    names: HashMap<u64, String>,
    open: HashMap<u64, Vec<(String, u64)>>,
    now: HashMap<u64, u64>,
    slices: Vec<Slice>,
}

impl Tracks {
    /// Begins a slice with this name, or ends one.
    fn mark(&mut self, track: u64, time: u64, name: Option<String>) {
        assert!(self.now.insert(track, time) <= Some(time));
        let open = self.open.entry(track).or_default();
        if let Some(name) = name {
            return open.push((name, time));
        }
        let path = open.iter().map(|(name, _)| name.clone()).collect();
        self.slices.push((
            self.names[&track].clone(),
            path,
            time - open.pop().unwrap().1,
        ));
    }

    fn finish(self) -> Vec<Slice> {
        assert!(self.open.values().all(Vec::is_empty));
        self.slices
    }
}

fn read_json(scratch: &Scratch, arguments: &str) -> Vec<Slice> {
    scratch.host(&format!(
        "hypertrace export {arguments} --format perfetto -o out.json"
    ));
    let file: Value = serde_json::from_str(&scratch.read("out.json")).unwrap();
    let mut tracks = Tracks::default();
    for event in file["traceEvents"].as_array().unwrap() {
        let tid = event["tid"].as_u64().unwrap();
        match event["ph"].as_str().unwrap() {
            "M" => {
                _ = tracks
                    .names
                    .insert(tid, event["args"]["name"].as_str().unwrap().into())
            }
            "i" => panic!("the trace has no gap, but {event}"),
            _ => {
                let time = (event["ts"].as_f64().unwrap() * 1e3).round() as u64;
                tracks.mark(tid, time, event["name"].as_str().map(String::from));
            }
        }
    }
    tracks.finish()
}

/// The fields of `perfetto_trace.proto` that a timeline needs.
const SCHEMA: &str = r#"syntax = "proto2";
message Trace { repeated TracePacket packet = 1; }
message TracePacket {
  optional uint64 timestamp = 8;
  required uint32 trusted_packet_sequence_id = 10;
  optional TrackEvent track_event = 11;
  optional InternedData interned_data = 12;
  optional uint32 sequence_flags = 13;
  optional TrackDescriptor track_descriptor = 60;
}
message TrackEvent {
  enum Type { TYPE_SLICE_BEGIN = 1; TYPE_SLICE_END = 2; TYPE_INSTANT = 3; }
  required Type type = 9;
  optional uint64 name_iid = 10;
  required uint64 track_uuid = 11;
}
message InternedData { repeated EventName event_names = 2; }
message EventName { required uint64 iid = 1; required string name = 2; }
message TrackDescriptor { required uint64 uuid = 1; optional Process process = 3; optional Thread thread = 4; }
message Process { required int32 pid = 1; required string process_name = 6; }
message Thread { required int32 pid = 1; required int32 tid = 2; required string thread_name = 5; }
"#;

fn read_protobuf(scratch: &Scratch) -> Vec<Slice> {
    scratch.write("trace.proto", SCHEMA);
    let text = scratch.host(
        "hypertrace export timed --format perfetto -o out.pftrace
        protoc --decode=Trace trace.proto <out.pftrace",
    );
    let (mut tracks, mut names) = (Tracks::default(), HashMap::new());
    for packet in text.split("packet {") {
        let fields: HashMap<_, _> = packet
            .lines()
            .filter_map(|line| line.trim().split_once(": "))
            .collect();
        let number = |field: &str| fields.get(field).map(|value| value.parse::<u64>().unwrap());
        let string = |field: &str| serde_json::from_str::<String>(fields[field]).unwrap();
        if let Some(id) = number("iid") {
            names.insert(id, string("name"));
        }
        if fields.contains_key("thread_name") {
            tracks
                .names
                .insert(number("uuid").unwrap(), string("thread_name"));
        }
        if let Some(track) = number("track_uuid") {
            let name = number("name_iid").map(|id| names[&id].clone());
            assert_eq!(name.is_some(), fields["type"] == "TYPE_SLICE_BEGIN");
            tracks.mark(track, number("timestamp").unwrap(), name);
        }
    }
    tracks.finish()
}

fn named<'a>(slices: &'a [Slice], name: &str) -> Vec<&'a Slice> {
    slices
        .iter()
        .filter(|(_, path, _)| path.last().unwrap() == name)
        .collect()
}

pub fn check(scratch: &Scratch) {
    let slices = read_json(scratch, "timed");
    assert!(read_protobuf(scratch) == slices);
    let fibs = named(&slices, "fib");
    assert_eq!(fibs.len(), FIB_CALLS);
    assert!(
        fibs.iter()
            .all(|(thread, path, _)| thread == "program" && path.contains(&"main".into()))
    );

    let [(thread, _, nap)] = named(&slices, "nap")[..] else {
        panic!("not one nap")
    };
    assert_eq!(thread, "<a;\"b\">\n 1");
    assert!(*nap >= 50_000_000);
    let asleep = named(&slices, "[descheduled]");
    assert!(
        asleep
            .iter()
            .any(|(_, path, _)| path.contains(&"nap".into()))
    );

    let long: Vec<_> = slices
        .iter()
        .filter(|(.., time)| *time >= 1_000_000)
        .cloned()
        .collect();
    assert_eq!(read_json(scratch, "timed --min-duration 1ms"), long);

    // Without time, a slice is as long as its instructions.
    let counted = read_json(scratch, "timeless");
    assert_eq!(named(&counted, "fib").len(), FIB_CALLS);
    assert!(
        named(&counted, "fib")
            .iter()
            .all(|(.., instructions)| *instructions > 5)
    );
}

pub fn check_instants(scratch: &Scratch) {
    scratch.host("hypertrace export marked --format perfetto -o out.json");
    let file: Value = serde_json::from_str(&scratch.read("out.json")).unwrap();
    let instants = file["traceEvents"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|event| event["ph"] == "i");
    let names: Vec<_> = instants
        .map(|event| event["name"].as_str().unwrap())
        .collect();
    assert!(
        matches!(names[..], ["ptwrite 0x2a", gap] if gap.starts_with("gap: overflow")),
        "{names:?}"
    );

    let warning = scratch.host("hypertrace export marked --format folded -o out.txt 2>&1");
    assert!(warning.contains("gaps in the trace"), "{warning}");
}
