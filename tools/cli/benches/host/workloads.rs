// SPDX-License-Identifier: MIT OR Apache-2.0

//! The traces: real programs, recorded in the guest and kept in the cache.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use hypertrace_testing::{Scratch, cache, stdout_of};

pub const NAMES: [&str; 8] = [
    "gzip",
    "perl",
    "cc1",
    "threads",
    "python",
    "recursion",
    "fib.js",
    "gzip-x10",
];

const THREADS: &str = r#"
#include <pthread.h>
#include <stdlib.h>
static int compare(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }
static void *sort(void *seed)
{
    unsigned state = (long)seed;
    int values[2500];
    for (int i = 0; i < 2500; i++)
        values[i] = rand_r(&state);
    qsort(values, 2500, sizeof(int), compare);
    return NULL;
}
int main(void)
{
    pthread_t threads[200];
    for (long i = 0; i < 200; i++)
        pthread_create(&threads[i], NULL, sort, (void *)i);
    for (int i = 0; i < 200; i++)
        pthread_join(threads[i], NULL);
}
"#;

const RECURSION: &str = "
__attribute__((noinline)) int down(int n) { volatile int depth = n ? down(n - 1) : 0; return depth + 1; }
int main(void) { return down(100000) != 100001; }";

const FIB: &str =
    "function fib(n) { return n < 2 ? n : fib(n - 1) + fib(n - 2); } console.log(fib(30));";

const PYTHON: &str = "
import json, re
for i in range(2500):
    rows = json.loads(json.dumps([{'n': n * i, 's': f'{n:x}'} for n in range(12)]))
    sorted(re.findall('[a-f]', ' '.join(row['s'] for row in rows)))";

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
        "python" => ("/usr/bin/python3".into(), PYTHON.into()),
        "fib.js" => ("node --perf-basic-prof".into(), FIB.into()),
        "threads" | "recursion" => (format!("./{name}"), String::new()),
        _ => (format!("{} -quiet -O2 -o -", compiler.trim()), c_source(24)),
    };
    eprintln!("recording {}, once", file.display());
    fs::create_dir_all(folder()).unwrap();
    fs::write(folder().join("input"), input).unwrap();
    for (name, source) in [("threads", THREADS), ("recursion", RECURSION)]
        .into_iter()
        .filter(|it| it.0 == name)
    {
        fs::write(folder().join(format!("{name}.c")), source).unwrap();
        stdout_of(command("gcc").args(["-O2", "-g", "-pthread", "-o", name, &format!("{name}.c")]));
    }
    // The buffer holds the whole trace, so that none is lost. Without the ids in the mapping
    // records, perf saves the binaries and the vDSO.
    let (recorder, cpus) = match name {
        "threads" => (
            "perf record -q -e intel_pt//u -m,64M --no-buildid-mmap",
            "4",
        ),
        // perf does not save generated code.
        "fib.js" => ("hypertrace record -q -b 64M", "1"),
        _ => (
            "perf record -q -e intel_pt//u -m,512M --no-buildid-mmap",
            "1",
        ),
    };
    let script = format!("{recorder} -o new.data -- {program} <input >/dev/null");
    stdout_of(command("hypertrace").args([
        "vm", "--cpus", cpus, "--memory", "3G", "--", "sh", "-ec", &script,
    ]));
    fs::remove_file(folder().join("input")).unwrap();
    fs::rename(folder().join("new.data"), &file).unwrap();
    file
}
