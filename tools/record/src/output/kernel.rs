// SPDX-License-Identifier: MIT OR Apache-2.0

//! The kernel's live code: its text as patched, modules, BPF programs and trampolines.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use hypertrace_perfdata::extra::Extra;
use hypertrace_perfdata::write::Records;
use object::{Object, ObjectSegment};

use super::cache::{Cache, hex, replace_file};
use crate::system::kallsyms::{KERNEL, Kallsyms};
use crate::system::{PAGE_SIZE, elf};

/// The `pid` of the kernel in our records.
pub const KERNEL_PID: u32 = u32::MAX;

pub fn build_id() -> Option<Vec<u8>> {
    elf::build_id_in_notes(&fs::read("/sys/kernel/notes").ok()?)
}

/// `/proc/kcore`.
struct Memory {
    file: File,
    /// Ranges of addresses, with their offsets in the file.
    segments: Vec<(Range<u64>, u64)>,
}

impl Memory {
    fn open() -> Result<Self> {
        let context = "cannot read the kernel's code from /proc/kcore, which takes root";
        let file = File::open("/proc/kcore").context(context)?;
        let mut headers = vec![0; 64 << 10];
        file.read_exact_at(&mut headers, 0).context(context)?;
        let core = object::File::parse(&*headers).context(context)?;
        let segments = core.segments().map(|segment| {
            let (offset, size) = segment.file_range();
            (
                segment.address()..segment.address().saturating_add(size),
                offset,
            )
        });
        Ok(Self {
            segments: segments.collect(),
            file,
        })
    }

    /// As much of `range` as can be read from its start, less the empty pages at its end.
    fn read(&self, range: Range<u64>) -> Vec<u8> {
        let Some((segment, offset)) = self
            .segments
            .iter()
            .find(|(segment, _)| segment.contains(&range.start))
        else {
            return Vec::new();
        };
        let mut bytes = vec![0; (range.end.min(segment.end) - range.start) as usize];
        // Whatever a failure leaves unread stays zero.
        let _ = self
            .file
            .read_exact_at(&mut bytes, offset + (range.start - segment.start));
        let used = bytes
            .iter()
            .rposition(|&byte| byte != 0)
            .map_or(0, |last| last + 1);
        bytes.truncate(used.next_multiple_of(PAGE_SIZE as usize));
        bytes
    }

    /// The used pages of the pools from which the kernel hands out executable memory. They also
    /// hold code without symbols, such as seccomp filters. No file lists them, but they fill up
    /// from the start, so a pool is known by the filler in its last page.
    fn pooled_code(&self) -> Vec<Range<u64>> {
        const MODULE_AREA: Range<u64> = 0xffff_ffff_c000_0000..0xffff_ffff_ff00_0000;
        const POOL_SIZE: u64 = 2 << 20;
        const INT3: u8 = 0xcc;
        let is_pool = |&start: &u64| {
            let last = self.read(start + POOL_SIZE - PAGE_SIZE..start + POOL_SIZE);
            last == [INT3; PAGE_SIZE as usize]
        };
        let mut used = Vec::new();
        for start in MODULE_AREA.step_by(POOL_SIZE as usize).filter(is_pool) {
            let bytes = self.read(start..start + POOL_SIZE);
            for (index, page) in (0..).zip(bytes.chunks(PAGE_SIZE as usize)) {
                if page.iter().any(|&byte| byte != INT3 && byte != 0) {
                    used.push(start + index * PAGE_SIZE..start + (index + 1) * PAGE_SIZE);
                }
            }
        }
        used
    }
}

/// The name and the place of each module that has finished loading, in the text of `/proc/modules`.
fn modules(text: &str) -> impl Iterator<Item = (&str, Range<u64>)> {
    text.lines()
        .filter(|line| line.contains(" Live "))
        .filter_map(|line| {
            let fields: Vec<_> = line.split_whitespace().collect();
            let start = u64::from_str_radix(fields.get(5)?.strip_prefix("0x")?, 16).ok()?;
            Some((
                fields[0],
                start..start.checked_add(fields[1].parse().ok()?)?,
            ))
        })
}

/// Copies the kernel's code into a recording, and follows as it grows.
pub struct KernelCode {
    memory: Memory,
    /// The modules that have been copied, by name and address.
    copied: HashSet<(String, u64)>,
}

