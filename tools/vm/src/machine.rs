// SPDX-License-Identifier: MIT OR Apache-2.0

//! A guest's description, and the verdict on its run.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::assets::Assets;
use crate::qemu::Qemu;
use crate::relay::{self, Ending};
use crate::wire::Job;
use crate::{Profile, console, stdio};

/// Beyond this, QEMU's software processor would need x2APIC and an IOMMU.
const MAX_CPUS: u32 = 255;
const MAX_SHARES: usize = 16;
const MIB: u64 = 1 << 20;
const MIN_MEMORY: u64 = 256 * MIB;

/// A guest, before it boots.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Machine {
    /// The processor.
    pub profile: Profile,
    /// How many of it, from 1 to 255.
    pub cpus: u32,
    /// Bytes of memory, at least 256 MiB. The default grows with `cpus`.
    pub memory: Option<u64>,
    /// A kernel in the cache: `stock` or `debug`.
    pub kernel: String,
    /// More of the kernel's command line.
    pub append: Vec<String>,
    /// Whether to load `hypertrace_rs.ko`.
    pub module: bool,
    /// Whether QEMU loads the model. Without it the processor traces nothing.
    pub model: bool,
    /// `NAME=VALUE` options for the model.
    pub model_options: Vec<String>,
    /// Whether the kernel lies at a random address, which makes it boot more slowly.
    pub kaslr: bool,
    /// Whether the guest can suspend to RAM, which makes it boot more slowly.
    pub suspend: bool,
    /// How often to wake the guest if it is suspended, so that it needs no alarm.
    pub wake_every: Option<Duration>,
    /// Host folders that the guest may write to, besides the current one.
    pub shares: Vec<PathBuf>,
    /// Where recorders keep binaries. It is created and shared if possible, so that their files
    /// decode after the guest has gone.
    pub build_id_cache: Option<PathBuf>,
    /// A file that receives the serial console.
    pub console: Option<PathBuf>,
    /// Whether the kernel is meant to warn, oops or panic, so that anything else is the failure.
    pub expect_crash: bool,
    /// How long the guest may live.
    pub timeout: Option<Duration>,
}

/// How a run ended, unless it was a failure of the machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The command ended with this status, or with 128 plus the number of a signal.
    Exited(u8),
    /// The kernel crashed, as expected.
    Crashed,
    /// The time was up.
    TimedOut,
}

impl Default for Machine {
    fn default() -> Self {
        Self {
            profile: Profile::default(),
            cpus: 2,
            memory: None,
            kernel: "stock".into(),
            append: Vec::new(),
            module: true,
            model: true,
            model_options: Vec::new(),
            kaslr: false,
            suspend: false,
            wake_every: None,
            shares: Vec::new(),
            build_id_cache: None,
            console: None,
            expect_crash: false,
            timeout: None,
        }
    }
}

fn indented<'a>(lines: impl IntoIterator<Item = &'a String>) -> String {
    lines.into_iter().flat_map(|line| ["\n  ", line]).collect()
}

impl Machine {
    /// Boots the guest and runs `command` in it as root, with this process's folder, environment,
    /// standard streams and signals.
    ///
    /// # Errors
    ///
    /// The guest could not be set up or stopped early, or its kernel warned or crashed. The
    /// message may have several lines, and holds no other control characters from the guest.
    pub fn run(&self, command: &[OsString]) -> Result<Outcome> {
        self.check()?;
        ensure!(!command.is_empty(), "there is no command to run");
        let folder = env::current_dir().context("cannot find the current folder")?;
        let shares = self.writable_folders(&folder)?;
        let create = |path| File::create(path).with_context(|| format!("cannot create {path:?}"));
        let copy = self.console.as_ref().map(create).transpose()?;
        let assets = Assets::find(self)?;

        let (mut qemu, port, serial) = Qemu::start(self, &assets, &shares)?;
        let console = thread::spawn(|| console::watch(serial, copy));
        let job = Job {
            command: command.to_vec(),
            environment: self.environment(),
            folder,
            shares,
            programs: assets.programs,
            modules: assets.kernel.join("modules"),
            module: assets.module,
            load_module: self.module,
            terminals: stdio::terminals(),
            verbose_console: self.console.is_some(),
        };
        let ending = relay::run(port, job, self.timeout);
        let complaints = qemu.stop();
        let log = console
            .join()
            .map_err(|_| anyhow!("lost the console"))?
            .context("cannot write the console's file")?;
        self.judge(ending?, &log, &complaints)
    }

