// SPDX-License-Identifier: MIT OR Apache-2.0

//! Records Intel PT traces and LBR snapshots of programs and of the kernel, to perf.data files that
//! decode later and elsewhere.
//!
//! This is the back half of the `hypertrace` command, and is shaped by its needs. Other programs do
//! better with `hypertrace-device`, or with the command itself.
//!
//! Functions take a `note`, which they call with warnings that the user should see at once.
//!
//! ```
//! use hypertrace_device::RangeKind;
//! use hypertrace_record::{Options, Scope, Target, record};
//!
//! let file = std::env::temp_dir().join(format!("true-{}.data", std::process::id()));
//! let mut options = Options::new(Scope::new(Target::Command, vec!["true".into()]), &file);
//! options.ranges.push(("libc".parse()?, RangeKind::Filter));
//! match record(&options, &|note| eprintln!("{note}")) {
//!     Ok(summary) => println!("{} bytes of trace", summary.trace.bytes),
//!     Err(error) => println!("this machine cannot record: {error}"),
//! }
//! # let _ = std::fs::remove_file(file);
//! # Ok::<(), String>(())
//! ```

#![warn(missing_docs)]

mod config;
pub mod crash;
mod ending;
mod keeper;
pub mod lbr;
mod output;
mod place;
mod pt;
mod save;
mod sideband;
mod system;
mod target;

pub use config::Timing;
pub use keeper::Keeper;
pub use place::Place;
pub use pt::buffers::Yield;
pub use pt::{Options, Summary, record};
pub use save::save;
pub use system::cpus::{cpuid, online_cpus, vendor};
pub use system::launch::LaunchError;
pub use system::signals::signal_name;
pub use target::{Scope, Target};
