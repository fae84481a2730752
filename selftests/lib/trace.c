// SPDX-License-Identifier: GPL-2.0
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "trace.h"

void bytes_append(struct bytes *bytes, const __u8 *buffer, __u64 size, __u64 tail, __u64 head)
{
	size_t count = head - tail, offset = tail % size;
	size_t first = count < size - offset ? count : size - offset;

	must(tail <= head && count <= size);
	bytes->data = realloc(bytes->data, bytes->size + count + 1);
	must(bytes->data);
	memcpy(bytes->data + bytes->size, buffer + offset, first);
	memcpy(bytes->data + bytes->size + first, buffer, count - first);
	bytes->size += count;
}

struct bytes pt_bytes(int fd, int cpu)
{
	struct hypertrace_pt_status status = pt_status(fd, cpu);
	const __u8 *buffer = pt_map(fd, cpu);
	struct bytes bytes = {};

	bytes_append(&bytes, buffer, status.buffer_size, status.tail, status.head);
	munmap((void *)buffer, status.buffer_size);
	return bytes;
}

static struct pt_config config_of(struct bytes bytes)
{
	struct pt_config config;

	pt_config_init(&config);
	config.begin = bytes.data;
	config.end = bytes.data + bytes.size;
	return config;
}

static int lane_of(__u64 ip)
{
	__u64 lane = (ip - ADDRESS(work_a)) / LANE_SIZE;

	return lane < LANES ? (int)lane : -1;
}

static int slot_of(__u64 ip)
{
	return lane_of(ip) < 0 ? -1 : (int)(ip % LANE_SIZE) - LANE_SLOTS_AT;
}

/* Applies an IP packet to the last IP. False if it has no address. */
static bool expand(__u64 *ip, const struct pt_packet_ip *packet)
{
	switch (packet->ipc) {
	case pt_ipc_update_16:
		*ip = (*ip & ~0xffffull) | packet->ip;
		return true;
	case pt_ipc_update_32:
		*ip = (*ip & ~0xffffffffull) | packet->ip;
		return true;
	case pt_ipc_update_48:
		*ip = (*ip & ~0xffffffffffffull) | packet->ip;
		return true;
	case pt_ipc_sext_48:
		*ip = (__s64)(packet->ip << 16) >> 16;
		return true;
	case pt_ipc_full:
		*ip = packet->ip;
		return true;
	default:
		return false;
	}
}

static void arrive(struct trace *trace, __u64 ip)
{
	int lane = lane_of(ip), slot = slot_of(ip), last;
	size_t length;

	if ((__s64)ip < 0) {
		trace->kernel_targets++;
		return;
	}
	trace->user_targets++;
	trace->stray_targets += lane < 0;
	if (slot < 0)
		return;

	last = trace->last_slot[lane];
	trace->breaks += slot && last >= 0 && slot != last + 1;
	trace->last_slot[lane] = slot;
	trace->steps[lane]++;
	length = strlen(trace->order);
	if (length < sizeof(trace->order) - 1 &&
	    (!length || trace->order[length - 1] != 'a' + lane))
		trace->order[length] = 'a' + lane;
}

/* A slot that is interrupted before it runs will be a target once more. */
static void interrupt(struct trace *trace, __u64 ip)
{
	if (slot_of(ip) < 0)
		return;
	trace->steps[lane_of(ip)]--;
	trace->last_slot[lane_of(ip)] = slot_of(ip) - 1;
}

static void read_packets(struct trace *trace, struct pt_packet_decoder *decoder)
{
	bool in_header = false;
	struct pt_packet packet;
	uint64_t offset;
	__u64 ip = 0;
	int status;

	while ((status = pt_pkt_next(decoder, &packet, sizeof(packet))) != -pte_eos) {
		if (status < 0) {
			trace->errors++;
			if (pt_pkt_sync_forward(decoder) < 0)
				return;
			continue;
		}
		trace->packets[packet.type]++;
		switch (packet.type) {
		case ppt_psb:
			ip = 0;
			in_header = true;
			break;
		case ppt_psbend:
			in_header = false;
			break;
		case ppt_tip:
		case ppt_tip_pge:
			if (expand(&ip, &packet.payload.ip))
				arrive(trace, ip);
			break;
		case ppt_tip_pgd:
			expand(&ip, &packet.payload.ip);
			break;
		case ppt_fup:
			if (expand(&ip, &packet.payload.ip) && !in_header)
				interrupt(trace, ip);
			break;
		case ppt_ptw:
			trace->last_ptwrite = packet.payload.ptw.payload;
			trace->ptwrite_has_address = packet.payload.ptw.ip;
			break;
		default:
			break;
		}
	}
	pt_pkt_get_offset(decoder, &offset);
	trace->cut = trace->size - offset;
}

