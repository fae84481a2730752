// SPDX-License-Identifier: MIT OR Apache-2.0

//! From packets to the path that the processor took.
//!
//! A stream is cut at its PSB packets into *segments*, which decode independently and thus in
//! parallel. Each yields *steps*, which the walk stitches into call stacks.

mod block;
mod cache;
mod clock;
mod cycle;
mod errata;
mod feed;
mod follower;
mod job;
mod libipt;
mod packet;
mod pool;
mod position;
mod returns;
mod seek;
mod segment;
mod signals;
mod step;
mod stride;

pub(crate) use block::MAX_BLOCK;
pub(crate) use cache::{Blocks, Cache};
pub(crate) use clock::{Clock, Timing};
pub(crate) use feed::{Batch, Feeds};
pub use packet::Packet;
pub(crate) use packet::{NoPacket, PSB, Parser};
pub(crate) use pool::{Pool, Priority, Ticket};
pub(crate) use position::Position;
pub(crate) use segment::{Segment, find_psb};
pub(crate) use step::{Branch, Step};
pub(crate) use stride::{LONGEST_STRIDE, Stride};
