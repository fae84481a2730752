// SPDX-License-Identifier: MIT OR Apache-2.0
#![no_main]

use hypertrace_fuzz::{EdgeDecoder, Region};

// The first bytes are code and the rest is its trace, which must decode alike cold and warm.
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (code, trace) = bytes.split_at(bytes.len().min(32));
    let mut decoder = EdgeDecoder::new(vec![Region::chosen(1, code.to_vec(), b"", 0)]);
    let [cold, warm] = [[0; 61]; 2].map(|mut map| (decoder.decode(trace, &mut map), map));
    assert_eq!(cold, warm);
});
