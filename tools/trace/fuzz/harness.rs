// SPDX-License-Identifier: MIT OR Apache-2.0

//! What the fuzz targets do with an input. The tests replay `findings/TARGET/` through it too.

use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use hypertrace_trace::{Binary, Event, Image, Input, Last, Options, Selection, Symbolizer, Trace};
use tempfile::TempDir;

const CODE_ADDRESS: u64 = 0x7f00_1234_0000;

/// A folder for the input, outside which no binary is looked for.
struct Sandbox(TempDir);

impl Sandbox {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn file(&self, name: &str, bytes: &[u8]) -> PathBuf {
        let path = self.0.path().join(name);
        fs::write(&path, bytes).unwrap();
        path
    }

    fn input(&self) -> Input {
        let mut input = Input::default();
        input.search.root = Some(self.0.path().into());
        input.search.cache = None;
        input.search.debug.clear();
        input
    }
}

/// Reads everything, whole and through a selection, and checks that the stacks are balanced.
fn exercise(trace: &Trace) {
    let mut narrow = Selection::default();
    narrow.time = trace
        .start_time()
        .map(|start| start.saturating_add(1000)..start.saturating_add(1_000_000));
    narrow.last = Some(Last::Instructions(50));
    for (selection, blocks) in [(Selection::default(), false), (narrow, true)] {
        let mut options = Options::default();
        (options.threads, options.blocks) = (NonZeroUsize::MIN, blocks);
        let mut depths = vec![0; trace.threads().len()];
        let walked = trace.walk(&selection, &options, |context, event| {
            let depth = &mut depths[context.thread.index()];
            *depth += usize::from(matches!(event, Event::Enter(_)));
            assert_eq!(context.stack.len(), *depth);
            *depth -= usize::from(matches!(event, Event::Leave { .. }));
            if let Event::Run(run) = event {
                context.disassemble(run);
            }
            Ok(())
        });
        walked.unwrap();
        assert!(depths.iter().all(|&depth| depth == 0));
    }
    let all = Selection::default();
    trace.packets(&all, |_| Ok(())).unwrap();
    for sample in trace.samples(&all) {
        trace.locate(sample.view, sample.branches[0].to).to_string();
    }
}

/// A perf.data file.
pub fn recording(bytes: &[u8]) {
    let sandbox = Sandbox::new();
    if let Ok(trace) = Trace::open_with(sandbox.file("trace", bytes), &sandbox.input()) {
        exercise(&trace);
    }
}

/// 256 bytes of code, and then the packets that follow a PSB which points to it.
pub fn stream(bytes: &[u8]) {
    let (code, packets) = bytes.split_at(bytes.len().min(256));
    let psb = [
        &b"\x02\x82".repeat(8)[..],
        b"\x99\x01\xdd",
        &CODE_ADDRESS.to_le_bytes(),
        b"\x02\x23",
    ]
    .concat();
    let sandbox = Sandbox::new();
    let mut input = sandbox.input();
    input.raw = true;
    // With a processor, libipt gets its turn after a gap.
    input.cpu = "6/94/3"
        .parse()
        .ok()
        .filter(|_| bytes.len().is_multiple_of(2));
    input
        .images
        .push(Image::Memory(sandbox.file("code", code), CODE_ADDRESS));
    exercise(&Trace::open_with(sandbox.file("trace", &[&psb, packets].concat()), &input).unwrap());
}

/// An ELF file, or the text of `/proc/kallsyms`.
pub fn binary(bytes: &[u8]) {
    let sandbox = Sandbox::new();
    let mut symbolizer = Symbolizer::new();
    symbolizer.kernel(&String::from_utf8_lossy(bytes));
    symbolizer.locate(0xffff_ffff_8100_0000).to_string();
    let path = sandbox.file("binary", bytes);
    if let Ok(binary) = Binary::open(&path) {
        binary.find("main");
        symbolizer.map(0..1 << 40, 0, path);
        for code in binary.code() {
            symbolizer.locate(code.start).to_string();
        }
    }
}
