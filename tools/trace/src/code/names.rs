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
    demangle_cpp(symbol, &options).unwrap_or_else(|| symbol.to_owned())
}

fn demangle_cpp(symbol: &str, options: &cpp_demangle::DemangleOptions) -> Option<String> {
    let parsed = cpp_demangle::Symbol::new(Some(symbol).filter(|it| it.starts_with("_Z"))?);
    parsed.ok()?.demangle_with_options(options).ok()
}

/// The same with the parameters, which only C++ has in its symbols.
pub(super) fn signature(symbol: &str) -> String {
    let options = cpp_demangle::DemangleOptions::new().no_return_type();
    match rustc_demangle::try_demangle(symbol) {
        Ok(_) => demangle(symbol),
        Err(_) => demangle_cpp(symbol, &options).unwrap_or_else(|| demangle(symbol)),
    }
}

/// A signature without its spacing, and with `const char *` the same as `char const*`.
fn spelling(signature: &str) -> (String, usize) {
    let words = signature.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_');
    let (mut text, mut constants) = (String::new(), 0);
    for word in words {
        match word
            .strip_prefix("const")
            .filter(|rest| !rest.starts_with(|c: char| c.is_alphanumeric() || c == '_'))
        {
            Some(rest) => {
                constants += 1;
                text += rest.trim();
            }
            None => text += word.trim(),
        }
    }
    (text, constants)
}

/// A name without the arguments of its templates.
fn without_templates(name: &str) -> String {
    let (mut plain, mut depth) = (String::new(), 0usize);
    for c in name.chars() {
        match c {
            // One that begins with the bracket is Rust's `<Type as Trait>`.
            '<' if depth > 0
                || !(plain.is_empty() || plain.trim_end_matches('<').ends_with("operator")) =>
            {
                depth += 1
            }
            '>' if depth > 0 => depth -= 1,
            _ if depth == 0 => plain.push(c),
            _ => {}
        }
    }
    plain
}

fn ends(name: &str, wanted: &str) -> bool {
    name.strip_suffix(wanted)
        .is_some_and(|path| path.is_empty() || path.ends_with("::"))
}

/// Whether `wanted` is `name`, with or without its namespaces and template arguments.
pub(super) fn means_demangled(wanted: &str, name: &str) -> bool {
    ends(name, wanted)
        || name.contains('<') && ends(without_templates(name).trim_end_matches("::"), wanted)
}

/// Whether a person who types `wanted` means `symbol`: as it is, demangled, without its namespaces or
/// template arguments, with its parameters, or without the suffix of a copy that the compiler made.
pub(super) fn means(wanted: &str, symbol: &str) -> bool {
    let original = [".constprop.", ".isra.", ".llvm.", ".lto_priv."]
        .iter()
        .fold(symbol, |name, suffix| {
            name.split_once(suffix).map_or(name, |(name, _)| name)
        });
    if wanted == symbol || wanted == original && hot_part(symbol).is_none() {
        return true;
    }
    if !(original.starts_with("_Z") || original.starts_with("_R")) || hot_part(symbol).is_some() {
        return false;
    }
    if means_demangled(wanted, &demangle(original)) {
        return true;
    }
    wanted.contains('(') && {
        let ((full, constants), wanted) = (spelling(&signature(original)), spelling(wanted));
        constants == wanted.1 && ends(&full, &wanted.0)
    }
}

/// Whether `symbol` is the function that a person means by `wanted`, or one of its cold parts.
pub fn means_function(wanted: &str, symbol: &str) -> bool {
    means(wanted, symbol) || hot_part(symbol).is_some_and(|hot| means(wanted, hot))
}

/// Up to three of `names` that `wanted` may be a slip for, the nearest first.
pub fn nearest_names(wanted: &str, names: impl Iterator<Item = String>) -> Vec<String> {
    let wanted = wanted.split('(').next().unwrap_or_default().to_lowercase();
    let most = (wanted.len() / 3).clamp(1, 3);
    let mut near = Vec::from_iter(names.filter_map(|name| {
        let lower = name.to_lowercase();
        let tails = lower
            .match_indices([':', '.'])
            .map(|(at, _)| &lower[at + 1..]);
        let like = tails
            .chain([&*lower])
            .filter(|tail| tail.len().abs_diff(wanted.len()) <= most);
        let distance = like.map(|tail| strsim::osa_distance(tail, &wanted)).min()?;
        (distance <= most).then_some((distance, name))
    }));
    near.sort();
    near.dedup();
    near.into_iter().take(3).map(|(_, name)| name).collect()
}

/// The function from which the compiler moved these unlikely paths.
pub(super) fn hot_part(symbol: &str) -> Option<&str> {
    let (hot, number) = symbol.rsplit_once(".cold")?;
    (number.is_empty() || number.starts_with('.')).then_some(hot)
}

/// Whether the code only passes control on, so that what it reaches takes its place.
pub(super) fn is_stub(symbol: &str) -> bool {
    symbol.ends_with("@plt") && !is_return_thunk(symbol)
        || [
            "_dl_runtime_resolve",
            "__x86_indirect_",
            "__llvm_retpoline_",
            "__SCT__",
        ]
        .iter()
        .any(|prefix| symbol.starts_with(prefix))
}

/// Whether this function of the kernel runs only for a breakpoint or a probe.
pub(super) fn is_probe(name: &str) -> bool {
    const WAYS_IN: [&str; 7] = [
        "asm_exc_int3",
        "asm_exc_debug",
        "ftrace_trampoline",
        "ftrace_regs_caller",
        "kprobe_ftrace_handler",
        "kprobe_optinsn_page",
        "arch_rethook_trampoline",
    ];
    WAYS_IN.contains(&name)
}

/// Whether the code stands in for a `ret` instruction, or for a PLT entry's jump.
pub(super) fn is_return_thunk(symbol: &str) -> bool {
    symbol.ends_with("_return_thunk") || symbol == "retpoline@plt"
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

    #[test]
    fn a_signature_picks_one_overload() {
        let overloads = [
            "_ZN4shop6handleERNS_4BookEi",
            "_ZN4shop6handleERNS_4BookEPKc",
        ];
        let picks = |wanted| overloads.map(|symbol| means(wanted, symbol));
        assert_eq!(picks("shop::handle"), [true, true]);
        assert_eq!(picks("shop::handle(shop::Book&, int)"), [true, false]);
        assert_eq!(picks("handle(shop::Book &, const char *)"), [false, true]);
        assert_eq!(picks("handle(shop::Book&, char*)"), [false, false]);
        assert!(means("vector::clear", "_ZNSt6vectorIiSaIiEE5clearEv"));
    }

    #[test]
    fn a_cold_part_belongs_to_its_function() {
        assert!(means_function("sum", "sum.isra.0.cold") && !means("sum", "sum.isra.0.cold"));
        assert!(
            means_function("geo::area", "_ZN3geo4areaEii.cold")
                && !means_function("sum", "sum2.cold")
        );
    }

    #[test]
    fn slips_find_their_names() {
        let names = || {
            ["fib", "main", "shop::handle", "candle", "fibonacci"]
                .map(String::from)
                .into_iter()
        };
        assert_eq!(nearest_names("fbi", names()), ["fib"]);
        assert_eq!(nearest_names("Handel", names()), ["shop::handle", "candle"]);
        assert!(nearest_names("zebra", names()).is_empty());
    }
}
