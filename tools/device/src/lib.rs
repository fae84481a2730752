// SPDX-License-Identifier: MIT OR Apache-2.0

//! Safe control of Intel PT and LBR through `/dev/hypertrace`.
//!
//! A [`Session`] is an open file, and has a method for each ioctl. `uapi/hypertrace.h` gives their
//! exact contract. Every [`Error`] prints as a cause and a remedy.
//!
//! ```
//! use hypertrace_device::{Follow, PtConfig, PtMode, PtOptions, Result, Session};
//!
//! /// The trace of `work`, as far as it ran on `cpu`.
//! fn trace(cpu: u32, work: impl FnOnce()) -> Result<Vec<u8>> {
//!     let session = Session::open()?;
//!     session.set_cpus(&[cpu])?;
//!     session.follow(Follow::Process(std::process::id()), Default::default())?;
//!     session.pt_filter(&PtConfig::new(PtMode::Stop, 1 << 20, PtOptions::USER))?;
//!     session.pt_enable_paused()?;
//!     let buffer = session.pt_map(cpu)?;
//!
//!     // This cycle is two system calls and allocates nothing.
//!     session.pt_restart()?;
//!     work();
//!     let size = session.pt_pause()?;
//!
//!     let mut packets = Vec::new();
//!     buffer.copy(0..size.bytes, &mut packets);
//!     Ok(packets)
//! }
//!
//! match trace(0, || println!("traced")) {
//!     Ok(packets) => println!("{} bytes", packets.len()),
//!     Err(error) => println!("{error}"),
//! }
//! ```

#![warn(missing_docs)]

/// Defines a set of flags whose values come from the header.
macro_rules! flags {
    ($(#[doc = $doc:literal])* $name:ident {
        $($(#[doc = $flag_doc:literal])* $flag:ident = $value:ident,)*
    }) => {
        bitflags::bitflags! {
            $(#[doc = $doc])*
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            pub struct $name: u32 {
                $($(#[doc = $flag_doc])* const $flag = crate::uapi::$value;)*
            }
        }

        impl $name {
            /// The names of the flags that are set, in lower case.
            pub fn names(self) -> Vec<String> {
                self.iter_names().map(|(name, _)| name.to_lowercase()).collect()
            }
        }
    };
}

/// Defines an enumeration whose values come from the header.
macro_rules! enumeration {
    ($(#[doc = $doc:literal])* $name:ident {
        $($(#[doc = $variant_doc:literal])* $variant:ident = $value:ident as $text:literal,)*
    }) => {
        $(#[doc = $doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        #[repr(u32)]
        pub enum $name {
            $($(#[doc = $variant_doc])* $variant = crate::uapi::$value,)*
        }

        impl $name {
            /// The variant that has this value in the ABI.
            pub fn from_raw(raw: u32) -> Option<Self> {
                [$(Self::$variant),*].into_iter().find(|&variant| variant as u32 == raw)
            }

            /// The name, in lower case.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }
        }
    };
}

mod error;
mod lbr;
mod mapping;
mod pt;
mod request;
mod session;
mod trigger;
#[allow(dead_code, non_camel_case_types)]
#[rustfmt::skip]
mod uapi;

pub use error::{Error, Result};
pub use lbr::{
    Branch, BranchType, Cpu, LbrCause, LbrConditions, LbrFilter, LbrKind, LbrSnapshot, LbrSupport,
};
pub use mapping::{Buffer, PtState, PtStatus, StatusPages};
pub use pt::{
    AddressRange, PtCapabilities, PtConditions, PtConfig, PtMode, PtOptions, PtSetup, PtSize,
    RangeKind,
};
pub use session::{
    CpuInfo, Features, Follow, FollowFlags, Info, Session, SessionInfo, SessionState, System,
};
pub use trigger::{Action, Event, EventKind, On, Origin, Register, Trigger, TriggerCounts};
