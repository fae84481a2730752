// SPDX-License-Identifier: MIT OR Apache-2.0

//! Saves programs and libraries while they exist, and tells of those that it cannot.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use hypertrace_perfdata::read::{Mapping, Record};
use hypertrace_trace::{Binary, Search};

use super::cache::Cache;
use crate::sideband::Entry;
use crate::system::proc;

/// The most that is copied while a target runs on, and its trace has to be read.
const QUICK_COPY: u64 = 16 << 20;

/// Which binaries go to the cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    All,
    /// Those that cannot be opened by their paths.
    Hidden,
    Nothing,
}

impl Keep {
    pub fn all_if(is_wanted: bool) -> Self {
        if is_wanted { Self::All } else { Self::Nothing }
    }
}

/// How a recording names a file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Id {
    Build(Vec<u8>),
    /// For a file without a build id.
    Digest(Vec<u8>),
    /// It is no ELF file, so its code is copied from memory.
    Memory,
}

impl Id {
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Build(bytes) | Self::Digest(bytes) => bytes,
            Self::Memory => &[],
        }
    }

    fn of(binary: &Binary) -> Self {
        match binary.build_id() {
            [] => Self::Digest(binary.digest().into()),
            // perf has no room for more.
            id => Self::Build(id[..id.len().min(20)].into()),
        }
    }

    fn of_file(file: &File) -> Self {
        Binary::read(file, "".as_ref(), Search::default()).map_or(Self::Memory, |it| Self::of(&it))
    }
}

/// Changes whenever a file does.
type Fingerprint = (u64, u64, u64, i64, i64);

fn fingerprint(data: &Metadata) -> Fingerprint {
    (
        data.dev(),
        data.ino(),
        data.len(),
        data.ctime(),
        data.ctime_nsec(),
    )
}

/// Whether `path` leads to `file`.
pub fn is_at(file: &File, path: &Path) -> bool {
    let identity = |data: io::Result<Metadata>| data.ok().map(|data| (data.dev(), data.ino()));
    identity(fs::metadata(path)).is_some_and(|there| identity(file.metadata()) == Some(there))
}

/// A file that has been found.
struct Seen {
    path: PathBuf,
    /// Until it is in the cache. That keeps it from vanishing, though not from being overwritten.
    file: Option<File>,
}

pub struct Binaries {
    cache: Option<Cache>,
    keep: Keep,
    /// Whether the target waits while its code is saved.
    pub holds: bool,
    seen: BTreeMap<Id, Seen>,
    ids: HashMap<Fingerprint, Id>,
    /// By what the kernel's records say in place of a build id: what was last found there.
    by_inode: HashMap<[u64; 3], Id>,
    /// When each process last mapped each inode, among the records at hand.
    last_mapped: HashMap<(u32, [u64; 3]), u64>,
    /// Paths with their build ids.
    pub listed: BTreeSet<(Vec<u8>, Vec<u8>)>,
    /// What the user should know, and does not yet.
    pub complaints: Vec<String>,
}

impl Binaries {
    pub fn new(keep: Keep) -> Self {
        Self {
            cache: Cache::new().filter(|_| keep != Keep::Nothing),
            keep,
            holds: false,
            seen: BTreeMap::new(),
            ids: HashMap::new(),
            by_inode: HashMap::new(),
            last_mapped: HashMap::new(),
            listed: BTreeSet::new(),
            complaints: Vec::new(),
        }
    }

    /// The cache, if everything is to go there.
    pub fn cache(&self) -> Option<&Cache> {
        self.cache.as_ref().filter(|_| self.keep == Keep::All)
    }

    /// Looks ahead through the records that are to come next.
    pub fn expect(&mut self, records: &[u8]) {
        self.last_mapped =
            HashMap::from_iter(
                Entry::all(records).filter_map(|entry| match entry.record()? {
                    Record::Mapping(mapping) => {
                        Some(((mapping.pid?, mapping.inode), entry.stamp().time))
                    }
                    _ => None,
                }),
            );
    }

    /// Identifies the file of a mapping that was made at `time`, `age` ago, and saves it if that is due.
    pub fn secure(&mut self, pid: u32, mapping: &Mapping, time: u64, age: Duration) -> Option<Id> {
        let is_there = |map: &proc::Map| {
            map.range.contains(&mapping.start) && map.identity.1 == mapping.inode[1]
        };
        // The times of files are the last resort, since a file server has its own clock.
        let is_current = mapping.inode == [0; 3]
            || self.last_mapped.get(&(pid, mapping.inode)) == Some(&time)
                && proc::maps(pid).iter().any(is_there);
        let age = (!is_current).then_some(age);
        let path = Path::new(OsStr::from_bytes(mapping.path));
        let stated =
            Some(Id::Build(mapping.build_id.into())).filter(|_| !mapping.build_id.is_empty());
        let id = match stated {
            Some(id) if self.seen.contains_key(&id) => Some(id),
            stated => match self.find(pid, mapping, stated.as_ref(), age) {
                Some((id, file)) => {
                    self.add(pid, path, &id, file);
                    Some(id)
                }
                None => self.give_up(
                    path,
                    stated.or_else(|| self.by_inode.get(&mapping.inode).cloned()),
                ),
            },
        }?;
        if mapping.inode != [0; 3] {
            self.by_inode.insert(mapping.inode, id.clone());
        }
        if let Id::Build(id) = &id {
            self.listed.insert((mapping.path.into(), id.clone()));
        }
        Some(id)
    }

