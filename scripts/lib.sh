# SPDX-License-Identifier: MIT OR Apache-2.0
# shellcheck shell=bash
# What every script needs: where things are, and how to talk to the user.

top=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
cache=$(realpath -m "${HYPERTRACE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/hypertrace}")
export HYPERTRACE_CACHE=$cache
# shellcheck disable=SC2034 # The scripts that include this file use them.
readonly top cache

say() { printf 'hypertrace: %s\n' "$*" >&2; }

die() {
	say "$@"
	exit 1
}

# Prints the words of a list file, without its comments.
list() { sed 's/#.*//' "$1" | xargs -n1; }

# Prints the series of a kernel release, such as 7.2 for 7.2.12+deb13-amd64.
series_of() { cut -d. -f1,2 <<<"${1%%[-+]*}"; }

# Prints the series that the .config in a kernel build folder is for.
series_in() { sed -n 's/^# Linux\/[^ ]* \([0-9]*\.[0-9]*\).*/\1/p' "$1/.config"; }

# Options for tar that leave out most of a kernel source's size.
# shellcheck disable=SC2034 # The scripts that include this file use it.
bulk=(--exclude=asic_reg --exclude='arch/*/boot/dts')

# logged LOG COMMAND...: keeps a long command's output in LOG and shows that it is alive.
logged() {
	local log=$1 start=$SECONDS status=0 ticker=
	shift
	if [ -t 2 ]; then
		while sleep 1; do
			printf '\r\033[K  %3d s  %.68s' $((SECONDS - start)) "$(tail -n1 "$log" | tr -d '\r')"
		done >&2 &
		ticker=$!
	fi
	# A subshell in the background keeps "set -e" in force; a tested command would lose it.
	("$@") >"$log" 2>&1 &
	wait $! || status=$?
	if [ -n "$ticker" ]; then
		kill "$ticker"
		printf '\r\033[K' >&2
	fi
	if [ $status != 0 ]; then
		tail -n 25 "$log" >&2
		die "that step failed; its whole output is in $log"
	fi
	say "  done in $((SECONDS - start)) s"
}
