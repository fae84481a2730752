# SPDX-License-Identifier: MIT OR Apache-2.0

.PHONY: demo

build/demo/demo: tools/demo/demo.c
	@mkdir -p $(@D)
	$(CC) -g -o $@ $<

demo: all build/demo/demo ## Trace a program in the virtual machine, and report its calls
	cd build/demo && ../bin/hypertrace vm -- hypertrace record -o demo.data -- ./demo </dev/null
	build/bin/hypertrace report --sort calls --top 12 build/demo/demo.data
