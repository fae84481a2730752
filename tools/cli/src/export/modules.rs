// SPDX-License-Identifier: MIT OR Apache-2.0

//! The modules that a coverage export is about.

use anyhow::{Result, bail};
use hypertrace_trace::Module;

use crate::labels::means_module;

/// Keeps a `T` for each wanted module, in the order in which they first ran.
pub struct Modules<'t, T> {
    wanted: &'t [String],
    seen: Vec<(&'t Module, Option<T>)>,
}

impl<'t, T> Modules<'t, T> {
    /// No names stand for every module.
    pub fn new(wanted: &'t [String]) -> Self {
        Self {
            wanted,
            seen: Vec::new(),
        }
    }

    /// What is kept for `module`, if it is wanted.
    pub fn get(&mut self, module: &'t Module, first: impl FnOnce() -> T) -> Option<&mut T> {
        let known = self
            .seen
            .iter()
            .position(|(seen, _)| std::ptr::eq(*seen, module));
        let index = known.unwrap_or_else(|| {
            let wanted =
                self.wanted.is_empty() || self.wanted.iter().any(|name| means_module(name, module));
            self.seen.push((module, wanted.then(first)));
            self.seen.len() - 1
        });
        self.seen[index].1.as_mut()
    }

    /// Fails if a name matched nothing.
    pub fn finish(self) -> Result<Vec<(&'t Module, T)>> {
        for name in self.wanted {
            if !self
                .seen
                .iter()
                .any(|(module, _)| means_module(name, module))
            {
                let mut names = Vec::from_iter(self.seen.iter().map(|(module, _)| module.name()));
                names.sort_unstable();
                bail!(
                    "no code of {name} ran in the selection, only of: {}",
                    names.join(", ")
                );
            }
        }
        Ok(self
            .seen
            .into_iter()
            .filter_map(|(module, kept)| Some((module, kept?)))
            .collect())
    }
}
