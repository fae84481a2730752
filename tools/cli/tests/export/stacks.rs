// SPDX-License-Identifier: MIT OR Apache-2.0

//! Folded stacks, and the flame graph as xmllint reads it.

use hypertrace_testing::Scratch;

/// The weight of the stacks that hold `part`.
fn weight(scratch: &Scratch, options: &str, part: &str) -> u64 {
    let folded = scratch.host(&format!(
        "hypertrace export timed --format folded {options} -o -"
    ));
    let lines = folded.lines().map(|line| line.rsplit_once(' ').unwrap());
    lines
        .filter(|(stack, _)| stack.contains(part))
        .map(|(_, weight)| weight.parse::<u64>().unwrap())
        .sum()
}

pub fn check(scratch: &Scratch) {
    assert_eq!(
        weight(scratch, "--weight instructions", ";worker;spin"),
        2002
    );
    assert_eq!(
        weight(
            scratch,
            "--weight instructions --function spin",
            r#"<a:"b">\n_1;spin"#
        ),
        2002
    );
    let asleep = weight(scratch, "--weight wall --function nap", "[descheduled]");
    let [wall, on_cpu] = ["--weight wall", ""].map(|options| weight(scratch, options, ";nap"));
    assert!(
        wall >= 50_000_000 && asleep > 0 && wall == on_cpu + asleep,
        "{wall} {on_cpu} {asleep}"
    );

    let titles = scratch.host(
        r#"hypertrace export timed --format flamegraph --weight instructions -o out.svg
        xmllint --nonet --xpath '//*[local-name()="title"]/text()' out.svg"#,
    );
    assert!(titles.contains("spin (2,002 instructions"), "{titles}");
    assert!(titles.contains(r#"&lt;a:"b"&gt;\n_1 ("#), "{titles}");
}
