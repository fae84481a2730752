// SPDX-License-Identifier: MIT OR Apache-2.0

//! Follows the flow through one segment with Intel's libipt, which knows the processors' errata.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::{mem, ptr, slice};

use libipt_sys as pt;

use super::block::{Block, Blocks, End};
use super::clock::Timing;
use super::segment::Segment;
use super::step::{Branch, Step, Writer};
use crate::code::{Code, View};
use crate::{Cause, Cpu};

/// How many instructions in a row may need no packet, before that counts as an endless loop.
const MAX_UNPROVEN: u32 = 1 << 16;

fn config(cpu: Option<Cpu>) -> pt::pt_config {
    // SAFETY: It is a C structure of numbers and nullable pointers.
    let mut config: pt::pt_config = unsafe { mem::zeroed() };
    config.size = size_of::<pt::pt_config>();
    if let Some(Cpu {
        family,
        model,
        stepping,
    }) = cpu
    {
        config.cpu = pt::pt_cpu {
            vendor: pt::pt_cpu_vendor_pcv_intel,
            family,
            model,
            stepping,
        };
        // SAFETY: Both pointers are valid. An unknown model is left without errata.
        unsafe { pt::pt_cpu_errata(&mut config.errata, &config.cpu) };
    }
    config
}

/// Whether an erratum of `cpu` could be behind a gap with this cause.
pub(super) fn may_explain(cpu: Option<Cpu>, cause: Cause) -> bool {
    let errata = config(cpu).errata;
    match cause {
        Cause::Overflow => errata.skd007() | errata.skd010() | errata.apl11() | errata.apl12() != 0,
        Cause::Mismatch | Cause::BadPacket => cpu.is_some(),
        _ => false,
    }
}

/// What libipt reads code from.
struct Memory<'t> {
    code: &'t Code,
    view: Cell<View>,
}

unsafe extern "C" fn read_code(
    buffer: *mut u8,
    size: usize,
    _: *const pt::pt_asid,
    ip: u64,
    memory: *mut c_void,
) -> c_int {
    // SAFETY: `memory` is the reference that the decoder holds, and libipt lends `size` bytes,
    // which are initialised here before a slice is made of them.
    let (memory, buffer) = unsafe {
        buffer.write_bytes(0, size);
        (
            &*memory.cast::<Memory>(),
            slice::from_raw_parts_mut(buffer, size),
        )
    };
    match memory.code.read(memory.view.get(), ip, buffer).len() {
        0 => -(pt::pt_error_code_pte_nomap as c_int),
        size => size as c_int,
    }
}

/// libipt's instruction decoder. Its methods return libipt's status: flags, or a negated error.
struct Decoder<'a> {
    raw: ptr::NonNull<pt::pt_insn_decoder>,
    borrowed: PhantomData<&'a Memory<'a>>,
}

impl<'a> Decoder<'a> {
    fn new(
        bytes: &'a [u8],
        cpu: Option<Cpu>,
        timing: &Timing,
        memory: &'a Memory<'a>,
    ) -> Option<Self> {
        let mut config = config(cpu);
        config.begin = bytes.as_ptr_range().start.cast_mut();
        config.end = bytes.as_ptr_range().end.cast_mut();
        config.cpuid_0x15_ebx = timing.tsc_per_crystal.0 as u32;
        config.cpuid_0x15_eax = timing.tsc_per_crystal.1 as u32;
        config.mtc_freq = timing.mtc_shift;
        config.nom_freq = timing.nominal_ratio as u8;
        // SAFETY: libipt copies `config`, and only reads `bytes` and `memory`, which outlive it.
        unsafe {
            let raw = ptr::NonNull::new(pt::pt_insn_alloc_decoder(&config))?;
            let context = ptr::from_ref(memory).cast_mut().cast();
            pt::pt_image_set_callback(
                pt::pt_insn_get_image(raw.as_ptr()),
                Some(read_code),
                context,
            );
            Some(Self {
                raw,
                borrowed: PhantomData,
            })
        }
    }

    fn sync(&mut self) -> c_int {
        // SAFETY: The decoder is live.
        unsafe { pt::pt_insn_sync_set(self.raw.as_ptr(), 0) }
    }

    fn event(&mut self) -> (c_int, pt::pt_event) {
        // SAFETY: The decoder is live, and fills in a plain C structure of the size given.
        unsafe {
            let mut event = mem::zeroed();
            (
                pt::pt_insn_event(self.raw.as_ptr(), &mut event, size_of_val(&event)),
                event,
            )
        }
    }

