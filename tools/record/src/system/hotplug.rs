// SPDX-License-Identifier: MIT OR Apache-2.0

//! Word of CPUs that come online.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};

/// The multicast group of the kernel's own uevents.
const KERNEL_EVENTS: u32 = 1;

pub struct Arrivals(OwnedFd);

impl Arrivals {
    pub fn listen() -> Option<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let protocol = Some(netlink::KOBJECT_UEVENT);
        let socket =
            net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, protocol).ok()?;
        net::bind(&socket, &SocketAddrNetlink::new(0, KERNEL_EVENTS)).ok()?;
        Some(Self(socket))
    }

    /// The CPUs that have come online since the last call.
    pub fn take(&self) -> Vec<u32> {
        let (mut message, mut cpus) = ([0; 256], Vec::new());
        while let Ok((size, _)) = net::recv(&self.0, &mut message, RecvFlags::empty()) {
            let title = message[..size]
                .split(|&byte| byte == 0)
                .next()
                .unwrap_or_default();
            let number = title.strip_prefix(b"online@/devices/system/cpu/cpu");
            cpus.extend(number.and_then(|it| str::from_utf8(it).ok()?.parse::<u32>().ok()));
        }
        cpus
    }
}

impl AsFd for Arrivals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
