// SPDX-License-Identifier: GPL-2.0
#include <linux/binfmts.h>
#include <linux/capability.h>
#include <linux/mmu_context.h>
#include <linux/pid_namespace.h>
#include <linux/sched/mm.h>
#include <linux/sched/signal.h>
#include <linux/sched/task_stack.h>
#include <linux/security.h>
#include <linux/tracepoint.h>
#include <linux/uaccess.h>
#include <trace/events/sched.h>
#include <trace/events/signal.h>
#include <trace/events/task.h>

bool hypertrace_may_trace(void)
{
	return perfmon_capable();
}

bool hypertrace_is_administrator(void)
{
	return capable(CAP_SYS_ADMIN);
}

bool hypertrace_locked_down(bool probes)
{
	return security_locked_down(probes ? LOCKDOWN_KPROBES : LOCKDOWN_PERF);
}

bool hypertrace_is_dying(void)
{
	return fatal_signal_pending(current) || (current->flags & PF_EXITING);
}

bool hypertrace_may_extend_slice(void)
{
#ifdef CONFIG_RSEQ_SLICE_EXTENSION
	return current->rseq.slice.state.enabled;
#else
	return false;
#endif
}

u32 hypertrace_pid_limit(void)
{
	return PID_MAX_LIMIT;
}

struct task_struct *hypertrace_get_task(pid_t pid)
{
	guard(rcu)();
	return get_pid_task(find_vpid(pid), PIDTYPE_PID);
}

int hypertrace_check_signal(struct task_struct *task)
{
	guard(rcu)();
	return kill_pid(task_pid(task), 0, 0);
}

void hypertrace_visit_threads(struct task_struct *task, void (*visit)(void *context, u32 tid),
			      void *context)
{
	struct task_struct *thread;

	guard(rcu)();
	for_each_thread(task, thread)
		visit(context, thread->pid);
}

u32 hypertrace_current_id(struct pid_namespace *namespace, bool process)
{
	return __task_pid_nr_ns(current, process ? PIDTYPE_TGID : PIDTYPE_PID, namespace);
}

void hypertrace_current_name(char *name)
{
	memcpy(name, current->comm, TASK_COMM_LEN);
}

u64 hypertrace_current_page_table(void)
{
	return current->mm ? __pa(current->mm->pgd) : 0;
}

u64 hypertrace_user_return_address(u64 stack)
{
	size_t size = user_64bit_mode(task_pt_regs(current)) ? sizeof(u64) : sizeof(u32);
	u64 address = 0;

	return copy_from_user_nofault(&address, (void __user *)stack, size) ? 0 : address;
}

/* Keeps the top-level page table, but not the memory, so that no other process gets its CR3. */
struct mm_struct *hypertrace_grab_mm(struct task_struct *task, u64 *cr3)
{
	struct mm_struct *mm = get_task_mm(task);

	if (mm) {
		*cr3 = __sme_pa(mm->pgd) | mm_lam_cr3_mask(mm);
		mmgrab(mm);
		mmput(mm);
	}
	return mm;
}

void hypertrace_drop_mm(struct mm_struct *mm)
{
	mmdrop(mm);
}

int hypertrace_group_exit_code(void)
{
	return current->signal->group_exit_code;
}

bool hypertrace_signal_spares(int signal)
{
	return sig_kernel_ignore(signal) || sig_kernel_stop(signal);
}

bool hypertrace_signal_dumps_core(int signal)
{
	return sig_kernel_coredump(signal);
}

static const struct hypertrace_task_ops *ops_of(void *hook)
{
	return hook;
}

static void on_sched_switch(void *hook, bool preempt, struct task_struct *prev,
			    struct task_struct *next, unsigned int prev_state)
{
	ops_of(hook)->switch_out(hook);
}

static void on_sched_exit_tp(void *hook, bool is_switch)
{
	ops_of(hook)->scheduled(hook, is_switch);
}

static void on_task_newtask(void *hook, struct task_struct *task, u64 clone_flags)
{
	ops_of(hook)->new_task(hook, task->pid, task->tgid);
}

static void on_sched_process_exec(void *hook, struct task_struct *task, pid_t old_pid,
				  struct linux_binprm *bprm)
{
	ops_of(hook)->exec(hook, old_pid, bprm->secureexec);
}

static void on_sched_process_exit(void *hook, struct task_struct *task, bool group_dead)
{
	ops_of(hook)->exit(hook, task->exit_code);
}

static void on_signal_deliver(void *hook, int signal, struct kernel_siginfo *info,
			      struct k_sigaction *action)
{
	struct hypertrace_signal delivered = {
		.number = signal,
		.has_default_action = action->sa.sa_handler == SIG_DFL,
		.ip = instruction_pointer(task_pt_regs(current)),
	};

	if (info != SEND_SIG_NOINFO && info != SEND_SIG_PRIV) {
		delivered.code = info->si_code;
		if (SI_FROMKERNEL(info) && sig_kernel_coredump(signal))
			delivered.fault_address = (unsigned long)info->si_addr;
	}
	ops_of(hook)->signal(hook, &delivered);
}

struct task_probe {
	const char *name;
	void *function;
	struct tracepoint *tracepoint;
};

/* The tracepoints are not exported, so their typed registration functions do not link. */
#define TASK_PROBE(tracepoint) ({					\
	check_trace_callback_type_##tracepoint(on_##tracepoint);	\
	(struct task_probe){ #tracepoint, on_##tracepoint };		\
})

static struct task_probe task_probe(enum hypertrace_task_event event)
{
	const struct task_probe probes[HYPERTRACE_TASK_EVENTS] = {
		[HYPERTRACE_SWITCH_OUT] = TASK_PROBE(sched_switch),
		[HYPERTRACE_SCHEDULED] = TASK_PROBE(sched_exit_tp),
		[HYPERTRACE_NEW_TASK] = TASK_PROBE(task_newtask),
		[HYPERTRACE_EXEC] = TASK_PROBE(sched_process_exec),
		[HYPERTRACE_EXIT] = TASK_PROBE(sched_process_exit),
		[HYPERTRACE_SIGNAL] = TASK_PROBE(signal_deliver),
	};

	return probes[event];
}

static void __maybe_unused match_tracepoint(struct tracepoint *tracepoint, void *data)
{
	struct task_probe *probe = data;

	if (!strcmp(tracepoint->name, probe->name))
		probe->tracepoint = tracepoint;
}

struct tracepoint *hypertrace_find_tracepoint(enum hypertrace_task_event event)
{
	struct task_probe probe = task_probe(event);

#ifdef CONFIG_TRACEPOINTS
	for_each_kernel_tracepoint(match_tracepoint, &probe);
#endif
	return probe.tracepoint;
}

int hypertrace_task_probe_add(struct tracepoint *tracepoint, enum hypertrace_task_event event,
			      void *hook, int order)
{
	if (!IS_ENABLED(CONFIG_TRACEPOINTS))
		return -EOPNOTSUPP;
	return tracepoint_probe_register_prio(tracepoint, task_probe(event).function, hook,
					      TRACEPOINT_DEFAULT_PRIO - order);
}

void hypertrace_task_probe_remove(struct tracepoint *tracepoint, enum hypertrace_task_event event,
				  void *hook)
{
	if (IS_ENABLED(CONFIG_TRACEPOINTS))
		tracepoint_probe_unregister(tracepoint, task_probe(event).function, hook);
}

/* None of these tracepoints is faultable, so their own SRCU covers them. */
void hypertrace_task_probes_synchronize(void)
{
#ifdef CONFIG_TRACEPOINTS
	synchronize_srcu_expedited(&tracepoint_srcu);
#endif
}
