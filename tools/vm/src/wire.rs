// SPDX-License-Identifier: MIT OR Apache-2.0

//! What host and guest say to each other over one virtio port.
//!
//! Both ends are the same executable, so the format has no version. A frame is a kind, a 32-bit
//! length and that many bytes.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

/// The most that one frame of input or output carries.
pub const CHUNK: usize = 32 * 1024;
/// Far above the kernel's limit on arguments and environment.
const MAX_FRAME: usize = 64 << 20;

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    /// Guest: init is running. It comes again after a kexec.
    Hello,
    /// Guest: the command has started.
    Started,
    /// Guest: the command wrote this to descriptor 1 or 2.
    Output(u8, Vec<u8>),
    /// Guest: the last input was taken.
    WantInput,
    /// Guest: the command ended with this status, in the shell's form.
    Exit(u8),
    /// Guest: the command could not be given its surroundings.
    Failed(String),
    /// Host: what to run.
    Job(Box<Job>),
    /// Host: standard input, or its end if empty.
    Input(Vec<u8>),
    /// Host: nobody reads descriptor 1 or 2 any more.
    Closed(u8),
    /// Host: send this signal to the command.
    Signal(u8),
    /// Host: the terminal has this many rows and columns.
    Resize(u16, u16),
    /// Host: everything has arrived.
    Stop,
}

/// The command and its surroundings. All paths are absolute and the same on both sides.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Job {
    pub command: Vec<OsString>,
    /// `NAME=VALUE` pairs.
    pub environment: Vec<OsString>,
    pub folder: PathBuf,
    /// Writable folders; the share of the Nth has the tag `shareN`.
    pub shares: Vec<PathBuf>,
    /// The cache's folder of programs.
    pub programs: PathBuf,
    /// The kernel's own modules.
    pub modules: PathBuf,
    /// Our module.
    pub module: Option<PathBuf>,
    pub load_module: bool,
    /// Which of descriptors 0 to 2 are terminals.
    pub terminals: [bool; 3],
    pub verbose_console: bool,
}

fn invalid() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a garbled message")
}

fn join<T: AsRef<std::ffi::OsStr>>(words: &[T]) -> Vec<u8> {
    let ended = |word: &T| [word.as_ref().as_bytes(), b"\0"].concat();
    words.iter().flat_map(ended).collect()
}

fn split<T: From<OsString>>(bytes: &[u8]) -> Vec<T> {
    let word = |ended: &[u8]| OsString::from_vec(ended[..ended.len() - 1].to_vec()).into();
    bytes.split_inclusive(|&byte| byte == 0).map(word).collect()
}

fn frame(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind], &(body.len() as u32).to_le_bytes()[..], body].concat()
}

fn read_frame(from: &mut impl Read) -> io::Result<(u8, Vec<u8>)> {
    let mut header = [0; 5];
    from.read_exact(&mut header)?;
    let [kind, length @ ..] = header;
    let length = u32::from_le_bytes(length) as usize;
    if length > MAX_FRAME {
        return Err(invalid());
    }
    let mut body = vec![0; length];
    from.read_exact(&mut body)?;
    Ok((kind, body))
}

impl Job {
    fn encode(&self) -> Vec<u8> {
        let [input, output, error] = self.terminals;
        let flags = [input, output, error, self.load_module, self.verbose_console];
        let fields = [
            join(&self.command),
            join(&self.environment),
            join(&self.shares),
            join(self.module.as_slice()),
            join(&[&self.folder, &self.programs, &self.modules]),
            flags.map(u8::from).to_vec(),
        ];
        fields.iter().flat_map(|field| frame(0, field)).collect()
    }

    fn decode(mut bytes: &[u8]) -> io::Result<Self> {
        let mut field = || read_frame(&mut bytes).map(|(_, body)| body);
        let (command, environment) = (split(&field()?), split(&field()?));
        let (shares, module) = (split(&field()?), split(&field()?).pop());
        let [folder, programs, modules] = split(&field()?).try_into().map_err(|_| invalid())?;
        let flags: [u8; 5] = field()?.try_into().map_err(|_| invalid())?;
        let [input, output, error, load_module, verbose_console] = flags.map(|flag| flag != 0);
        Ok(Self {
            command,
            environment,
            folder,
            shares,
            programs,
            modules,
            module,
            load_module,
            terminals: [input, output, error],
            verbose_console,
        })
    }
}

impl Message {
    pub fn write(&self, to: &mut impl Write) -> io::Result<()> {
        to.write_all(&match self {
            Self::Hello => frame(b'H', &[]),
            Self::Stop => frame(b'P', &[]),
            Self::Started => frame(b'S', &[]),
            Self::Output(descriptor, bytes) => frame(*descriptor, bytes),
            Self::WantInput => frame(b'W', &[]),
            Self::Exit(status) => frame(b'X', &[*status]),
            Self::Failed(cause) => frame(b'F', cause.as_bytes()),
            Self::Job(job) => frame(b'J', &job.encode()),
            Self::Input(bytes) => frame(0, bytes),
            Self::Closed(descriptor) => frame(b'C', &[*descriptor]),
            Self::Signal(number) => frame(b'K', &[*number]),
            Self::Resize(rows, columns) => {
                frame(b'R', &[rows.to_le_bytes(), columns.to_le_bytes()].concat())
            }
        })
    }

    pub fn read(from: &mut impl Read) -> io::Result<Self> {
        let (kind, body) = read_frame(from)?;
        Ok(match (kind, body.as_slice()) {
            (0, _) => Self::Input(body),
            (1 | 2, _) => Self::Output(kind, body),
            (b'H', []) => Self::Hello,
            (b'P', []) => Self::Stop,
            (b'S', []) => Self::Started,
            (b'W', []) => Self::WantInput,
            (b'X', &[status]) => Self::Exit(status),
            (b'F', cause) => Self::Failed(String::from_utf8_lossy(cause).into_owned()),
            (b'J', job) => Self::Job(Box::new(Job::decode(job)?)),
            (b'C', &[descriptor @ (1 | 2)]) => Self::Closed(descriptor),
            (b'K', &[number]) => Self::Signal(number),
            (b'R', &[a, b, c, d]) => {
                Self::Resize(u16::from_le_bytes([a, b]), u16::from_le_bytes([c, d]))
            }
            _ => return Err(invalid()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_job_survives_the_wire_and_no_part_of_one_does() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut word = || {
                let length = random.usize(..6);
                OsString::from_vec((0..length).map(|_| random.u8(1..)).collect())
            };
            let job = Message::Job(Box::new(Job {
                command: vec![word(), word(), word()],
                environment: vec![word()],
                folder: word().into(),
                shares: vec![],
                programs: word().into(),
                modules: word().into(),
                module: Some(word().into()).filter(|_| random.bool()),
                load_module: random.bool(),
                terminals: [random.bool(), random.bool(), random.bool()],
                verbose_console: random.bool(),
            }));
            let mut bytes = Vec::new();
            job.write(&mut bytes).unwrap();
            assert_eq!(Message::read(&mut bytes.as_slice()).unwrap(), job);
            bytes.truncate(random.usize(..bytes.len()));
            assert!(Message::read(&mut bytes.as_slice()).is_err());
        }
    }
}
