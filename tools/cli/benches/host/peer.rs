// SPDX-License-Identifier: MIT OR Apache-2.0

//! libipt's block decoder at its best: one thread, cached images, no symbols and no output.

use std::ffi::CString;
use std::path::Path;
use std::{fs, mem, ptr};

use hypertrace_perfdata::read::{Reader, Record};
use libipt_sys::*;

/// The stream and the code of a recording of one process on one CPU.
pub struct Recording {
    stream: Vec<u8>,
    /// Each file, with its offset, size and address.
    sections: Vec<(CString, u64, u64, u64)>,
}

impl Recording {
    /// `cache` is perf's build-id cache, which has the vDSO.
    pub fn read(path: &Path, cache: &Path) -> Self {
        let file = fs::read(path).unwrap();
        let (mut stream, mut sections) = (Vec::new(), Vec::new());
        for entry in Reader::new(&file).unwrap() {
            match entry.unwrap().1 {
                Record::Trace(piece) => stream.extend(piece.bytes),
                Record::Mapping(map) if map.pid.is_some() && map.path.starts_with(b"/") => {
                    sections.push((
                        CString::new(map.path).unwrap(),
                        map.offset,
                        map.size,
                        map.start,
                    ));
                }
                Record::Mapping(map) if map.path == b"[vdso]" => {
                    for copy in fs::read_dir(cache.join("[vdso]")).into_iter().flatten() {
                        let path = copy.unwrap().path().join("vdso").into_os_string();
                        sections.push((
                            CString::new(path.into_encoded_bytes()).unwrap(),
                            0,
                            map.size,
                            map.start,
                        ));
                    }
                }
                _ => {}
            }
        }
        Self { stream, sections }
    }

    /// Walks all blocks, and counts their instructions.
    pub fn instructions(&self) -> u64 {
        let mut instructions = 0;
        // SAFETY: The structures are plain C, the stream and the cache outlive the decoder, which
        // only reads the stream, and each object is freed once.
        unsafe {
            let mut config: pt_config = mem::zeroed();
            config.size = size_of_val(&config);
            config.begin = self.stream.as_ptr_range().start.cast_mut();
            config.end = self.stream.as_ptr_range().end.cast_mut();
            config.errata.set_bdm70(1);
            let (decoder, cache) = (pt_blk_alloc_decoder(&config), pt_iscache_alloc(ptr::null()));
            pt_iscache_set_limit(cache, u64::MAX);
            for (path, offset, size, address) in &self.sections {
                let section = pt_iscache_add_file(cache, path.as_ptr(), *offset, *size, *address);
                assert!(
                    pt_image_add_cached(pt_blk_get_image(decoder), cache, section, ptr::null())
                        >= 0,
                    "{path:?}"
                );
            }
            let (mut event, mut block): (pt_event, pt_block) = mem::zeroed();
            let mut status = pt_blk_sync_forward(decoder);
            while status >= 0 {
                if status as u32 & pt_status_flag_pts_event_pending != 0 {
                    status = pt_blk_event(decoder, &mut event, size_of::<pt_event>());
                } else {
                    block.ninsn = 0;
                    status = pt_blk_next(decoder, &mut block, size_of::<pt_block>());
                    instructions += u64::from(block.ninsn);
                }
            }
            let mut offset = 0;
            pt_blk_get_offset(decoder, &mut offset);
            assert_eq!(
                status.unsigned_abs(),
                pt_error_code_pte_eos,
                "libipt lost the flow at offset {offset:#x}"
            );
            pt_blk_free_decoder(decoder);
            pt_iscache_free(cache);
        }
        instructions
    }
}
