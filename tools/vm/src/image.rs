// SPDX-License-Identifier: MIT OR Apache-2.0

//! Unpacks a kernel image once, so that no emulated processor has to do it at every boot.

use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;

/// The ELF note that gives the PVH entry point: type 18, owner "Xen".
const PVH_NOTE: &[u8] = b"\x12\0\0\0Xen\0";

/// The compressed kernel in a bzImage; see Linux's `Documentation/arch/x86/boot.rst`.
fn payload(image: &[u8]) -> Option<&[u8]> {
    let word = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let setup_sectors = usize::from(*image.get(0x1f1)?);
    let start = (setup_sectors + 1) * 512 + word(0x248)?;
    image.get(start..start + word(0x24c)?)
}

/// The kernel as an ELF file that QEMU can enter directly, if it is one.
fn unpack(image: &[u8]) -> Option<Vec<u8>> {
    let mut elf = Vec::new();
    ruzstd::decoding::StreamingDecoder::new(payload(image)?)
        .ok()?
        .read_to_end(&mut elf)
        .ok()?;
    let has_entry = elf.windows(PVH_NOTE.len()).any(|bytes| bytes == PVH_NOTE);
    has_entry.then_some(elf)
}

fn refresh(image: &Path, unpacked: &Path) -> Result<bool> {
    let stamp = fs::metadata(image)?.modified()?;
    if !fs::metadata(unpacked).is_ok_and(|file| file.modified().is_ok_and(|time| time == stamp)) {
        let mut file = tempfile::NamedTempFile::new_in(image.with_file_name(""))?;
        // An empty file records that this kernel has no such form.
        file.write_all(&unpack(&fs::read(image)?).unwrap_or_default())?;
        file.as_file().set_modified(stamp)?;
        file.as_file()
            .set_permissions(fs::metadata(image)?.permissions())?;
        file.persist(unpacked)?;
    }
    Ok(fs::metadata(unpacked)?.len() > 0)
}

/// The form of `image` that boots fastest: itself, if the cache is read-only and has no other.
pub fn fastest(image: &Path) -> PathBuf {
    let unpacked = image.with_extension("pvh");
    match refresh(image, &unpacked) {
        Ok(true) => unpacked,
        _ => image.to_owned(),
    }
}
