// SPDX-License-Identifier: MIT OR Apache-2.0

//! The registers and the memory in a core file of x86-64.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use memmap2::Mmap;
use object::LittleEndian as LE;
use object::elf::{EM_X86_64, ET_CORE, FileHeader64, NT_FPREGSET, NT_PRSTATUS, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};

/// Offsets in `elf_prstatus`.
const TID: usize = 32;
const REGISTERS: usize = 112;
const RIP: usize = 16;
/// Where gdb's registers are among the kernel's: those of 64 bits, those of 32, and the last three.
const WIDE: [usize; 17] = [10, 5, 11, 12, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, RIP];
const NARROW: [usize; 7] = [18, 17, 20, 23, 24, 25, 26];
const LAST: [usize; 3] = [15, 21, 22];

pub struct CoreThread {
    pub tid: u32,
    general: [u64; 27],
    /// As `fxsave` writes them.
    vector: Option<[u8; 512]>,
}

impl CoreThread {
    fn parse(status: &[u8]) -> Option<Self> {
        let words: &[[u8; 8]; 27] = status.get(REGISTERS..)?.as_chunks().0.first_chunk()?;
        Some(Self {
            tid: u32::from_le_bytes(*status[TID..].first_chunk()?),
            general: words.map(u64::from_le_bytes),
            vector: None,
        })
    }

    pub fn next(&self) -> u64 {
        self.general[RIP]
    }

    /// As gdb's `g` packet has them. The x87's are left unavailable.
    pub fn registers(&self) -> String {
        let some = |indices: &[usize], width| {
            String::from_iter(
                indices
                    .iter()
                    .map(|&index| hex::encode(&self.general[index].to_le_bytes()[..width])),
            )
        };
        let vector = self.vector.map_or("xx".repeat(260), |saved| {
            hex::encode(&saved[160..416]) + &hex::encode(&saved[24..28])
        });
        [
            some(&WIDE, 8),
            some(&NARROW, 4),
            "xx".repeat(8 * 10 + 8 * 4),
            vector,
            some(&LAST, 8),
        ]
        .concat()
    }
}

pub struct Core {
    pub path: PathBuf,
    bytes: Mmap,
    pub threads: Vec<CoreThread>,
}

/// The segments of a core file or a binary.
pub fn segments(bytes: &[u8]) -> &[object::elf::ProgramHeader64<LE>] {
    FileHeader64::<LE>::parse(bytes)
        .and_then(|header| header.program_headers(LE, bytes))
        .unwrap_or_default()
}

impl Core {
    pub fn open(path: &Path) -> Result<Self> {
        // SAFETY: Like any reader of a mapped file, we rely on it not being cut short meanwhile.
        let bytes = File::open(path)
            .and_then(|file| unsafe { Mmap::map(&file) })
            .with_context(|| format!("cannot read {}", path.display()))?;
        let header = FileHeader64::<LE>::parse(&*bytes)
            .ok()
            .filter(|it| it.e_type(LE) == ET_CORE && it.e_machine(LE) == EM_X86_64);
        header.with_context(|| {
            format!(
                "{} is not a core file of x86-64; if it is compressed, unpack it first",
                path.display()
            )
        })?;
        let mut threads = Vec::<CoreThread>::new();
        let notes = segments(&bytes)
            .iter()
            .filter_map(|segment| segment.notes(LE, &*bytes).ok()?);
        for note in notes.flat_map(|notes| notes.map_while(Result::ok)) {
            match (note.n_type(LE), threads.last_mut()) {
                (NT_PRSTATUS, _) => threads.extend(CoreThread::parse(note.desc())),
                (NT_FPREGSET, Some(thread)) => thread.vector = note.desc().first_chunk().copied(),
                _ => {}
            }
        }
        Ok(Self {
            path: path.into(),
            bytes,
            threads,
        })
    }

    /// The memory from `address` on, as far as one segment has it.
    pub fn memory(&self, address: u64) -> Option<&[u8]> {
        segments(&self.bytes)
            .iter()
            .filter(|segment| segment.p_type(LE) == PT_LOAD)
            .find_map(|segment| {
                let offset = address.checked_sub(segment.p_vaddr(LE))?;
                segment
                    .data(LE, &*self.bytes)
                    .ok()?
                    .get(offset as usize..)
                    .filter(|rest| !rest.is_empty())
            })
    }
}
