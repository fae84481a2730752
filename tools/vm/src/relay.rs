// SPDX-License-Identifier: MIT OR Apache-2.0

//! The host's end of a run: carries streams and signals until the guest is done.
//!
//! Everything that can block has a thread, so that the deadline and signals work whatever the
//! guest or the reader of our output does.

use std::io::{self, BufReader};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use signal_hook::iterator::Signals;

use crate::stdio::{self, RawMode};
use crate::wire::{CHUNK, Job, Message};

/// Ctrl-], which ends the guest when Ctrl-C goes to its terminal and it no longer listens.
const ESCAPE: u8 = 0x1d;
/// The interrupt that ends the guest, if the command has outlived those before it.
const LAST_INTERRUPT: u32 = 3;
/// How long the command may take over a request to terminate.
const GRACE: Duration = Duration::from_secs(10);
/// How long the kernel may take to shut down.
const SHUTDOWN: Duration = Duration::from_secs(120);

pub enum Ending {
    Exited(u8),
    /// Init could not start the command.
    Failed(String),
    /// QEMU ended by itself.
    Stopped {
        started: bool,
    },
    /// We gave up because of this signal.
    Interrupted(u8),
    TimedOut,
}

enum Event {
    Guest(Message),
    Disconnected,
    Signal(i32),
    Escape,
    OutputFailed(io::Error),
}

fn read_guest(port: UnixStream, events: &Sender<Event>, guest: &Sender<Message>) {
    let mut port = BufReader::new(port);
    while let Ok(message) = Message::read(&mut port) {
        let Message::Output(descriptor, bytes) = message else {
            let _ = events.send(Event::Guest(message));
            continue;
        };
        match stdio::write(descriptor, &bytes) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                let _ = guest.send(Message::Closed(descriptor));
            }
            Err(error) => drop(events.send(Event::OutputFailed(error))),
            Ok(()) => {}
        }
    }
    let _ = events.send(Event::Disconnected);
}

/// Sends a chunk of input for each request, so that a command that does not read never clogs the
/// port. Keys are few and are sent at once.
fn read_input(raw: bool, requests: &Receiver<()>, events: &Sender<Event>, guest: &Sender<Message>) {
    let mut buffer = vec![0; CHUNK];
    let is_ours = stdio::input_is_ours();
    let mut wanted = requests.recv().is_ok();
    while wanted {
        let length = match is_ours {
            true => stdio::read(&mut buffer).unwrap_or(0),
            false => 0,
        };
        if raw && buffer[..length] == [ESCAPE] {
            let _ = events.send(Event::Escape);
        }
        let sent = guest.send(Message::Input(buffer[..length].to_vec()));
        wanted = sent.is_ok()
            && if raw {
                length > 0
            } else {
                requests.recv().is_ok()
            };
    }
}

/// What the run has come to so far.
struct Relay {
    job: Job,
    guest: Sender<Message>,
    input_requests: Sender<()>,
    raw_mode: Option<RawMode>,
    started: bool,
    interrupts: u32,
    /// When to stop waiting, and what the ending is then.
    deadline: Option<(Instant, Ending)>,
    /// What init said before it shut down.
    verdict: Option<Ending>,
}

impl Relay {
    fn send(&self, message: Option<Message>) {
        // If the guest is gone, an event says so.
        let _ = message.map(|message| self.guest.send(message));
    }

    fn give_up_after(&mut self, wait: Duration, ending: Ending) {
        let Some(time) = Instant::now().checked_add(wait) else {
            return;
        };
        if self.deadline.as_ref().is_none_or(|(set, _)| time < *set) {
            self.deadline = Some((time, ending));
        }
    }

    fn on_message(&mut self, message: Message) -> Result<()> {
        match message {
            Message::Hello => {
                self.send(Some(Message::Job(Box::new(self.job.clone()))));
                self.send(stdio::window_size());
            }
            Message::Started => {
                self.started = true;
                if self.job.terminals[0] && self.raw_mode.is_none() {
                    self.raw_mode = Some(RawMode::enter().context("cannot set up the terminal")?);
                }
                let _ = self.input_requests.send(());
            }
            Message::WantInput => drop(self.input_requests.send(())),
            Message::Exit(status) => self.conclude(Ending::Exited(status)),
            Message::Failed(cause) => self.conclude(Ending::Failed(cause)),
            _ => {}
        }
        Ok(())
    }

    /// Waits for QEMU to exit: the kernel may still have something to say.
    fn conclude(&mut self, verdict: Ending) {
        self.raw_mode = None;
        self.verdict = Some(verdict);
        self.send(Some(Message::Stop));
        self.give_up_after(SHUTDOWN, Ending::Failed("cannot shut down".into()));
    }

    fn on_signal(&mut self, signal: i32) {
        if signal == SIGWINCH {
            return self.send(stdio::window_size());
        }
        let ending = Ending::Interrupted(signal as u8);
        self.interrupts += u32::from(signal == SIGINT);
        if !self.started || self.interrupts == LAST_INTERRUPT {
            return self.give_up_after(Duration::ZERO, ending);
        }
        self.send(Some(Message::Signal(signal as u8)));
        if matches!(signal, SIGTERM | SIGHUP | SIGQUIT) {
            self.give_up_after(GRACE, ending);
        }
    }

    fn follow(mut self, events: &Receiver<Event>) -> Result<Ending> {
        loop {
            let left = |(time, _): &(Instant, _)| time.saturating_duration_since(Instant::now());
            match events.recv_timeout(self.deadline.as_ref().map_or(Duration::MAX, left)) {
                Ok(Event::Guest(message)) => self.on_message(message)?,
                Ok(Event::Signal(signal)) => self.on_signal(signal),
                Ok(Event::Escape) => return Ok(Ending::Interrupted(SIGINT as u8)),
                Ok(Event::OutputFailed(error)) => {
                    return Err(error).context("cannot write the command's output");
                }
                Ok(Event::Disconnected) => {
                    let started = self.started;
                    return Ok(self.verdict.unwrap_or(Ending::Stopped { started }));
                }
                Err(_) => return Ok(self.deadline.context("lost the guest")?.1),
            }
        }
    }
}

/// Gives `job` to the guest behind `port`, and stays with it to the end.
pub fn run(port: UnixStream, job: Job, timeout: Option<Duration>) -> Result<Ending> {
    let (events, inbox) = mpsc::channel();
    let (guest, outbox) = mpsc::channel::<Message>();
    let (input_requests, requests) = mpsc::channel();

    let mut signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH])?;
    let signals_handle = signals.handle();
    let to_relay = events.clone();
    thread::spawn(move || {
        let mut signals = signals.forever();
        signals.try_for_each(|signal| to_relay.send(Event::Signal(signal)))
    });
    let mut writer = port.try_clone()?;
    thread::spawn(move || outbox.iter().try_for_each(|m| m.write(&mut writer)));
    let (to_relay, to_guest) = (events.clone(), guest.clone());
    thread::spawn(move || read_guest(port, &to_relay, &to_guest));
    let (raw, to_guest) = (job.terminals[0], guest.clone());
    thread::spawn(move || read_input(raw, &requests, &events, &to_guest));

    let mut relay = Relay {
        job,
        guest,
        input_requests,
        raw_mode: None,
        started: false,
        interrupts: 0,
        deadline: None,
        verdict: None,
    };
    if let Some(timeout) = timeout {
        relay.give_up_after(timeout, Ending::TimedOut);
    }
    let ending = relay.follow(&inbox);
    signals_handle.close();
    ending
}
