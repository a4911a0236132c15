//! The system calls that move data, batched, with UDP's segmentation offload (GSO) and receive offload (GRO).

use std::io::{self, IoSlice};
use std::os::fd::AsRawFd;

use arrayvec::ArrayVec;
use socket2::{SockAddr, Socket};

use crate::memory::Buffer;
use crate::os::{Plain, plain};

pub const RECEIVE_BATCH: usize = 8;
/// Up to this size, joining the parts of a send takes less time than the kernel takes to gather them.
const SHORT_SEND: usize = 512;

/// What one send gathers.
pub struct Parts<'a, const MOST: usize>(ArrayVec<IoSlice<'a>, MOST>);

impl<'a, const MOST: usize> Parts<'a, MOST> {
    pub fn new() -> Self {
        Self(ArrayVec::new())
    }

    pub fn add(&mut self, part: &'a [u8]) {
        if !part.is_empty() {
            self.0.push(IoSlice::new(part));
        }
    }

    pub fn slices(&mut self) -> &mut [IoSlice<'a>] {
        &mut self.0
    }
}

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

/// Sends `slices` in one piece, or, given a `stride`, as datagrams of that size.
pub fn send(
    socket: &Socket,
    to: Option<&SockAddr>,
    slices: &[IoSlice<'_>],
    stride: Option<u16>,
) -> io::Result<usize> {
    let mut joined = ArrayVec::<u8, SHORT_SEND>::new();
    if stride.is_none() && slices.iter().all(|it| joined.try_extend_from_slice(it).is_ok()) {
        return match to {
            Some(to) => socket.send_to(&joined, to),
            None => socket.send_with_flags(&joined, libc::MSG_NOSIGNAL),
        };
    }
    let mut control: Control<u16> = Plain::zeroed();
    let mut message: libc::msghdr = Plain::zeroed();
    if let Some(to) = to {
        (message.msg_name, message.msg_namelen) = (to.as_ptr().cast_mut().cast(), to.len());
    }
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
    checked(unsafe { libc::sendmsg(socket.as_raw_fd(), &message, libc::MSG_NOSIGNAL) })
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
    let filled = unsafe {
        if let [only] = &mut messages[..count] {
            only.msg_len = checked(libc::recvmsg(socket.as_raw_fd(), &mut only.msg_hdr, 0))? as _;
            1
        } else {
            let (fd, forever) = (socket.as_raw_fd(), std::ptr::null_mut());
            checked(libc::recvmmsg(fd, messages.as_mut_ptr(), count as _, 0, forever) as isize)?
        }
    };
    let received: [Received; RECEIVE_BATCH] = std::array::from_fn(|index| {
        let (len, Control { header, value }) = (messages[index].msg_len as usize, &controls[index]);
        let merged = (header.cmsg_level, header.cmsg_type) == (libc::SOL_UDP, libc::UDP_GRO);
        Received { len, stride: if merged { *value as usize } else { len }.max(1) }
    });
    Ok(received.into_iter().take(filled))
}
