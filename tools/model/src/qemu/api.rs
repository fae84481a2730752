// SPDX-License-Identifier: GPL-2.0-or-later
//! The part of QEMU's plugin interface, version 7, and of GLib that the model uses.

use std::ffi::{c_char, c_int, c_uint, c_void};

pub const VERSION: c_int = 7;

/// A callback may read and write registers, and set the instruction pointer.
pub const FULL_ACCESS: c_int = 3;
pub const NO_REGISTERS: c_int = 0;
pub const INTERRUPT: c_int = 1;
pub const EXCEPTION: c_int = 2;
pub const ADD: c_int = 0;
pub const NOT_EQUAL: c_int = 3;
pub const AT_LEAST: c_int = 7;
pub const LOADS: c_int = 1;
pub const EIGHT_BYTES: c_int = 3;

/// QEMU's name for the word that it hands back to a callback is `userdata`, a pointer.
pub type Word = u64;
pub type Callback = extern "C" fn(cpu: c_uint, Word);
pub type Handle = *mut c_void;

#[repr(C)]
pub struct Info {
    pub target_name: *const c_char,
    pub versions: [c_int; 2],
    pub system_emulation: bool,
    pub cpus: c_int,
    pub max_cpus: c_int,
}

/// `GArray` and `GByteArray`.
#[repr(C)]
pub struct Array<T> {
    pub data: *mut T,
    pub len: c_uint,
}

#[repr(C)]
pub struct RegisterDescriptor {
    pub handle: Handle,
    pub name: *const c_char,
    pub feature: *const c_char,
    pub read_only: bool,
}

/// A 64-bit field of each CPU's entry in a scoreboard.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Field {
    pub scoreboard: Handle,
    pub offset: usize,
}

#[repr(C)]
pub struct MemoryValue {
    pub size_code: c_int,
    pub words: [u64; 2],
}

unsafe extern "C" {
    pub fn g_byte_array_new() -> *mut Array<u8>;
    pub fn g_array_free(array: *mut Array<RegisterDescriptor>, free_data: c_int) -> *mut c_char;

    pub fn qemu_plugin_register_vcpu_init_cb(id: u64, callback: Callback, word: Word);
    pub fn qemu_plugin_register_vcpu_idle_cb(id: u64, callback: Callback, word: Word);
    pub fn qemu_plugin_register_flush_cb(id: u64, callback: extern "C" fn(Word), word: Word);
    pub fn qemu_plugin_register_vcpu_discon_cb(
        id: u64,
        kinds: c_int,
        callback: extern "C" fn(cpu: c_uint, kind: c_int, from: u64, to: u64, Word),
        word: Word,
    );
    pub fn qemu_plugin_register_vcpu_tb_trans_cb(
        id: u64,
        callback: unsafe extern "C" fn(Handle, Word),
        word: Word,
    );

    pub fn qemu_plugin_tb_n_insns(block: Handle) -> usize;
    pub fn qemu_plugin_tb_vaddr(block: Handle) -> u64;
    pub fn qemu_plugin_tb_get_insn(block: Handle, index: usize) -> Handle;
    pub fn qemu_plugin_insn_vaddr(instruction: Handle) -> u64;
    pub fn qemu_plugin_insn_data(instruction: Handle, bytes: *mut u8, capacity: usize) -> usize;
    pub fn qemu_plugin_register_vcpu_tb_exec_cond_cb(
        block: Handle,
        callback: Callback,
        access: c_int,
        condition: c_int,
        field: Field,
        operand: u64,
        word: Word,
    );
    pub fn qemu_plugin_register_vcpu_insn_exec_cb(
        instruction: Handle,
        callback: Callback,
        access: c_int,
        word: Word,
    );
    pub fn qemu_plugin_register_vcpu_insn_exec_cond_cb(
        instruction: Handle,
        callback: Callback,
        access: c_int,
        condition: c_int,
        field: Field,
        operand: u64,
        word: Word,
    );
    pub fn qemu_plugin_register_vcpu_insn_exec_inline_per_vcpu(
        instruction: Handle,
        operation: c_int,
        field: Field,
        operand: u64,
    );
    pub fn qemu_plugin_register_vcpu_mem_cb(
        instruction: Handle,
        callback: extern "C" fn(cpu: c_uint, access: u32, address: u64, Word),
        access: c_int,
        directions: c_int,
        word: Word,
    );
    pub fn qemu_plugin_mem_get_value(access: u32) -> MemoryValue;

    pub fn qemu_plugin_scoreboard_new(entry_size: usize) -> Handle;
    pub fn qemu_plugin_scoreboard_find(scoreboard: Handle, cpu: c_uint) -> *mut c_void;

    pub fn qemu_plugin_get_registers() -> *mut Array<RegisterDescriptor>;
    pub fn qemu_plugin_read_register(register: Handle, value: *mut Array<u8>) -> bool;
    pub fn qemu_plugin_write_register(register: Handle, value: *const Array<u8>) -> bool;
    pub fn qemu_plugin_set_pc(address: u64) -> !;
    pub fn qemu_plugin_read_memory_vaddr(
        address: u64,
        bytes: *mut Array<u8>,
        length: usize,
    ) -> bool;
    pub fn qemu_plugin_read_memory_hwaddr(
        address: u64,
        bytes: *mut Array<u8>,
        length: usize,
    ) -> c_int;
    pub fn qemu_plugin_write_memory_hwaddr(address: u64, bytes: *const Array<u8>) -> c_int;
}
