// SPDX-License-Identifier: MIT OR Apache-2.0

//! `cargo install --git` keeps nothing but the executable, so in that case it has to carry the
//! source of the module and the model.

#[path = "src/tree.rs"]
mod tree;

use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let top = Path::new(&env::var_os("CARGO_MANIFEST_DIR").unwrap()).join("../..");
    let mut list = String::new();
    // Cargo marks its checkouts so, and never changes them.
    if top.join(".cargo-ok").exists() && top.join("Kbuild").exists() {
        // A shared target folder may outlive the checkout.
        println!("cargo::rerun-if-changed={}", top.join("Kbuild").display());
        for path in tree::files(&top)? {
            list += &format!("({path:?}, include_bytes!({:?})),\n", top.join(&path));
        }
    }
    println!("cargo::rerun-if-changed=build.rs");
    let output = Path::new(&env::var_os("OUT_DIR").unwrap()).join("source.rs");
    fs::write(output, format!("&[{list}]"))
}