    fn instruction(&mut self) -> (c_int, pt::pt_insn) {
        // SAFETY: As for `event`.
        unsafe {
            let mut instruction = mem::zeroed();
            (
                pt::pt_insn_next(
                    self.raw.as_ptr(),
                    &mut instruction,
                    size_of_val(&instruction),
                ),
                instruction,
            )
        }
    }

    /// The position in the trace and the TSC there.
    fn progress(&mut self) -> (usize, u64) {
        let (mut offset, mut tsc) = (0, 0);
        // SAFETY: The decoder is live, and the counts of lost packets are optional.
        unsafe {
            pt::pt_insn_get_offset(self.raw.as_ptr(), &mut offset);
            if pt::pt_insn_time(
                self.raw.as_ptr(),
                &mut tsc,
                ptr::null_mut(),
                ptr::null_mut(),
            ) < 0
            {
                tsc = 0;
            }
        }
        (offset as usize, tsc)
    }
}

impl Drop for Decoder<'_> {
    fn drop(&mut self) {
        // SAFETY: The decoder is live, and is not used again.
        unsafe { pt::pt_insn_free_decoder(self.raw.as_ptr()) }
    }
}

/// How the flow gets to the next instruction.
#[derive(Clone, Copy)]
enum Arrival {
    Start {
        arrived: bool,
    },
    /// Through the last instruction of the block, which may be no branch.
    After(Branch, Block),
    Interrupt {
        at: u64,
    },
}

/// Turns libipt's instructions and events into steps.
struct Translator<'a, 't, 'b> {
    out: &'a mut Writer<'t>,
    blocks: &'a mut Blocks<'b>,
    timing: Timing,
    /// `None` while tracing is off.
    arrival: Option<Arrival>,
    bits: u8,
}

impl Translator<'_, '_, '_> {
    /// Completes the branch that led to `address`, and returns the block there.
    fn reach(&mut self, address: u64) -> Block {
        match self.arrival {
            Some(
                Arrival::After(_, Block { address: from, .. }) | Arrival::Interrupt { at: from },
            ) => {
                self.out.approach(from, address);
            }
            _ => self.out.arrive(address),
        }
        let block = self.blocks.find(self.out.view, address, self.bits);
        let block = self.blocks[block];
        match self.arrival {
            Some(Arrival::After(branch, from)) => self.out.transfer(branch, &from, &block),
            Some(Arrival::Interrupt { at }) => self.out.transfer_at(Branch::Async, at, 0, &block),
            Some(Arrival::Start { arrived }) => self.out.start(arrived, &block),
            None => self.out.start(false, &block),
        }
        self.arrival = Some(Arrival::After(Branch::Jump, block));
        block
    }

    fn instruction(&mut self, instruction: &pt::pt_insn) {
        let place = self.reach(instruction.ip);
        let block = Block {
            size: instruction.size,
            last: instruction.size,
            instructions: 1,
            ..place
        };
        self.out.run(&block);
        let branch = match instruction.iclass {
            // Not a call of the next instruction.
            pt::pt_insn_class_ptic_call
                if place.instructions == 1 && place.end != End::Straight =>
            {
                Branch::Call
            }
            pt::pt_insn_class_ptic_return => Branch::Return,
            pt::pt_insn_class_ptic_far_call => Branch::FarCall,
            pt::pt_insn_class_ptic_far_return => Branch::FarReturn,
            _ => Branch::Jump,
        };
        self.arrival = Some(Arrival::After(branch, block));
    }

    fn event(&mut self, event: &pt::pt_event) {
        let time = if event.has_tsc() != 0 {
            self.timing.time(event.tsc)
        } else {
            0
        };
        let (variant, has_ip) = (&event.variant, event.ip_suppressed() == 0);
        // SAFETY: Each arm reads the variant that the type names, and all are plain numbers.
        unsafe {
            match event.type_ {
                // A PSB repeats what is known.
                pt::pt_event_type_ptev_enabled | pt::pt_event_type_ptev_disabled
                    if event.status_update() != 0 => {}
                pt::pt_event_type_ptev_enabled => {
                    self.out.time(time);
                    self.out.arrive(variant.enabled.ip);
                    self.arrival = Some(Arrival::Start { arrived: true });
                }
                pt::pt_event_type_ptev_disabled => {
                    self.out.time(time);
                    if let Some(Arrival::After(branch, block)) = self.arrival.take() {
                        self.out.push(Step::Stop {
                            branch,
                            next: block.next(),
                        });
                    }
                }
                pt::pt_event_type_ptev_async_disabled => {
                    let next = variant.async_disabled.at;
                    self.reach(next);
                    self.out.time(time);
                    self.out.push(Step::Stop {
                        branch: Branch::Async,
                        next,
                    });
                    self.arrival = None;
                }
                pt::pt_event_type_ptev_async_branch => {
                    self.reach(variant.async_branch.from);
                    self.out.time(time);
                    self.arrival = Some(Arrival::Interrupt {
                        at: variant.async_branch.from,
                    });
                }
                pt::pt_event_type_ptev_overflow => {
                    self.out.push(Step::Gap {
                        cause: Cause::Overflow,
                        address: 0,
                        bytes: 0,
                    });
                    self.out.time(time);
                    self.arrival = None;
                    if has_ip {
                        self.out.arrive(variant.overflow.ip);
                    }
                }
                pt::pt_event_type_ptev_ptwrite => {
                    let address = if has_ip { variant.ptwrite.ip } else { 0 };
                    self.out.push(Step::Ptwrite {
                        address,
                        payload: variant.ptwrite.payload,
                    });
                }
                pt::pt_event_type_ptev_exec_mode => {
                    self.bits = match variant.exec_mode.mode {
                        pt::pt_exec_mode_ptem_16bit => 16,
                        pt::pt_exec_mode_ptem_32bit => 32,
                        _ => 64,
                    };
                    if event.status_update() != 0 {
                        self.out.time(time);
                        if has_ip {
                            self.reach(variant.exec_mode.ip);
                        }
                    }
                }
                _ => {}
            }
        }
    }
}

