// SPDX-License-Identifier: MIT OR Apache-2.0

//! What a case has left, and the means to check it.

use hypertrace_testing::Scratch;
use serde_json::Value;

pub struct Run<'s> {
    pub scratch: &'s Scratch,
    /// Standard output and error together.
    pub output: String,
}

impl Run<'_> {
    pub fn host(&self, script: &str) -> String {
        self.scratch.host(script)
    }

    /// `hypertrace report` of `NAME.data`, which options may follow.
    pub fn report(&self, name: &str) -> Report {
        let (name, options) = name.split_once(' ').unwrap_or((name, ""));
        Report(
            serde_json::from_str(
                &self.host(&format!("hypertrace report --json {name}.data {options}")),
            )
            .unwrap(),
        )
    }

    /// The calls of `function` that stock perf finds in `NAME.data`, and its decoding errors.
    pub fn perf(&self, name: &str, function: &str) -> (usize, usize) {
        let calls = self.host(&format!(
            "perf script -i {name}.data --itrace=ce -F flags,ip,sym,addr"
        ));
        let is_call = |line: &&str| {
            line.trim_start().starts_with("call") && line.ends_with(&format!(" {function}"))
        };
        (
            calls.lines().filter(is_call).count(),
            calls.matches("trace error").count(),
        )
    }

    /// Has stock perf decode each recording. It must find no error in one that we find complete.
    pub fn perf_reads_every_file(&self) {
        for name in self
            .host("find . -maxdepth 1 -name '*.data' -size +0 -size -40M")
            .lines()
        {
            let ours = self.host(&format!("hypertrace report --json {name} 2>/dev/null || :"));
            let Ok(report) = ours.parse().map(Report) else {
                continue;
            };
            if report.0["warnings"].to_string().contains("cut short") {
                continue;
            }
            let errors = self.host(&format!("perf script -i {name} --itrace=e -F ip 2>&1"));
            // perf takes neither generated code from a file, nor a program without a build id from its cache.
            let is_beyond_perf =
                name.contains("unseen") || report.0["functions"].to_string().contains("[anon]");
            if report.number("gaps") == 0 && report.list("warnings").is_empty() && !is_beyond_perf {
                assert!(!errors.contains("trace error"), "{name}: {errors:.2000}");
            }
        }
    }

    /// The output of a command that must write JSON.
    pub fn value(&self, command: &str) -> Value {
        serde_json::from_str(&self.host(command)).unwrap()
    }

    /// Runs a command on the host, whose output must have `texts` in this order.
    #[track_caller]
    pub fn shows(&self, command: &str, texts: &[&str]) -> String {
        let output = self.host(&format!("{{ {command}\n}} 2>&1"));
        let mut rest = &*output;
        for text in texts {
            let Some((_, after)) = rest.split_once(text) else {
                panic!("{command}: {text:?} is missing from:\n{output}")
            };
            rest = after;
        }
        output
    }

    /// The JSON values in a file.
    pub fn json(&self, name: &str) -> Vec<Value> {
        let text = self.scratch.read(name);
        serde_json::Deserializer::from_str(&text)
            .into_iter()
            .map(Result::unwrap)
            .collect()
    }

    /// The output has these texts, in this order.
    #[track_caller]
    pub fn says(&self, texts: &[&str]) {
        let mut rest = &*self.output;
        for text in texts {
            rest = rest
                .split_once(text)
                .unwrap_or_else(|| panic!("{text:?} is missing"))
                .1;
        }
    }
}

pub struct Report(pub Value);

impl Report {
    pub fn list(&self, key: &str) -> &[Value] {
        self.0[key].as_array().unwrap()
    }

    pub fn number(&self, key: &str) -> u64 {
        self.0[key].as_u64().unwrap()
    }

    pub fn calls(&self, name: &str) -> u64 {
        let named = self
            .list("functions")
            .iter()
            .filter(|function| function["name"] == name);
        named
            .map(|function| function["calls"].as_u64().unwrap())
            .sum()
    }

    /// The distinct values of a field, over the functions that ran instructions.
    pub fn distinct(&self, field: &str) -> Vec<&str> {
        let ran = self
            .list("functions")
            .iter()
            .filter(|function| function["instructions"] != 0);
        let mut values: Vec<_> = ran
            .map(|function| function[field].as_str().unwrap())
            .collect();
        values.sort();
        values.dedup();
        values
    }

    /// There is no gap, and these functions have these calls.
    #[track_caller]
    pub fn is_exact(&self, expected: &[(&str, u64)]) -> &Self {
        assert_eq!(
            self.number("gaps"),
            0,
            "{} {}",
            self.0["gap_causes"],
            self.0["warnings"]
        );
        self.has(expected)
    }

    /// The same, and there is no warning either.
    #[track_caller]
    pub fn is_complete(&self, expected: &[(&str, u64)]) -> &Self {
        assert!(self.list("warnings").is_empty(), "{}", self.0["warnings"]);
        self.is_exact(expected)
    }

    #[track_caller]
    pub fn has(&self, expected: &[(&str, u64)]) -> &Self {
        assert_eq!(
            Vec::from_iter(expected.iter().map(|&(name, _)| (name, self.calls(name)))),
            expected
        );
        self
    }

    #[track_caller]
    pub fn has_gap(&self, word: &str) -> &Self {
        let causes = self.0["gap_causes"].to_string();
        assert!(causes.contains(word), "no gap for {word:?} in {causes}");
        self
    }
}