    fn find(
        &mut self,
        pid: u32,
        mapping: &Mapping,
        stated: Option<&Id>,
        age: Option<Duration>,
    ) -> Option<(Id, File)> {
        let (range, [_, inode, _]) = (
            mapping.start..mapping.start.saturating_add(mapping.size),
            mapping.inode,
        );
        let mapped = age.and_then(|age| SystemTime::now().checked_sub(age));
        let mut names =
            proc::mapped_file_names(pid, &range, OsStr::from_bytes(mapping.path).as_ref());
        names.find_map(|name| {
            let file = proc::open_regular(&name)?;
            let data = file.metadata().ok()?;
            // Without a build id, only the inode and its time rule out that this is a successor.
            let changed = SystemTime::UNIX_EPOCH
                + Duration::new(data.ctime().try_into().ok()?, data.ctime_nsec() as u32);
            let is_newer = mapped.is_some_and(|mapped| {
                changed > mapped && data.modified().is_ok_and(|it| it > mapped)
            });
            if stated.is_none()
                && !mapping.access.is_shared
                && (inode != 0 && inode != data.ino() || is_newer)
            {
                return None;
            }
            let id = self
                .ids
                .entry(fingerprint(&data))
                .or_insert_with(|| Id::of_file(&file));
            stated
                .is_none_or(|stated| stated == id)
                .then(|| (id.clone(), file))
        })
    }

    fn give_up(&mut self, path: &Path, id: Option<Id>) -> Option<Id> {
        let is_kept = |id: &Id| {
            self.seen.contains_key(id)
                || self
                    .cache
                    .as_ref()
                    .is_some_and(|cache| cache.has(id.bytes(), "elf"))
        };
        if !id
            .as_ref()
            .is_some_and(|id| *id == Id::Memory || is_kept(id))
        {
            let remedy = match self.holds {
                true => "reading another process's files may take root",
                false => "a target that is held waits until its files are saved",
            };
            let path = path.display();
            self.complaints.push(format!(
                "{path} could not be opened in time, so its code will be missing; {remedy}"
            ));
        }
        id
    }

    fn add(&mut self, pid: u32, path: &Path, id: &Id, file: File) {
        if *id == Id::Memory || self.seen.contains_key(id) {
            return;
        }
        let is_wanted = self.keep == Keep::All || !is_at(&file, path);
        let is_quick = self.holds || file.metadata().is_ok_and(|data| data.len() <= QUICK_COPY);
        let mut is_saved = false;
        if let Some(cache) = self.cache.as_ref().filter(|_| is_wanted) {
            let saved =
                add_debug_files(cache, pid, path, id, &file).and_then(|()| match is_quick {
                    true => cache.add_binary(path, id.bytes(), &file),
                    false => Ok(()),
                });
            is_saved = is_quick && saved.is_ok();
            self.complaints
                .extend(saved.err().map(|error| cache.complaint(&error)));
        }
        let (path, file) = (path.to_owned(), (!is_saved).then_some(file));
        self.seen.insert(id.clone(), Seen { path, file });
    }

    /// Saves what was put off, and complains of what is neither saved nor still in its place.
    pub fn finish(&mut self) {
        for (id, Seen { path, file }) in std::mem::take(&mut self.seen) {
            let Some(file) = file else { continue };
            let is_intact = |file: &File| {
                let known = file
                    .metadata()
                    .ok()
                    .and_then(|data| self.ids.get(&fingerprint(&data)).cloned());
                known.unwrap_or_else(|| Id::of_file(file)) == id
            };
            let cache = self.cache.as_ref().filter(|_| is_intact(&file));
            let is_in_place = || proc::open_regular(&path).is_some_and(|there| is_intact(&there));
            let is_wanted = self.keep == Keep::All || !is_in_place();
            let saved = cache.filter(|_| is_wanted).map(|cache| {
                cache
                    .add_binary(&path, id.bytes(), &file)
                    .map_err(|error| cache.complaint(&error))
            });
            if saved != Some(Ok(())) && !is_in_place() {
                let remedy = if self.keep == Keep::Nothing {
                    "; record without --no-cache"
                } else {
                    ""
                };
                let path = path.display();
                self.complaints.push(format!("{path} is not at that path any more and was not saved, so its code will be missing{remedy}"));
            }
            self.complaints.extend(saved.and_then(Result::err));
        }
    }
}

/// Saves the debug files that the process sees, unless a package has installed them here too.
fn add_debug_files(cache: &Cache, pid: u32, path: &Path, id: &Id, file: &File) -> io::Result<()> {
    let (mut search, root) = (Search::default(), proc::root_of(pid));
    search.root = root.exists().then(|| root.clone());
    search.cache = None;
    let found = Binary::read(file, path, search)?.debug_paths();
    for (index, (found, build_id)) in found.into_iter().flatten().enumerate() {
        let inside = Path::new("/").join(found.strip_prefix(&root).unwrap_or(&found));
        let debug = File::open(&found)?;
        if !(inside.starts_with("/usr") && is_at(&debug, &inside)) {
            let key = if index == 0 && build_id.is_empty() {
                id.bytes()
            } else {
                &build_id
            };
            cache.add_copy(path, key, "debug", &debug)?;
        }
    }
    Ok(())
}