impl KernelCode {
    /// Copies all that there is now. perf only reads it from its cache, so it goes there too.
    pub fn new(
        symbols: &Kallsyms,
        time: u64,
        cache: Option<&Cache>,
        records: &mut Records,
        note: &dyn Fn(String),
    ) -> Result<Self> {
        let mut code = Self {
            memory: Memory::open()?,
            copied: HashSet::new(),
        };
        let text = symbols
            .module(KERNEL)
            .context("/proc/kallsyms lacks _etext")?;
        records.kernel_mapping(text.clone(), text.start, "[kernel.kallsyms]_stext");
        let list = fs::read_to_string("/proc/modules").unwrap_or_default();
        let (lines, pieces) = code.copy(symbols, &list, |_| true, time, records);
        if let (Some(cache), Some(id)) = (cache, build_id()) {
            let folder = Path::new("[kernel.kcore]")
                .join(hex(&id))
                .join(format!("{:x}", text.start));
            if let Err(error) = cache
                .folder(&folder)
                .and_then(|folder| save(&folder, &lines, &list, &pieces))
            {
                note(format!(
                    "cannot save the kernel's code in {} for perf: {error}",
                    cache.0.display()
                ));
            }
        }
        Ok(code)
    }

    fn copy(
        &mut self,
        symbols: &Kallsyms,
        list: &str,
        wanted: impl Fn(&str) -> bool,
        time: u64,
        records: &mut Records,
    ) -> (String, Vec<(u64, Vec<u8>)>) {
        for (name, range) in modules(list).filter(|(name, _)| wanted(name)) {
            self.copied.insert((name.to_owned(), range.start));
            // The size in the list includes data, which lies elsewhere.
            let end = symbols
                .module(name)
                .map_or(0, |code| code.end)
                .clamp(range.start, range.end);
            records.kernel_mapping(range.start..end, 0, &format!("[{name}]"));
        }
        let (lines, mut code) = symbols.select(&wanted);
        if wanted(KERNEL) {
            code.extend(self.memory.pooled_code());
        }
        records.extra(Extra::Symbols {
            pid: KERNEL_PID,
            text: lines.as_bytes(),
        });
        let pieces = code
            .into_iter()
            .map(|range| (range.start, self.memory.read(range)));
        let pieces: Vec<_> = pieces.filter(|(_, bytes)| !bytes.is_empty()).collect();
        for &(address, ref bytes) in &pieces {
            records.extra(Extra::Code {
                pid: KERNEL_PID,
                address,
                time,
                bytes,
            });
        }
        (lines, pieces)
    }

    /// Copies code that the kernel has just generated.
    pub fn add(&self, address: u64, size: u32, time: u64, records: &mut Records) {
        let bytes = &self
            .memory
            .read(address..address.saturating_add(size.into()));
        records.extra(Extra::Code {
            pid: KERNEL_PID,
            address,
            time,
            bytes,
        });
    }

    /// Copies the modules that have been loaded since.
    pub fn add_new_modules(&mut self, time: u64, records: &mut Records) {
        let list = fs::read_to_string("/proc/modules").unwrap_or_default();
        let is_new = |(name, range): &(&str, Range<u64>)| {
            !self.copied.contains(&(name.to_string(), range.start))
        };
        let new: Vec<_> = modules(&list)
            .filter(is_new)
            .map(|(name, _)| name)
            .collect();
        if let Some(Ok(symbols)) = (!new.is_empty()).then(Kallsyms::read) {
            self.copy(&symbols, &list, |name| new.contains(&name), time, records);
        }
    }
}

/// Writes the three files of `perf buildid-cache --kcore`.
fn save(folder: &Path, kallsyms: &str, modules: &str, pieces: &[(u64, Vec<u8>)]) -> io::Result<()> {
    let extents: Vec<_> = pieces
        .iter()
        .map(|(address, bytes)| (*address, bytes.len() as u64))
        .collect();
    let mut core = elf::core_headers(&extents);
    pieces.iter().for_each(|(_, bytes)| core.extend(bytes));
    for (name, content) in [
        ("kcore", &core[..]),
        ("modules", modules.as_bytes()),
        ("kallsyms", kallsyms.as_bytes()),
    ] {
        replace_file(&folder.join(name), content)?;
    }
    Ok(())
}
