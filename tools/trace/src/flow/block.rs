// SPDX-License-Identifier: MIT OR Apache-2.0

//! Basic blocks, decoded once and linked to their successors.

use std::ops::Index;

use foldhash::HashMap;
use hypertrace_x86::Instructions;
use iced_x86::{DecoderError, FlowControl, Instruction, Mnemonic, Register};

use super::step::Branch;
use crate::code::{Code, DISPATCH_SIZE, View, is_dispatch, is_return_gadget};

const MAX_INSTRUCTION: usize = 15;
/// Longer runs of straight code are split.
pub(crate) const MAX_BLOCK: usize = 255;
pub(super) const NO_BLOCK: u32 = u32::MAX;

/// What decides where the flow goes after a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    /// Nothing: it runs on.
    Straight,
    Conditional,
    Jump,
    Call,
    Return,
    /// A target packet.
    Indirect(Branch),
    Ptwrite,
    /// It runs on, but the CR3 filter may end the trace.
    WriteCr3,
    /// The block is empty, because its code is unavailable.
    Missing,
    /// The block is empty, because its code is not an instruction.
    Invalid,
}

#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub address: u64,
    /// The destination of a direct branch.
    pub target: u64,
    /// The blocks that follow it in memory and at its (last) target, once they are known.
    pub links: [u32; 2],
    pub function: u32,
    /// See [`View::at`].
    pub view: u32,
    pub size: u8,
    pub instructions: u8,
    /// The size of the last instruction.
    pub last: u8,
    pub bits: u8,
    pub end: End,
    pub is_entry: bool,
    /// Whether the last instruction is a VMLAUNCH or a VMRESUME.
    pub is_vm_entry: bool,
    /// Whether it is a far jump, which [`End`] does not tell from a near one.
    pub is_far: bool,
    /// Whether it is a retpoline's call or return, which only pretends to be one.
    pub is_disguised: bool,
}

impl Block {
    #[inline]
    pub fn next(&self) -> u64 {
        self.address.wrapping_add(self.size.into())
    }

    #[inline]
    pub fn last_address(&self) -> u64 {
        self.next().wrapping_sub(self.last.into())
    }

    pub fn enters_guest(&self, at: u64) -> bool {
        self.is_vm_entry && at == self.last_address()
    }
}

fn classify(instruction: &Instruction) -> Option<End> {
    use Mnemonic::{Mov, Ptwrite, Vmlaunch, Vmresume};
    Some(match (instruction.flow_control(), instruction.mnemonic()) {
        (FlowControl::Next, Ptwrite) => End::Ptwrite,
        (FlowControl::Next, Mov) if instruction.op0_register() == Register::CR3 => End::WriteCr3,
        // Faults and aborts show as asynchronous events.
        (FlowControl::Next | FlowControl::Exception | FlowControl::XbeginXabortXend, _) => {
            return None;
        }
        (FlowControl::ConditionalBranch, _) => End::Conditional,
        (FlowControl::UnconditionalBranch, _) if instruction.is_jmp_short_or_near() => End::Jump,
        (FlowControl::UnconditionalBranch | FlowControl::IndirectBranch, _) => {
            End::Indirect(Branch::Jump)
        }
        // A call of the next instruction fetches the program counter, and never returns.
        _ if instruction.is_call_near()
            && instruction.near_branch_target() == instruction.next_ip() =>
        {
            return None;
        }
        _ if instruction.is_call_near() => End::Call,
        _ if instruction.is_call_near_indirect() => End::Indirect(Branch::Call),
        (FlowControl::Return, Mnemonic::Ret) => End::Return,
        (FlowControl::Return, _) | (_, Vmlaunch | Vmresume) => End::Indirect(Branch::FarReturn),
        _ => End::Indirect(Branch::FarCall),
    })
}

/// What it takes to get from a block to the next within one function, packed for the cache.
#[derive(Clone, Copy)]
pub(super) struct Hop {
    /// Where a branch that is not taken, and one that is, leads. Either may be [`NO_BLOCK`].
    pub to: [u32; 2],
    pub instructions: u8,
    /// How many branch outcomes it uses: one or none.
    pub outcomes: u8,
}

/// The blocks that one thread has decoded.
pub(crate) struct Blocks<'t> {
    pub code: &'t Code,
    blocks: Vec<Block>,
    /// One for each block.
    hops: Vec<Hop>,
    by_address: HashMap<(u64, u32, u8), u32>,
    capacity: usize,
}

impl<'t> Blocks<'t> {
    pub fn new(code: &'t Code, capacity: usize) -> Self {
        Self {
            code,
            blocks: Vec::new(),
            hops: Vec::new(),
            by_address: HashMap::default(),
            capacity,
        }
    }

    /// Forgets everything if there is too much. Indices become invalid.
    pub(super) fn trim(&mut self) {
        if self.blocks.len() > self.capacity {
            self.blocks.clear();
            self.hops.clear();
            self.by_address.clear();
        }
    }

