// SPDX-License-Identifier: MIT OR Apache-2.0
// Each way in which real code leaves the plain order of calls and returns. After each, main
// calls landmark(), which a sound call tree shows directly beneath main.

#include <csetjmp>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <ucontext.h>

#define FUNCTION extern "C" __attribute__((noipa))

static volatile int sink;

FUNCTION void landmark() { sink++; }
FUNCTION void leaf() { sink++; }

FUNCTION int fib(int n)
{
	volatile int first = n < 2 ? n : fib(n - 1);
	volatile int second = n < 2 ? 0 : fib(n - 2);
	return first + second;
}

FUNCTION int pong(int n);
FUNCTION int ping(int n) { return n ? pong(n - 1) : 0; }
FUNCTION int pong(int n) { return n ? ping(n - 1) : 1; }

static jmp_buf escape;
FUNCTION void dive(int depth)
{
	if (depth == 0 && sink >= 0)
		longjmp(escape, 1);
	if (depth > 0)
		dive(depth - 1);
	sink++;
}
FUNCTION void jumper()
{
	if (!setjmp(escape))
		dive(3);
	leaf();
	sink++;
}

namespace shapes {
struct Guard {
	__attribute__((noipa)) ~Guard() { sink++; }
};
__attribute__((noipa)) void thrower(int n)
{
	if (n >= 0)
		throw n;
}
__attribute__((noipa)) void guarded(int n)
{
	Guard guard;
	thrower(n);
}
}
FUNCTION void catcher(int n)
{
	try {
		shapes::guarded(n);
	} catch (int) {
		leaf();
	}
	sink++;
}

FUNCTION void handler(int)
{
	leaf();
	sink++;
}
FUNCTION void signaller()
{
	raise(SIGUSR1);
	leaf();
	sink++;
}

static sigjmp_buf recovery;
FUNCTION void rescuer(int) { siglongjmp(recovery, 1); }
FUNCTION void crasher(volatile int *nowhere) { *nowhere = 1; }
FUNCTION void survivor()
{
	if (!sigsetjmp(recovery, 1))
		crasher(nullptr);
	leaf();
	sink++;
}

static ucontext_t home, away;
FUNCTION void step() { sink++; }
FUNCTION void coroutine()
{
	for (int i = 0; i < 4; i++) {
		step();
		swapcontext(&away, &home);
	}
	sink++;
}
FUNCTION void scheduler()
{
	static char stack[1 << 16];

	getcontext(&away);
	away.uc_stack = {stack, 0, sizeof(stack)};
	away.uc_link = &home;
	makecontext(&away, coroutine, 0);
	for (int i = 0; i < 5; i++) {
		swapcontext(&home, &away);
		leaf();
	}
	sink++;
}

// A call and a return that only take a detour, as in a retpoline.
FUNCTION __attribute__((indirect_branch("thunk"))) void dispatcher(void (*target)())
{
	target();
	sink++;
}

extern "C" __attribute__((noipa)) void hostile() asm("\"evil\033[2Jname\"");
void hostile() { sink++; }

int main()
{
	timespec now;

	signal(SIGUSR1, handler);
	signal(SIGSEGV, rescuer);
	fib(15), landmark();
	ping(1001), landmark();
	for (int i = 0; i < 3; i++) {
		jumper(), landmark();
		catcher(i), landmark();
		signaller(), landmark();
		survivor(), landmark();
		dispatcher(leaf), landmark();
		clock_gettime(CLOCK_MONOTONIC, &now), landmark();
	}
	scheduler(), landmark();
	hostile();
	return 0;
}
