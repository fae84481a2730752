// SPDX-License-Identifier: MIT OR Apache-2.0

//! The code in one address space, over its whole life.

use std::collections::BTreeSet;
use std::ops::{Bound, Range};
use std::sync::Arc;

use hypertrace_perfdata::extra::Window;
use rangemap::RangeMap;

use super::bytes::Bytes;
use super::module::Module;
use super::timeline::{Span, Timeline, Version};

#[derive(Clone)]
pub(crate) struct Mapping {
    pub module: Arc<Module>,
    /// The address minus the file offset. Zero for a module without a file.
    pub bias: u64,
}

impl PartialEq for Mapping {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.module, &other.module) && self.bias == other.bias
    }
}

impl Mapping {
    pub fn memory(module: Module) -> Self {
        Self {
            module: Arc::new(module),
            bias: 0,
        }
    }

    /// The file's bytes from `address` on.
    fn code(&self, address: u64) -> Option<&[u8]> {
        let code = self
            .module
            .binary()?
            .bytes
            .get(address.wrapping_sub(self.bias) as usize..);
        code.filter(|code| !code.is_empty())
    }
}

/// Code that was copied from memory.
#[derive(Clone)]
pub(crate) struct Captured {
    pub address: u64,
    pub bytes: Bytes,
}

impl Captured {
    pub fn range(&self) -> Range<u64> {
        span(self.address, self.bytes.len())
    }

    fn part(&self, range: &Range<u64>) -> &[u8] {
        &self.bytes[(range.start - self.address) as usize..(range.end - self.address) as usize]
    }
}

impl PartialEq for Captured {
    fn eq(&self, other: &Self) -> bool {
        self.address == other.address && self.bytes.as_ptr() == other.bytes.as_ptr()
    }
}

/// What some memory holds.
#[derive(Clone, PartialEq)]
pub(crate) enum Content {
    /// What the mapped file has, or the copy that has no time.
    Original,
    Copied(Captured),
    /// Code that was gone before it could be copied.
    Unknown,
    Freed,
}

/// Why there is no code at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lack {
    Missing,
    /// It changed at about that time.
    Uncertain,
}

pub(crate) fn span(address: u64, size: usize) -> Range<u64> {
    address..address.saturating_add(size as u64)
}

/// Whether `bytes` begin with what allocators fill unused memory with.
pub(crate) fn is_filler(bytes: &[u8]) -> bool {
    let start = &bytes[..bytes.len().min(8)];
    [0, 0xcc]
        .iter()
        .any(|filler| start.iter().all(|byte| byte == filler))
}

/// The times at which code has replaced other code.
#[derive(Clone, Default)]
pub(crate) struct Cuts(BTreeSet<u64>);

impl Cuts {
    pub fn add(&mut self, window: Window) {
        self.0.extend(
            [window.earliest, window.latest]
                .into_iter()
                .filter(|&time| time != 0),
        );
    }

    /// The least span that means the same as `span`, and how much later either end must be to change that.
    pub fn round(&self, span: Span) -> (Span, u64) {
        if self.0.is_empty() {
            return (Span::default(), u64::MAX);
        }
        let before = |time| self.0.range(..=time).next_back().copied().unwrap_or(0);
        let room = |time| {
            let next = self
                .0
                .range((Bound::Excluded(time), Bound::Unbounded))
                .next();
            next.map_or(u64::MAX, |next| next - time)
        };
        let rounded = Span {
            from: before(span.from),
            to: before(span.to),
        };
        (rounded, room(span.from).min(room(span.to)))
    }
}

#[derive(Clone, Default)]
pub(crate) struct Space {
    mappings: Timeline<Mapping>,
    /// The symbols of generated code, which take precedence over `mappings`.
    pub names: Timeline<Mapping>,
    pub contents: Timeline<Content>,
    /// Copies that have no time, which take precedence over the files.
    originals: RangeMap<u64, Captured>,
    pub cuts: Cuts,
    /// The space and the time that this one was forked from, until it has changes of its own.
    pub parent: Option<(u32, u64)>,
}

impl Space {
    /// About how many entries it holds.
    pub fn weight(&self) -> usize {
        self.mappings.weight + self.names.weight + self.contents.weight
    }

    /// What a child gets that is forked at `time`.
    pub fn as_of(&self, time: u64) -> Self {
        Self {
            mappings: self.mappings.as_of(time),
            names: self.names.as_of(time),
            contents: self.contents.as_of(time),
            ..Self::default()
        }
    }

    /// Whether anything is ever mapped at `address`.
    pub fn is_mapped(&self, address: u64) -> bool {
        !self.mappings.during(address, Span::default()).0.is_empty()
    }

    /// Everything that has been mapped in `range`.
    pub fn mappings(
        &self,
        range: Range<u64>,
    ) -> impl Iterator<Item = (Range<u64>, &[Version<Mapping>])> {
        self.mappings.within(range)
    }

    /// A mapping that replaces nothing is there from the start, however imprecise the trace's time is.
    pub fn map(&mut self, range: Range<u64>, since: Window, mapping: &Mapping) {
        let changed = |(part, versions): (_, &[Version<Mapping>])| {
            (versions.last()?.value != *mapping).then_some(part)
        };
        if mapping.module.is_file() {
            for part in Vec::from_iter(self.mappings.within(range.clone()).filter_map(changed)) {
                for copied in Vec::from_iter(self.contents.within(part).map(|(copied, _)| copied)) {
                    self.change(copied, since, &Content::Original);
                }
            }
        }
        if self
            .mappings
            .insert(range, since, mapping, |old, _| old != mapping)
        {
            self.cuts.add(since);
        }
    }

