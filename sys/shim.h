/* SPDX-License-Identifier: GPL-2.0 */
/*
 * All that crosses between C and Rust. The C compiler checks the shim against this file, and
 * bindgen turns it into Rust's declarations. The wrappers in sys/ state each function's contract.
 */
#ifndef HYPERTRACE_SHIM_H
#define HYPERTRACE_SHIM_H

#include <hypertrace_kernel.h>
#include <linux/types.h>

struct delayed_work;
struct file;
struct hypertrace_probe;
struct irq_work;
struct lockdep_map;
struct mm_struct;
struct perf_event;
struct perf_sample_data;
struct pid_namespace;
struct poll_table_struct;
struct pt_regs;
struct task_struct;
struct tracepoint;
struct vm_area_struct;
struct wait_queue_head;
struct work_struct;

struct hypertrace_machine_ops {
	bool (*nmi)(void);
	void (*suspend)(void);
	void (*resume)(void);
	void (*shutdown)(void *unused);
};

typedef void (*hypertrace_overflow_handler)(struct perf_event *event,
					    struct perf_sample_data *data, struct pt_regs *regs);

struct hypertrace_probe_request {
	/* A symbol and an offset, or else an address. */
	const char *symbol;
	u32 offset;
	u64 address;
	/* If not 0, the probe fires on return, and can time so many calls at once. */
	u32 timed_calls;
	bool unoptimised;
	/* The value is the function's first argument, or on return its result. */
	void (*hit)(void *context, u64 value, u64 nanoseconds, bool lbr_is_frozen, u64 lbr_control);
	void *context;
};

struct hypertrace_mapping {
	bool is_executable;
	/* Whether it is shared, writable or has been written to. */
	bool may_differ;
	/* Zeros for anonymous memory. */
	u64 identity[5];
};

struct hypertrace_signal {
	int number;
	int code;
	bool has_default_action;
	u64 fault_address;
	u64 ip;
};

enum hypertrace_task_event {
	HYPERTRACE_SWITCH_OUT,
	HYPERTRACE_SCHEDULED,
	HYPERTRACE_NEW_TASK,
	HYPERTRACE_EXEC,
	HYPERTRACE_EXIT,
	HYPERTRACE_SIGNAL,
	HYPERTRACE_TASK_EVENTS,
};

/* The first member of a hook. */
struct hypertrace_task_ops {
	void (*switch_out)(void *hook);
	void (*scheduled)(void *hook, bool is_switch);
	void (*new_task)(void *hook, u32 tid, u32 tgid);
	void (*exec)(void *hook, u32 old_tid, bool is_privileged);
	void (*exit)(void *hook, u32 status);
	void (*signal)(void *hook, const struct hypertrace_signal *signal);
};

/* Defined in exports.rs. */
int hypertrace_rs_lbr_save(bool is_frozen, u64 control, struct hypertrace_lbr_snapshot *copy,
			   bool print);

/* shim/cpu.c */
u32 hypertrace_irq_save(unsigned long *flags);
void hypertrace_irq_restore(unsigned long flags);
u32 hypertrace_cpu(void);
bool hypertrace_in_nmi(void);
bool hypertrace_cpu_possible(u32 cpu);
bool hypertrace_cpu_online(u32 cpu);
bool hypertrace_vmx_on(void);
bool hypertrace_page_table_isolation(void);
u32 hypertrace_virtual_bits(void);
u32 hypertrace_physical_bits(void);
u32 hypertrace_tsc_khz(void);
u64 hypertrace_tsc(void);
void hypertrace_delay_100us(void);
bool hypertrace_is_going_down(void);
void hypertrace_lock_acquire(struct lockdep_map *class, bool is_try);
void hypertrace_lock_release(struct lockdep_map *class);

/* shim/freeze.c */
void hypertrace_set_lbr_switch(u32 msr, u32 bit);

/* shim/machine.c */
void hypertrace_machine_register(const struct hypertrace_machine_ops *ops);
void hypertrace_machine_unregister(void);
void hypertrace_send_nmi(u32 cpu);
void hypertrace_synchronize_rcu_tasks(void);
u64 hypertrace_text_anchor(void);
int hypertrace_base64(const u8 *bytes, int length, char *text);

