// SPDX-License-Identifier: MIT OR Apache-2.0

//! The options that choose which branches LBR records.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use hypertrace_device::LbrFilter;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Class {
    /// Branches that end in the kernel
    Kernel,
    /// Branches that end in user mode
    User,
    /// Conditional branches
    #[value(alias = "conditional")]
    Jcc,
    /// Direct calls
    #[value(alias = "direct_call")]
    RelCall,
    /// Indirect calls
    #[value(alias = "indirect_call")]
    IndCall,
    /// Returns
    #[value(alias = "ret")]
    Return,
    /// Indirect jumps
    #[value(alias = "indirect_jump")]
    IndJmp,
    /// Direct jumps
    #[value(alias = "direct_jump")]
    RelJmp,
    /// Far branches, system calls and interrupts
    #[value(aliases = ["other", "other_branch", "other_branches"])]
    Far,
}

impl Class {
    fn hiding(classes: &[Self]) -> LbrFilter {
        let bit = |class: &Self| match class {
            Self::Kernel => LbrFilter::HIDE_KERNEL,
            Self::User => LbrFilter::HIDE_USER,
            Self::Jcc => LbrFilter::HIDE_CONDITIONAL,
            Self::RelCall => LbrFilter::HIDE_DIRECT_CALL,
            Self::IndCall => LbrFilter::HIDE_INDIRECT_CALL,
            Self::Return => LbrFilter::HIDE_RETURN,
            Self::IndJmp => LbrFilter::HIDE_INDIRECT_JUMP,
            Self::RelJmp => LbrFilter::HIDE_DIRECT_JUMP,
            Self::Far => LbrFilter::HIDE_FAR,
        };
        classes.iter().map(bit).collect()
    }
}

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Filter")]
pub struct FilterArgs {
    /// Leave out these classes of branch
    #[arg(
        long,
        value_name = "CLASS,...",
        value_enum,
        value_delimiter = ',',
        ignore_case = true
    )]
    hide: Vec<Class>,
    /// Record only these privilege levels, or only these kinds of branch, or both
    #[arg(
        long,
        value_name = "CLASS,...",
        value_enum,
        value_delimiter = ',',
        ignore_case = true,
        hide_possible_values = true
    )]
    only: Vec<Class>,
    /// Record the calls that have not returned, like a backtrace
    #[arg(long, alias = "call_stack")]
    call_stack: bool,
}

impl FilterArgs {
    /// With `user_by_default`, the kernel is hidden unless a privilege level is named.
    pub fn filter(&self, user_by_default: bool) -> Result<LbrFilter> {
        let levels = LbrFilter::HIDE_KERNEL | LbrFilter::HIDE_USER;
        let kinds = Class::hiding(Class::value_variants()) - levels;
        let (mut filter, only) = (Class::hiding(&self.hide), Class::hiding(&self.only));
        ensure!(
            !filter.intersects(only),
            "--hide and --only name the same class"
        );
        if user_by_default && !(filter | only).intersects(levels) {
            filter |= LbrFilter::HIDE_KERNEL;
        }
        for group in [levels, kinds] {
            if only.intersects(group) {
                filter |= group - only;
            }
            ensure!(!filter.contains(group), "that filter hides every branch");
        }
        let needed = Class::hiding(&[Class::RelCall, Class::IndCall, Class::Return]);
        ensure!(
            !self.call_stack || !filter.intersects(needed),
            "--call-stack needs rel_call, ind_call and return, so they cannot be hidden"
        );
        filter.set(LbrFilter::CALL_STACK, self.call_stack);
        Ok(filter)
    }
}

/// Answers HyperTrace's `lbr filter kernel jcc`, whose words name what is left out.
pub fn refuse_words(words: &[String]) -> Result<()> {
    let (stack, classes): (Vec<_>, Vec<_>) = words
        .iter()
        .map(|word| word.to_lowercase())
        .partition(|word| word == "call_stack");
    let hide = (!classes.is_empty()).then(|| format!(" --hide {}", classes.join(",")));
    ensure!(
        words.is_empty(),
        "classes of branch go after --hide or --only; to leave these out, as HyperTrace does, use: hypertrace lbr filter{}{}",
        hide.unwrap_or_default(),
        if stack.is_empty() {
            ""
        } else {
            " --call-stack"
        }
    );
    Ok(())
}

/// A filter in the words of the options.
pub fn describe(filter: LbrFilter) -> String {
    let is_hidden = |class: &&Class| filter.contains(Class::hiding(&[**class]));
    let hidden = Class::value_variants()
        .iter()
        .filter(is_hidden)
        .filter_map(Class::to_possible_value);
    let hidden: Vec<_> = hidden.map(|value| value.get_name().to_owned()).collect();
    let mode = if filter.contains(LbrFilter::CALL_STACK) {
        "call stack, "
    } else {
        ""
    };
    format!(
        "{mode}hiding {}",
        if hidden.is_empty() {
            "nothing".into()
        } else {
            hidden.join(", ")
        }
    )
}

#[cfg(test)]
mod tests {
    use super::Class::*;
    use super::*;

    fn bits(hide: &[Class], only: &[Class], user_by_default: bool) -> Option<u32> {
        let args = FilterArgs {
            hide: hide.into(),
            only: only.into(),
            call_stack: false,
        };
        args.filter(user_by_default)
            .ok()
            .map(|filter| filter.bits())
    }

    #[test]
    fn hide_and_only_are_opposites() {
        assert_eq!(bits(&[Kernel, Jcc], &[], false), Some(0x005));
        assert_eq!(bits(&[], &[Kernel], true), Some(0x002));
        assert_eq!(bits(&[], &[User, Kernel], true), Some(0));
        assert_eq!(bits(&[], &[RelCall, IndCall], true), Some(0x1e5));
        assert_eq!(bits(&[User, Kernel], &[], false), None);
        assert_eq!(bits(&[Far], &[Far], false), None);
    }
}
