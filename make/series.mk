# SPDX-License-Identifier: MIT OR Apache-2.0
# Other series of Linux than the guest's first choice. "make kernel-6.18" builds one, and its module.
.PHONY: series FORCE

kernel-%: bootstrap FORCE
	@scripts/series-kernel $*
	$(call kbuild,$*)

clients-%: kernel-% selftests-programs FORCE
	$(call clients,$*,$(HYPERTRACE_BUILD)/$*/client)

# The debug kernel's module again, with every stand-in that can be had there.
stand-ins: debug-kernel FORCE
	$(call kbuild,debug,LLVM=1 HYPERTRACE_LACKS="$$(sys/compat/probe --list)",$@)

series: clients-6.18 clients-7.0 clients-7.2 stand-ins ## Build older kernels, and the modules for them
	@scripts/series-kernel --headers 7.1
