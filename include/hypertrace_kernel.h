/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _LINUX_HYPERTRACE_KERNEL_H
#define _LINUX_HYPERTRACE_KERNEL_H

#include <linux/types.h>

/**
 * DOC: Functions for other modules
 *
 * These act on the calling CPU, for whichever session has enabled the facility
 * there. Unless noted, they are safe in any context, NMI included. They return 0
 * or a negative errno:
 *
 * - EBADFD: no session has enabled the facility on this CPU.
 * - EBUSY: the call interrupted hypertrace_rs itself on this CPU.
 * - EINVAL, EOPNOTSUPP: the filter is malformed, or the CPU lacks part of it.
 * - EIO: a register access faulted.
 */

struct hypertrace_lbr_snapshot;

/**
 * hypertrace_lbr_check() - Tell whether this CPU records branches
 *
 * Return: true if a session has enabled LBR and nothing has switched it off.
 */
bool hypertrace_lbr_check(void);

/**
 * hypertrace_lbr_save() - Take a snapshot of the records, and go on recording
 * @copy: Where to put a copy of it, or NULL.
 *
 * The newest record is the call of this function.
 *
 * Return: 0, or a negative errno: also ESRCH if the session follows tasks and the
 * current one is not among them.
 */
int hypertrace_lbr_save(struct hypertrace_lbr_snapshot *copy);

/**
 * hypertrace_lbr_print() - Take a snapshot and write it to the kernel log
 *
 * Return: As for hypertrace_lbr_save().
 */
int hypertrace_lbr_print(void);

/**
 * hypertrace_lbr_restore() - Clear the records and restart with the session's filter
 *
 * Return: 0 or a negative errno.
 */
int hypertrace_lbr_restore(void);

/**
 * hypertrace_lbr_restore_by_filter() - Clear the records and restart with another filter
 * @filter: A set of &enum hypertrace_lbr_filter_bit, for this CPU alone.
 *
 * Return: 0 or a negative errno.
 */
int hypertrace_lbr_restore_by_filter(u32 filter);

/**
 * hypertrace_pt_pause() - Pause this CPU's trace
 *
 * Return: 0 or a negative errno.
 */
int hypertrace_pt_pause(void);

/**
 * hypertrace_pt_resume() - Resume this CPU's trace, appending to it
 *
 * Return: 0 or a negative errno.
 */
int hypertrace_pt_resume(void);

/**
 * struct hypertrace_hypervisor - How to reach the LBR controls of a guest
 * @has_vm_controls: Tell whether VM entries and exits can carry the enable bit
 *	of this &enum hypertrace_lbr_kind.
 * @set_vm_controls: Switch those controls on or off. Returns 0 or an errno.
 * @read_guest_msr: Read the guest's value of a control register: DEBUGCTL,
 *	LBR_SELECT, LBR_CTL or their AMD counterparts. Returns 0 or an errno.
 * @write_guest_msr: Write it. Returns 0 or an errno.
 *
 * Each acts on the calling CPU, with interrupts off and possibly in an NMI.
 */
struct hypertrace_hypervisor {
	bool (*has_vm_controls)(u32 kind);
	int (*set_vm_controls)(u32 kind, bool on);
	int (*read_guest_msr)(u32 msr, u64 *value);
	int (*write_guest_msr)(u32 msr, u64 value);
};

/**
 * hypertrace_register_hypervisor() - Register a hypervisor's callbacks
 * @ops: The callbacks, which are copied. They must work until unregistered.
 * @is_guest: Whether this kernel runs as that hypervisor's guest. Only then does
 *	LBR control go through @ops.
 *
 * Context: Process context; may sleep.
 * Return: 0, -EINVAL if a callback is missing, or -EBUSY if callbacks are already
 * registered or a session has LBR enabled.
 */
int hypertrace_register_hypervisor(const struct hypertrace_hypervisor *ops, bool is_guest);

/**
 * hypertrace_unregister_hypervisor() - Forget the callbacks
 *
 * Disables LBR in every session that uses them. None is called afterwards.
 *
 * Context: Process context; may sleep.
 */
void hypertrace_unregister_hypervisor(void);

/**
 * hypertrace_lbr_uses_vm_controls() - Tell whether LBR needs a CPU's VM controls
 * @cpu: Any CPU.
 *
 * Return: true if the hypervisor must leave the controls on.
 */
bool hypertrace_lbr_uses_vm_controls(unsigned int cpu);

#endif /* _LINUX_HYPERTRACE_KERNEL_H */