/* shim/memory.c */
u32 hypertrace_max_page_order(void);
u64 hypertrace_total_memory(void);
bool hypertrace_has_memory_cgroup(void);
void *hypertrace_alloc_pages(u32 cpu, u32 order, gfp_t extra);
void *hypertrace_alloc_contig_pages(u32 cpu, u32 order);
void hypertrace_free_block(void *block, size_t size);
void hypertrace_zero_block(void *block, size_t size);
u64 hypertrace_physical_address(void *block);
int hypertrace_map_block(struct vm_area_struct *vma, unsigned long address, void *block,
			 size_t size);
size_t hypertrace_read_code(void *to, u64 address, size_t size);

/* shim/perf.c */
struct perf_event *hypertrace_idle_event(u32 cpu, u32 type, u64 config, bool branches);
void hypertrace_release_event(struct perf_event *event);
int hypertrace_pmu_type(struct perf_event *any, const char *name);
u64 hypertrace_user_address_limit(void);
struct perf_event *hypertrace_breakpoint_event(u32 cpu, u64 address,
					       hypertrace_overflow_handler handler, void *context);
void *hypertrace_event_context(struct perf_event *event);
void hypertrace_breakpoint_move(struct perf_event *event, u64 address);

/* shim/probe.c */
bool hypertrace_is_own_text(u64 address);
u32 hypertrace_ftrace_site_end(void);
struct hypertrace_probe *hypertrace_probe_add(const struct hypertrace_probe_request *request);
u64 hypertrace_probe_missed(struct hypertrace_probe *probe);
void hypertrace_describe_mapping(const void *vma, struct hypertrace_mapping *mapping);
void hypertrace_probe_remove(struct hypertrace_probe *probe);

/* shim/task.c */
bool hypertrace_may_trace(void);
bool hypertrace_is_administrator(void);
bool hypertrace_locked_down(bool probes);
bool hypertrace_is_dying(void);
bool hypertrace_may_extend_slice(void);
u32 hypertrace_pid_limit(void);
struct task_struct *hypertrace_get_task(pid_t pid);
int hypertrace_check_signal(struct task_struct *task);
void hypertrace_visit_threads(struct task_struct *task, void (*visit)(void *context, u32 tid),
			      void *context);
u32 hypertrace_current_id(struct pid_namespace *namespace, bool process);
void hypertrace_current_name(char *name);
u64 hypertrace_current_page_table(void);
u64 hypertrace_user_return_address(u64 stack);
struct mm_struct *hypertrace_grab_mm(struct task_struct *task, u64 *cr3);
void hypertrace_drop_mm(struct mm_struct *mm);
int hypertrace_group_exit_code(void);
bool hypertrace_signal_spares(int signal);
bool hypertrace_signal_dumps_core(int signal);
struct tracepoint *hypertrace_find_tracepoint(enum hypertrace_task_event event);
int hypertrace_task_probe_add(struct tracepoint *tracepoint, enum hypertrace_task_event event,
			      void *hook, int order);
void hypertrace_task_probe_remove(struct tracepoint *tracepoint, enum hypertrace_task_event event,
				  void *hook);
void hypertrace_task_probes_synchronize(void);

/* shim/wait.c */
void hypertrace_init_waitqueue(struct wait_queue_head *queue);
void hypertrace_init_irq_work(struct irq_work *work, void (*run)(struct irq_work *work));
void hypertrace_init_delayed_work(struct delayed_work *work, void (*run)(struct work_struct *work));
void hypertrace_queue_freezable_work(struct delayed_work *work, u32 milliseconds);
void hypertrace_poll_wait(struct file *file, struct wait_queue_head *queue,
			  struct poll_table_struct *table);
void hypertrace_set_need_resched(void);
void hypertrace_module_get(void);
void hypertrace_module_put(void);

/* shim/task_work.c */
bool hypertrace_task_work_init(void);
void hypertrace_task_work_exit(void);
bool hypertrace_task_work_may_postpone(void);
int hypertrace_task_work_add(struct callback_head *work, void (*run)(struct callback_head *work));

#endif
