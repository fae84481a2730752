// SPDX-License-Identifier: MIT OR Apache-2.0

//! The `hypertrace` command.

fn main() {}
