/* SPDX-License-Identifier: GPL-2.0 */
#include <linux/device.h>
#include <linux/hw_breakpoint.h>
#include <linux/perf_event.h>

struct perf_event *hypertrace_idle_event(u32 cpu, u32 type, u64 config, bool branches)
{
	struct perf_event_attr attr = {
		.size = sizeof(attr),
		.type = type,
		.config = config,
		.disabled = true,
	};

	if (branches) {
		attr.sample_period = U32_MAX >> 1;
		attr.sample_type = PERF_SAMPLE_BRANCH_STACK;
		attr.branch_sample_type = PERF_SAMPLE_BRANCH_ANY | PERF_SAMPLE_BRANCH_USER;
	}
	return perf_event_create_kernel_counter(&attr, cpu, NULL, NULL, NULL);
}

void hypertrace_release_event(struct perf_event *event)
{
	perf_event_release_kernel(event);
}

/* perf exports no look-up, but any event leads to the bus on which each PMU has its name. */
int hypertrace_pmu_type(struct perf_event *any, const char *name)
{
	struct device *device;
	int type;

	if (!any->pmu->dev)
		return -ENODEV;
	device = bus_find_device_by_name(any->pmu->dev->bus, NULL, name);
	if (!device)
		return -ENODEV;
	type = ((struct pmu *)dev_get_drvdata(device))->type;
	put_device(device);
	return type;
}

/* One CPU-wide breakpoint on each chosen CPU, put back when a CPU returns from offline. */
struct breakpoint {
	struct hlist_node node;
	const struct callback *callback;
	const struct cpumask *cpus;
	u64 address;
	bool placed;
	struct perf_event *events[];
};

static int breakpoint_hotplug_state;

static void on_breakpoint(struct perf_event *event, struct perf_sample_data *data,
			  struct pt_regs *regs)
{
	call(event->overflow_handler_context, 0, regs->ip, regs->sp);
}

static int place_breakpoint(unsigned int cpu, struct hlist_node *node)
{
	struct breakpoint *breakpoint = container_of(node, struct breakpoint, node);
	struct perf_event_attr attr;
	struct perf_event *event;

	if (!cpumask_test_cpu(cpu, breakpoint->cpus))
		return 0;

	hw_breakpoint_init(&attr);
	attr.bp_addr = breakpoint->address;
	attr.bp_type = HW_BREAKPOINT_X;
	attr.bp_len = sizeof(long);
	attr.exclude_kernel = true;
	event = perf_event_create_kernel_counter(&attr, cpu, NULL, on_breakpoint,
						 (void *)breakpoint->callback);
	/* A breakpoint that cannot be put back is no reason to keep the CPU offline. */
	if (IS_ERR(event))
		return breakpoint->placed ? 0 : PTR_ERR(event);
	WRITE_ONCE(breakpoint->events[cpu], event);
	return 0;
}

static int lift_breakpoint(unsigned int cpu, struct hlist_node *node)
{
	struct breakpoint *breakpoint = container_of(node, struct breakpoint, node);
	struct perf_event *event = xchg(&breakpoint->events[cpu], NULL);

	if (event)
		perf_event_release_kernel(event);
	return 0;
}

int hypertrace_breakpoints_init(void)
{
	breakpoint_hotplug_state = cpuhp_setup_state_multi(CPUHP_AP_ONLINE_DYN,
							   "hypertrace/breakpoint:online",
							   place_breakpoint, lift_breakpoint);
	return min(breakpoint_hotplug_state, 0);
}

void hypertrace_breakpoints_exit(void)
{
	cpuhp_remove_multi_state(breakpoint_hotplug_state);
}

struct breakpoint *hypertrace_breakpoint_add(const struct cpumask *cpus, u64 address,
					     const struct callback *callback)
{
	struct breakpoint *breakpoint;
	int error;

	if (address >= TASK_SIZE_MAX - sizeof(long))
		return ERR_PTR(-EINVAL);
	breakpoint = kzalloc(struct_size(breakpoint, events, nr_cpu_ids), GFP_KERNEL);
	if (!breakpoint)
		return ERR_PTR(-ENOMEM);
	breakpoint->callback = callback;
	breakpoint->cpus = cpus;
	breakpoint->address = address;

	error = cpuhp_state_add_instance(breakpoint_hotplug_state, &breakpoint->node);
	if (error) {
		kfree(breakpoint);
		return ERR_PTR(error);
	}
	breakpoint->placed = true;
	return breakpoint;
}

void hypertrace_breakpoint_remove(struct breakpoint *breakpoint)
{
	cpuhp_state_remove_instance(breakpoint_hotplug_state, &breakpoint->node);
	kfree(breakpoint);
}

/* modify_user_hw_breakpoint() sleeps. With interrupts off, perf leaves this CPU's event alone. */
void hypertrace_breakpoint_move(struct breakpoint *breakpoint, u64 address)
{
	struct perf_event *event = READ_ONCE(breakpoint->events[smp_processor_id()]);

	if (!event || event->state != PERF_EVENT_STATE_ACTIVE || address >= TASK_SIZE_MAX ||
	    counter_arch_bp(event)->address == address)
		return;
	event->pmu->del(event, 0);
	counter_arch_bp(event)->address = address;
	event->pmu->add(event, PERF_EF_START);
}
