// SPDX-License-Identifier: MIT OR Apache-2.0

//! The fork server, as machine code for a process that has none.
//!
//! It reads AFL's requests itself, and makes each child ours with `CLONE_PARENT`. So a run takes no
//! more messages than with AFL's own server. The child sends its id, which thus comes before its status.

use std::arch::global_asm;

pub const REQUESTS: i32 = 198;
pub const REPLIES: i32 = 199;

global_asm!(
    ".pushsection .rodata",
    ".globl hypertrace_stub, hypertrace_stub_end",
    ".hidden hypertrace_stub, hypertrace_stub_end",
    "hypertrace_stub:",
    // What a system call changes, and room for a message.
    "push rax; push rcx; push rdx; push rsi; push rdi; push r11; push rax",
    "2: mov eax, {read}; mov edi, {requests}; mov rsi, rsp; mov edx, 4; syscall",
    "cmp eax, -{interrupted}; je 2b",
    "cmp eax, 4; jne 3f",
    "mov eax, {clone}; mov edi, {flags}; xor esi, esi; syscall",
    "test eax, eax; jg 2b; js 3f",
    "mov eax, {prctl}; mov edi, {with_parent}; mov esi, {kill}; syscall",
    "mov eax, {getpid}; syscall; mov [rsp], eax",
    "mov eax, {write}; mov edi, {replies}; mov rsi, rsp; syscall",
    "mov eax, {close}; syscall",
    "mov eax, {close}; mov edi, {requests}; syscall",
    "pop rax; pop r11; pop rdi; pop rsi; pop rdx; pop rcx; pop rax",
    "jmp [rip + hypertrace_stub_end]",
    "3: mov edi, eax; neg edi; mov eax, {exit}; syscall",
    "hypertrace_stub_end:",
    ".popsection",
    read = const libc::SYS_read,
    write = const libc::SYS_write,
    close = const libc::SYS_close,
    clone = const libc::SYS_clone,
    prctl = const libc::SYS_prctl,
    getpid = const libc::SYS_getpid,
    exit = const libc::SYS_exit_group,
    flags = const libc::CLONE_PARENT | libc::SIGCHLD,
    interrupted = const libc::EINTR,
    with_parent = const libc::PR_SET_PDEATHSIG,
    kill = const libc::SIGKILL,
    requests = const REQUESTS,
    replies = const REPLIES,
);

unsafe extern "C" {
    static hypertrace_stub: u8;
    static hypertrace_stub_end: u8;
}

/// A server whose children go on at `start`. It exits with 0 when the requests end, or with an errno.
pub fn code(start: u64) -> Vec<u8> {
    let (first, end) = (&raw const hypertrace_stub, &raw const hypertrace_stub_end);
    // SAFETY: The two labels enclose constant bytes.
    let code = unsafe { std::slice::from_raw_parts(first, end as usize - first as usize) };
    [code, &start.to_le_bytes()].concat()
}