struct trace trace_of(struct bytes bytes)
{
	struct trace trace = { .size = bytes.size, .skipped = bytes.size };
	struct pt_config config = config_of(bytes);
	struct pt_packet_decoder *decoder;
	uint64_t offset;

	memset(trace.last_slot, -1, sizeof(trace.last_slot));
	if (!bytes.size)
		return trace;
	decoder = pt_pkt_alloc_decoder(&config);
	must(decoder);
	if (pt_pkt_sync_forward(decoder) >= 0) {
		pt_pkt_get_offset(decoder, &offset);
		trace.skipped = offset;
		read_packets(&trace, decoder);
	}
	pt_pkt_free_decoder(decoder);
	return trace;
}

struct trace pt_trace(int fd, int cpu)
{
	struct bytes bytes = pt_bytes(fd, cpu);
	struct trace trace = trace_of(bytes);

	free(bytes.data);
	return trace;
}

static int read_code(uint8_t *buffer, size_t size, const struct pt_asid *asid, uint64_t ip,
		     void *memory)
{
	ssize_t count = size;

	if (lane_of(ip) >= 0)
		memcpy(buffer, (void *)ip, size);
	else
		count = pread(*(int *)memory, buffer, size, ip);
	return count > 0 ? count : -pte_nomap;
}

static int walk(struct flow *flow, struct pt_insn_decoder *decoder, int status)
{
	while (status >= 0) {
		struct pt_insn instruction = {};
		struct pt_event event;

		if (status & pts_event_pending) {
			status = pt_insn_event(decoder, &event, sizeof(event));
			continue;
		}
		status = pt_insn_next(decoder, &instruction, sizeof(instruction));
		if (instruction.iclass == ptic_unknown)
			continue;
		if (lane_of(instruction.ip) < 0)
			flow->other_instructions++;
		else
			flow->lane_instructions[lane_of(instruction.ip)]++;
	}
	return status;
}

struct flow pt_flow(int fd, int cpu)
{
	int memory = open("/proc/self/mem", O_RDONLY), status;
	struct bytes bytes = pt_bytes(fd, cpu);
	struct pt_config config = config_of(bytes);
	struct pt_insn_decoder *decoder = pt_insn_alloc_decoder(&config);
	struct flow flow = {};

	must(decoder && memory >= 0);
	pt_image_set_callback(pt_insn_get_image(decoder), read_code, &memory);
	while ((status = pt_insn_sync_forward(decoder)) != -pte_eos) {
		status = walk(&flow, decoder, status);
		if (status == -pte_eos)
			break;
		fprintf(stderr, "# libipt: %s\n", pt_errstr(pt_errcode(status)));
		must(++flow.errors < 10);
	}
	pt_insn_free_decoder(decoder);
	free(bytes.data);
	close(memory);
	return flow;
}

struct trace check_steps(int fd, int cpu, long a, long b, long c, const char *file, int line)
{
	struct trace trace;

	check_equal(0, DO(fd, PT_PAUSE), "pausing", file, line);
	trace = pt_trace(fd, cpu);
	check_equal(0, trace.skipped, "the offset of the first PSB", file, line);
	check_equal(0, trace.errors + trace.cut, "the count of bad packets", file, line);
	check_equal(a, trace.steps[A], "the count of steps in lane A", file, line);
	check_equal(b, trace.steps[B], "the count of steps in lane B", file, line);
	check_equal(c, trace.steps[C], "the count of steps in lane C", file, line);
	check_equal(0, trace.breaks, "the count of steps out of turn", file, line);
	return trace;
}
