// SPDX-License-Identifier: MIT OR Apache-2.0

//! How functions are named in output, and what is remembered about each.

use hypertrace_trace::{Function, Module, means_file};

/// `name (module)`, not escaped.
pub fn label(function: &Function) -> String {
    format!("{} ({})", function.name(), function.module().name())
}

/// Whether `name`, as in `--module`, means `module`. The kernel's need no brackets.
pub fn means_module(name: &str, module: &Module) -> bool {
    means_file(name, module.path()) || module.name().trim_matches(['[', ']']) == name
}

/// A value for each function or thread, by its index.
pub struct ByIndex<T>(Vec<Option<T>>);

impl<T> Default for ByIndex<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> ByIndex<T> {
    #[inline(always)]
    pub fn get(&mut self, index: usize, make: impl FnOnce() -> T) -> &mut T {
        if !matches!(self.0.get(index), Some(Some(_))) {
            self.insert(index, make);
        }
        self.0[index].as_mut().expect("it was just inserted")
    }

    #[cold]
    #[inline(never)]
    fn insert(&mut self, index: usize, make: impl FnOnce() -> T) {
        self.0.resize_with(self.0.len().max(index + 1), || None);
        self.0[index] = Some(make());
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter().flatten()
    }

    pub fn into_values(self) -> impl Iterator<Item = T> {
        self.0.into_iter().flatten()
    }

    /// Adds the values of `other`, by `combine` where there is one already.
    pub fn merge(&mut self, other: Self, mut combine: impl FnMut(&mut T, T)) {
        self.0.resize_with(self.0.len().max(other.0.len()), || None);
        for (own, value) in self.0.iter_mut().zip(other.0) {
            match (own.as_mut(), value) {
                (Some(own), Some(value)) => combine(own, value),
                (None, value) => *own = value,
                _ => {}
            }
        }
    }
}
