// SPDX-License-Identifier: GPL-2.0-or-later
//! Encodings, as GNU as writes them.

use crate::instruction::{Exit, Operand, Source, exit, ptwrite};

#[test]
fn branches_are_recognised_behind_prefixes() {
    let cases: [(&[u8], Exit, i32); 9] = [
        (&[0x3e, 0xff, 0xe0], Exit::IndirectJump, 0),
        (&[0x41, 0xff, 0xd3], Exit::IndirectCall, 0),
        (&[0xf3, 0xc3], Exit::Return, 0),
        (&[0x2e, 0xe8, 0xfb, 0xff, 0xff, 0xff], Exit::Call, -5),
        (&[0x67, 0xe3, 0x10], Exit::Conditional, 16),
        (&[0x48, 0xcf], Exit::Far, 0),
        (&[0x48, 0x0f, 0x07], Exit::Far, 0),
        (&[0x41, 0x0f, 0x22, 0xde], Exit::LoadCr3, 0),
        (&[0xff, 0x30], Exit::Straight, 0),
    ];
    for (bytes, kind, displacement) in cases {
        assert_eq!(exit(bytes, true), (kind, displacement), "{bytes:x?}");
    }
}

#[test]
fn ptwrite_finds_its_operand() {
    let read = |source| match source {
        Source::General(number) => 0x100 * (1 + u64::from(number)),
        Source::FsBase => 0x7_0000,
        Source::GsBase => 0x8_0000,
    };
    let cases: [(&[u8], usize, Operand); 5] = [
        // %r9
        (&[0xf3, 0x49, 0x0f, 0xae, 0xe1], 8, Operand::Value(0xa00)),
        // -8(%rbp)
        (&[0xf3, 0x0f, 0xae, 0x65, 0xf8], 4, Operand::Memory(0x5f8)),
        // (%rsp,%r12,4)
        (
            &[0xf3, 0x42, 0x0f, 0xae, 0x24, 0xa4],
            4,
            Operand::Memory(0x500 + 4 * 0xd00),
        ),
        // 0x10(%rip)
        (
            &[0xf3, 0x0f, 0xae, 0x25, 0x10, 0, 0, 0],
            4,
            Operand::Memory(0x4018),
        ),
        // %fs:0x28
        (
            &[0x64, 0xf3, 0x0f, 0xae, 0x24, 0x25, 0x28, 0, 0, 0],
            4,
            Operand::Memory(0x7_0028),
        ),
    ];
    for (bytes, size, operand) in cases {
        let decoded = ptwrite(&[bytes, &[0x90; 4]].concat(), 0x4000, true, read).unwrap();
        assert_eq!(
            (decoded.length, decoded.size, decoded.operand),
            (bytes.len() as u64, size, operand)
        );
        assert_eq!(ptwrite(&bytes[..bytes.len() - 1], 0x4000, true, read), None);
    }
}
