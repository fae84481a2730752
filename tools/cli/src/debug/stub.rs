// SPDX-License-Identifier: MIT OR Apache-2.0

//! Answers gdb's requests about a process that is over.

use std::fmt::Write as _;
use std::io::{self, BufRead, Write};

use super::process::{Block, Process, Task};
use super::protocol::{self, attribute};

const FEATURES: &str = "PacketSize=100000;qXfer:features:read+;QStartNoAckMode+;Qbtrace:bts+;Qbtrace:off+;qXfer:btrace:read+;\
    qXfer:btrace-conf:read+;qXfer:threads:read+;qXfer:auxv:read+;qXfer:libraries-svr4:read+;qXfer:exec-file:read+";
const MOST_READ: usize = 64 << 10;

struct Stub<'a, 't> {
    process: &'a Process<'t>,
    /// The thread whose registers and trace are meant.
    task: &'a Task<'t>,
    /// What is being transferred.
    object: Vec<u8>,
}

/// gdb numbers the signals as Linux does, but for these.
fn gdb_signal(signal: i32) -> i32 {
    match signal {
        libc::SIGBUS => 10,
        libc::SIGSYS => 12,
        libc::SIGUSR1 => 30,
        libc::SIGUSR2 => 31,
        1..=15 | 24..=27 => signal,
        _ => 0,
    }
}

impl Stub<'_, '_> {
    fn stop(&self) -> String {
        format!(
            "T{:02x}thread:{:x};",
            gdb_signal(self.process.signal),
            self.process.tasks[0].id()
        )
    }

    /// gdb's default layout. What is not there is unavailable.
    fn registers(&self) -> String {
        let (before, width, rest) = if self.process.is_64_bit {
            (16, 8, 424)
        } else {
            (8, 4, 276)
        };
        match &self.task.registers {
            Some(registers) => registers.clone(),
            None => {
                "xx".repeat(before * width)
                    + &hex::encode(&self.task.next.to_le_bytes()[..width])
                    + &"xx".repeat(rest)
            }
        }
    }

