// SPDX-License-Identifier: GPL-2.0
/*
 * KASAN cannot see what PT writes. So, whenever the kernel frees pages, ask the CPU model where
 * PT's registers point, and follow the tables from there.
 */
#include <linux/mm.h>
#include <linux/tracepoint.h>
#include <asm/msr-index.h>

#include "../model.h"
#include "client.h"

#define WATCHED_CPUS	2
#define TOPA_END	BIT_ULL(0)
#define TOPA_ADDRESS	GENMASK_ULL(51, 12)
#define MAX_ENTRIES	4096

static struct tracepoint *page_free;
static atomic_t violations;
/* Where the registers pointed at the start: nowhere, or at a table that perf has given up. */
static u64 idle_base[WATCHED_CPUS];

static bool overlap(u64 a, u64 a_size, u64 b, u64 b_size)
{
	return a < b + b_size && b < a + a_size;
}

static bool leads_to(u64 first_table, u64 start, u64 size)
{
	u64 table = first_table, next = first_table;

	for (int i = 0; i < MAX_ENTRIES && pfn_valid(PHYS_PFN(next)); i++) {
		u64 entry = READ_ONCE_NOCHECK(*(u64 *)__va(next));

		if (overlap(next, sizeof(entry), start, size))
			return true;
		if (entry && overlap(entry & TOPA_ADDRESS, SZ_4K << (entry >> 6 & 15), start, size))
			return true;
		next = entry & TOPA_END ? entry & TOPA_ADDRESS : next + sizeof(entry);
		/* A ring's second lap links to itself, and never back to the first. */
		if (!entry || next == first_table || next == table)
			break;
		if (entry & TOPA_END)
			table = next;
	}
	return false;
}

static void on_free(void *data, struct page *page, unsigned int order)
{
	for (int cpu = 0; cpu < WATCHED_CPUS; cpu++) {
		u64 base = model_pt_register(cpu, MSR_IA32_RTIT_OUTPUT_BASE);

		/* The second look rules out a table that was given up while we read it. */
		if (base != idle_base[cpu] &&
		    leads_to(base, page_to_phys(page), PAGE_SIZE << order) &&
		    base == model_pt_register(cpu, MSR_IA32_RTIT_OUTPUT_BASE))
			atomic_inc(&violations);
	}
}

static void find(struct tracepoint *tracepoint, void *data)
{
	if (!strcmp(tracepoint->name, "mm_page_free"))
		page_free = tracepoint;
}

int client_watch(void)
{
	if (!model_present())
		return -ENODEV;
	for (int cpu = 0; cpu < WATCHED_CPUS; cpu++)
		idle_base[cpu] = model_pt_register(cpu, MSR_IA32_RTIT_OUTPUT_BASE);
	for_each_kernel_tracepoint(find, NULL);
	return page_free ? tracepoint_probe_register(page_free, on_free, NULL) : -ENOENT;
}

int client_end_watch(void)
{
	if (!page_free)
		return -ENOENT;
	tracepoint_probe_unregister(page_free, on_free, NULL);
	tracepoint_synchronize_unregister();
	page_free = NULL;
	return atomic_xchg(&violations, 0);
}
