// SPDX-License-Identifier: MIT OR Apache-2.0

//! Places in the source, or as near to that as the debug information allows.

use std::rc::Rc;

use foldhash::HashMap;
use hypertrace_trace::{Function, SourceLine, Sources, Trace, View};
use serde_json::{Value, json};

use crate::terminal::{escape, shorten};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    Function,
    Line,
    /// The source is on this machine, and is not that of a compiler's library.
    Text,
    /// No place, but missing trace.
    Gap,
}

#[derive(Clone, PartialEq)]
pub struct Site {
    pub function: Rc<str>,
    pub module: Rc<str>,
    pub source: Option<Rc<SourceLine>>,
    /// The module offset, for want of a line.
    offset: Option<u64>,
    text: Option<Rc<str>>,
    is_inlined: bool,
    pub is_in_program: bool,
    pub detail: Detail,
}

impl Site {
    pub fn of(function: &Function) -> Self {
        Self {
            function: function.name().into(),
            module: function.module().name().into(),
            detail: Detail::Function,
            ..Self::gap()
        }
    }

    pub fn gap() -> Self {
        Self {
            function: "[gap in the trace]".into(),
            module: "".into(),
            source: None,
            offset: None,
            text: None,
            is_inlined: false,
            is_in_program: false,
            detail: Detail::Gap,
        }
    }

    fn place(&self) -> String {
        let place = match (&self.source, self.offset) {
            (Some(source), _) => format!(
                "{}:{}",
                source.file.rsplit('/').next().unwrap_or_default(),
                source.line
            ),
            (None, Some(offset)) => format!("{}+{offset:#x}", self.module),
            (None, None) => self.module.to_string(),
        };
        escape(&place).into()
    }

    /// `function  file:line`, with the module where that does not go without saying.
    pub fn as_frame(&self) -> String {
        let module = match self.detail {
            Detail::Line if !self.is_inlined => format!(" ({})", escape(&self.module)),
            _ => String::new(),
        };
        let inlined = if self.is_inlined { " [inlined]" } else { "" };
        format!(
            "{}{inlined}  {}{module}",
            shorten(&self.function, 60),
            self.place()
        )
    }

    pub fn as_step(&self) -> String {
        let text = self.text.as_deref().unwrap_or_default().replace('\t', " ");
        let text = String::from_iter(text.trim().chars().take(70));
        format!(
            "{:<20} {:<24} {}",
            self.place(),
            shorten(&self.function, 40),
            escape(&text)
        )
        .trim_end()
        .into()
    }

    pub fn to_json(&self) -> Value {
        json!({
            "function": &*self.function,
            "module": Some(&*self.module).filter(|_| self.detail != Detail::Gap),
            "offset": self.offset.map(|offset| format!("{offset:#x}")),
            "file": self.source.as_ref().map(|source| &source.file),
            "line": self.source.as_ref().map(|source| source.line),
            "text": self.text.as_deref(),
            "inlined": self.is_inlined,
        })
    }
}

pub struct Sites<'t> {
    pub trace: &'t Trace,
    inline: bool,
    frames: HashMap<(View, u64), Vec<Site>>,
    files: HashMap<String, Vec<Rc<str>>>,
}

impl<'t> Sites<'t> {
    pub fn new(trace: &'t Trace, inline: bool) -> Self {
        Self {
            trace,
            inline,
            frames: HashMap::default(),
            files: HashMap::default(),
        }
    }

    fn text(&mut self, source: &SourceLine) -> Option<Rc<str>> {
        const MOST_BYTES: u64 = 16 << 20;
        let lines = self.files.entry(source.file.clone()).or_insert_with(|| {
            let path = source.path();
            let is_library = ["/usr/include", "/usr/lib", "/usr/share", "/rustc"]
                .iter()
                .any(|it| path.starts_with(it))
                || source.file.contains("/rustlib/");
            let is_text = path
                .metadata()
                .is_ok_and(|it| it.is_file() && it.len() <= MOST_BYTES);
            let bytes = if is_text && !is_library {
                std::fs::read(path).unwrap_or_default()
            } else {
                Vec::new()
            };
            String::from_utf8_lossy(&bytes)
                .trim_start_matches('\u{feff}')
                .lines()
                .map(Rc::from)
                .collect()
        });
        lines.get((source.line as usize).checked_sub(1)?).cloned()
    }

    /// The frames at an address, the innermost first.
    pub fn frames(&mut self, view: View, address: u64) -> &[Site] {
        if !self.frames.contains_key(&(view, address)) {
            let (location, mut sources) = (self.trace.locate(view, address), Sources::default());
            let (module, mut source) = (location.module.name(), sources.line(&location));
            let inlined = sources
                .inlined(&location)
                .into_iter()
                .rev()
                .map(|it| (it.function, it.call, true));
            let real = location
                .function
                .map_or(format!("[{}]", module.trim_matches(['[', ']'])), |it| {
                    it.name().into()
                });
            let mut frames = Vec::new();
            for (function, call, is_inlined) in inlined.chain([(real, None, false)]) {
                let own = std::mem::replace(&mut source, call);
                let text = own.as_ref().and_then(|own| self.text(own));
                let detail = match (&own, &text) {
                    (_, Some(_)) => Detail::Text,
                    (Some(_), _) => Detail::Line,
                    _ => Detail::Function,
                };
                let offset = own.is_none().then_some(location.offset);
                let site = Site {
                    function: function.into(),
                    module: module.into(),
                    source: own.map(Rc::new),
                    offset,
                    text,
                    is_inlined,
                    is_in_program: location.module.is_program(),
                    detail,
                };
                frames.extend((self.inline || !is_inlined).then_some(site));
            }
            self.frames.insert((view, address), frames);
        }
        &self.frames[&(view, address)]
    }

    /// What a path shows for an address in the block at `start`: the innermost frame that has the most
    /// detail. Without lines, a program goes by its blocks and other code by its functions.
    pub fn step(&mut self, view: View, address: u64, start: u64) -> Site {
        let best = self
            .frames(view, address)
            .iter()
            .rev()
            .max_by_key(|site| site.detail);
        let best = best.cloned().unwrap_or_else(Site::gap);
        Site {
            offset: best
                .offset
                .filter(|_| best.is_in_program)
                .map(|offset| offset.wrapping_sub(address - start)),
            ..best
        }
    }
}
