// SPDX-License-Identifier: GPL-2.0
#include <linux/cpufeature.h>
#include <linux/delay.h>
#include <linux/lockdep.h>
#include <asm/msr.h>
#include <asm/special_insns.h>
#include <asm/tsc.h>

notrace u32 hypertrace_irq_save(unsigned long *flags)
{
	local_irq_save(*flags);
	return smp_processor_id();
}

notrace void hypertrace_irq_restore(unsigned long flags)
{
	local_irq_restore(flags);
}

u32 hypertrace_cpu(void)
{
	return raw_smp_processor_id();
}

bool hypertrace_in_nmi(void)
{
	return in_nmi();
}

bool hypertrace_cpu_possible(u32 cpu)
{
	return cpu < nr_cpu_ids && cpu_possible(cpu);
}

bool hypertrace_cpu_online(u32 cpu)
{
	return cpu < nr_cpu_ids && cpu_online(cpu);
}

bool hypertrace_vmx_on(void)
{
	return __read_cr4() & X86_CR4_VMXE;
}

bool hypertrace_page_table_isolation(void)
{
	return cpu_feature_enabled(X86_FEATURE_PTI);
}

u32 hypertrace_virtual_bits(void)
{
	return boot_cpu_data.x86_virt_bits;
}

u32 hypertrace_physical_bits(void)
{
	return boot_cpu_data.x86_phys_bits;
}

u32 hypertrace_tsc_khz(void)
{
	return tsc_khz;
}

u64 hypertrace_tsc(void)
{
	return rdtsc_ordered();
}

void hypertrace_delay_100us(void)
{
	udelay(100);
}

bool hypertrace_is_going_down(void)
{
	return system_state > SYSTEM_RUNNING && system_state != SYSTEM_SUSPEND;
}

void hypertrace_lock_acquire(struct lockdep_map *class, bool is_try)
{
	lock_acquire_exclusive(class, 0, is_try, NULL, _RET_IP_);
}

void hypertrace_lock_release(struct lockdep_map *class)
{
	lock_release(class, _RET_IP_);
}
