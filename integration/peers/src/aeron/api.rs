//! Aeron's C API, called directly so that no wrapper is measured with it.
//!
//! Nothing here is closed before the process ends, so each handle stays valid, and raw pointers
//! keep each on the thread that made it.

use std::ffi::{CStr, CString, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Error, Result, anyhow};
use fabricast_workload::Stamp;
use rusteron_media_driver::bindings::*;

use crate::meeting::wait_for;

const FRAGMENTS_PER_POLL: usize = 2048;

type Arrivals = Vec<(Stamp, usize)>;

pub struct Driver(*mut aeron_driver_t);

impl Driver {
    /// Takes its settings from the environment.
    pub fn start(folder: &Path) -> Result<Self> {
        let folder = CString::new(folder.as_os_str().as_bytes())?;
        let (mut context, mut driver) = (null_mut(), null_mut());
        // SAFETY: each call gets what the one before it made, and the name is copied.
        unsafe {
            check(aeron_driver_context_init(&mut context))?;
            check(aeron_driver_context_set_dir(context, folder.as_ptr()))?;
            check(aeron_driver_init(&mut driver, context))?;
            check(aeron_driver_start(driver, true))?;
        }
        // A client waits for the driver's first heartbeat.
        let mut driver = Self(driver);
        driver.work().map(|_| driver)
    }

    pub fn work(&mut self) -> Result<bool> {
        // SAFETY: the driver was started for this thread to run.
        Ok(check(unsafe { aeron_driver_main_do_work(self.0) })? > 0)
    }
}

#[derive(Clone, Copy)]
pub struct Client(*mut aeron_t);

impl Client {
    pub fn connect(folder: &Path) -> Result<Self> {
        let folder = CString::new(folder.as_os_str().as_bytes())?;
        let (mut context, mut client) = (null_mut(), null_mut());
        // SAFETY: each call gets what the one before it made, and the name is copied.
        unsafe {
            check(aeron_context_init(&mut context))?;
            check(aeron_context_set_dir(context, folder.as_ptr()))?;
            check(aeron_context_set_use_conductor_agent_invoker(context, true))?;
            check(aeron_init(&mut client, context))?;
            check(aeron_start(client))?;
        }
        Ok(Self(client))
    }

    pub fn work(self) -> Result<()> {
        // SAFETY: the client was started for this thread to run.
        check(unsafe { aeron_main_do_work(self.0) }).map(drop)
    }

    pub fn publish(
        self,
        channel: &str,
        stream: i32,
        work: impl FnMut() -> Result<()>,
    ) -> Result<Publication> {
        let (channel, mut request, mut made) = (CString::new(channel)?, null_mut(), null_mut());
        // SAFETY: the channel outlives the request, which is not polled after it ends.
        unsafe {
            let channel = channel.as_ptr();
            check(aeron_async_add_exclusive_publication(&mut request, self.0, channel, stream))?;
            complete(|| aeron_async_add_exclusive_publication_poll(&mut made, request), work)?;
        }
        Ok(Publication(made))
    }

    pub fn add_destination(
        self,
        to: &Publication,
        channel: &str,
        work: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let (channel, mut request) = (CString::new(channel)?, null_mut());
        // SAFETY: the channel outlives the request, which is not polled after it ends.
        unsafe {
            let add = aeron_exclusive_publication_async_add_destination;
            check(add(&mut request, self.0, to.0, channel.as_ptr()))?;
            complete(|| aeron_exclusive_publication_async_destination_poll(request), work)
        }
    }

    pub fn subscribe(
        self,
        channel: &str,
        stream: i32,
        messages_fit_a_frame: bool,
        work: impl FnMut() -> Result<()>,
    ) -> Result<Subscription> {
        let (channel, mut request, mut handle) = (CString::new(channel)?, null_mut(), null_mut());
        // SAFETY: the channel outlives the request, which is not polled after it ends.
        unsafe {
            let (add, channel, none) = (aeron_async_add_subscription, channel.as_ptr(), null_mut());
            check(add(&mut request, self.0, channel, stream, None, none, None, none))?;
            complete(|| aeron_async_add_subscription_poll(&mut handle, request), work)?;
        }
        let arrivals = Box::into_raw(Box::<Arrivals>::default());
        let (mut handler, mut state): (aeron_fragment_handler_t, _) = (Some(note), arrivals.cast());
        if !messages_fit_a_frame {
            let mut assembler = null_mut();
            // SAFETY: the state is what the handler expects, and is never freed.
            check(unsafe { aeron_fragment_assembler_create(&mut assembler, handler, state) })?;
            handler = Some(assemble);
            state = assembler.cast();
        }
        Ok(Subscription { handle, handler, state, arrivals })
    }
}

