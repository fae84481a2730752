// SPDX-License-Identifier: GPL-2.0
/* The least hypervisor: its guest's registers are the CPU's own. */
#include <linux/cpumask.h>
#include <linux/hypertrace_kernel.h>
#include <linux/smp.h>
#include <asm/msr.h>

#include "client.h"

static struct cpumask controls;
static atomic_t writes;
static bool registered, has_controls;

static bool has_vm_controls(u32 kind)
{
	return has_controls;
}

static int set_vm_controls(u32 kind, bool on)
{
	assign_bit(smp_processor_id(), cpumask_bits(&controls), on);
	return 0;
}

static int read_guest_msr(u32 msr, u64 *value)
{
	return rdmsrq_safe(msr, value);
}

static int write_guest_msr(u32 msr, u64 value)
{
	atomic_inc(&writes);
	return wrmsrq_safe(msr, value);
}

int client_register(u32 options)
{
	u32 omit = options / CLIENT_OMIT_CALLBACK;
	const struct hypertrace_hypervisor callbacks = {
		.has_vm_controls = omit & 1 ? NULL : has_vm_controls,
		.set_vm_controls = omit & 2 ? NULL : set_vm_controls,
		.read_guest_msr = omit & 4 ? NULL : read_guest_msr,
		.write_guest_msr = omit & 8 ? NULL : write_guest_msr,
	};
	int error;

	has_controls = !(options & CLIENT_LACKS_CONTROLS);
	error = hypertrace_register_hypervisor(&callbacks, options & CLIENT_IS_GUEST);
	registered |= !error;
	return error;
}

void client_unregister(void)
{
	if (registered)
		hypertrace_unregister_hypervisor();
	registered = false;
}

int client_vm_controls(void)
{
	return cpumask_weight(&controls);
}

int client_guest_writes(void)
{
	return atomic_read(&writes);
}