    fn is_disguised(&self, view: View, end: End, branch: &Instruction, bits: u8) -> bool {
        let mut buffer = [0; DISPATCH_SIZE + 1];
        match end {
            End::Call => {
                let code = self
                    .code
                    .read(view, branch.near_branch_target(), &mut buffer);
                is_dispatch(code) || is_return_gadget(code)
            }
            End::Return => {
                let size = DISPATCH_SIZE - usize::from(bits != 64);
                let start = branch.next_ip().wrapping_sub(size as u64);
                let code = self.code.read(view, start, &mut buffer[..size]);
                is_dispatch(code) && (bits != 64 || code[0] != 0x89)
            }
            _ => false,
        }
    }

    fn decode(&self, view: View, address: u64, bits: u8) -> Block {
        let place = self.code.place(view, address);
        let mut block = Block {
            address,
            target: 0,
            links: [NO_BLOCK; 2],
            function: place.function,
            view: view.at(address),
            size: 0,
            instructions: 0,
            last: 0,
            bits,
            end: End::Straight,
            is_entry: place.is_entry,
            is_vm_entry: false,
            is_far: false,
            is_disguised: false,
        };
        let mut buffer = [0; MAX_BLOCK];
        let mut decoder =
            Instructions::new(self.code.read(view, address, &mut buffer), address, bits);
        while (decoder.offset() as u64) < place.reach.min((MAX_BLOCK - MAX_INSTRUCTION) as u64) {
            let instruction = match decoder.decode() {
                Ok(instruction) => instruction,
                _ if block.size > 0 => break,
                Err(DecoderError::NoMoreBytes) => {
                    return Block {
                        end: End::Missing,
                        ..block
                    };
                }
                _ => {
                    return Block {
                        end: End::Invalid,
                        ..block
                    };
                }
            };
            block.last = instruction.len() as u8;
            block.size += block.last;
            block.instructions += 1;
            if let Some(end) = classify(&instruction) {
                return Block {
                    end,
                    is_disguised: self.is_disguised(view, end, &instruction, bits),
                    target: instruction.near_branch_target(),
                    is_far: instruction.is_jmp_far() || instruction.is_jmp_far_indirect(),
                    is_vm_entry: matches!(
                        instruction.mnemonic(),
                        Mnemonic::Vmlaunch | Mnemonic::Vmresume
                    ),
                    ..block
                };
            }
        }
        block
    }

    #[inline(never)]
    pub(super) fn find(&mut self, view: View, address: u64, bits: u8) -> u32 {
        let key = (address, view.at(address), bits);
        if let Some(&index) = self.by_address.get(&key) {
            return index;
        }
        let index = self.blocks.len() as u32;
        let block = self.decode(view, address, bits);
        let outcomes = u8::from(block.end == End::Conditional);
        self.hops.push(Hop {
            to: [NO_BLOCK; 2],
            instructions: block.instructions,
            outcomes,
        });
        self.blocks.push(block);
        self.by_address.insert(key, index);
        index
    }

    /// The block at `address`, which is remembered as successor number `link` of block `from`.
    #[inline(always)]
    pub(super) fn follow(
        &mut self,
        from: u32,
        link: usize,
        view: View,
        address: u64,
        bits: u8,
    ) -> u32 {
        let known = self[from].links[link];
        if let Some(block) = self.blocks.get(known as usize)
            && (block.address, block.view, block.bits) == (address, view.at(address), bits)
        {
            return known;
        }
        let found = self.find(view, address, bits);
        self.link(from, link, found);
        found
    }

    fn link(&mut self, from: u32, link: usize, to: u32) {
        self.blocks[from as usize].links[link] = to;
        let (block, next) = (self[from], self[to]);
        let hop = &mut self.hops[from as usize];
        // `from` may be a stale hint, and thus no predecessor at all.
        let is_local = next.address == [block.next(), block.target][link]
            && (block.function, block.view, block.bits) == (next.function, next.view, next.bits);
        match (block.end, link) {
            (End::Conditional, _) if is_local => hop.to[link] = to,
            // Hops that use no outcome must not form a cycle.
            (End::Jump, 1) | (End::Straight, 0)
                if is_local && (next.address >= block.next() || next.end == End::Conditional) =>
            {
                hop.to = [to; 2]
            }
            _ => {}
        }
    }

    #[inline]
    pub(super) fn hops(&self) -> &[Hop] {
        &self.hops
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

    #[inline]
    pub(super) fn get(&self, index: u32) -> Option<&Block> {
        self.blocks.get(index as usize)
    }
}

impl Index<u32> for Blocks<'_> {
    type Output = Block;

    #[inline]
    fn index(&self, index: u32) -> &Block {
        &self.blocks[index as usize]
    }
}
