// SPDX-License-Identifier: MIT OR Apache-2.0

//! The running kernel's functions.

use std::fs;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use hypertrace_proc::kallsyms;
use hypertrace_trace::means_function;
use rangemap::RangeSet;

/// How far a function is taken to reach when no symbol follows it closely.
const LONGEST_FUNCTION: u64 = 64 << 10;
/// The name of the kernel proper, among its modules.
pub const KERNEL: &str = "kernel";

/// A function. The slices are positions in the text.
struct Function {
    code: Range<u64>,
    line: Range<usize>,
    name: Range<usize>,
    module: Range<usize>,
}

/// The text symbols of `/proc/kallsyms`.
pub struct Kallsyms {
    text: String,
    /// In the order of their addresses.
    functions: Vec<Function>,
}

impl Kallsyms {
    pub fn read() -> Result<Self> {
        let symbols = Self::parse(fs::read_to_string("/proc/kallsyms").context("/proc/kallsyms")?);
        ensure!(
            symbols.address("_stext").is_some(),
            "/proc/kallsyms hides the kernel's addresses; run as root, with kernel.kptr_restrict below 2"
        );
        Ok(symbols)
    }

    fn parse(text: String) -> Self {
        let (mut functions, mut starts) = (Vec::new(), Vec::new());
        let place = |part: &str| {
            let start = part.as_ptr().addr() - text.as_ptr().addr();
            start..start + part.len()
        };
        for line in kallsyms::parse(&text) {
            starts.push(line.address);
            if line.is_code() && !line.name.starts_with("__pfx_") {
                functions.push(Function {
                    code: line.address..line.address,
                    line: place(line.text),
                    name: place(line.name),
                    module: line
                        .module
                        .map_or(0..0, |name| place(name.trim_matches(['[', ']']))),
                });
            }
        }
        starts.sort();
        functions.sort_by_key(|function| function.code.start);
        let mut later = starts.iter().copied().peekable();
        for Function { code, .. } in &mut functions {
            while later.next_if(|&start| start <= code.start).is_some() {}
            let limit = code.start.saturating_add(LONGEST_FUNCTION);
            code.end = later.peek().map_or(limit, |&next| next.min(limit));
        }
        Self { text, functions }
    }

    fn module_of(&self, function: &Function) -> &str {
        if function.module.is_empty() {
            KERNEL
        } else {
            &self.text[function.module.clone()]
        }
    }

    /// The functions called `name` and their cold parts, each with its symbol and its module.
    pub fn functions(&self, name: &str) -> impl Iterator<Item = (Range<u64>, &str, &str)> {
        self.functions.iter().filter_map(move |function| {
            let symbol = &self.text[function.name.clone()];
            means_function(name, symbol)
                .then(|| (function.code.clone(), symbol, self.module_of(function)))
        })
    }

    pub fn names(&self) -> impl Iterator<Item = String> {
        self.functions
            .iter()
            .map(|function| self.text[function.name.clone()].to_owned())
    }

    /// The address of the function that has this very symbol.
    pub fn address(&self, symbol: &str) -> Option<u64> {
        let is_it = |function: &&Function| self.text[function.name.clone()] == *symbol;
        Some(self.functions.iter().find(is_it)?.code.start)
    }

    /// The code of the kernel proper, or from the first to the last function of a module.
    pub fn module(&self, name: &str) -> Option<Range<u64>> {
        if name == KERNEL {
            return Some(self.address("_stext")?..self.address("_etext")?);
        }
        let mut members = self
            .functions
            .iter()
            .filter(|function| self.module_of(function) == name);
        let first = members.next()?;
        Some(first.code.start..members.next_back().unwrap_or(first).code.end)
    }

    /// From the start of each function of a module to the end of that page.
    pub fn starts(&self, module: &str) -> RangeSet<u64> {
        let members = self
            .functions
            .iter()
            .filter(|function| self.module_of(function) == module);
        let to_end_of_page = |start: u64| start..(start | (super::PAGE_SIZE - 1)).saturating_add(1);
        members
            .map(|function| to_end_of_page(function.code.start))
            .collect()
    }

    /// Where the last function of a module starts.
    pub fn last_function(&self, module: &str) -> Option<u64> {
        let is_member = |function: &&Function| self.module_of(function) == module;
        Some(self.functions.iter().rfind(is_member)?.code.start)
    }

    /// The lines and the code of the modules that `wanted` picks, such as `kernel` and `bpf`.
    pub fn select(&self, wanted: impl Fn(&str) -> bool) -> (String, RangeSet<u64>) {
        let (mut lines, mut code) = (String::new(), RangeSet::new());
        for function in self
            .functions
            .iter()
            .filter(|function| wanted(self.module_of(function)))
        {
            lines.push_str(&self.text[function.line.clone()]);
            if !function.module.is_empty() && !function.code.is_empty() {
                let page = super::PAGE_SIZE;
                code.insert(
                    function.code.start & !(page - 1)
                        ..function.code.end.saturating_add(page - 1) & !(page - 1),
                );
            }
        }
        code.extend(
            self.module(KERNEL)
                .filter(|range| wanted(KERNEL) && !range.is_empty()),
        );
        (lines, code)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_end_at_the_next_symbol() {
        let symbols = Kallsyms::parse(
            "0000000000000000 A hidden\nffffffff81000000 T _stext\nffffffff81000000 t read\n\
             ffffffff81000030 t __pfx_readv\nffffffff81000040 t readv.isra.0\nffffffff81000100 T _etext\n\
             ffffffffc0001020 t last\t[ext4]\nffffffffc0001000 t read\t[ext4]\nffffffffc0001080 d data\t[ext4]\n"
                .into(),
        );
        let (kernel, module) = (0xffff_ffff_8100_0000, 0xffff_ffff_c000_1000);
        let found: Vec<_> = symbols.functions("read").collect();
        assert_eq!(
            found,
            [
                (kernel..kernel + 0x30, "read", "kernel"),
                (module..module + 0x20, "read", "ext4")
            ]
        );
        assert_eq!(symbols.address("readv.isra.0"), Some(kernel + 0x40));
        assert_eq!(symbols.module("ext4"), Some(module..module + 0x80));
        let (lines, code) = symbols.select(|name| name == "ext4");
        assert_eq!(lines.lines().count(), 2);
        assert!(code.into_iter().eq(Some(module..module + 0x1000)));
    }
}
