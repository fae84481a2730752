// SPDX-License-Identifier: MIT OR Apache-2.0

//! The kernel's live code: its text as patched, modules, BPF programs and trampolines.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::path::Path;
use std::time::Instant;
use std::{fs, io};

use anyhow::{Context, Result};
use hypertrace_perfdata::extra::{Content, Extra, Window};
use hypertrace_perfdata::write::Records;
use hypertrace_trace::Search;
use rangemap::RangeSet;

use super::cache::{Cache, replace_file};
use super::generated::{REST_FACTOR, Urgency};
use super::unnamed::UnnamedCode;
use crate::system::kallsyms::{KERNEL, Kallsyms};
use crate::system::kcore::Memory;
use crate::system::{PAGE_SIZE, elf, proc};

/// The `pid` of the kernel in our records.
pub const KERNEL_PID: u32 = u32::MAX;

pub fn build_id() -> Option<Vec<u8>> {
    elf::build_id_in_notes(&fs::read("/sys/kernel/notes").ok()?)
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

/// Code, with its address.
type Piece = (u64, Vec<u8>);

fn write_version(address: u64, since: Window, content: Content, records: &mut Records) {
    records.extra(Extra::Version {
        pid: KERNEL_PID,
        address,
        since,
        content,
    });
}

/// Writes code that has come `since`, or without that, code that was there at the first look.
fn write(pieces: &[Piece], since: Option<Window>, records: &mut Records) {
    for &(address, ref bytes) in pieces {
        match since {
            Some(since) => write_version(address, since, Content::Bytes(bytes), records),
            None => records.extra(Extra::Code {
                pid: KERNEL_PID,
                address,
                time: 0,
                bytes,
            }),
        }
    }
}

/// Names the file of a module, and saves it if that is a developer's, which the next build replaces.
fn identify(
    name: &str,
    address: u64,
    time: u64,
    cache: Option<&Cache>,
    records: &mut Records,
) -> Option<()> {
    let notes = fs::read(format!("/sys/module/{name}/notes/.note.gnu.build-id")).ok()?;
    let id = elf::build_id_in_notes(&notes)?;
    records.extra(Extra::FileId {
        pid: KERNEL_PID,
        address,
        time,
        id: &id,
    });
    let mut search = Search::default();
    (search.cache, search.debug) = (None, Vec::new());
    search.kernel_files(name, &id).into_iter().find_map(|path| {
        let file =
            proc::open_regular(&path).filter(|file| elf::build_id(file).as_ref() == Some(&id))?;
        cache?.add_copy(&path, &id, "debug", &file).ok()
    })
}

/// Names the files of all modules, for a recording that has their symbols but not their code.
pub fn identify_modules(symbols: &Kallsyms, records: &mut Records) {
    for (name, _) in modules(&fs::read_to_string("/proc/modules").unwrap_or_default()) {
        if let Some(code) = symbols.module(name) {
            identify(name, code.start, 0, None, records);
        }
    }
}

/// A module that has been copied and is still there.
struct Loaded {
    /// The pages that are sure to be its own.
    pages: Range<u64>,
    /// Where its functions start.
    code: RangeSet<u64>,
}

/// Copies the kernel's code into a recording, and follows as it comes and goes.
pub struct KernelCode {
    memory: Memory,
    cache: Option<Cache>,
    /// By name and address.
    modules: HashMap<(String, u64), Loaded>,
    unnamed: UnnamedCode,
    /// By address, when a generated function came and when it was copied.
    generated: HashMap<u64, (u64, u64)>,
    /// When the modules, and when the other code, was last looked at.
    looked: [u64; 2],
    next_look: Instant,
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
            cache: cache.cloned(),
            modules: HashMap::new(),
            generated: HashMap::new(),
            looked: [time; 2],
            unnamed: UnnamedCode::default(),
            next_look: Instant::now(),
        };
        let text = symbols
            .module(KERNEL)
            .context("/proc/kallsyms lacks _etext")?;
        records.kernel_mapping(text.clone(), text.start, "[kernel.kallsyms]_stext");
        let list = fs::read_to_string("/proc/modules").unwrap_or_default();
        let (lines, mut pieces) = code.copy(symbols, &list, |_| true, None, records);
        match code.copy_unnamed(None, records) {
            Some(unnamed) => pieces.extend(unnamed),
            None => note(
                "/proc/kcore does not lead to the kernel's page tables, so code without symbols, \
                 such as thunks and seccomp filters, will not decode"
                    .into(),
            ),
        }
        if let (Some(cache), Some(id)) = (cache, build_id()) {
            let folder = Path::new("[kernel.kcore]")
                .join(hex::encode(&id))
                .join(format!("{:x}", text.start));
            if let Err(error) = cache
                .folder(&folder)
                .and_then(|folder| save(&folder, &lines, &list, &joined(pieces)))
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
        since: Option<Window>,
        records: &mut Records,
    ) -> (String, Vec<Piece>) {
        let (lines, code) = symbols.select(&wanted);
        for (name, range) in modules(list).filter(|(name, _)| wanted(name)) {
            // The size in the list includes data, which lies elsewhere.
            let end = symbols
                .module(name)
                .map_or(0, |code| code.end)
                .clamp(range.start, range.end);
            records.kernel_mapping(range.start..end, 0, &format!("[{name}]"));
            // Where its last function ends is a guess, and what lies beyond may come to be used.
            let last = symbols.last_function(name).unwrap_or(range.start);
            let pages = range.start..last.clamp(range.start, end) & !(PAGE_SIZE - 1);
            let code = symbols.starts(name);
            if let Some(first) = code.first() {
                let time = since.map_or(0, |since| since.latest);
                identify(name, first.start, time, self.cache.as_ref(), records);
            }
            self.modules
                .insert((name.to_owned(), range.start), Loaded { pages, code });
        }
        let pieces = code
            .into_iter()
            .map(|range| (range.start, self.memory.read(range)));
        let pieces: Vec<_> = pieces.filter(|(_, bytes)| !bytes.is_empty()).collect();
        write(&pieces, since, records);
        let (pid, text) = (KERNEL_PID, lines.as_bytes());
        records.extra(match since {
            Some(since) => Extra::NewSymbols { pid, since, text },
            None => Extra::Symbols { pid, text },
        });
        (lines, pieces)
    }

    /// Copies what is new in all the executable memory that is not a module's.
    fn copy_unnamed(&mut self, since: Option<Window>, records: &mut Records) -> Option<Vec<Piece>> {
        let (start, mut pieces) = (Instant::now(), Vec::new());
        let mut code = self.memory.allocated_code()?;
        for module in self
            .modules
            .values()
            .filter(|module| !module.pages.is_empty())
        {
            code.remove(module.pages.clone());
        }
        for range in code {
            let bytes = self.memory.read(range.clone());
            let news = self.unnamed.news(range.start, &bytes).into_iter();
            pieces.extend(news.map(|new| (range.start + new.start as u64, bytes[new].to_vec())));
        }
        write(&pieces, since, records);
        self.next_look = Instant::now() + start.elapsed() * REST_FACTOR;
        Some(pieces)
    }

    /// Copies a function that the kernel generated at `time`. `now` reads the clock.
    pub fn add(
        &mut self,
        code: Range<u64>,
        time: u64,
        now: impl Fn() -> u64,
        records: &mut Records,
    ) {
        let bytes = self.memory.read(code.clone());
        self.generated.insert(code.start, (time, now()));
        write(&[(code.start, bytes)], Some(Window::at(time)), records);
    }

    /// Notes that such a function was freed at `time`. Tells whether that was before its copy.
    pub fn remove(&mut self, code: Range<u64>, time: u64, records: &mut Records) -> bool {
        let too_late = self
            .generated
            .remove(&code.start)
            .filter(|&(_, copied)| copied > time);
        if let Some((came, _)) = too_late {
            write_version(
                code.start,
                Window::at(came),
                Content::Unknown(code.end - code.start),
                records,
            );
        }
        too_late.is_some()
    }

    /// Copies the code that has come since the last look, and notes the modules that have gone.
    pub fn look(&mut self, time: u64, urgency: Urgency, records: &mut Records) {
        let since = |earliest| Window {
            earliest,
            latest: time,
        };
        let lately = since(std::mem::replace(&mut self.looked[0], time));
        let list = fs::read_to_string("/proc/modules").unwrap_or_default();
        let key = |(name, range): &(&str, Range<u64>)| (name.to_string(), range.start);
        let live: HashSet<_> = modules(&list).map(|module| key(&module)).collect();
        for (_, gone) in self.modules.extract_if(|module, _| !live.contains(module)) {
            for code in gone.code {
                write_version(
                    code.start,
                    lately,
                    Content::Freed(code.end - code.start),
                    records,
                );
                self.unnamed.forget(code);
            }
        }
        let is_new = |module: &_| !self.modules.contains_key(&key(module));
        let new: Vec<_> = modules(&list)
            .filter(is_new)
            .map(|(name, _)| name)
            .collect();
        if let Some(Ok(symbols)) = (!new.is_empty()).then(Kallsyms::read) {
            self.copy(
                &symbols,
                &list,
                |name| new.contains(&name),
                Some(lately),
                records,
            );
        }
        // A module's thunks lie outside it.
        if urgency == Urgency::Last || !new.is_empty() || self.next_look <= Instant::now() {
            let lately = since(std::mem::replace(&mut self.looked[1], time));
            self.copy_unnamed(Some(lately), records);
        }
    }
}

/// The same code in order, in pieces that do not touch.
fn joined(mut pieces: Vec<Piece>) -> Vec<Piece> {
    pieces.sort_by_key(|&(address, _)| address);
    pieces.dedup_by(|(address, bytes), (start, earlier)| {
        let shared = (*start + earlier.len() as u64).checked_sub(*address);
        shared.is_some_and(|shared| {
            earlier.extend(bytes.get(shared as usize..).unwrap_or_default());
            true
        })
    });
    pieces
}

/// Writes the three files of `perf buildid-cache --kcore`.
fn save(folder: &Path, kallsyms: &str, modules: &str, pieces: &[Piece]) -> io::Result<()> {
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
