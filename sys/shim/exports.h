/* SPDX-License-Identifier: GPL-2.0 */
#include <hypertrace_kernel.h>

/* In exports.rs. */
int hypertrace_rs_lbr_save(u32 cpu, bool frozen, u64 control,
			   struct hypertrace_lbr_snapshot *copy, bool print);

static __always_inline int freeze_and_save(struct hypertrace_lbr_snapshot *copy, bool print)
{
	struct frozen frozen = freeze_lbr();
	int error = hypertrace_rs_lbr_save(smp_processor_id(), frozen.msr, frozen.control, copy,
					   print);

	thaw_lbr(frozen);
	return error;
}

int notrace __no_sanitize_address hypertrace_lbr_save(struct hypertrace_lbr_snapshot *copy)
{
	return freeze_and_save(copy, false);
}
EXPORT_SYMBOL_GPL(hypertrace_lbr_save);

int notrace __no_sanitize_address hypertrace_lbr_print(void)
{
	return freeze_and_save(NULL, true);
}
EXPORT_SYMBOL_GPL(hypertrace_lbr_print);

/* Rust defines these, but cannot export them. */
bool hypertrace_lbr_check(void);
EXPORT_SYMBOL_GPL(hypertrace_lbr_check);

int hypertrace_lbr_restore(void);
EXPORT_SYMBOL_GPL(hypertrace_lbr_restore);

int hypertrace_lbr_restore_by_filter(u32 filter);
EXPORT_SYMBOL_GPL(hypertrace_lbr_restore_by_filter);

bool hypertrace_lbr_uses_vm_controls(unsigned int cpu);
EXPORT_SYMBOL_GPL(hypertrace_lbr_uses_vm_controls);

int hypertrace_pt_pause(void);
EXPORT_SYMBOL_GPL(hypertrace_pt_pause);

int hypertrace_pt_resume(void);
EXPORT_SYMBOL_GPL(hypertrace_pt_resume);

int hypertrace_register_hypervisor(const struct hypertrace_hypervisor *ops, bool is_guest);
EXPORT_SYMBOL_GPL(hypertrace_register_hypervisor);

void hypertrace_unregister_hypervisor(void);
EXPORT_SYMBOL_GPL(hypertrace_unregister_hypervisor);
