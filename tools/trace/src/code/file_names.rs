// SPDX-License-Identifier: MIT OR Apache-2.0

//! The short names by which people call programs and libraries.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Whether someone who types `wanted` means the file at `path`: `libc` will do for `libc.so.6`.
pub fn means_file(wanted: &str, path: &Path) -> bool {
    if wanted.contains('/') {
        return path == Path::new(wanted)
            || Path::new(wanted)
                .canonicalize()
                .is_ok_and(|real| real == path);
    }
    let name = path.file_name().unwrap_or_default().as_bytes();
    name.split_at_checked(wanted.len())
        .is_some_and(|(start, rest)| {
            let is_version = matches!(rest, [b'-', b'0'..=b'9', ..])
                || rest.starts_with(b"-linux")
                || rest.starts_with(b"-musl");
            start.eq_ignore_ascii_case(wanted.as_bytes())
                && (matches!(rest, [] | [b'.' | b' ', ..]) || is_version)
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_goes_by_its_short_name() {
        let means = |wanted, path| means_file(wanted, Path::new(path));
        assert!(means("libc", "/lib/libc.so.6") && means("LIBC.so", "/lib/libc.so.6"));
        assert!(means("libc", "/lib/libc-2.31.so") && means("ld", "/lib/ld-linux-x86-64.so.2"));
        assert!(!means("libc", "/lib/libcrypto.so.3") && !means("git", "/bin/git-shell"));
    }
}
