//! The batched UDP system calls, with segmentation offload (GSO) and receive offload (GRO).

use std::io::{self, IoSlice};
use std::net::SocketAddrV4;
use std::os::fd::AsRawFd;

use socket2::{SockAddr, Socket};

use crate::memory::Buffer;
use crate::os::{Plain, plain};

pub const RECEIVE_BATCH: usize = 8;

/// One control message with room for an integer.
#[repr(C)]
struct Control<T> {
    header: libc::cmsghdr,
    value: T,
}

plain!(libc::msghdr, libc::mmsghdr, libc::iovec, Control<u16>, Control<libc::c_int>);

fn checked(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

pub fn set_option(socket: &Socket, level: i32, name: i32, value: i32) -> io::Result<()> {
    let size = size_of_val(&value) as libc::socklen_t;
    // SAFETY: the pointer and size describe `value`.
    let result = unsafe {
        libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), size)
    };
    checked(result as isize).map(drop)
}

/// Sends `slices` as one datagram, or, given a `stride`, as datagrams of that size.
pub fn send(
    socket: &Socket,
    to: SocketAddrV4,
    slices: &[IoSlice<'_>],
    stride: Option<u16>,
) -> io::Result<()> {
    let to = SockAddr::from(to);
    let mut control: Control<u16> = Plain::zeroed();
    let mut message: libc::msghdr = Plain::zeroed();
    message.msg_name = to.as_ptr().cast_mut().cast();
    message.msg_namelen = to.len();
    message.msg_iov = slices.as_ptr().cast_mut().cast();
    message.msg_iovlen = slices.len() as _;
    if let Some(stride) = stride {
        control.header.cmsg_len = (size_of::<libc::cmsghdr>() + size_of::<u16>()) as _;
        control.header.cmsg_level = libc::SOL_UDP;
        control.header.cmsg_type = libc::UDP_SEGMENT;
        control.value = stride;
        message.msg_control = (&raw mut control).cast();
        message.msg_controllen = size_of_val(&control) as _;
    }
    // SAFETY: all that `message` points to outlives the call, and `IoSlice` is an `iovec`.
    checked(unsafe { libc::sendmsg(socket.as_raw_fd(), &message, 0) }).map(drop)
}

/// What landed in one buffer: `len` bytes, in datagrams of `stride`.
#[derive(Clone, Copy, Default)]
pub struct Received {
    pub len: usize,
    pub stride: usize,
}

/// Fills the first of `buffers`, and says what each holds.
pub fn receive(
    socket: &Socket,
    buffers: &mut [Buffer],
) -> io::Result<impl ExactSizeIterator<Item = Received> + use<>> {
    let count = buffers.len().min(RECEIVE_BATCH);
    let mut messages: [libc::mmsghdr; RECEIVE_BATCH] = Plain::zeroed();
    let mut slices: [libc::iovec; RECEIVE_BATCH] = Plain::zeroed();
    let mut controls: [Control<libc::c_int>; RECEIVE_BATCH] = Plain::zeroed();
    for (index, buffer) in buffers[..count].iter_mut().enumerate() {
        slices[index] = libc::iovec { iov_len: buffer.len(), iov_base: buffer.as_mut_ptr().cast() };
        let message = &mut messages[index].msg_hdr;
        message.msg_iov = &raw mut slices[index];
        message.msg_iovlen = 1;
        message.msg_control = (&raw mut controls[index]).cast();
        message.msg_controllen = size_of::<Control<libc::c_int>>() as _;
    }
    // SAFETY: the first `count` messages point to buffers and controls that we hold exclusively.
    let filled = checked(unsafe {
        libc::recvmmsg(
            socket.as_raw_fd(),
            messages.as_mut_ptr(),
            count as _,
            0,
            std::ptr::null_mut(),
        )
    } as isize)?;
    let received: [Received; RECEIVE_BATCH] = std::array::from_fn(|index| {
        let (len, Control { header, value }) = (messages[index].msg_len as usize, &controls[index]);
        let merged = (header.cmsg_level, header.cmsg_type) == (libc::SOL_UDP, libc::UDP_GRO);
        Received { len, stride: if merged { *value as usize } else { len }.max(1) }
    });
    Ok(received.into_iter().take(filled))
}
