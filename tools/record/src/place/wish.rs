// SPDX-License-Identifier: MIT OR Apache-2.0

//! A filter or a trigger that the user asked for.

use super::resolve::Target;
use super::syntax::{Meaning, Name};
use super::{Place, Purpose};

/// How many of the functions of one name a message lists.
const MOST_LISTED: usize = 8;

pub struct Wish {
    pub place: Place,
    pub purpose: Purpose,
    /// Its code, if that is the same for all processes.
    pub fixed: Vec<Target>,
    pub found: bool,
    /// The labels of the functions that it was last found to mean.
    pub matches: Vec<String>,
    /// Names that it may be a slip for.
    pub similar: Vec<String>,
}

impl Wish {
    pub fn new((place, purpose): (Place, Purpose)) -> Self {
        Self {
            place,
            purpose,
            fixed: Vec::new(),
            found: false,
            matches: Vec::new(),
            similar: Vec::new(),
        }
    }

    /// The name to look for in each process.
    pub fn name(&self) -> Option<&Name> {
        match &self.place.meaning {
            Meaning::Name(name) if self.fixed.is_empty() => Some(name),
            _ => None,
        }
    }

    pub fn note_found(&mut self, targets: &[Target]) {
        if !targets.is_empty() {
            let labels = targets.iter().map(|target| target.label.clone());
            (self.found, self.matches) = (true, labels.filter(|label| !label.is_empty()).collect());
        }
    }

    /// The place, and what it means if that is several functions.
    pub fn describe(&self) -> String {
        let (place, count) = (&self.place, self.matches.len());
        let listed = self.matches[..count.min(MOST_LISTED)].join("; ");
        let more = if count > MOST_LISTED { "; ..." } else { "" };
        match count {
            0 | 1 => place.to_string(),
            _ => format!(
                "{place} is {count} functions ({listed}{more}); a full name, a signature or MODULE+OFFSET picks one"
            ),
        }
    }

    /// Such as `; did you mean main?`, or nothing.
    pub fn suggestion(&self) -> String {
        match &self.similar[..] {
            [] => String::new(),
            names => format!("; did you mean {}?", names.join(" or ")),
        }
    }
}
