/* SPDX-License-Identifier: GPL-2.0 */
#include <asm/unistd.h>
#include "workload.h"

	.section .note.GNU-stack, "", @progbits
	.section .workload, "ax"

.macro global name
	.globl \name
\name:
.endm

.macro lane name
	.balign LANE_SIZE, 0xcc
	global \name
	xor %ecx, %ecx
	xor %edx, %edx
	lea 2f(%rip), %rsi
1:	lea (%rsi, %rcx), %rax
	call *%rax
	inc %ecx
	cmp $SLOTS, %ecx
	cmove %edx, %ecx
	dec %rdi
	jnz 1b
	ret
	.balign LANE_SLOTS_AT, 0xcc
2:	.fill SLOTS, 1, 0xc3
.endm

	lane work_a
	lane work_b
	lane work_c
	.balign LANE_SIZE, 0xcc

	global write_to_trace
	ptwrite %rdi
	ret

/* The types and filter bits are spelt out, since the header's enums are closed to assembly. */
.macro known from, to, type, hidden_by
	.pushsection .rodata
	.quad \from, \to
	.long \type, 1 << \hidden_by
	.popsection
.endm

	.pushsection .rodata
	.balign 8
	global known_branches
	.popsection

	global every_branch
	mov %rcx, %r9
	mov $__NR_ioctl, %eax
	syscall
	xor %eax, %eax
	jnz 1f
0:	jz 1f
	ud2
	known 0b, 1f, 0, 2
1:	jmp 2f
	ud2
	known 1b, 2f, 2, 7
2:	lea 1f(%rip), %rax
0:	jmp *%rax
	ud2
	known 0b, 1f, 1, 6
1:	call .Lleaf
	known 1b, .Lleaf, 4, 3
	known .Lleaf, 1f, 5, 5
1:	lea .Lleaf(%rip), %rax
0:	call *%rax
	known 0b, .Lleaf, 3, 4
	known .Lleaf, 1f, 5, 5
1:	mov %cs, %eax
	push %rax
	lea 1f(%rip), %rax
	push %rax
0:	lretq
	ud2
	known 0b, 1f, 8, 8
1:	mov $2, %eax
1:	dec %eax
0:	jnz 1b
	known 0b, 1b, 0, 2
	mov %r9, %rsi
	mov %r8, %rdx
	mov $__NR_ioctl, %eax
	syscall
	ret
	ud2
.Lleaf:	ret

	global nested_calls
	global outer_call
	call 1f
	ret
1:	call .Lleaf
	global inner_call
	call 1f
	ret
1:	mov $__NR_ioctl, %eax
	syscall
	ret

	global smash_stack
	global smashing_call
	call 1f
	ud2
1:	movq $WILD_ADDRESS, (%rsp)
	xor %ebp, %ebp
	global smashed_return
	ret
