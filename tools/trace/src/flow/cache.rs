// SPDX-License-Identifier: MIT OR Apache-2.0

//! The blocks that have been decoded, linked to their successors and shared by all threads.

use std::cell::UnsafeCell;
use std::hash::BuildHasher;
use std::mem::MaybeUninit;
use std::ops::Index;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};

use foldhash::HashMap;
use foldhash::fast::FixedState;
use hypertrace_x86::Instructions;
use memmap2::MmapMut;

use super::block::{Block, Decoder, End, MAX_BLOCK};
use crate::code::{Code, Nesting, View};

pub(super) const NO_BLOCK: u32 = 0;
/// How many blocks are cached, at about 120 bytes each, before all are forgotten.
const CAPACITY: usize = 3 << 18;
const SHARDS: usize = 64;
/// How many targets of indirect branches each thread remembers, as a power of two.
const TARGET_BITS: u32 = 14;

/// An address, a view of it, and the operand size.
type Key = (u64, u32, u8);

/// What it takes to get from a block to the next within one function, packed for the cache.
pub(super) struct Hop {
    /// Where a branch that is not taken, and one that is, leads. Either may be [`NO_BLOCK`].
    pub to: [AtomicU32; 2],
    pub instructions: AtomicU8,
    /// How many branch outcomes it uses: one or none.
    pub outcomes: AtomicU8,
}

#[repr(align(64))]
struct Node {
    /// Written once, before its index is published.
    block: UnsafeCell<MaybeUninit<Block>>,
    /// The blocks that follow it in memory and at its direct target, once they are known.
    links: [AtomicU32; 2],
}

/// Room for a fixed number of blocks, which thus never move. Unused pages cost nothing.
struct Slab {
    nodes: MmapMut,
    hops: MmapMut,
    /// The blocks' nestings again, apart so that only walks that want them load them.
    nestings: MmapMut,
    used: AtomicUsize,
    by_address: [Mutex<HashMap<Key, u32>>; SHARDS],
}

impl Slab {
    fn new() -> Arc<Self> {
        let zeros = |size| {
            let memory = MmapMut::map_anon(CAPACITY * size).expect("out of memory");
            // Blocks are visited in no order, which small pages make dear.
            let _ = memory.advise(memmap2::Advice::HugePage);
            memory
        };
        Arc::new(Self {
            nodes: zeros(size_of::<Node>()),
            hops: zeros(size_of::<Hop>()),
            nestings: zeros(size_of::<AtomicU64>()),
            used: AtomicUsize::new(NO_BLOCK as usize + 1),
            by_address: std::array::from_fn(|_| Mutex::default()),
        })
    }

    #[inline(always)]
    fn nodes(&self) -> &[Node; CAPACITY] {
        // SAFETY: The mapping has this size and is page-aligned. Zeros are a valid `Node`, and all
        // its fields allow for shared mutation.
        unsafe { &*self.nodes.as_ptr().cast() }
    }

    #[inline(always)]
    fn hops(&self) -> &[Hop; CAPACITY] {
        // SAFETY: As for the nodes.
        unsafe { &*self.hops.as_ptr().cast() }
    }

    #[inline(always)]
    fn nestings(&self) -> &[AtomicU64; CAPACITY] {
        // SAFETY: As for the nodes.
        unsafe { &*self.nestings.as_ptr().cast() }
    }

    fn add(&self, block: Block) -> Option<u32> {
        let index = self.used.fetch_add(1, Relaxed);
        let (node, hop) = (self.nodes().get(index)?, &self.hops()[index]);
        // SAFETY: No other thread has this index yet.
        unsafe { node.block.get().write(MaybeUninit::new(block)) };
        hop.instructions.store(block.instructions, Relaxed);
        hop.outcomes
            .store(u8::from(block.end == End::Conditional), Relaxed);
        if block.nesting != Nesting::default() {
            self.nestings()[index].store(block.nesting.to_bits(), Relaxed);
        }
        Some(index as u32)
    }
}

pub(crate) struct Cache<'t> {
    decoder: Decoder<'t>,
    slab: Mutex<Arc<Slab>>,
}

impl<'t> Cache<'t> {
    pub fn new(code: &'t Code, inline: bool) -> Arc<Self> {
        Arc::new(Self {
            decoder: Decoder { code, inline },
            slab: Mutex::new(Slab::new()),
        })
    }

    fn slab_with_room(&self) -> Arc<Slab> {
        let mut slab = self.slab.lock().unwrap_or_else(PoisonError::into_inner);
        if slab.used.load(Relaxed) >= CAPACITY {
            *slab = Slab::new();
        }
        slab.clone()
    }
}

/// One thread's way to the cache. An index holds for the `Blocks` that gave it, until it is renewed.
pub(crate) struct Blocks<'t> {
    pub code: &'t Code,
    cache: Arc<Cache<'t>>,
    slab: Arc<Slab>,
    /// Blocks by a hash of their address. As links, these would be written to by all threads.
    targets: Box<[u32; 1 << TARGET_BITS]>,
    /// The blocks that came after the slab was full. Their indices follow on from the slab's.
    surplus: Vec<Block>,
    surplus_by_address: HashMap<Key, u32>,
}

impl<'t> Blocks<'t> {
    pub fn new(cache: &Arc<Cache<'t>>) -> Self {
        Self {
            code: cache.decoder.code,
            cache: cache.clone(),
            slab: cache.slab_with_room(),
            targets: Box::new([NO_BLOCK; 1 << TARGET_BITS]),
            surplus: Vec::new(),
            surplus_by_address: HashMap::default(),
        }
    }

