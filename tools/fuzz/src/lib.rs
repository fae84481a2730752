// SPDX-License-Identifier: MIT OR Apache-2.0

//! AFL-style edge coverage of uninstrumented programs, from Intel PT.
//!
//! A fuzzer opens a [`Coverage`] once, and starts and stops it around each input. The
//! [`EdgeDecoder`] inside needs no hardware:
//!
//! ```
//! use hypertrace_fuzz::{EdgeDecoder, Region};
//!
//! // 0x1000: jne 0x1000; syscall
//! let code = Region::chosen(0x1000, vec![0x75, 0xfe, 0x0f, 0x05], b"loop", 0);
//! let mut decoder = EdgeDecoder::new(vec![code]);
//!
//! let mut trace = [0x02, 0x82].repeat(8); // PSB
//! trace.extend([0x02, 0x23]); // PSBEND
//! trace.extend([0x31, 0x00, 0x10]); // tracing begins at 0x1000
//! trace.extend([0b11100, 0x01]); // taken, taken, not taken; tracing ends
//!
//! let mut map = vec![0; 1 << 16];
//! assert_eq!(decoder.decode(&trace, &mut map), None);
//! assert_eq!(map[decoder.slot(0x1000, 0x1000, map.len()).unwrap()], 2);
//! assert_eq!(map[decoder.slot(0x1000, 0x1002, map.len()).unwrap()], 1);
//! ```

#![warn(missing_docs)]

mod c_api;
mod cache;
mod code;
mod coverage;
mod decoder;
mod process;

pub use code::Region;
pub use coverage::{Coverage, Error, Options, Target};
pub use decoder::{EdgeDecoder, Gap};