pub struct Publication(*mut aeron_exclusive_publication_t);

impl Publication {
    pub fn is_connected(&self) -> bool {
        // SAFETY: the handle is valid.
        unsafe { aeron_exclusive_publication_is_connected(self.0) }
    }

    /// Writes a message of one frame straight into the log, if there is room.
    #[inline]
    pub fn try_claim(&mut self, message: &[u8], stamp: Stamp) -> Result<bool> {
        let (size, none) = (message.len(), null_mut());
        let mut claim = aeron_buffer_claim_t { frame_header: none, data: none, length: 0 };
        // SAFETY: a claim that is granted has `size` bytes, which are ours until it is committed.
        unsafe {
            if !is_accepted(aeron_exclusive_publication_try_claim(self.0, size, &mut claim))? {
                return Ok(false);
            }
            let claimed = std::slice::from_raw_parts_mut(claim.data, size);
            claimed.copy_from_slice(message);
            stamp.write(claimed);
            check(aeron_buffer_claim_commit(&mut claim)).map(|_| true)
        }
    }

    /// Copies a message of any size into the log, if there is room.
    pub fn offer(&mut self, message: &[u8]) -> Result<bool> {
        let (start, size) = (message.as_ptr(), message.len());
        // SAFETY: the message is only read, during the call.
        is_accepted(unsafe {
            aeron_exclusive_publication_offer(self.0, start, size, None, null_mut())
        })
    }
}

pub struct Subscription {
    handle: *mut aeron_subscription_t,
    handler: aeron_fragment_handler_t,
    state: *mut c_void,
    arrivals: *mut Arrivals,
}

impl Subscription {
    /// How many publications it hears.
    pub fn images(&self) -> usize {
        // SAFETY: the handle is valid.
        unsafe { aeron_subscription_image_count(self.handle) }.max(0) as usize
    }

    /// Says whether any fragment had come.
    #[inline]
    pub fn poll(&mut self, mut each: impl FnMut(Stamp, usize)) -> Result<bool> {
        // SAFETY: the state is what the handler expects.
        let fragments = check(unsafe {
            aeron_subscription_poll(self.handle, self.handler, self.state, FRAGMENTS_PER_POLL)
        })?;
        // SAFETY: only the handler shares the arrivals, and it runs only during a poll.
        unsafe { &mut *self.arrivals }.drain(..).for_each(|(stamp, size)| each(stamp, size));
        Ok(fragments > 0)
    }
}

unsafe extern "C-unwind" fn note(
    to: *mut c_void,
    start: *const u8,
    size: usize,
    _: *mut aeron_header_t,
) {
    // SAFETY: Aeron passes the arrivals that it was given, and a message of this size.
    let (arrivals, message) =
        unsafe { (&mut *to.cast::<Arrivals>(), std::slice::from_raw_parts(start, size)) };
    arrivals.push((Stamp::read(message), size));
}

/// The bindings give Aeron's own handler another ABI than they ask of a handler.
unsafe extern "C-unwind" fn assemble(
    assembler: *mut c_void,
    start: *const u8,
    size: usize,
    header: *mut aeron_header_t,
) {
    // SAFETY: Aeron passes the assembler that it was given, and a fragment with its header.
    unsafe { aeron_fragment_assembler_handler(assembler, start, size, header) }
}

/// Waits for the driver's answer to a request.
fn complete(mut poll: impl FnMut() -> c_int, mut work: impl FnMut() -> Result<()>) -> Result<()> {
    wait_for("Aeron's driver", || {
        work()?;
        Ok((check(poll())? > 0).then_some(()))
    })
}

#[inline]
fn is_accepted(position: i64) -> Result<bool> {
    if position >= 0 {
        return Ok(true);
    }
    match position as i32 {
        AERON_PUBLICATION_BACK_PRESSURED | AERON_PUBLICATION_ADMIN_ACTION => Ok(false),
        AERON_PUBLICATION_NOT_CONNECTED => Err(anyhow!("Aeron has lost a subscriber")),
        _ => Err(last_error()),
    }
}

#[inline]
fn check(result: c_int) -> Result<c_int> {
    if result < 0 { Err(last_error()) } else { Ok(result) }
}

#[cold]
fn last_error() -> Error {
    // SAFETY: Aeron keeps a terminated string for each thread.
    anyhow!("Aeron: {}", unsafe { CStr::from_ptr(aeron_errmsg()) }.to_string_lossy())
}
