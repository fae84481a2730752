// SPDX-License-Identifier: MIT OR Apache-2.0

//! The Trace Event format: JSON that Perfetto, Chrome and speedscope all read.

use std::io::{self, Write};

use serde_json::json;

use super::timeline::{Ids, Mark, Sink};

pub struct Writer<W> {
    out: W,
    separator: &'static str,
}

impl<W: Write> Writer<W> {
    pub fn new(mut out: W) -> io::Result<Self> {
        write!(out, r#"{{"displayTimeUnit":"ns","traceEvents":["#)?;
        Ok(Self {
            out,
            separator: "\n",
        })
    }

    /// Leaves the event's object open.
    fn begin(&mut self, phase: char, [pid, tid]: Ids) -> io::Result<()> {
        let separator = std::mem::replace(&mut self.separator, ",\n");
        write!(
            self.out,
            r#"{separator}{{"ph":"{phase}","pid":{pid},"tid":{tid}"#
        )
    }
}

impl<W: Write> Sink for Writer<W> {
    fn track(&mut self, ids @ [pid, tid]: Ids, name: &str) -> io::Result<()> {
        for subject in ["thread"]
            .into_iter()
            .chain((pid == tid).then_some("process"))
        {
            self.begin('M', ids)?;
            write!(
                self.out,
                r#","name":"{subject}_name","args":{}}}"#,
                json!({ "name": name })
            )?;
        }
        Ok(())
    }

    fn mark(&mut self, ids: Ids, time: u64, mark: Mark) -> io::Result<()> {
        let (phase, name) = match mark {
            Mark::Begin(subject) => ('B', Some(&*subject.name)),
            Mark::End => ('E', None),
            Mark::Instant(name) => ('i', Some(name)),
        };
        self.begin(phase, ids)?;
        write!(self.out, r#","ts":{}.{:03}"#, time / 1000, time % 1000)?;
        if let Some(name) = name {
            self.out.write_all(br#","name":"#)?;
            serde_json::to_writer(&mut self.out, name)?;
        }
        if let Mark::Begin(subject) = mark
            && let Some(module) = &subject.module
        {
            self.out.write_all(br#","args":{"module":"#)?;
            serde_json::to_writer(&mut self.out, module)?;
            if let Some(source) = &subject.source {
                write!(self.out, r#","line":{},"file":"#, source.line)?;
                serde_json::to_writer(&mut self.out, &source.file)?;
            }
            self.out.write_all(b"}")?;
        }
        self.out.write_all(b"}")
    }

    fn finish(mut self) -> io::Result<()> {
        writeln!(self.out, "\n]}}")
    }
}
