// SPDX-License-Identifier: MIT OR Apache-2.0

//! Replays the inputs for the fuzz targets that once showed a defect.

#[path = "../../fuzz/harness.rs"]
mod harness;

use std::fs;
use std::path::Path;

#[test]
fn fuzzer_findings_stay_mended() {
    let findings = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/findings");
    let mut replayed = 0;
    for target in fs::read_dir(findings).unwrap().map(Result::unwrap) {
        let run = match target.file_name().to_str() {
            Some("recording") => harness::recording,
            Some("stream") => harness::stream,
            Some("binary") => harness::binary,
            other => panic!("{other:?} is no fuzz target"),
        };
        for input in fs::read_dir(target.path()).unwrap().map(Result::unwrap) {
            println!("{}", input.path().display());
            run(&fs::read(input.path()).unwrap());
            replayed += 1;
        }
    }
    assert!(replayed > 0);
}
