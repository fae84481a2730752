// SPDX-License-Identifier: MIT OR Apache-2.0

//! Perfetto's own format: track events, as protocol buffers. The few fields that are needed are
//! written directly, under the names and numbers that `perfetto_trace.proto` gives them.

use std::io::{self, Write};
use std::rc::Rc;

use foldhash::HashMap;

use super::timeline::{Ids, Mark, Sink, Subject};

mod trace {
    pub const PACKET: u64 = 1;
}

mod packet {
    pub const TIMESTAMP: u64 = 8;
    pub const TRUSTED_PACKET_SEQUENCE_ID: u64 = 10;
    pub const TRACK_EVENT: u64 = 11;
    pub const INTERNED_DATA: u64 = 12;
    pub const SEQUENCE_FLAGS: u64 = 13;
    pub const TRACK_DESCRIPTOR: u64 = 60;

    pub const SEQ_INCREMENTAL_STATE_CLEARED: u64 = 1;
    pub const SEQ_NEEDS_INCREMENTAL_STATE: u64 = 2;
}

mod event {
    pub const DEBUG_ANNOTATIONS: u64 = 4;
    pub const TYPE: u64 = 9;
    pub const NAME_IID: u64 = 10;
    pub const TRACK_UUID: u64 = 11;
    pub const NAME: u64 = 23;
    pub const SOURCE_LOCATION_IID: u64 = 34;

    pub const TYPE_SLICE_BEGIN: u64 = 1;
    pub const TYPE_SLICE_END: u64 = 2;
    pub const TYPE_INSTANT: u64 = 3;
}

mod interned {
    pub const EVENT_NAMES: u64 = 2;
    pub const SOURCE_LOCATIONS: u64 = 4;
    pub const IID: u64 = 1;
    pub const NAME: u64 = 2;
}

mod annotation {
    pub const STRING_VALUE: u64 = 6;
    pub const NAME: u64 = 10;
}

mod location {
    pub const FILE_NAME: u64 = 2;
    pub const FUNCTION_NAME: u64 = 3;
    pub const LINE_NUMBER: u64 = 4;
}

mod descriptor {
    pub const UUID: u64 = 1;
    pub const PROCESS: u64 = 3;
    pub const THREAD: u64 = 4;
    pub const PID: u64 = 1;
    pub const TID: u64 = 2;
    pub const THREAD_NAME: u64 = 5;
    pub const PROCESS_NAME: u64 = 6;
}

/// An encoded message.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }

    fn number(&mut self, field: u64, value: u64) {
        self.varint(field << 3);
        self.varint(value);
    }

    fn text(&mut self, field: u64, text: &str) {
        self.nested(field, |message| message.0.extend(text.as_bytes()));
    }

    fn nested(&mut self, field: u64, fill: impl FnOnce(&mut Self)) {
        self.varint(field << 3 | 2);
        let start = self.0.len();
        fill(self);
        // The length is known last, but goes first.
        let end = self.0.len();
        self.varint((end - start) as u64);
        self.0[start..].rotate_left(end - start);
    }
}

pub struct Writer<W> {
    out: W,
    buffer: Message,
    /// By their addresses, since the timeline keeps one of each.
    subjects: HashMap<*const Subject, u64>,
    tracks: HashMap<Ids, u64>,
}

/// The number of `key`, counted from 1, and whether it is new.
fn intern<K: std::hash::Hash + Eq>(table: &mut HashMap<K, u64>, key: K) -> (u64, bool) {
    let new = table.len() as u64 + 1;
    let number = *table.entry(key).or_insert(new);
    (number, number == new)
}

impl<W: Write> Writer<W> {
    pub fn new(out: W) -> io::Result<Self> {
        let mut writer = Self {
            out,
            buffer: Message::default(),
            subjects: HashMap::default(),
            tracks: HashMap::default(),
        };
        writer.packet(|packet| {
            packet.number(
                packet::SEQUENCE_FLAGS,
                packet::SEQ_INCREMENTAL_STATE_CLEARED,
            )
        })?;
        Ok(writer)
    }

