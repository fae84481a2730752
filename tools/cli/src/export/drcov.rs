// SPDX-License-Identifier: MIT OR Apache-2.0

//! The blocks that ran, in version 2 of DynamoRIO's coverage format.

use std::collections::BTreeSet;
use std::io::Write;

use anyhow::{Result, ensure};
use foldhash::HashSet;
use hypertrace_trace::Event;

use super::modules::Modules;
use crate::reading::{Needs, Reading};
use crate::terminal;

struct Covered {
    /// Where the module was loaded when it first ran.
    base: u64,
    /// Offsets and sizes.
    blocks: BTreeSet<(u32, u16)>,
}

pub fn write(reading: &Reading, wanted: &[String], out: &mut impl Write) -> Result<()> {
    let (mut modules, mut seen, mut too_far) = (Modules::new(wanted), HashSet::default(), 0);
    reading.walk(
        &reading.selection,
        Needs {
            warning_of_gaps: true,
            ..Needs::BLOCKS
        },
        |context, event| {
            let Event::Run(run) = event else {
                return Ok(());
            };
            if !seen.insert((context.view, run.address, run.size)) {
                return Ok(());
            }
            let place = context.locate(run.address);
            let first = || Covered {
                base: run.address.wrapping_sub(place.offset),
                blocks: BTreeSet::new(),
            };
            match (
                modules.get(place.module, first),
                u32::try_from(place.offset),
            ) {
                (Some(covered), Ok(offset)) => _ = covered.blocks.insert((offset, run.size.into())),
                (Some(_), Err(_)) => too_far += 1,
                (None, _) => {}
            }
            Ok(())
        },
    )?;
    let mut modules = modules.finish()?;
    modules.retain(|(_, covered)| !covered.blocks.is_empty());
    ensure!(
        modules.len() <= 1 << 16,
        "drcov holds at most 65536 modules: choose some with --module"
    );
    if too_far > 0 {
        terminal::warn(format_args!(
            "left out the blocks that are not within 4 GiB of a module's start ({too_far} in all)"
        ));
    }

    writeln!(out, "DRCOV VERSION: 2\nDRCOV FLAVOR: hypertrace")?;
    writeln!(out, "Module Table: version 2, count {}", modules.len())?;
    writeln!(
        out,
        "Columns: id, base, end, entry, checksum, timestamp, path"
    )?;
    for (id, (module, Covered { base, blocks })) in modules.iter().enumerate() {
        let ends = blocks
            .iter()
            .map(|&(offset, size)| u64::from(offset) + u64::from(size));
        let end = base.saturating_add(ends.chain(module.size()).max().unwrap_or(0));
        let path = module.path().to_string_lossy();
        let path = terminal::escape(&path);
        writeln!(
            out,
            "{id}, {base:#018x}, {end:#018x}, {0:#018x}, {0:#010x}, {0:#010x}, {path}",
            0
        )?;
    }
    let count: usize = modules
        .iter()
        .map(|(_, covered)| covered.blocks.len())
        .sum();
    writeln!(out, "BB Table: {count} bbs")?;
    for (id, (_, covered)) in modules.iter().enumerate() {
        for (offset, size) in &covered.blocks {
            out.write_all(&offset.to_le_bytes())?;
            out.write_all(&size.to_le_bytes())?;
            out.write_all(&(id as u16).to_le_bytes())?;
        }
    }
    Ok(())
}
