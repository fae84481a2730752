// SPDX-License-Identifier: MIT OR Apache-2.0

//! Edge coverage against libipt and two Rust crates, on many runs of three real programs.
//!
//! A guest records each program's runs once, into `build/bench/edges/`. Each decoder then takes
//! all of them on the host, on one thread, starting cold.

#[path = "../../tests/fuzz/oracle.rs"]
mod oracle;
mod peers;
#[path = "../../tests/live/server.rs"]
mod server;

use std::env;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use fastrand::Rng;
use hypertrace_fuzz::{Coverage, EdgeDecoder, Options, Region, Target};
use hypertrace_testing::{Scratch, build_folder, stdout_of};

use server::Server;

const TOTAL_BYTES: usize = 25_000_000;
const LEAST_INPUTS: usize = 12;
const MAP: usize = 1 << 16;
const ROUNDS: usize = 3;

type Generator = fn(&mut Rng) -> String;

const PROGRAMS: &[(&str, Generator)] = &[("gzip", prose), ("perl", script), ("cc1", function)];

fn prose(random: &mut Rng) -> String {
    let words: Vec<_> = include_str!("../../../../LICENSES/GPL-2.0")
        .split(' ')
        .collect();
    let length = random.usize(1000..3000);
    let word = |_| words[random.usize(..words.len())];
    (0..length).map(word).collect::<Vec<_>>().join(" ")
}

/// An expression that C and Perl both accept, of variables that begin with `sigil`.
fn expression(random: &mut Rng, sigil: &str, depth: u32) -> String {
    if depth == 0 {
        return match random.bool() {
            true => format!("{sigil}{}", random.char('u'..='x')),
            false => random.u16(1..).to_string(),
        };
    }
    let operators = ["+", "-", "*", "&", "|", "^", "<", "==", "&&", "||"];
    let operator = operators[random.usize(..operators.len())];
    let [left, right] = [0, 1].map(|_| expression(random, sigil, depth - 1));
    format!("({left} {operator} {right})")
}

fn statements(random: &mut Rng, sigil: &str, count: usize) -> String {
    let statement = |_| {
        let [test, value] = [1, 3].map(|depth| expression(random, sigil, depth));
        let (variable, rounds) = (random.char('u'..='x'), random.u8(1..30));
        let body = format!("{{ {sigil}{variable} = {value} % 1009; }}\n");
        match random.bool() {
            true => format!("if {test} {body}"),
            false => format!("for ({sigil}i = 0; {sigil}i < {rounds}; {sigil}i++) {body}"),
        }
    };
    (0..count).map(statement).collect()
}

fn script(random: &mut Rng) -> String {
    statements(random, "$", 20) + "print join ',', sort map { sprintf '%x', $_ } $u, $v, $w, $x;"
}

fn function(random: &mut Rng) -> String {
    let body = statements(random, "", 1);
    format!("int f(int u, int v, int w, int x) {{ int i; {body} return u + v + w + x; }}")
}

/// In the guest: leaves the program's code in `ADDRESS.code` and its runs in `N.pt`.
fn record(name: &str, generate: Generator, folder: &Path) {
    let mut command = match name {
        "cc1" => Command::new(stdout_of(Command::new("gcc").arg("-print-prog-name=cc1")).trim()),
        _ => Command::new(name),
    };
    command.args(match name {
        "cc1" => &["-quiet", "-fpreprocessed", "-o", "-"][..],
        "gzip" => &["-9"],
        _ => &[],
    });
    let mut server = Server::start(command.stdout(Stdio::null()));
    let mut coverage = Coverage::open(&Options::new(Target::Children(server.pid()))).unwrap();
    let (address, code) = server::code_of(server.pid()).swap_remove(0);
    let (mut random, mut total) = (Rng::with_seed(1), 0);
    fs::create_dir_all(folder).unwrap();
    for run in 0.. {
        coverage.start().unwrap();
        server.fork(generate(&mut random).as_bytes());
        assert!(server.wait().success());
        assert_eq!(coverage.stop(&mut []).unwrap(), None);
        fs::write(folder.join(format!("{run}.pt")), coverage.trace()).unwrap();
        total += coverage.trace().len();
        if total >= TOTAL_BYTES && run + 1 >= LEAST_INPUTS {
            break;
        }
    }
    fs::write(folder.join("code"), code).unwrap();
    fs::write(folder.join("address"), address.to_string()).unwrap();
}

fn measure(name: &str, folder: &Path) {
    let address = fs::read_to_string(folder.join("address"))
        .unwrap()
        .parse()
        .unwrap();
    let memory = vec![(address, fs::read(folder.join("code")).unwrap())];
    let read = |run| fs::read(folder.join(format!("{run}.pt"))).ok();
    let traces: Vec<_> = (0..).map_while(read).collect();

    let cold = || EdgeDecoder::new(vec![Region::chosen(address, memory[0].1.clone(), b"", 0)]);
    let mut map = vec![0; MAP];
    let (mut ours, mut theirs) = (Duration::MAX, [Duration::MAX; 3]);
    for _ in 0..ROUNDS {
        let start = Instant::now();
        let mut decoder = cold();
        for trace in &traces {
            map.fill(0);
            assert_eq!(decoder.decode(trace, &mut map), None);
        }
        ours = ours.min(start.elapsed());
        let code = &memory[0].1;
        let times = [
            peers::iptr(&traces, code, address),
            peers::ptcov(&traces, code, address),
            peers::libipt(&traces, &folder.join("code"), address),
        ];
        theirs = std::array::from_fn(|peer| theirs[peer].min(times[peer]));
    }
    let mut decoder = cold();
    for trace in &traces {
        map.fill(0);
        decoder.decode(trace, &mut map);
        assert!(map == oracle::edge_map(trace, &memory, &decoder, MAP));
    }
    let megabytes = traces.iter().map(Vec::len).sum::<usize>() as f64 / 1e6;
    let [iptr, ptcov, libipt] = theirs.map(|time| time.div_duration_f64(ours));
    let verdict = if iptr.min(ptcov) >= 3.0 && libipt >= 15.0 {
        ""
    } else {
        "  MISSED"
    };
    let work = format!("{name}, {} inputs, {megabytes:.0} MB", traces.len());
    println!(
        "{work:<28} {:>7.3} s {iptr:>7.1}x {ptcov:>7.1}x {libipt:>7.1}x  3x, 3x, 15x{verdict}",
        ours.as_secs_f64()
    );
}

fn main() {
    let top = build_folder().join("bench/edges");
    let is_missing = |name: &str| !top.join(name).join("address").exists();
    if env::var_os("IN_GUEST").is_some() {
        for &(name, generate) in PROGRAMS.iter().filter(|(name, _)| is_missing(name)) {
            record(name, generate, &top.join(name));
        }
        return;
    }
    if PROGRAMS.iter().any(|(name, _)| is_missing(name)) {
        fs::create_dir_all(&top).unwrap();
        let scratch = Scratch::new();
        scratch.compile("forkserver.so", server::SOURCE, &["-shared", "-fPIC"]);
        let script = format!("IN_GUEST=1 {:?}", env::current_exe().unwrap());
        // iptr loses its way at long TNT packets.
        scratch.guest(
            &[
                "--share",
                top.to_str().unwrap(),
                "--model-option",
                "plain=on",
            ],
            &script,
        );
    }
    println!(
        "\n{:<28} {:>9} {:>8} {:>8} {:>8}  Target",
        "Edge coverage", "Ours", "iptr", "ptcov", "libipt"
    );
    for (name, _) in PROGRAMS {
        measure(name, &top.join(name));
    }
}
