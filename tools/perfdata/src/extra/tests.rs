// SPDX-License-Identifier: MIT OR Apache-2.0

use super::*;

/// Files in the wild hold these bytes.
#[test]
fn the_layout_is_fixed() {
    let (cpu, pid, tid, start, end) = (3, 0x11, 0x22, 4, 5);
    let (task, cause) = (0x22_0000_0011, GapCause::Unfollowed);
    let since = Window {
        earliest: 4,
        latest: 5,
    };
    let version = |content| Extra::Version {
        pid,
        address: 6,
        since,
        content,
    };
    #[rustfmt::skip]
    let layouts: &[(Extra, [u64; 8])] = &[
        (version(Content::Bytes(b"A")), [1 << 32 | 8, 0x11, 4, 5, 6, 0, 0, 0x41]),
        (version(Content::Unknown(7)), [8, 0x11, 4, 5, 6, 7, 1, 0]),
        (version(Content::Freed(7)), [8, 0x11, 4, 5, 6, 7, 2, 0]),
        (version(Content::Original(7)), [8, 0x11, 4, 5, 6, 7, 3, 0]),
        (Extra::NewSymbols { pid, since, text: b"A" }, [1 << 32 | 9, 0x11, 4, 5, 0, 0, 0, 0x41]),
        (
            Extra::FileId { pid, address: 6, time: 4, id: b"A" },
            [1 << 32 | 10, 0x11, 4, 6, 0, 0, 0, 0x41],
        ),
        (Extra::StampedTurns, [13, 0, 0, 0, 0, 0, 0, 0]),
        (
            Extra::Signal { pid, tid, time: 4, number: 11, code: -6, ip: 5, address: 6, is_fatal: true },
            [14, task, 4, 0xffff_fffa_0000_000b, 5, 6, 1, 0],
        ),
        (Extra::Coroutine { pid, tid, time: 4, id: 5, is_left: true }, [15, task, 4, 5, 1, 0, 0, 0]),
        (Extra::Switcher(b"A"), [1 << 32 | 16, 0, 0, 0, 0, 0, 0, 0x41]),
        (Extra::Result(-2), [17, 0, u64::MAX - 1, 0, 0, 0, 0, 0]),
        (Extra::Warning(b"A"), [1 << 32 | 11, 0, 0, 0, 0, 0, 0, 0x41]),
        (Extra::Missed { count: 4, place: b"A" }, [1 << 32 | 12, 0, 4, 0, 0, 0, 0, 0x41]),
        (Extra::Gap { cause, cpu, pid, tid, start, end }, [1, task, 4, 5, 3, 2, 0, 0]),
        (Extra::Hold { pid, tid, start, end }, [2, task, 4, 5, 0, 0, 0, 0]),
        (
            Extra::Snapshot { number: 6, time: 4, cpu, pid, tid, duration: 7, reason: b"A" },
            [1 << 32 | 3, task, 4, 0, 3, 6, 7, 0x41],
        ),
        (
            Extra::Code { pid, address: 6, time: 4, bytes: b"A" },
            [1 << 32 | 4, 0x11, 4, 6, 0, 0, 0, 0x41],
        ),
        (Extra::Symbols { pid, text: b"A" }, [1 << 32 | 5, 0x11, 0, 0, 0, 0, 0, 0x41]),
        (Extra::Vdso(b"A"), [1 << 32 | 6, 0, 0, 0, 0, 0, 0, 0x41]),
        (
            Extra::Lbr { cause: 3, signal: 11, filter: 1, conditions: 4, name: b"A" },
            [1 << 32 | 7, 0, 3, 11, 1, 4, 0, 0x41],
        ),
    ];
    for &(extra, words) in layouts {
        let body = [b"hypertrc", words.map(u64::to_le_bytes).as_flattened()].concat();
        assert_eq!(Extra::parse(65, &body), Some(extra));
        assert_eq!(extra.encode(), (65, body));
    }
}

#[test]
fn records_survive_a_round_trip_and_any_cut() {
    let (cpu, pid, tid, start, end) = (3, 70_000, u32::MAX, 1 << 40, 1 << 41);
    for extra in [
        Extra::Gap {
            cause: GapCause::Unfollowed,
            cpu,
            pid,
            tid,
            start,
            end,
        },
        Extra::Hold {
            pid,
            tid,
            start,
            end,
        },
        Extra::Snapshot {
            number: 2,
            time: start,
            cpu,
            pid,
            tid,
            duration: 9,
            reason: b"f",
        },
        Extra::Code {
            pid,
            address: u64::MAX - 9,
            time: end,
            bytes: &[0xc3; 9],
        },
        Extra::Symbols {
            pid,
            text: b"1000 10 jitted\n",
        },
        Extra::Vdso(b"\x7fELF"),
        Extra::Lbr {
            cause: 3,
            signal: 11,
            filter: 1,
            conditions: 4,
            name: b"a.out",
        },
    ] {
        let (kind, body) = extra.encode();
        assert_eq!(Extra::parse(kind, &body), Some(extra));
        assert_eq!(Extra::parse(kind + 1, &body), None);
        for size in 0..body.len() {
            assert!(Extra::parse(kind, &body[..size]).is_none_or(|cut| cut == extra));
        }
    }
}