/// Writes the steps of `segment`. If libipt loses the flow, they end in a gap, and this fails.
pub(super) fn follow(
    segment: &Segment,
    cpu: Option<Cpu>,
    timing: Timing,
    blocks: &mut Blocks,
    out: &mut Writer,
) -> bool {
    let memory = Memory {
        code: blocks.code,
        view: Cell::new(out.view),
    };
    let Some(mut decoder) = Decoder::new(&segment.bytes, cpu, &timing, &memory) else {
        return false;
    };
    let mut flow = Translator {
        out,
        blocks,
        timing,
        arrival: None,
        bits: 64,
    };
    let (mut status, mut address) = (decoder.sync(), 0);
    let (mut begun, mut position, mut unproven) = (false, 0, 0);
    while status >= 0 && unproven < MAX_UNPROVEN {
        let (offset, tsc) = decoder.progress();
        unproven = if offset == position { unproven + 1 } else { 0 };
        position = offset;
        if status as u32 & pt::pt_status_flag_pts_event_pending != 0 {
            let event;
            (status, event) = decoder.event();
            if status >= 0 {
                flow.event(&event);
                // Each PSB repeats the mode. The next segment's does so where this one's flow ends.
                let is_psb =
                    event.type_ == pt::pt_event_type_ptev_exec_mode && event.status_update() != 0;
                if is_psb && begun && offset > segment.size {
                    break;
                }
                begun |= is_psb;
            }
        } else if status as u32 & pt::pt_status_flag_pts_eos != 0 {
            break;
        } else {
            // Back from the kernel, the process is only known once the address is. With no user
            // code in view, libipt stops there, and can be asked again.
            let view = flow.out.view;
            let in_kernel = matches!(flow.arrival, Some(Arrival::After(Branch::FarReturn, _)));
            memory.view.set(if in_kernel {
                View { space: 0, ..view }
            } else {
                view
            });
            let mut instruction;
            (status, instruction) = decoder.instruction();
            (address, begun) = (instruction.ip, true);
            if status == -(pt::pt_error_code_pte_nomap as c_int) {
                flow.reach(address);
                memory.view.set(flow.out.view);
                (status, instruction) = decoder.instruction();
            }
            if instruction.iclass != pt::pt_insn_class_ptic_unknown {
                flow.instruction(&instruction);
            }
            if unproven == 0 {
                flow.out.time(timing.time(tsc));
            }
        }
    }
    let cause = match status.min(0).unsigned_abs() {
        _ if unproven == MAX_UNPROVEN => Some(Cause::Mismatch),
        pt::pt_error_code_pte_ok | pt::pt_error_code_pte_eos => None,
        pt::pt_error_code_pte_nomap => Some(Cause::MissingCode),
        pt::pt_error_code_pte_bad_opc | pt::pt_error_code_pte_bad_packet => Some(Cause::BadPacket),
        _ => Some(Cause::Mismatch),
    };
    if let Some(cause) = cause {
        out.push(Step::Gap {
            cause,
            address,
            bytes: segment.size.saturating_sub(position) as u64,
        });
    }
    out.flush();
    cause.is_none()
}