    /// Starts afresh if the cache is full.
    pub(super) fn renew(&mut self) {
        if self.slab.used.load(Relaxed) >= CAPACITY {
            *self = Self::new(&self.cache);
        }
    }

    #[inline(never)]
    pub(super) fn find(&mut self, view: View, address: u64, bits: u8) -> u32 {
        let key = (address, view.at(address), bits);
        let shard =
            &self.slab.by_address[FixedState::default().hash_one(address) as usize % SHARDS];
        let lock = || shard.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&index) = self.surplus_by_address.get(&key).or(lock().get(&key)) {
            return index;
        }
        // Two threads may both decode it, which does no harm.
        let block = self.cache.decoder.decode(view, address, bits);
        if let Some(index) = self.slab.add(block) {
            return *lock().entry(key).or_insert(index);
        }
        let index = (CAPACITY + self.surplus.len()) as u32;
        self.surplus.push(block);
        self.surplus_by_address.insert(key, index);
        index
    }

    #[inline(always)]
    fn is_at(&self, index: u32, view: View, address: u64, bits: u8) -> bool {
        index != NO_BLOCK && {
            let block = &self[index];
            (block.address, block.view, block.bits) == (address, view.at(address), bits)
        }
    }

    /// The block at an address that came from a packet.
    #[inline(always)]
    pub(super) fn target(&mut self, view: View, address: u64, bits: u8) -> u32 {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let slot = (address.wrapping_mul(GOLDEN_RATIO) >> (64 - TARGET_BITS)) as usize;
        if !self.is_at(self.targets[slot], view, address, bits) {
            self.targets[slot] = self.find(view, address, bits);
        }
        self.targets[slot]
    }

    /// The block at `address`, which is remembered as successor number `link` of block `from`, if any.
    #[inline(always)]
    pub(super) fn follow(
        &mut self,
        from: u32,
        link: usize,
        view: View,
        address: u64,
        bits: u8,
    ) -> u32 {
        let known = self.slab.nodes().get(from as usize);
        let known = known.map_or(NO_BLOCK, |node| node.links[link].load(Acquire));
        if self.is_at(known, view, address, bits) {
            return known;
        }
        let found = self.find(view, address, bits);
        self.link(from, link, found);
        found
    }

    fn link(&self, from: u32, link: usize, to: u32) {
        if from == NO_BLOCK || from.max(to) as usize >= CAPACITY {
            return;
        }
        self.slab.nodes()[from as usize].links[link].store(to, Release);
        let (block, next) = (&self[from], &self[to]);
        let place = |block: &Block| (block.function, block.view, block.bits);
        let links: &[usize] = match block.end {
            _ if place(block) != place(next) => &[],
            End::Conditional => &[link],
            // Hops that use no outcome must not form a cycle.
            End::Jump | End::Straight
                if next.address >= block.next() || next.end == End::Conditional =>
            {
                &[0, 1]
            }
            _ => &[],
        };
        for &link in links {
            self.hops()[from as usize].to[link].store(to, Release);
        }
    }

    #[inline(always)]
    pub(super) fn hops(&self) -> &[Hop] {
        self.slab.hops()
    }

    /// The nesting of a block that a hop has led to.
    #[inline(always)]
    pub(super) fn nesting(&self, index: u32) -> Nesting {
        Nesting::from_bits(self.slab.nestings()[index as usize].load(Relaxed))
    }

    /// The first block from `block` on that ends in more than a direct branch, or one far along,
    /// and the number of direct branches on the way.
    pub(super) fn skip_direct(&mut self, view: View, mut block: Block) -> (Block, usize) {
        const MAX_BLOCKS: usize = 32;
        let mut branches = 0;
        for _ in 0..MAX_BLOCKS {
            let next = match block.end {
                End::Jump | End::Call => block.target,
                End::Straight => block.next(),
                _ => break,
            };
            branches += usize::from(block.end != End::Straight);
            let next = self.find(view, next, block.bits);
            block = self[next];
        }
        (block, branches)
    }

    /// Whether direct branches alone lead from `address` back to it, so that laps leave no packet.
    pub(super) fn is_in_silent_loop(&mut self, view: View, address: u64, bits: u8) -> bool {
        const MAX_BLOCKS: usize = 32;
        let mut next = address;
        for lap in 0..MAX_BLOCKS {
            let block = self.find(view, next, bits);
            let block = self[block];
            if lap > 0 && (block.address..block.next()).contains(&address) {
                return true;
            }
            next = match block.end {
                End::Jump | End::Call => block.target,
                End::Straight => block.next(),
                _ => break,
            };
        }
        false
    }

    /// How many instructions of `block` come before `address`, if one of them starts there.
    pub(super) fn count_before(&self, view: View, block: &Block, address: u64) -> Option<u8> {
        if address == block.address {
            return Some(0);
        }
        if address.wrapping_sub(block.address) >= block.size.into() {
            return None;
        }
        let mut buffer = [0; MAX_BLOCK];
        let code = self
            .code
            .read(view, block.address, &mut buffer[..block.size.into()]);
        Instructions::new(code, block.address, block.bits)
            .position(|instruction| instruction.ip() == address)
            .map(|count| count as u8)
    }
}

impl Index<u32> for Blocks<'_> {
    type Output = Block;

    #[inline(always)]
    fn index(&self, index: u32) -> &Block {
        match self.slab.nodes().get(index as usize) {
            // SAFETY: An index reaches a thread by a lock or an acquiring load, after its block was
            // written for the only time.
            Some(node) => unsafe { (*node.block.get()).assume_init_ref() },
            None => &self.surplus[index as usize - CAPACITY],
        }
    }
}
