// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds QEMU, the kernel, the module and the model.

use std::env;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::Machine;

/// The files that a guest is made of.
pub struct Assets {
    /// Holds `qemu-system-x86_64`, `virtiofsd`, `perf` and `busybox`.
    pub programs: PathBuf,
    /// Holds `vmlinuz` and `modules/`.
    pub kernel: PathBuf,
    pub module: Option<PathBuf>,
    pub model: Option<PathBuf>,
}

fn path_from(variable: &str) -> Option<PathBuf> {
    path::absolute(env::var_os(variable)?).ok()
}

fn cache() -> Result<PathBuf> {
    path_from("HYPERTRACE_CACHE")
        .or_else(|| Some(path_from("XDG_CACHE_HOME")?.join("hypertrace")))
        .or_else(|| Some(env::home_dir()?.join(".cache/hypertrace")))
        .context("you have no home folder to keep a cache in: set HYPERTRACE_CACHE")
}

/// Looks for a product of `make`: where `variable` says, or in the build folder.
fn built(variable: &str, name: &Path) -> Result<Option<PathBuf>> {
    if let Some(path) = path_from(variable) {
        ensure!(path.is_file(), "${variable} is {path:?}, which is no file");
        return Ok(Some(path));
    }
    let above_us = env::current_exe()?.ancestors().nth(2).map(Path::to_owned);
    let folders = path_from("HYPERTRACE_BUILD").into_iter().chain(above_us);
    Ok(folders.map(|f| f.join(name)).find(|path| path.is_file()))
}

impl Assets {
    pub fn find(machine: &Machine) -> Result<Self> {
        let cache = cache()?;
        let kernel = cache.join("kernels").join(&machine.kernel);
        if !kernel.join("vmlinuz").is_file() {
            bail!("there is no kernel in {kernel:?}: run make");
        }
        let module = built(
            "HYPERTRACE_MODULE",
            &Path::new(&machine.kernel).join("hypertrace_rs.ko"),
        )?;
        ensure!(
            module.is_some() || !machine.module,
            "the module is not built: run make, or set HYPERTRACE_MODULE"
        );
        let model = if machine.model {
            let model = built("HYPERTRACE_MODEL", "lib/libhypertrace_model.so".as_ref())?;
            Some(model.context("the model is not built: run make, or set HYPERTRACE_MODEL")?)
        } else {
            None
        };
        Ok(Self {
            programs: cache.join("bin"),
            kernel,
            module,
            model,
        })
    }
}
