/* SPDX-License-Identifier: GPL-2.0 */
#include <hypertrace_kernel.h>

/* In exports.rs. */
int hypertrace_rs_lbr_save(u32 cpu, u32 frozen_msr, u64 control,
			   struct hypertrace_lbr_snapshot *copy, bool print);

/* Where this CPU's LBR enable bit is, or 0 for the MSR if it cannot be reached directly. */
static DEFINE_PER_CPU(u32, lbr_switch_msr);
static DEFINE_PER_CPU(u32, lbr_switch_bit);

void hypertrace_set_lbr_switch(u32 msr, u32 bit)
{
	this_cpu_write(lbr_switch_bit, bit);
	this_cpu_write(lbr_switch_msr, msr);
}

/* Every branch taken before the WRMSR costs the caller a record, so there is none. */
static __always_inline int freeze_and_save(struct hypertrace_lbr_snapshot *copy, bool print)
{
	unsigned long flags = native_save_fl();
	u32 frozen_msr = 0, low, high;
	int error;

	native_irq_disable();
	asm volatile("	test %%ecx, %%ecx\n"
		     "	jz 3f\n"
		     "1:	rdmsr\n"
		     "	mov %%eax, %[low]\n"
		     "	and %[keep], %%eax\n"
		     "2:	wrmsr\n"
		     "	mov %%ecx, %[frozen]\n"
		     "3:\n"
		     _ASM_EXTABLE(1b, 3b)
		     _ASM_EXTABLE(2b, 3b)
		     : [frozen] "+r" (frozen_msr), [low] "=&r" (low), "=&d" (high)
		     : "c" (this_cpu_read(lbr_switch_msr)),
		       [keep] "r" (~this_cpu_read(lbr_switch_bit))
		     : "eax", "cc", "memory");

	if (!raw_irqs_disabled_flags(flags))
		trace_hardirqs_off();
	error = hypertrace_rs_lbr_save(smp_processor_id(), frozen_msr, (u64)high << 32 | low,
				       copy, print);
	local_irq_restore(flags);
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