    fn packet(&mut self, fill: impl FnOnce(&mut Message)) -> io::Result<()> {
        self.buffer.0.clear();
        self.buffer.nested(trace::PACKET, |packet| {
            packet.number(packet::TRUSTED_PACKET_SEQUENCE_ID, 1);
            fill(packet);
        });
        self.out.write_all(&self.buffer.0)
    }

    fn describe(
        &mut self,
        uuid: u64,
        kind: u64,
        fill: impl FnOnce(&mut Message),
    ) -> io::Result<()> {
        self.packet(|packet| {
            packet.nested(packet::TRACK_DESCRIPTOR, |track| {
                track.number(descriptor::UUID, uuid);
                track.nested(kind, fill);
            });
        })
    }
}

impl<W: Write> Sink for Writer<W> {
    fn track(&mut self, ids @ [pid, tid]: Ids, name: &str) -> io::Result<()> {
        let (uuid, _) = intern(&mut self.tracks, ids);
        if pid == tid {
            self.describe(uuid | 1 << 32, descriptor::PROCESS, |process| {
                process.number(descriptor::PID, pid.into());
                process.text(descriptor::PROCESS_NAME, name);
            })?;
        }
        self.describe(uuid, descriptor::THREAD, |thread| {
            thread.number(descriptor::PID, pid.into());
            thread.number(descriptor::TID, tid.into());
            thread.text(descriptor::THREAD_NAME, name);
        })
    }

    fn mark(&mut self, ids: Ids, time: u64, mark: Mark) -> io::Result<()> {
        let (uuid, _) = intern(&mut self.tracks, ids);
        let (name_id, is_new) = match mark {
            Mark::Begin(subject) => intern(&mut self.subjects, Rc::as_ptr(subject)),
            _ => (0, false),
        };
        self.packet(|packet| {
            packet.number(packet::TIMESTAMP, time);
            packet.nested(packet::TRACK_EVENT, |event| {
                event.number(event::TRACK_UUID, uuid);
                match mark {
                    Mark::Begin(subject) => {
                        event.number(event::TYPE, event::TYPE_SLICE_BEGIN);
                        event.number(event::NAME_IID, name_id);
                        if subject.source.is_some() {
                            event.number(event::SOURCE_LOCATION_IID, name_id);
                        }
                        if let Some(module) = &subject.module {
                            event.nested(event::DEBUG_ANNOTATIONS, |annotation| {
                                annotation.text(annotation::NAME, "module");
                                annotation.text(annotation::STRING_VALUE, module);
                            });
                        }
                    }
                    Mark::End => event.number(event::TYPE, event::TYPE_SLICE_END),
                    Mark::Instant(name) => {
                        event.number(event::TYPE, event::TYPE_INSTANT);
                        event.text(event::NAME, name);
                    }
                }
            });
            let Mark::Begin(subject) = mark else { return };
            packet.number(packet::SEQUENCE_FLAGS, packet::SEQ_NEEDS_INCREMENTAL_STATE);
            if is_new {
                packet.nested(packet::INTERNED_DATA, |data| {
                    data.nested(interned::EVENT_NAMES, |entry| {
                        entry.number(interned::IID, name_id);
                        entry.text(interned::NAME, &subject.name);
                    });
                    if let Some(source) = &subject.source {
                        data.nested(interned::SOURCE_LOCATIONS, |entry| {
                            entry.number(interned::IID, name_id);
                            entry.text(location::FILE_NAME, &source.file);
                            entry.text(location::FUNCTION_NAME, &subject.name);
                            entry.number(location::LINE_NUMBER, source.line.into());
                        });
                    }
                });
            }
        })
    }

    fn finish(self) -> io::Result<()> {
        Ok(())
    }
}
