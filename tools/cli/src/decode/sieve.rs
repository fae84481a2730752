// SPDX-License-Identifier: MIT OR Apache-2.0

//! Leaves out the lines of calls that are too deep, or in other modules.

use anyhow::{Result, bail};
use hypertrace_trace::{Context, Function, Trace};

use crate::labels::ByIndex;

pub struct Sieve<'a> {
    depth: usize,
    modules: &'a [String],
    is_wanted: ByIndex<bool>,
}

impl<'a> Sieve<'a> {
    pub fn new(depth: Option<usize>, modules: &'a [String]) -> Self {
        Self {
            depth: depth.unwrap_or(usize::MAX),
            modules,
            is_wanted: ByIndex::default(),
        }
    }

    #[inline(always)]
    pub fn lets_through(&mut self, context: &Context) -> bool {
        let is_in_modules =
            |function: &Function| self.modules.iter().any(|name| is_in(function, name));
        context.stack.len() <= self.depth
            && (self.modules.is_empty()
                || context.stack.last().is_some_and(|top| {
                    *self
                        .is_wanted
                        .get(top.function.index(), || is_in_modules(top.function))
                }))
    }

    /// Fails if one of `modules` is not among those that were decoded.
    pub fn check(modules: &[String], trace: &Trace) -> Result<()> {
        if let Some(name) = modules
            .iter()
            .find(|name| !trace.functions().any(|it| is_in(it, name)))
        {
            let names = std::collections::BTreeSet::from_iter(
                trace.functions().map(|it| it.module().name()),
            );
            bail!(
                "no code of {name} ran in the selection, only of: {}",
                Vec::from_iter(names).join(", ")
            );
        }
        Ok(())
    }
}

fn is_in(function: &Function, name: &str) -> bool {
    crate::labels::means_module(name, function.module())
}