    /// The newest block comes first, and ends at the instruction that is next.
    fn trace(&self) -> String {
        let mut text = String::from(r#"<btrace version="1.0">"#);
        for block in [&Block::Ran(self.task.next, self.task.next)]
            .into_iter()
            .chain(self.task.blocks.iter().rev())
        {
            // gdb makes a gap of a block that ends before it begins.
            let (begin, end) = if let Block::Ran(begin, end) = *block {
                (begin, end)
            } else {
                (2, 1)
            };
            let _ = write!(text, r#"<block begin="{begin:#x}" end="{end:#x}"/>"#);
        }
        text + "</btrace>"
    }

    fn libraries(&self) -> String {
        let program = self.process.program().map(|image| image.bias);
        let libraries = self.process.images.iter().filter(|image| Some(image.bias) != program).filter_map(|image| {
            let (name, dynamic) = (attribute(&image.binary.found_at().and_then(|it| std::path::absolute(it).ok())?.to_string_lossy()), image.dynamic()?);
            Some(format!(r#"<library name="{name}" lm="{dynamic:#x}" l_addr="{:#x}" l_ld="{dynamic:#x}" lmid="0x0"/>"#, image.bias))
        });
        format!(
            r#"<library-list-svr4 version="1.0">{}</library-list-svr4>"#,
            String::from_iter(libraries)
        )
    }

    fn object(&self, name: &str, annex: &str) -> Option<Vec<u8>> {
        let process = self.process;
        let thread = |task: &Task| {
            format!(
                r#"<thread id="{:x}" name="{}"/>"#,
                task.id(),
                attribute(&task.thread.name)
            )
        };
        let text = match (name, annex) {
            ("btrace", "all" | "new") => self.trace(),
            ("btrace-conf", _) => r#"<btrace-conf version="1.0"><bts/></btrace-conf>"#.into(),
            ("features", "target.xml") => {
                let machine = if process.is_64_bit {
                    "i386:x86-64"
                } else {
                    "i386"
                };
                format!(
                    "<target><architecture>{machine}</architecture><osabi>GNU/Linux</osabi></target>"
                )
            }
            ("threads", _) => format!(
                "<threads>{}</threads>",
                String::from_iter(process.tasks.iter().map(thread))
            ),
            ("libraries-svr4", _) => self.libraries(),
            ("exec-file", _) => std::path::absolute(process.program()?.binary.found_at()?)
                .ok()?
                .to_string_lossy()
                .into(),
            ("auxv", _) => return process.auxiliary_vector(),
            _ => return None,
        };
        Some(text.into())
    }

    fn transfer(&mut self, request: &str) -> Option<Vec<u8>> {
        let [name, "read", annex, range] = Vec::from_iter(request.split(':'))[..] else {
            return None;
        };
        let range = protocol::range(range)?;
        if range.0 == 0 {
            self.object = self.object(name, annex)?;
        }
        Some(protocol::part(&self.object, range))
    }

    fn find(&self, id: &str) -> Option<&Task<'_>> {
        self.process
            .tasks
            .iter()
            .find(|task| u32::from_str_radix(id, 16) == Ok(task.id()))
    }

    /// `None` is an error, and an empty reply says that the request is unknown.
    fn answer(&mut self, request: &str) -> Option<Vec<u8>> {
        let (kind, rest) = request.split_at_checked(1)?;
        let text = match (kind, rest) {
            ("q", _) if rest.starts_with("Xfer:") => return self.transfer(&rest[5..]),
            ("q", _) if rest.starts_with("Supported") => FEATURES.into(),
            ("q", "C") => format!("QC{:x}", self.process.tasks[0].id()),
            ("q", "Attached") => "0".into(),
            ("?", _) => self.stop(),
            ("g", _) => self.registers(),
            ("m", _) => {
                let (address, length) = protocol::range(rest)?;
                hex::encode(
                    &Some(self.process.memory(address, length.min(MOST_READ)))
                        .filter(|it| !it.is_empty())?,
                )
            }
            ("H", _) => {
                let id = rest
                    .strip_prefix('g')
                    .and_then(|id| u32::from_str_radix(id, 16).ok());
                self.task = self
                    .process
                    .tasks
                    .iter()
                    .find(|task| Some(task.id()) == id)
                    .unwrap_or(self.task);
                "OK".into()
            }
            ("T", id) => self.find(id).map(|_| "OK")?.into(),
            // gdb itself stops at breakpoints as it replays.
            ("Z" | "z", _) if rest.starts_with(['0', '1']) => "OK".into(),
            ("Q", "StartNoAckMode" | "btrace:bts" | "btrace:off") | ("D", _) => "OK".into(),
            ("v", _) if rest.starts_with("Kill") => "OK".into(),
            ("G" | "P" | "M" | "X", _) => return None,
            _ => String::new(),
        };
        Some(text.into())
    }
}

pub fn serve(process: &Process, mut input: impl BufRead, mut output: impl Write) -> io::Result<()> {
    let (mut stub, mut acknowledges) = (
        Stub {
            process,
            task: &process.tasks[0],
            object: Vec::new(),
        },
        true,
    );
    while let Some(request) = protocol::read(&mut input)?.filter(|request| request != "k") {
        if request.starts_with(['c', 'C', 's', 'S']) {
            let remark = format!(
                "O{}",
                hex::encode(b"The recording ends here. Only the reverse commands lead on.\n")
            );
            protocol::write(&mut output, acknowledges, remark.as_bytes())?;
            // A signal makes gdb give up a step that would never end.
            protocol::write(
                &mut output,
                false,
                format!("T02thread:{:x};", stub.task.id()).as_bytes(),
            )?;
            continue;
        }
        protocol::write(
            &mut output,
            acknowledges,
            &stub.answer(&request).unwrap_or(b"E01".into()),
        )?;
        acknowledges &= request != "QStartNoAckMode";
    }
    Ok(())
}
