// SPDX-License-Identifier: MIT OR Apache-2.0

//! Opens recordings and raw streams.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::SystemTime;

use hypertrace_perfdata::extra::Window;
use hypertrace_perfdata::read;

use super::Trace;
use super::load::{self, Loader};
use super::stream::{Stream, assemble};
use crate::code::{Binary, Bytes, Captured, Code, Identity, Mapping, Module, Search, span};

/// Why a trace cannot be opened.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The trace or an image cannot be read.
    #[error("cannot read {}", .0.display())]
    Io(PathBuf, #[source] io::Error),
    /// The trace's header is unusable.
    #[error("cannot read {}", .0.display())]
    Format(PathBuf, #[source] read::Error),
    /// A raw stream has no place at which decoding could begin.
    #[error("{} holds no PSB packet, so it is no Intel PT stream, or too short a one", .0.display())]
    NoSync(PathBuf),
}

/// An Intel processor, by its CPUID signature. It decides which errata are allowed for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are CPUID's")]
pub struct Cpu {
    pub family: u16,
    pub model: u8,
    pub stepping: u8,
}

impl FromStr for Cpu {
    type Err = String;

    /// Reads `FAMILY/MODEL` or `FAMILY/MODEL/STEPPING`, in decimal or with `0x`.
    fn from_str(text: &str) -> Result<Self, String> {
        let number = |word: &str| match word.trim().to_lowercase().strip_prefix("0x") {
            Some(hex) => u8::from_str_radix(hex, 16).ok(),
            None => word.trim().parse().ok(),
        };
        match text
            .split('/')
            .map(number)
            .collect::<Option<Vec<u8>>>()
            .as_deref()
        {
            Some(&[family, model]) => Ok(Self {
                family: family.into(),
                model,
                stepping: 0,
            }),
            Some(&[family, model, stepping]) => Ok(Self {
                family: family.into(),
                model,
                stepping,
            }),
            _ => Err("expected FAMILY/MODEL/STEPPING, such as 6/78/3 or 6/0x8f/8".into()),
        }
    }
}

impl Cpu {
    /// Reads `GenuineIntel,6,78,3`.
    pub(super) fn from_perf(identity: &[u8]) -> Option<Self> {
        let numbers = str::from_utf8(identity)
            .ok()?
            .strip_prefix("GenuineIntel,")?;
        numbers.replace(',', "/").parse().ok()
    }
}

/// Code that the user supplies. It takes precedence over what a recording says.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Image {
    /// An ELF file, with the address of its first page unless it is where it was linked.
    Elf(PathBuf, Option<u64>),
    /// A copy of memory, with its address.
    Memory(PathBuf, u64),
}

/// How to open a trace.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Input {
    /// Whether the file is a bare Intel PT stream, and not perf.data.
    pub raw: bool,
    /// The processor, if the file does not name it.
    pub cpu: Option<Cpu>,
    /// More code.
    pub images: Vec<Image>,
    /// Where to look for binaries.
    pub search: Search,
}

/// Maps a file. A pipe, which `-` may be too, is first copied to a temporary file.
fn map_input(path: &Path, raw: bool) -> io::Result<(Bytes, Option<SystemTime>)> {
    let mut source: Box<dyn Read> = if path == "-" {
        Box::new(io::stdin())
    } else {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        if metadata.is_file() {
            return Ok((Bytes::map_file(&file)?, metadata.modified().ok()));
        }
        Box::new(file)
    };
    let mut head = Vec::new();
    source.by_ref().take(8).read_to_end(&mut head)?;
    // Something else may never end.
    if !raw && matches!(read::Reader::new(&head), Err(read::Error::NotPerfData)) {
        return Ok((Bytes::new(head), None));
    }
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut head.chain(source), &mut copy)?;
    Ok((Bytes::map_file(&copy)?, None))
}

/// Unpacks the records that `perf record -z` compressed into a temporary file, as far as it can.
fn unpack(file: &Bytes, damage: &mut Option<String>) -> io::Result<Bytes> {
    let copy = tempfile::tempfile()?;
    let failure = read::unpack(file, io::BufWriter::new(&copy)).err();
    *damage = failure
        .map(|error| format!("cannot unpack all the records ({error}); showing those before"));
    Bytes::map_file(&copy)
}

impl Trace {
    /// Opens a perf.data file, or the folder that `perf record --kcore` makes.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::open_with(path, &Input::default())
    }

    /// Opens a trace of any kind. The path `-` is the standard input.
    pub fn open_with(path: impl AsRef<Path>, input: &Input) -> Result<Self, Error> {
        let mut path = path.as_ref().to_owned();
        let is_folder = path.join("data").is_file() && !input.raw;
        let kcore = is_folder.then(|| path.join("kcore_dir"));
        path.extend(is_folder.then_some("data"));
        let code = || {
            let mut code = Code::new(input.search.clone());
            code.kernel.folder = kcore.clone();
            code
        };
        let (file, recorded) =
            map_input(&path, input.raw).map_err(|error| Error::Io(path.clone(), error))?;
        let mut trace = if input.raw {
            if memchr::memmem::find(&file, &crate::flow::PSB).is_none() {
                return Err(Error::NoSync(path));
            }
            let mut trace = Self::new(code());
            trace.streams.push(Stream {
                stretches: assemble(&[(0, file)], &mut [], false),
                ..Stream::default()
            });
            trace
        } else {
            let (mut file, mut damage) = (
                load::File {
                    bytes: file,
                    unpacked: None,
                },
                None,
            );
            let mut loaded = Loader::load(&file, recorded, code());
            if loaded.as_ref().err() == Some(&read::Error::Compressed) {
                let unpacked = unpack(&file.bytes, &mut damage);
                file.unpacked = Some(unpacked.map_err(|error| Error::Io(path.clone(), error))?);
                loaded = Loader::load(&file, recorded, code());
            }
            let mut trace = loaded.map_err(|error| Error::Format(path, error))?;
            trace.warnings.extend(damage);
            trace
        };
        trace.cpu = input.cpu.or(trace.cpu);
        for image in &input.images {
            let (Image::Elf(path, _) | Image::Memory(path, _)) = image;
            add_image(&mut trace.code, image).map_err(|error| Error::Io(path.clone(), error))?;
        }
        Ok(trace)
    }
}

fn add_image(code: &mut Code, image: &Image) -> io::Result<()> {
    match image {
        Image::Elf(path, base) => {
            let binary = Binary::open_as(path, &std::path::absolute(path)?, code.search.clone())?;
            let slide = base.map_or(0, |base| base.wrapping_sub(binary.base));
            let segments: Vec<_> = (binary.segments.iter().filter(|segment| segment.executable))
                .map(|segment| (segment.address.wrapping_add(slide), segment.file.clone()))
                .collect();
            if segments.is_empty() {
                return Err(io::Error::other("it has no executable segment"));
            }
            let identity = Identity::new(Vec::new(), &code.search);
            let module = Arc::new(Module::file(path, identity, Some(binary)));
            for (address, file) in segments {
                let mapping = Mapping {
                    module: module.clone(),
                    bias: address.wrapping_sub(file.start),
                };
                let range = span(address, (file.end - file.start) as usize);
                code.overrides.map(range, Window::default(), &mapping);
            }
        }
        Image::Memory(path, address) => {
            let copy = Captured {
                address: *address,
                bytes: Bytes::map(path)?,
            };
            let module = Module::memory(&path.to_string_lossy(), *address, Vec::new());
            code.overrides
                .map(copy.range(), Window::default(), &Mapping::memory(module));
            code.overrides.add_original(copy);
        }
    }
    Ok(())
}
