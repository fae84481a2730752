/* SPDX-License-Identifier: GPL-2.0 */
#include <linux/kprobes.h>
#include <linux/timekeeping.h>

/* Calls that can be timed at once, over all tasks. */
#define TIMED_CALLS 512

struct probe {
	struct kretprobe timed;
	struct kprobe plain;
	const struct callback *callback;
};

static int on_probe(struct kprobe *kprobe, struct pt_regs *regs)
{
	struct frozen frozen = freeze_lbr();

	call(container_of(kprobe, struct probe, plain)->callback, frozen.msr, 0, frozen.control);
	thaw_lbr(frozen);
	return 0;
}

static int on_timed_entry(struct kretprobe_instance *instance, struct pt_regs *regs)
{
	*(u64 *)instance->data = ktime_get_mono_fast_ns();
	return 0;
}

static int on_timed_return(struct kretprobe_instance *instance, struct pt_regs *regs)
{
#ifdef CONFIG_KRETPROBES
	struct kretprobe *timed = get_kretprobe(instance);

	if (timed)
		call(container_of(timed, struct probe, timed)->callback, 0,
		     ktime_get_mono_fast_ns() - *(u64 *)instance->data, 0);
#endif
	return 0;
}

struct probe *hypertrace_probe_add(const char *symbol, u64 address, bool timed,
				   const struct callback *callback)
{
	struct kprobe *kprobe;
	struct probe *probe;
	int error;

#ifdef MODULE
	if (within_module(address, THIS_MODULE))
		return ERR_PTR(-EINVAL);
#endif
	probe = kzalloc_obj(*probe);
	if (!probe)
		return ERR_PTR(-ENOMEM);
	probe->callback = callback;
	kprobe = timed ? &probe->timed.kp : &probe->plain;
	kprobe->symbol_name = symbol;
	kprobe->addr = (kprobe_opcode_t *)address;

	if (timed) {
		probe->timed.entry_handler = on_timed_entry;
		probe->timed.handler = on_timed_return;
		probe->timed.data_size = sizeof(u64);
		probe->timed.maxactive = TIMED_CALLS;
		error = register_kretprobe(&probe->timed);
	} else {
		kprobe->pre_handler = on_probe;
		error = register_kprobe(kprobe);
	}
	if (error) {
		kfree(probe);
		return ERR_PTR(error);
	}
	return probe;
}

void hypertrace_probe_remove(struct probe *probe)
{
	if (probe->timed.handler) {
		unregister_kretprobe(&probe->timed);
		/* A return handler may have looked the probe up just before it was unregistered. */
		synchronize_rcu();
	} else {
		unregister_kprobe(&probe->plain);
	}
	kfree(probe);
}