    /// Builds the kernel modules of `folder`, which holds a `Kbuild` or `Makefile`, for this
    /// guest's kernel. They may use the driver's exported functions.
    ///
    /// # Errors
    ///
    /// The guest could not be set up, or the build failed. Its output goes to standard error.
    pub fn build_module(&self, folder: &Path) -> Result<()> {
        ensure!(
            ["Kbuild", "Makefile"]
                .iter()
                .any(|name| folder.join(name).is_file()),
            "{folder:?} has no Kbuild or Makefile; one line will do, such as \"obj-m := mine.o\""
        );
        let driver = Machine {
            module: true,
            model: false,
            ..self.clone()
        };
        Assets::find(&driver)?.build_module(&folder.canonicalize()?)
    }

    fn judge(&self, ending: Ending, log: &console::Log, complaints: &[String]) -> Result<Outcome> {
        let crashed = !log.trouble.is_empty();
        match ending {
            Ending::Exited(_) | Ending::Stopped { started: true }
                if crashed && self.expect_crash =>
            {
                Ok(Outcome::Crashed)
            }
            _ if crashed => bail!("the guest's kernel complained:{}", indented(&log.trouble)),
            Ending::Exited(status) if self.expect_crash => {
                bail!("the command ended with status {status}, and the kernel did not crash")
            }
            Ending::Exited(status) => Ok(Outcome::Exited(status)),
            Ending::Interrupted(signal) => Ok(Outcome::Exited(128 + signal)),
            Ending::TimedOut => Ok(Outcome::TimedOut),
            Ending::Failed(cause) => bail!("in the guest: {cause}{}", indented(&log.tail)),
            Ending::Stopped { started } => bail!(
                "the guest stopped before the command {}{}",
                if started { "ended" } else { "began" },
                indented(log.tail.iter().chain(complaints))
            ),
        }
    }

    fn check(&self) -> Result<()> {
        ensure!(
            (1..=MAX_CPUS).contains(&self.cpus),
            "a guest has 1 to {MAX_CPUS} CPUs, not {}",
            self.cpus
        );
        ensure!(
            self.memory.is_none_or(|bytes| bytes >= MIN_MEMORY),
            "a guest needs at least {} MiB of memory",
            MIN_MEMORY / MIB
        );
        ensure!(
            self.shares.len() <= MAX_SHARES,
            "a guest has at most {MAX_SHARES} shared folders"
        );
        Ok(())
    }

    pub(crate) fn memory_mib(&self) -> u64 {
        let default = 1024 + 16 * u64::from(self.cpus.saturating_sub(2));
        self.memory.map_or(default, |bytes| bytes.div_ceil(MIB))
    }

    /// The folders to share, none inside another.
    fn writable_folders(&self, current: &Path) -> Result<Vec<PathBuf>> {
        // The guest needs its own of these, and the root holds them all.
        let is_reserved = |folder: &Path| {
            folder == Path::new("/")
                || ["/proc", "/sys"].iter().any(|own| folder.starts_with(own))
                || folder == Path::new("/dev")
                || folder == Path::new("/run")
        };
        let mut folders = Vec::new();
        if is_reserved(current) {
            eprintln!("hypertrace: warning: what the guest writes in {current:?} is not kept");
        } else {
            folders.push(current.to_owned());
        }
        for share in &self.shares {
            let folder = share
                .canonicalize()
                .with_context(|| format!("cannot share {share:?}"))?;
            ensure!(folder.is_dir(), "cannot share {share:?}: it is no folder");
            ensure!(
                !is_reserved(&folder),
                "cannot share {share:?}: the guest needs its own"
            );
            folders.push(folder);
        }
        if let Some(cache) = &self.build_id_cache
            && !folders.iter().any(|shared| cache.starts_with(shared))
        {
            // A home that cannot be written to is no reason to refuse a guest.
            let cache = fs::create_dir_all(cache).and_then(|()| cache.canonicalize());
            folders.extend(cache.ok().filter(|cache| !is_reserved(cache)));
        }
        folders.sort();
        folders.dedup_by(|inner, outer| inner.starts_with(outer));
        Ok(folders)
    }

    fn environment(&self) -> Vec<OsString> {
        let profile = ("HYPERTRACE_VM_CPU".into(), self.profile.name().into());
        let pair = |(name, value): (OsString, OsString)| [name, value].join("=".as_ref());
        env::vars_os().chain([profile]).map(pair).collect()
    }
}
