# SPDX-License-Identifier: MIT OR Apache-2.0
# shellcheck shell=bash disable=SC2154 # scripts/lib.sh comes first.
# Unpacks the packages that fetch-kernel has downloaded.

# unpack_source PACKAGES SOURCE
# shellcheck disable=SC2154 # lib.sh sets $bulk.
unpack_source() {
	rm -rf "$2"
	mkdir "$2"
	# shellcheck disable=SC2016 # The inner shell expands these.
	"$top/scripts/in-root" bash -o pipefail -c '
		dpkg-deb --fsys-tarfile "$1"/linux-source-*.deb |
			tar -xO --wildcards "*/linux-source-*.tar.xz" |
			tar -xJ -C "$2" --strip-components=1 --no-same-owner "${@:3}"' - "$1" "$2" "${bulk[@]}"
}

# unpack_kernel PACKAGES SOURCE KERNEL: gives KERNEL an image, modules/ and build/.
unpack_kernel() {
	local kernel=$3 unpacked=$3/unpacked package release
	release=$(cat "$1/release")
	mkdir -p "$unpacked" "$kernel/modules"
	for package in "$1"/linux-{headers,binary,modules}-*.deb; do
		"$top/scripts/in-root" dpkg-deb -x "$package" "$unpacked"
	done
	cp "$unpacked/usr/lib/modules/$release/vmlinuz.unsigned" "$kernel/vmlinuz"
	find "$unpacked" \( -name 'msr.ko*' -o -name 'overlay.ko*' -o -name 'cpuid.ko*' \) \
		-exec cp -t "$kernel/modules" {} +
	"$top/scripts/in-root" find "$kernel/modules" -name '*.xz' -exec unxz {} +
	"$top/scripts/in-root" "$top/scripts/rust-metadata" "$2" \
		"$unpacked/usr/src/linux-headers-$release" "$release" "$kernel/build"
	rm -rf "$unpacked"
	echo "$release" >"$kernel/release"
}
