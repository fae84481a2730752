# SPDX-License-Identifier: GPL-2.0

# A build outside the kernel tree reads no Kconfig.
ifdef KBUILD_EXTMOD
CONFIG_HYPERTRACE_RS := m
hypertrace-uapi := $(src)/uapi/hypertrace.h
ccflags-y += -I$(src)/include
else
hypertrace-uapi := $(srctree)/include/uapi/linux/hypertrace.h
ccflags-y += -I$(srctree)/include/linux
endif

obj-$(CONFIG_HYPERTRACE_RS) += hypertrace_rs.o
hypertrace_rs-y := hypertrace_rs_main.o sys/shim.o

# Only Rust calls the shim, so its functions have no C prototypes.
CFLAGS_REMOVE_sys/shim.o = -Wmissing-prototypes -Wmissing-declarations

quiet_cmd_hypertrace_uapi = BINDGEN $@
      cmd_hypertrace_uapi = $(BINDGEN) $< --rust-target 1.85 --use-core \
	--ctypes-prefix kernel::ffi --no-layout-tests --no-doc-comments --no-prepend-enum-name \
	--no-derive-debug --allowlist-type 'hypertrace_.*' --allowlist-var 'HYPERTRACE_.*' \
	--with-derive-custom-struct '.*=FromBytes,IntoBytes' \
	-- --target=x86_64-linux-gnu -nostdinc -D__EXPORTED_HEADERS__ \
	-I$(srctree)/arch/x86/include/uapi -I$(objtree)/arch/x86/include/generated/uapi \
	-I$(srctree)/include/uapi -I$(srctree)/include >$@.tmp && \
	sed 's/hypertrace_//Ig' $@.tmp >$@ && rm $@.tmp

targets += uapi_generated.rs
$(obj)/uapi_generated.rs: $(hypertrace-uapi) FORCE
	$(call if_changed,hypertrace_uapi)

# A module of several objects cannot hold one of its own name, so the crate root gets a rule.
$(obj)/hypertrace_rs_main.o: export HYPERTRACE_UAPI = $(abspath $(obj)/uapi_generated.rs)
$(obj)/hypertrace_rs_main.o: $(src)/hypertrace_rs.rs $(obj)/uapi_generated.rs FORCE
	+$(call if_changed_rule,rustc_o_rs)
