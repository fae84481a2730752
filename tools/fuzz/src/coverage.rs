// SPDX-License-Identifier: MIT OR Apache-2.0

//! A session on one CPU, set up for a fuzzer's cycle.

use std::path::PathBuf;
use std::{io, process};

use hypertrace_device::{
    AddressRange, Buffer, Follow, FollowFlags, PtConditions, PtConfig, PtMode, PtOptions,
    RangeKind, Session,
};
use hypertrace_proc::cpus;

use crate::process::Layout;
use crate::{EdgeDecoder, Gap};

/// Whose edges count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// The calling thread: an in-process target.
    ThisThread,
    /// Every thread of this process: a persistent target.
    Process(u32),
    /// The children that this process forks from now on, but not the process itself: a fork
    /// server, which may be the caller.
    Children(u32),
}

/// What to trace, and where.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Whose edges count.
    pub target: Target,
    /// Paths or names (`libz`, `libz.so.1`) of the loaded files whose edges count, or names of
    /// functions (`parse`, `parse@libxml2`). Without any, the target's executable.
    pub modules: Vec<PathBuf>,
    /// The CPU. By default the first that the caller may run on and nobody else traces.
    pub cpu: Option<u32>,
    /// The most trace of one run, a power of two. 16 MiB by default.
    pub buffer_size: u64,
}

impl Options {
    /// The defaults for `target`.
    pub fn new(target: Target) -> Self {
        Self {
            target,
            modules: Vec::new(),
            cpu: None,
            buffer_size: 16 << 20,
        }
    }
}

/// Why tracing could not be set up, started or stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The module refused.
    #[error(transparent)]
    Device(#[from] hypertrace_device::Error),
    /// The target's code cannot be read.
    #[error("cannot read the code of process {pid}: {cause}")]
    Process {
        /// The target.
        pid: u32,
        /// The failure.
        cause: io::Error,
    },
    /// A chosen module is not loaded.
    #[error("the target has not loaded {wanted:?}; it has {loaded:?}")]
    NoModule {
        /// As the options name it.
        wanted: PathBuf,
        /// The names of those that are.
        loaded: Vec<PathBuf>,
    },
    /// The caller or the target cannot be kept on the CPU.
    #[error("cannot pin to a CPU: {0}")]
    Pinning(io::Error),
}

/// The edge coverage of one target, run after run.
///
/// ```
/// use hypertrace_fuzz::{Coverage, Error, Options, Target};
///
/// fn count_edges(inputs: &[&str]) -> Result<(), Error> {
///     let mut coverage = Coverage::open(&Options::new(Target::ThisThread))?;
///     let mut map = vec![0; 1 << 16];
///     for input in inputs {
///         map.fill(0);
///         coverage.start()?;
///         let number = input.parse::<f64>();
///         let gap = coverage.stop(&mut map)?;
///         let edges = map.iter().filter(|&&hits| hits > 0).count();
///         println!("{number:?} took {edges} edges; gap: {gap:?}");
///     }
///     Ok(())
/// }
///
/// if let Err(error) = count_edges(&["1", "-2.5e7", "x"]) {
///     println!("{error}");
/// }
/// ```
pub struct Coverage {
    session: Session,
    buffer: Buffer,
    decoder: EdgeDecoder,
    cpu: u32,
    /// The bytes of the last run; 0 while the processor may write.
    length: u64,
}

/// Takes the PT of `cpu`, and returns the ranges that it traces.
fn claim(
    session: &Session,
    cpu: u32,
    layout: &Layout,
    buffer_size: u64,
) -> hypertrace_device::Result<Vec<std::ops::Range<u64>>> {
    let filter = layout.filter(session.cpu_info(cpu)?.pt_ranges as usize);
    let ranges = filter.iter().map(|range| AddressRange {
        first: range.start,
        last: range.end - 1,
        kind: RangeKind::Filter,
    });
    let mut config = PtConfig::new(PtMode::Stop, buffer_size, PtOptions::USER);
    config.ranges = ranges.collect();
    session.set_cpus(&[cpu])?;
    session.pt_filter(&config)?;
    session.pt_enable_paused()?;
    Ok(filter)
}

impl Coverage {
    /// Claims a CPU's PT, pins the calling thread and the target to it, and reads the target's
    /// code. The target must have loaded its modules by now.
    pub fn open(options: &Options) -> Result<Self, Error> {
        // SAFETY: `gettid` has no preconditions.
        let thread = unsafe { libc::gettid() } as u32;
        let (pid, follow, flags) = match options.target {
            Target::ThisThread => (process::id(), Follow::Thread(thread), FollowFlags::empty()),
            Target::Process(pid) => (pid, Follow::Process(pid), FollowFlags::empty()),
            Target::Children(pid) => (pid, Follow::Process(pid), FollowFlags::CHILDREN_ONLY),
        };
        let layout = Layout::read(pid, &options.modules)?;
        let session = Session::open()?;
        session.follow(follow, flags)?;

        let candidates = match options.cpu {
            Some(cpu) => vec![cpu],
            None => cpus::allowed().map_err(Error::Pinning)?,
        };
        let mut candidates = candidates.into_iter().peekable();
        let (cpu, filter) = loop {
            let cpu = candidates.next().expect("a running thread has a CPU");
            match claim(&session, cpu, &layout, options.buffer_size) {
                Err(error) if error.errno() == libc::EBUSY && candidates.peek().is_some() => {}
                result => break (cpu, result?),
            }
        };
        let coverage = Self {
            buffer: session.pt_map(cpu)?,
            decoder: EdgeDecoder::new(layout.regions(&filter)?),
            session,
            cpu,
            length: 0,
        };
        // Last, so that a refusal leaves everybody where they were.
        if options.target != Target::ThisThread {
            cpus::pin_process(pid, &[cpu]).map_err(Error::Pinning)?;
        }
        cpus::pin(0, &[cpu]).map_err(Error::Pinning)?;
        Ok(coverage)
    }

    /// Forgets the last trace and starts a new one, with one system call.
    pub fn start(&mut self) -> Result<(), Error> {
        self.length = 0;
        Ok(self.session.pt_restart()?)
    }

    /// Stops tracing, with one system call, and adds the run's edges to `map`. The target may
    /// have crashed or been killed. Returns the gap, if the map may be incomplete.
    ///
    /// This neither allocates nor locks, so the handler of a crash may call it.
    pub fn stop(&mut self, map: &mut [u8]) -> Result<Option<Gap>, Error> {
        let size = self.session.pt_pause()?;
        self.length = size.bytes;
        // SAFETY: The trace is paused, and only `start` resumes it.
        let [trace, _] = unsafe { self.buffer.slices(0..self.length) };
        let gap = self.decoder.decode(trace, map);
        Ok(match size.conditions {
            PtConditions::FULL => Some(Gap::BufferFull),
            conditions if conditions.is_empty() => gap,
            _ => Some(Gap::Corrupt),
        })
    }

    /// The packets of the run that [`stop`](Self::stop) ended.
    pub fn trace(&self) -> &[u8] {
        // SAFETY: Unless the slice is empty the trace is paused, and `start` would end the borrow.
        unsafe { self.buffer.slices(0..self.length)[0] }
    }

    /// The decoder, which can say where in a map an edge falls.
    pub fn decoder(&self) -> &EdgeDecoder {
        &self.decoder
    }

    /// The CPU that was claimed.
    pub fn cpu(&self) -> u32 {
        self.cpu
    }
}
