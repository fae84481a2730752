// SPDX-License-Identifier: GPL-2.0-or-later
//! What the driver costs a guest beside perf, and what the model costs the host beside plain
//! QEMU. An argument, `driver` or `model`, picks one of the two.

mod driver;
mod model;

/// One line of the table.
fn row(work: &str, ours: f64, peer: f64, target: Target) {
    let (limit, met) = match target {
        Target::Ratio(most) => (format!("at most {most}"), ours <= most * peer),
        Target::Zero => ("ours 0".into(), ours <= 0.0),
        Target::None => (String::new(), true),
    };
    let ratio = if peer > 0.0 {
        format!("{:.2}", ours / peer)
    } else {
        "-".into()
    };
    let verdict = match target {
        Target::None => "",
        _ if met => "met",
        _ => "MISSED",
    };
    println!("{work:<52} {ours:>9.0} {peer:>9.0} {ratio:>6}  {limit:<12} {verdict}");
}

fn heading(title: &str, peer: &str) {
    println!(
        "\n{title:<52} {:>9} {peer:>9} {:>6}  Target",
        "Ours", "Ratio"
    );
}

enum Target {
    Ratio(f64),
    Zero,
    None,
}

fn main() {
    let chosen: Vec<_> = std::env::args()
        .skip(1)
        .filter(|word| !word.starts_with('-'))
        .collect();
    for (name, run) in [("driver", driver::run as fn()), ("model", model::run)] {
        if chosen.is_empty() || chosen.iter().any(|word| word == name) {
            run();
        }
    }
}
