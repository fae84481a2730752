# SPDX-License-Identifier: MIT OR Apache-2.0
# shellcheck shell=bash
# What the packaging scripts share.

# shellcheck source=scripts/lib.sh
. "$(dirname "${BASH_SOURCE[0]}")/../scripts/lib.sh"

build=$top/build
umask 022

version() { "$build/bin/hypertrace" --version | cut -d' ' -f2; }

# copy_source FOLDER [OPTION]...: copies what builds the module and the kselftests. Options are tar's.
copy_source() {
	mkdir -p "$1"
	tar -c -C "$top" --anchored --exclude='./.*' \
		--exclude=./{build,Documentation,packaging,tools} "${@:2}" . |
		tar -x -C "$1" --no-same-owner --no-same-permissions --no-overwrite-dir
}

# check_first_use COMMAND: an installed command records in its guest, with no help from build/.
check_first_use() {
	env -u HYPERTRACE_BUILD -u HYPERTRACE_MODULE -u HYPERTRACE_MODEL -u CARGO_TARGET_DIR \
		"$1" vm --timeout 600s -- hypertrace record -o ls.data -- ls
	"$1" report ls.data --json | grep -cw malloc >/dev/null || die "the trace of ls lacks malloc"
}
