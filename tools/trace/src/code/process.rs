// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds functions in a process that is running.

use std::ops::Range;

use hypertrace_proc::Layout;

use super::{Binary, means_file};

/// The addresses of the functions that `wanted`, a name or `name@module`, means in process `pid`.
/// They come from the first file that has any. The first part of each has its entry.
pub fn functions_in_process(pid: u32, wanted: &str) -> Vec<Vec<Range<u64>>> {
    let (name, module) = wanted.split_once('@').unzip();
    let objects = Layout::read(pid).objects.into_iter();
    let mut found = objects
        .filter(|it| module.is_none_or(|name| means_file(name, it.path())))
        .filter_map(|object| {
            let binary = Binary::open(object.file()?).ok()?;
            let functions = binary.functions(name.unwrap_or(wanted));
            let mapped = functions.iter().map(|function| {
                Vec::from_iter(function.parts.iter().map_while(|it| object.addresses(it)))
            });
            Some(Vec::from_iter(mapped.filter(|parts| !parts.is_empty())))
        });
    found.find(|all| !all.is_empty()).unwrap_or_default()
}
