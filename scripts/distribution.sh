# SPDX-License-Identifier: MIT OR Apache-2.0
# shellcheck shell=bash
# Where each distribution keeps what a Rust module's build needs, and what its packages are called.
#
# The caller sets $release and $headers. $HYPERTRACE_SYSROOT stands in for / in tests.

sysroot=${HYPERTRACE_SYSROOT-}

# Prints debian, ubuntu, fedora, arch, or nothing.
family() {
	sed -n 's/^ID\(_LIKE\)\?=//p' "$sysroot/etc/os-release" 2>/dev/null | tr -d "\"'" | tr ' ' '\n' |
		grep -xm1 'debian\|ubuntu\|fedora\|arch' || true
}

# shellcheck disable=SC2154 # The caller sets it.
configured() { sed -n "s/^CONFIG_$1=\"\\?\\([^\"]*\\).*/\\1/p" "$headers/.config"; }

# shellcheck disable=SC2154 # The caller sets it.
series() { series_of "$release"; }

installed_version() {
	dpkg-query --admindir="$sysroot/var/lib/dpkg" -W -f '${Version}' "$1" 2>/dev/null || true
}

how_to_get_headers() {
	case $(family) in
	debian | ubuntu) echo "apt-get install linux-headers-$release" ;;
	fedora) echo "dnf install kernel-devel-$release" ;;
	arch) echo "pacman -S $(cat "$sysroot/lib/modules/$release/pkgbase" 2>/dev/null || echo linux)-headers" ;;
	*) echo "install the headers of Linux $release" ;;
	esac
}

# Prints the folder that has libkernel.rmeta.
find_metadata() {
	local folder
	for folder in "$headers/rust" "$sysroot/usr/src/linux-lib-rust-$release/rust"; do
		[ ! -f "$folder/libkernel.rmeta" ] || exec echo "$folder"
	done
	return 1
}

is_this_kernels_source() {
	local version
	[ -f "$1/rust/kernel/lib.rs" ] || return
	version=$(sed -n 's/^\(VERSION\|PATCHLEVEL\|SUBLEVEL\) = //p' "$1/Makefile" | paste -sd.)
	[[ $release = "$version" || $release = "$version"[!0-9]* ]]
}

# Prints the kernel's source: a folder, or Debian's tarball.
find_source() {
	local folder package wanted
	package=linux-source-$(series)
	for folder in "${HYPERTRACE_KERNEL_SOURCE-}" "$sysroot/lib/modules/$release/source" \
		"$sysroot/usr/src/linux-$release" "$sysroot/usr/src/linux-${release%%[-+]*}"; do
		! is_this_kernels_source "$folder" || exec echo "$folder"
	done
	wanted=$(installed_version "linux-headers-$release")
	[ -z "$wanted" ] || [ "$wanted" = "$(installed_version "$package")" ] || return
	ls "$sysroot/usr/src/$package.tar.xz" 2>/dev/null
}

how_to_get_metadata() {
	local wanted
	wanted=$(installed_version "linux-headers-$release")
	case $(family) in
	ubuntu) echo "apt-get install linux-lib-rust-$release" ;;
	debian) echo "apt-get install linux-source-$(series)${wanted:+=$wanted}" ;;
	arch) how_to_get_headers ;;
	fedora) echo "dnf download --source kernel-${release%.x86_64}, prepare that with rpmbuild -rp," \
		"and move its folder linux-$release to /usr/src" ;;
	*) echo "put the kernel's source in /usr/src/linux-$release, or name it in HYPERTRACE_KERNEL_SOURCE" ;;
	esac
}

# find_tool TEXT CANDIDATE...: prints the first program whose version is TEXT, or starts with it.
find_tool() {
	local tool
	for tool in "${@:2}"; do
		[[ $("$tool" --version 2>/dev/null) != "$1"* ]] || exec echo "$tool"
	done
	return 1
}

# As in 1.91.
version_of() { configured "$1_VERSION_TEXT" | grep -om1 '[0-9]\+\.[0-9]\+' | sed -n 1p; }

# Rust's symbols are hashed with the compiler's whole version, so rustup's seldom does.
find_rustc() {
	find_tool "$(configured RUSTC_VERSION_TEXT)" ${RUSTC:+"$RUSTC"} "$sysroot/usr/bin/rustc" \
		"$sysroot/usr/bin/rustc-$(version_of RUSTC)" "$sysroot/usr/lib/rust-$(version_of RUSTC)/bin/rustc" rustc
}

how_to_get_rustc() {
	local version
	version=$(version_of RUSTC)
	case $(family) in
	ubuntu) echo "apt-get install rustc-$version rust-$version-src rustfmt-$version" ;;
	debian) echo "apt-get install rustc rust-src rustfmt, in that version" ;;
	fedora) echo "dnf install $(configured RUSTC_VERSION_TEXT | sed 's/.*(Fedora \(.*\))$/rust-\1 rust-src-\1/') rustfmt" ;;
	arch) echo "pacman -S rust rust-src, in that version, which may be only in the Arch Linux Archive" ;;
	*) echo "name that compiler in RUSTC" ;;
	esac
}

find_bindgen() {
	find_tool bindgen ${BINDGEN:+"$BINDGEN"} "$sysroot/usr/bin/bindgen-$(version_of BINDGEN)" \
		"$sysroot/usr/bin/bindgen" bindgen
}

how_to_get_bindgen() {
	case $(family) in
	debian | ubuntu) echo "apt-get install bindgen" ;;
	fedora) echo "dnf install bindgen-cli" ;;
	arch) echo "pacman -S rust-bindgen" ;;
	*) echo "cargo install --locked bindgen-cli" ;;
	esac
}
