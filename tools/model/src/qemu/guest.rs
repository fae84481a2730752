// SPDX-License-Identifier: GPL-2.0-or-later
//! The registers and memory of the CPU on whose behalf QEMU has called the model.

use std::ffi::CStr;
use std::sync::OnceLock;

use super::api::{self, Array, Handle};
use crate::block::Mode;
use crate::clock;
use crate::instruction::Source;
use crate::machine::{Machine, bit};

/// QEMU's names for the registers. The general ones are in the order of their encoding.
const NAMES: [&str; 25] = [
    "rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13",
    "r14", "r15", "rip", "cs", "cr0", "cr3", "cr4", "fs_base", "gs_base", "eflags", "ss",
];

/// An index into [`NAMES`].
#[derive(Clone, Copy)]
pub struct Register(usize);

pub const RAX: Register = Register(0);
pub const RCX: Register = Register(1);
pub const RDX: Register = Register(2);
pub const RBX: Register = Register(3);
pub const RSP: Register = Register(4);
const R8: Register = Register(8);
pub const RIP: Register = Register(16);
pub const CS: Register = Register(17);
const CR0: Register = Register(18);
pub const CR3: Register = Register(19);
pub const CR4: Register = Register(20);
pub const FLAGS: Register = Register(23);
pub const SS: Register = Register(24);

impl From<Source> for Register {
    fn from(source: Source) -> Self {
        Self(match source {
            Source::General(number) => number.into(),
            Source::FsBase => 21,
            Source::GsBase => 22,
        })
    }
}

/// Access to the current CPU.
///
/// # Invariants
///
/// It is used only inside callbacks that QEMU makes on a CPU's thread, and `scratch` is a GLib
/// byte array that nothing else uses.
pub struct Guest {
    handles: &'static [usize; NAMES.len()],
    scratch: *mut Array<u8>,
}

fn borrowed(bytes: &[u8]) -> Array<u8> {
    Array {
        data: bytes.as_ptr().cast_mut(),
        len: bytes.len() as u32,
    }
}

fn little_endian(bytes: &[u8]) -> u64 {
    match bytes.first_chunk() {
        Some(word) => u64::from_le_bytes(*word),
        None => bytes
            .iter()
            .rfold(0, |value, &byte| value << 8 | u64::from(byte)),
    }
}

impl Guest {
    /// # Safety
    ///
    /// This call, and every use of the result, must be inside a callback on a CPU's thread.
    pub unsafe fn new() -> Self {
        static HANDLES: OnceLock<[usize; NAMES.len()]> = OnceLock::new();
        // SAFETY: There is a current CPU. QEMU returns an array of descriptors with interned
        // names, for the caller to free. Handles are numbers that hold for every CPU.
        let handles = HANDLES.get_or_init(|| unsafe {
            let array = api::qemu_plugin_get_registers();
            let all = std::slice::from_raw_parts((*array).data, (*array).len as usize);
            let handles = NAMES.map(|name| {
                let found = all
                    .iter()
                    .find(|it| CStr::from_ptr(it.name).to_bytes() == name.as_bytes());
                found
                    .unwrap_or_else(|| panic!("this QEMU has no register {name}"))
                    .handle as usize
            });
            api::g_array_free(array, 1);
            handles
        });
        // SAFETY: The function has no preconditions.
        let scratch = unsafe { api::g_byte_array_new() };
        Self { handles, scratch }
    }

    /// The bytes that `fill` has QEMU put in the scratch array, if it succeeds.
    #[inline(always)]
    fn fetch(&mut self, fill: impl FnOnce(*mut Array<u8>) -> bool) -> Option<&[u8]> {
        // SAFETY: The array is ours, and after a success its data is not null.
        unsafe {
            (*self.scratch).len = 0;
            fill(self.scratch).then(|| {
                std::slice::from_raw_parts((*self.scratch).data, (*self.scratch).len as usize)
            })
        }
    }

    #[inline]
    pub fn get(&mut self, register: Register) -> u64 {
        let handle = self.handles[register.0] as Handle;
        // SAFETY: By the type's invariants; the handle is QEMU's.
        self.fetch(|array| unsafe { api::qemu_plugin_read_register(handle, array) })
            .map_or(0, little_endian)
    }

    /// Writes any register but the instruction pointer.
    pub fn set(&mut self, register: Register, value: u64) {
        let (handle, bytes) = (self.handles[register.0] as Handle, value.to_le_bytes());
        // SAFETY: By the type's invariants. QEMU only reads the array's two public fields.
        unsafe { api::qemu_plugin_write_register(handle, &borrowed(&bytes)) };
    }

    /// EDX:EAX.
    pub fn pair(&mut self) -> u64 {
        self.get(RDX) << 32 | self.get(RAX) & 0xffff_ffff
    }

    pub fn set_pair(&mut self, value: u64) {
        self.set(RAX, value & 0xffff_ffff);
        self.set(RDX, value >> 32);
    }

    /// The mode of the code at `address`, which is about to run.
    pub fn mode(&mut self, address: u64) -> Mode {
        let user = self.get(CS) & 3 != 0 && bit(self.get(CR0), 0);
        Mode {
            user,
            wide: address >> 32 != 0 || self.has_r8(),
        }
    }

    /// QEMU does not show CS.L, but outside 64-bit code R8 reads as zero and ignores writes.
    fn has_r8(&mut self) -> bool {
        if self.get(R8) != 0 {
            return true;
        }
        self.set(R8, 1);
        let kept = self.get(R8) != 0;
        self.set(R8, 0);
        kept
    }

    /// Reads virtual memory, if it is mapped.
    pub fn bytes(&mut self, address: u64, length: usize) -> Option<&[u8]> {
        // SAFETY: By the type's invariants.
        self.fetch(|array| unsafe { api::qemu_plugin_read_memory_vaddr(address, array, length) })
    }

    /// Reads a number of up to eight bytes from virtual memory.
    pub fn number(&mut self, address: u64, size: usize) -> Option<u64> {
        self.bytes(address, size).map(little_endian)
    }

    /// Reads a number of up to eight bytes from physical memory or a device.
    pub fn physical(&mut self, address: u64, size: usize) -> Option<u64> {
        // SAFETY: By the type's invariants.
        self.fetch(|array| unsafe {
            api::qemu_plugin_read_memory_hwaddr(address, array, size) == 0
        })
        .map(little_endian)
    }
}

impl Machine for Guest {
    fn load(&mut self, address: u64) -> Option<u64> {
        self.physical(address, 8)
    }

    fn store(&mut self, address: u64, bytes: &[u8]) -> bool {
        // SAFETY: By the type's invariants. QEMU only reads the array's two public fields.
        unsafe { api::qemu_plugin_write_memory_hwaddr(address, &borrowed(bytes)) == 0 }
    }

    fn tsc(&mut self) -> u64 {
        clock::tsc()
    }
}
