// SPDX-License-Identifier: MIT OR Apache-2.0

//! The time that other decoders take for the same runs, each starting cold.

use std::fs::File;
use std::mem::zeroed;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{io, ptr};

use iptr_edge_analyzer::control_flow_handler::fuzz_bitmap::FuzzBitmapControlFlowHandler;
use iptr_edge_analyzer::{EdgeAnalyzer, ReadMemory};
use libipt_sys::*;
use ptcov::{PtCoverageDecoderBuilder, PtImage};

use crate::{MAP, oracle};

/// Walks the blocks of every trace and does nothing with them. The runs share libipt's block cache.
pub fn libipt(traces: &[Vec<u8>], code: &Path, address: u64) -> Duration {
    let size = File::open(code).unwrap().metadata().unwrap().len();
    let path = std::ffi::CString::new(code.to_str().unwrap()).unwrap();
    let start = Instant::now();
    // SAFETY: The calls follow libipt's manual. Each object is freed after its last user, and the
    // structures that libipt fills are plain data of the sizes given.
    unsafe {
        let (sections, image) = (pt_iscache_alloc(ptr::null()), pt_image_alloc(ptr::null()));
        pt_iscache_set_limit(sections, u64::MAX);
        let section = pt_iscache_add_file(sections, path.as_ptr(), 0, size, address);
        assert_eq!(
            pt_image_add_cached(image, sections, section, ptr::null()),
            0
        );
        let (mut block, mut event): (pt_block, pt_event) = (zeroed(), zeroed());
        for trace in traces {
            let decoder = pt_blk_alloc_decoder(&oracle::config(trace));
            pt_blk_set_image(decoder, image);
            let mut status = pt_blk_sync_forward(decoder);
            while status >= 0 {
                status = match status & pt_status_flag_pts_event_pending as i32 {
                    0 => pt_blk_next(decoder, &mut block, size_of::<pt_block>()),
                    _ => pt_blk_event(decoder, &mut event, size_of::<pt_event>()),
                };
            }
            assert_eq!(-status, pt_error_code_pte_eos as i32);
            pt_blk_free_decoder(decoder);
        }
        pt_image_free(image);
        pt_iscache_free(sections);
    }
    start.elapsed()
}

struct Code<'a>(u64, &'a [u8]);

impl ReadMemory for Code<'_> {
    type Error = io::Error;

    fn at_decode_begin(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn read_memory<T>(
        &mut self,
        address: u64,
        size: usize,
        read: impl FnOnce(&[u8]) -> T,
    ) -> io::Result<T> {
        let rest = self
            .1
            .get(address.wrapping_sub(self.0) as usize..)
            .ok_or(io::ErrorKind::NotFound)?;
        Ok(read(&rest[..rest.len().min(size)]))
    }
}

/// With its cache. It keeps the map, which is thus not cleared between runs.
pub fn iptr(traces: &[Vec<u8>], code: &[u8], address: u64) -> Duration {
    let (start, mut map) = (Instant::now(), vec![0; MAP]);
    let mut analyzer = EdgeAnalyzer::new(
        FuzzBitmapControlFlowHandler::new(&mut map[..], None),
        Code(address, code),
    );
    for trace in traces {
        iptr_decoder::decode(trace, Default::default(), &mut analyzer).unwrap();
    }
    let time = start.elapsed();
    drop(analyzer);
    assert!(map.iter().any(|&hits| hits > 0));
    time
}

pub fn ptcov(traces: &[Vec<u8>], code: &[u8], address: u64) -> Duration {
    let (start, mut map, images) = (
        Instant::now(),
        vec![0u8; MAP],
        [PtImage::new(code, address)],
    );
    let mut decoder = PtCoverageDecoderBuilder::new().images(&images).build();
    for trace in traces {
        map.fill(0);
        decoder.coverage(trace, &mut map).unwrap();
    }
    assert!(map.iter().any(|&hits| hits > 0));
    start.elapsed()
}
