// SPDX-License-Identifier: MIT OR Apache-2.0

//! Decodes Intel PT and LBR recordings into instructions, calls and time.
//!
//! [`Trace::open`] reads a perf.data file, and [`Trace::walk`] shows a visitor what each thread
//! did, as [`Event`]s. This example counts the calls in a raw stream:
//!
//! ```
//! use hypertrace_trace::{Entry, Event, Image, Input, Options, Selection, Trace};
//!
//! # let folder = tempfile::tempdir()?;
//! # let (code, stream) = (folder.path().join("code"), folder.path().join("stream"));
//! // call 0x1007; syscall; ret
//! std::fs::write(&code, b"\xe8\x02\0\0\0\x0f\x05\xc3")?;
//! // PSB, PSBEND, TIP.PGE 0x1000, a compressed return, TIP.PGD
//! std::fs::write(&stream, [&b"\x02\x82".repeat(8)[..], b"\x02\x23\x31\x00\x10\x06\x01"].concat())?;
//!
//! let mut input = Input::default();
//! input.raw = true;
//! input.images.push(Image::Memory(code, 0x1000));
//! let trace = Trace::open_with(&stream, &input)?;
//!
//! let mut calls = Vec::new();
//! trace.walk(&Selection::default(), &Options::default(), |context, event| {
//!     if let (Event::Enter(Entry::Call), Some(frame)) = (event, context.stack.last()) {
//!         calls.push(frame.function.name());
//!     }
//!     Ok(())
//! })?;
//! assert_eq!(calls, ["sub_7"]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![warn(missing_docs)]

mod code;
mod flow;
mod recording;
mod walk;

pub use code::{
    Binary, Found, Function, Inlined, Location, Module, Search, SourceLine, Sources, Symbolizer,
    View, functions_in_process, means_file, means_function, nearest_names,
};
pub use flow::Packet;
pub use hypertrace_perfdata::read::Branch;
pub use recording::{
    Cpu, Error, Image, Input, LbrOccasion, Live, Missed, PacketAt, Sample, Signal, Snapshot,
    Thread, Trace,
};
pub use walk::{
    Cause, Context, Engine, Entry, Event, Exit, Fold, Frame, Gap, Last, Options, Run, Selection,
    State,
};
