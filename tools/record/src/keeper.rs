// SPDX-License-Identifier: MIT OR Apache-2.0

//! A process that keeps the side band of a persistent session, which has no recorder.
//!
//! Without it, a trace could not be decoded once its processes have exited. It holds no file of
//! the device, so the module can be removed, and it ends with the session.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hypertrace_device::{Session, SessionState};
use hypertrace_perfdata::read::Record;

use crate::sideband::{self, Entry, Recent, RecentSwitches, SideBand};
use crate::system;
use crate::system::perf::{Reports, Timebase};
use crate::target::Tasks;

const SEND: u8 = b's';
const QUIT: u8 = b'q';
/// The memory for mappings and tasks, beyond which the oldest are forgotten.
const MOST_BYTES: usize = 32 << 20;
const SESSION_CHECK: Duration = Duration::from_secs(30);
const PATIENCE: Duration = Duration::from_secs(30);

fn address(session: u32) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("hypertrace/{session}"))
}

/// Anyone can take or call an abstract socket, so both ends check the other.
fn trusted(stream: UnixStream, owner: u32) -> Option<UnixStream> {
    let peer = rustix::net::sockopt::socket_peercred(&stream).ok()?.uid;
    stream
        .set_read_timeout(Some(PATIENCE))
        .and(stream.set_write_timeout(Some(PATIENCE)))
        .ok()?;
    (peer.is_root() || peer.as_raw() == owner).then_some(stream)
}

fn ask(session: &Session, request: u8) -> Option<Vec<u8>> {
    let session = session.describe().ok()?;
    let mut stream = trusted(
        UnixStream::connect_addr(&address(session.id).ok()?).ok()?,
        session.uid,
    )?;
    let mut answer = Vec::new();
    stream
        .write_all(&[request])
        .and_then(|()| stream.read_to_end(&mut answer))
        .ok()?;
    Some(answer)
}

/// The side band of a persistent session: its keeper's, or else what `/proc` shows now.
pub(crate) fn side_band(session: &Session) -> Result<Vec<u8>> {
    let described = session.describe()?;
    Ok(ask(session, SEND).unwrap_or_else(|| {
        let tasks = Tasks::running(described.follow, false);
        let mut records = sideband::present_state(tasks, &[]);
        // With no word of switches, all that is known is the process.
        for (pid, &cpu) in tasks.pid().into_iter().cycle().zip(&described.cpus) {
            records.running(hypertrace_perfdata::write::Stamp {
                pid,
                tid: pid,
                cpu,
                time: 0,
            });
        }
        records.as_bytes().to_vec()
    }))
}

/// Tells the device's node from the one that a reloaded module makes.
fn device_identity() -> Option<u64> {
    std::fs::metadata("/dev/hypertrace")
        .ok()
        .map(|data| data.ino())
}

/// The keeper of a persistent session.
pub struct Keeper {
    id: u32,
    owner: u32,
    listener: UnixListener,
    band: SideBand,
    lasting: Recent,
    switches: RecentSwitches,
}

impl Keeper {
    /// Begins to keep the side band of session `id`, in place of any other keeper. `children`
    /// is whether the session follows them.
    pub fn new(id: u32, children: bool) -> Result<Self> {
        let session = Session::attach(id)?;
        Self::dismiss(&session);
        let listener =
            UnixListener::bind_addr(&address(id)?).context("cannot listen for `pt save`")?;
        let described = session.describe()?;
        let has_pt = described.state.contains(SessionState::PT);
        let tasks = Tasks::running(described.follow, children);
        let band = SideBand::open(
            Timebase::new(session.info()?.tsc_khz)?,
            tasks,
            Reports {
                tasks: true,
                switches: has_pt,
                kernel_code: has_pt,
            },
        )?;
        let switches = RecentSwitches::new(session.pt_setup()?.config.buffer_size);
        let mut keeper = Self {
            id,
            owner: described.uid,
            listener,
            band,
            lasting: Recent::default(),
            switches,
        };
        keeper.keep(
            sideband::present_state(tasks, if has_pt { &described.cpus } else { &[] }).as_bytes(),
        );
        Ok(keeper)
    }

    /// Ends the keeper of `session`, if it has one.
    pub fn dismiss(session: &Session) {
        ask(session, QUIT);
    }

    fn keep(&mut self, records: &[u8]) {
        for entry in Entry::all(records) {
            match entry.record() {
                Some(Record::Switch { .. }) => self.switches.push(entry.stamp().cpu, entry),
                _ => self.lasting.push(entry, MOST_BYTES),
            }
        }
    }

    /// Serves until it is dismissed, or the session or the module has gone.
    pub fn serve(mut self) -> Result<()> {
        let (device, mut checked) = (device_identity(), Instant::now());
        while device_identity() == device {
            let files = [self.listener.as_fd()].into_iter().chain(self.band.files());
            let is_called = system::wait(files, Duration::from_secs(1))?[0];
            self.band.watch_new_cpus()?;
            self.keep(&self.band.take(u64::MAX));
            if let Some(mut stream) = is_called
                .then(|| trusted(self.listener.accept().ok()?.0, self.owner))
                .flatten()
            {
                let mut request = [0];
                match stream.read_exact(&mut request).map(|()| request) {
                    Ok([QUIT]) => {
                        // The caller waits for the stream's end before it takes the name.
                        drop(self);
                        return Ok(());
                    }
                    Ok([SEND]) => {
                        let mut stream = io::BufWriter::new(stream);
                        let _ = self
                            .lasting
                            .entries()
                            .chain(self.switches.entries())
                            .try_for_each(|entry| stream.write_all(entry.0));
                    }
                    _ => {}
                }
            }
            if checked.elapsed() > SESSION_CHECK {
                Session::attach(self.id)?;
                checked = Instant::now();
            }
        }
        Ok(())
    }
}
