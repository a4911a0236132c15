//! Every device, opened only for its events. Each context gets its own copy of those.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CStr;
use std::io;
use std::os::fd::BorrowedFd;

use fabricast_wire::Name;

use super::async_events::{Element, take_events};
use super::{Owned, sys};
use crate::notifications::{DeviceEvent, Notification, PortEvent};

#[derive(Default)]
pub struct WatchedDevices(BTreeMap<Name, io::Result<Context>>);

struct Context(Owned<sys::ibv_context>);

/// # Safety
/// The device is live.
pub(super) unsafe fn name_of(device: *const sys::ibv_device) -> Name {
    // SAFETY: the caller's promise, and the library ends the name with a zero.
    Name::lossy(&unsafe { CStr::from_ptr((*device).name.as_ptr()) }.to_string_lossy())
}

impl Context {
    /// # Safety
    /// The device is in a list that has not been freed.
    unsafe fn open(device: *mut sys::ibv_device) -> io::Result<Self> {
        // SAFETY: the caller's promise. An open device outlives its list.
        let context =
            Self(unsafe { Owned::new(sys::ibv_open_device(device), sys::ibv_close_device) }?);
        rustix::io::ioctl_fionbio(context.file(), true)?;
        Ok(context)
    }

    fn file(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the context.
        unsafe { BorrowedFd::borrow_raw((*self.0.get()).async_fd) }
    }
}

impl WatchedDevices {
    /// Opens the devices that have come, closes those that have gone, and gives those present.
    pub fn rescan(&mut self) -> BTreeSet<Name> {
        let (mut count, mut before) = (0, std::mem::take(&mut self.0));
        // SAFETY: a list that is not null has `count` live devices until it is freed.
        unsafe {
            let list = sys::ibv_get_device_list(&mut count);
            if !list.is_null() {
                for &device in std::slice::from_raw_parts(list, count as usize) {
                    let name = name_of(device);
                    let open = before.remove(&name).filter(Result::is_ok);
                    self.0.insert(name, open.unwrap_or_else(|| Context::open(device)));
                }
                sys::ibv_free_device_list(list);
            }
        }
        self.0.keys().cloned().collect()
    }

    pub fn trouble(&self) -> Option<String> {
        let unopened = self
            .0
            .iter()
            .find_map(|(name, it)| Some(format!("cannot open {name}: {}", it.as_ref().err()?)));
        unopened.or_else(|| self.0.is_empty().then(|| "this host has no RDMA device now".into()))
    }

    pub fn files(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.0.values().flatten().map(Context::file)
    }

    pub fn read_events(&self, tell: impl Fn(Notification)) {
        for (device, context) in
            self.0.iter().filter_map(|(name, it)| Some((name, it.as_ref().ok()?)))
        {
            let each = |number, element: &Element| {
                let device = device.clone();
                if let Some(kind) = PortEvent::from_repr(number) {
                    // SAFETY: these events name a port.
                    let port = unsafe { element.port_num } as u32;
                    tell(Notification::Port { device, port, event: kind });
                } else if number == sys::ibv_event_type::IBV_EVENT_DEVICE_FATAL as u32 {
                    tell(Notification::Device { device, event: DeviceEvent::Fatal });
                }
            };
            // SAFETY: the context is live, and its descriptor does not block.
            unsafe { take_events(context.0.get(), each) };
        }
    }
}
