// SPDX-License-Identifier: MIT OR Apache-2.0

//! The traces: real programs, recorded by stock perf in the guest and kept in the cache.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use hypertrace_testing::{Scratch, cache, stdout_of};

const SCRIPT: &str = r#"
my (%seen, $sum);
for my $round (1 .. 7000) {
    my $line = join " ", map { $_ * $round % 997 } 1 .. 12;
    $seen{$_}++ for split / /, $line;
    $sum += length $1 while $line =~ /(\d+7)\b/g;
}
print scalar(keys %seen), " $sum\n";
"#;

pub fn folder() -> PathBuf {
    cache().join("bench")
}

/// A command that runs in the folder, with the build-id cache that is there.
pub fn command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Scratch::new().command(program);
    command.current_dir(folder()).env("HOME", folder());
    command
}

fn prose(words: usize) -> String {
    let vocabulary: Vec<_> = include_str!("../../../../LICENSES/GPL-2.0")
        .split_whitespace()
        .collect();
    let mut random = fastrand::Rng::with_seed(1);
    (0..words)
        .flat_map(|_| [vocabulary[random.usize(..vocabulary.len())], " "])
        .collect()
}

fn c_source(functions: usize) -> String {
    let function = |n| {
        format!(
            "int f{n}(int *v, int k) {{ int s = {n}; while (k--) s += v[k] > {n} ? v[k] / 3 : s << 2; return s; }}\n"
        )
    };
    (0..functions).map(function).collect()
}

/// Records `name` unless it is there already, and returns the file.
pub fn trace(name: &str) -> PathBuf {
    let file = folder().join(format!("{name}.data"));
    if file.exists() {
        return file;
    }
    let compiler = stdout_of(Command::new("gcc").arg("-print-prog-name=cc1"));
    let (program, input) = match name {
        "gzip" => ("/bin/gzip -9".into(), prose(400_000)),
        "gzip-x10" => ("/bin/gzip -9".into(), prose(4_000_000)),
        "perl" => ("/usr/bin/perl".into(), SCRIPT.into()),
        _ => (format!("{} -quiet -O2 -o -", compiler.trim()), c_source(24)),
    };
    eprintln!("recording {}, once", file.display());
    fs::create_dir_all(folder()).unwrap();
    fs::write(folder().join("input"), input).unwrap();
    // The buffer holds the whole trace, so that none is lost. Without the ids in the mapping
    // records, perf saves the binaries and the vDSO.
    let script = format!(
        "perf record -q -e intel_pt//u -m,512M --no-buildid-mmap -o new.data {program} <input >/dev/null"
    );
    stdout_of(command("hypertrace").args([
        "vm",
        "--no-module",
        "--cpus",
        "1",
        "--memory",
        "3G",
        "--",
        "sh",
        "-ec",
        &script,
    ]));
    fs::remove_file(folder().join("input")).unwrap();
    fs::rename(folder().join("new.data"), &file).unwrap();
    file
}
