// SPDX-License-Identifier: MIT OR Apache-2.0

//! What symbol names mean.

/// Demangles Rust and C++, leaving out hashes, parameters and return types.
pub(super) fn demangle(symbol: &str) -> String {
    if let Some(target) = symbol.strip_suffix("@plt") {
        return demangle(target) + "@plt";
    }
    if let Ok(name) = rustc_demangle::try_demangle(symbol) {
        return format!("{name:#}");
    }
    let options = cpp_demangle::DemangleOptions::new()
        .no_params()
        .no_return_type();
    Some(symbol)
        .filter(|symbol| symbol.starts_with("_Z"))
        .and_then(|symbol| cpp_demangle::Symbol::new(symbol).ok())
        .and_then(|parsed| parsed.demangle_with_options(&options).ok())
        .unwrap_or_else(|| symbol.to_owned())
}

/// Whether a person who types `wanted` means `symbol`: as it is, demangled, without its
/// namespaces, or without the suffix of a copy that the compiler specialised.
pub(super) fn means(wanted: &str, symbol: &str) -> bool {
    let original = [".constprop.", ".isra.", ".llvm.", ".lto_priv."]
        .iter()
        .fold(symbol, |name, suffix| {
            name.split_once(suffix).map_or(name, |(name, _)| name)
        });
    if wanted == symbol || wanted == original {
        return true;
    }
    (original.starts_with("_Z") || original.starts_with("_R"))
        && demangle(original)
            .strip_suffix(wanted)
            .is_some_and(|path| path.is_empty() || path.ends_with("::"))
}

/// The function from which the compiler moved these unlikely paths.
pub(super) fn hot_part(symbol: &str) -> Option<&str> {
    let (hot, number) = symbol.rsplit_once(".cold")?;
    (number.is_empty() || number.starts_with('.')).then_some(hot)
}

/// Whether the code only passes control on, so that what it reaches takes its place.
pub(super) fn is_stub(symbol: &str) -> bool {
    symbol.ends_with("@plt")
        || ["_dl_runtime_resolve", "__x86_indirect_", "__SCT__"]
            .iter()
            .any(|prefix| symbol.starts_with(prefix))
}

/// Whether the code stands in for a `ret` instruction.
pub(super) fn is_return_thunk(symbol: &str) -> bool {
    symbol.ends_with("_return_thunk")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_match_as_people_type_them() {
        let rust = "_ZN4core3fmt5write17h0123456789abcdefE";
        assert_eq!(demangle(rust), "core::fmt::write");
        assert_eq!(demangle("_ZN3geo4areaEii@plt"), "geo::area@plt");
        assert_eq!(demangle("i"), "i");
        for wanted in [rust, "core::fmt::write", "fmt::write", "write"] {
            assert!(means(wanted, rust), "{wanted}");
        }
        assert!(means("sum", "sum.constprop.0.isra.0"));
        assert!(!means("rite", rust) && !means("write", "write@plt"));
    }
}
