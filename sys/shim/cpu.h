/* SPDX-License-Identifier: GPL-2.0 */
#include <linux/delay.h>
#include <asm/cpufeature.h>
#include <asm/msr.h>
#include <asm/special_insns.h>
#include <asm/tsc.h>

for_rust(u32, hypertrace_irq_save, unsigned long *flags)
{
	local_irq_save(*flags);
	return smp_processor_id();
}

for_rust(void, hypertrace_irq_restore, unsigned long flags)
{
	local_irq_restore(flags);
}

for_rust(bool, hypertrace_in_nmi, void)
{
	return in_nmi();
}

for_rust(bool, hypertrace_cpu_online, u32 cpu)
{
	return cpu < nr_cpu_ids && cpu_online(cpu);
}

for_rust(int, hypertrace_read_msr, u32 msr, u64 *value)
{
	return rdmsrq_safe(msr, value);
}

for_rust(int, hypertrace_write_msr, u32 msr, u64 value)
{
	return wrmsrq_safe(msr, value);
}

for_rust(bool, hypertrace_vmx_on, void)
{
	return __read_cr4() & X86_CR4_VMXE;
}

for_rust(bool, hypertrace_page_table_isolation, void)
{
	return cpu_feature_enabled(X86_FEATURE_PTI);
}

for_rust(u32, hypertrace_virtual_bits, void)
{
	return boot_cpu_data.x86_virt_bits;
}

for_rust(u32, hypertrace_physical_bits, void)
{
	return boot_cpu_data.x86_phys_bits;
}

for_rust(u32, hypertrace_tsc_khz, void)
{
	return tsc_khz;
}

for_rust(u64, hypertrace_tsc, void)
{
	return rdtsc_ordered();
}

for_rust(void, hypertrace_delay_100us, void)
{
	udelay(100);
}