    /// Maps the parts of `range` that have nothing else.
    pub fn map_rest(&mut self, range: Range<u64>, mapping: &Mapping) {
        self.mappings.fill(range, Window::default(), mapping);
    }

    pub fn name(&mut self, range: Range<u64>, since: Window, mapping: &Mapping) {
        if self
            .names
            .insert(range, since, mapping, |old, _| old != mapping)
        {
            self.cuts.add(since);
        }
    }

    pub fn change(&mut self, range: Range<u64>, since: Window, content: &Content) {
        self.contents
            .fill(range.clone(), Window::default(), &Content::Original);
        let differs = |old: &Content, part: &Range<u64>| match (old, content) {
            (Content::Copied(old), Content::Copied(new)) => old.part(part) != new.part(part),
            _ => old != content,
        };
        if self.contents.insert(range, since, content, differs) {
            self.cuts.add(since);
        }
    }

    pub fn add_original(&mut self, copy: Captured) {
        if !copy.bytes.is_empty() {
            self.originals.insert(copy.range(), copy);
        }
    }

    /// Gives the pages of `range` back to the file that was there before, if they are copies of it,
    /// as when a program moves its text to huge pages.
    pub fn recognise(&mut self, copy: &Captured) {
        let mut moved = Vec::new();
        for (part, versions) in self.mappings.within(copy.range()) {
            let [.., file, newest] = versions else {
                continue;
            };
            let (copied, original) = (copy.part(&part), || file.value.code(part.start));
            // A file need not fill its last page.
            let is_same = |code: &[u8]| code.iter().zip(copied).all(|(a, b)| a == b);
            if !newest.value.module.is_file() && original().is_some_and(is_same) {
                moved.push((part, newest.since, file.value.clone()));
            }
        }
        for (part, since, file) in moved {
            self.mappings.insert(part, since, &file, |_, _| true);
        }
    }

    /// The code from `address` on, if memory has `content` there.
    fn code_of<'s>(
        &'s self,
        content: &'s Content,
        mapping: Option<&'s Mapping>,
        address: u64,
    ) -> Option<&'s [u8]> {
        match content {
            Content::Copied(copy) => Some(copy.part(&(address..copy.range().end))),
            Content::Original => match self.originals.get_key_value(&address) {
                Some((range, copy)) => Some(copy.part(&(address..range.end))),
                None => mapping?.code(address),
            },
            Content::Unknown | Content::Freed => None,
        }
    }

    /// Memory that was unused for a part of `span` cannot have run then. Gives the rest of the span.
    fn narrow(&self, address: u64, span: Span) -> Span {
        let contents = self.contents.during(address, span).0;
        if contents.len() < 2 {
            return span;
        }
        let mappings = self.mappings.during(address, span).0;
        let has_file = mappings
            .iter()
            .any(|mapping| mapping.value.module.is_file());
        let is_used = |version: &Version<Content>| match &version.value {
            Content::Unknown => true,
            Content::Original if has_file => true,
            content => self
                .code_of(content, None, address)
                .is_some_and(|code| !is_filler(code)),
        };
        let (Some(first), Some(last)) = (
            contents.iter().position(is_used),
            contents.iter().rposition(is_used),
        ) else {
            return span;
        };
        // A span that ends before it begins leaves the one version whose windows overlap there.
        let from = span.from.max(contents[first].since.latest);
        let until = contents
            .get(last + 1)
            .map(|next| next.since.earliest.saturating_sub(1));
        Span {
            from,
            to: until.unwrap_or(span.to.max(from)),
        }
    }

    /// What was mapped at `address`, and up to where that goes.
    pub fn mapping(&self, address: u64, span: Span) -> (Result<&Mapping, Lack>, u64) {
        let span = self.narrow(address, span);
        let (mappings, end) = self.mappings.during(address, span);
        match only(mappings) {
            Ok(mapping) if !mapping.module.is_file() => match self.names.during(address, span) {
                ([], unnamed) => (Ok(mapping), end.min(unnamed)),
                (names, named) => (only(names), end.min(named)),
            },
            found => (found, end),
        }
    }

    /// The code from `address` on, as far as it is in one piece and certain.
    pub fn code(&self, address: u64, span: Span) -> Result<&[u8], Lack> {
        let (mapping, mapped) = self.mapping(address, span);
        if mapping == Err(Lack::Uncertain) {
            return Err(Lack::Uncertain);
        }
        let (contents, unchanged) = self.contents.during(address, self.narrow(address, span));
        let mut codes = (contents.iter().map(|version| &version.value))
            .chain(contents.is_empty().then_some(&Content::Original))
            .map(|content| self.code_of(content, mapping.ok(), address));
        let code = codes.next().flatten().ok_or(Lack::Missing)?;
        let mut code = &code[..code.len().min((mapped.min(unchanged) - address) as usize)];
        for other in codes {
            let pairs = code.iter().zip(other.unwrap_or_default());
            code = &code[..pairs
                .take(MOST_COMPARED)
                .take_while(|(a, b)| a == b)
                .count()];
        }
        Some(code)
            .filter(|code| !code.is_empty())
            .ok_or(Lack::Uncertain)
    }
}

/// More than a reader takes at once.
const MOST_COMPARED: usize = 256;

fn only(versions: &[Version<Mapping>]) -> Result<&Mapping, Lack> {
    match versions {
        [] => Err(Lack::Missing),
        [first, rest @ ..] if rest.iter().all(|other| other.value == first.value) => {
            Ok(&first.value)
        }
        _ => Err(Lack::Uncertain),
    }
}
