// SPDX-License-Identifier: GPL-2.0
#include <linux/ftrace.h>
#include <linux/kprobes.h>
#include <linux/mm.h>
#include <linux/timekeeping.h>
#include <asm/ibt.h>

struct hypertrace_probe {
	struct kretprobe timed;
	struct kprobe plain;
	struct hypertrace_probe_request request;
};

static int on_probe(struct kprobe *kprobe, struct pt_regs *regs)
{
	struct frozen frozen = freeze_lbr();
	struct hypertrace_probe *probe = container_of(kprobe, struct hypertrace_probe, plain);

	probe->request.hit(probe->request.context, regs->di, 0, frozen.msr, frozen.control);
	thaw_lbr(frozen);
	return 0;
}

/* A probe with a post-handler is never optimised. */
static void after_probe(struct kprobe *kprobe, struct pt_regs *regs, unsigned long flags)
{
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
	struct hypertrace_probe *probe = container_of(timed, struct hypertrace_probe, timed);

	if (timed)
		probe->request.hit(probe->request.context, regs_return_value(regs),
				   ktime_get_mono_fast_ns() - *(u64 *)instance->data, false, 0);
#endif
	return 0;
}

bool hypertrace_is_own_text(u64 address)
{
#ifdef MODULE
	return within_module(address, THIS_MODULE);
#else
	return false;
#endif
}

u32 hypertrace_ftrace_site_end(void)
{
#ifdef CONFIG_FUNCTION_TRACER
	return ENDBR_INSN_SIZE + MCOUNT_INSN_SIZE;
#else
	return 0;
#endif
}

struct hypertrace_probe *hypertrace_probe_add(const struct hypertrace_probe_request *request)
{
	struct hypertrace_probe *probe = kzalloc_obj(*probe);
	struct kprobe *kprobe;
	int error;

	if (!probe)
		return ERR_PTR(-ENOMEM);
	probe->request = *request;
	kprobe = request->timed_calls ? &probe->timed.kp : &probe->plain;
	kprobe->symbol_name = request->symbol;
	kprobe->offset = request->offset;
	kprobe->addr = (kprobe_opcode_t *)request->address;

	if (request->timed_calls) {
		probe->timed.entry_handler = on_timed_entry;
		probe->timed.handler = on_timed_return;
		probe->timed.data_size = sizeof(u64);
		probe->timed.maxactive = request->timed_calls;
		error = register_kretprobe(&probe->timed);
	} else {
		kprobe->pre_handler = on_probe;
		kprobe->post_handler = request->unoptimised ? after_probe : NULL;
		error = register_kprobe(kprobe);
	}
	if (error) {
		kfree(probe);
		return ERR_PTR(error);
	}
	return probe;
}

u64 hypertrace_probe_missed(struct hypertrace_probe *probe)
{
	return READ_ONCE(probe->timed.nmissed);
}

void hypertrace_describe_mapping(const void *area, struct hypertrace_mapping *mapping)
{
	const struct vm_area_struct *vma = area;

	mapping->is_executable = vma->vm_flags & VM_EXEC;
	mapping->may_differ = (vma->vm_flags & (VM_SHARED | VM_WRITE)) || vma->anon_vma;
	if (vma->vm_file) {
		const struct inode *inode = file_inode(vma->vm_file);

		mapping->identity[0] = inode->i_ino;
		mapping->identity[1] = (u64)inode->i_sb->s_dev << 32 | inode->i_generation;
		mapping->identity[2] = inode_get_ctime_sec(inode);
		mapping->identity[3] = inode_get_ctime_nsec(inode);
		mapping->identity[4] = i_size_read(inode);
	} else if (vma->vm_ops) {
		/* A special mapping, such as a vDSO. */
		mapping->identity[0] = (unsigned long)vma->vm_private_data;
	}
}

void hypertrace_probe_remove(struct hypertrace_probe *probe)
{
	if (probe->request.timed_calls) {
		unregister_kretprobe(&probe->timed);
		/* A return handler may have looked the probe up just before it was unregistered. */
		synchronize_rcu();
	} else {
		unregister_kprobe(&probe->plain);
	}
	kfree(probe);
}
