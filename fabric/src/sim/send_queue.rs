//! The rules of a send queue, by ConnectX's accounting.

use super::device::CmId;
use super::world::Id;
use crate::memory::Pool;
use crate::{Completion, SendLimits, SendRequest, Token};

pub struct QueueState {
    pub host: usize,
    pub device: Id,
    pub token: Token,
    /// As last told to the owner.
    pub limits: SendLimits,
    /// A slot is free only once a completion at or after it has been polled.
    pub occupied: usize,
    pub failed: bool,
    finished_unsignalled: usize,
}

/// A send that the device has yet to finish.
pub struct Posted {
    /// As they were when posted.
    pub bytes: Vec<u8>,
    /// Unless it was inline, the device reads it later.
    request: Option<SendRequest>,
    signal: bool,
}

impl QueueState {
    pub fn new(id: &CmId, limits: SendLimits) -> Self {
        let (host, device, token) = (id.domain.host, id.domain.id, id.token);
        Self { host, device, token, limits, occupied: 0, failed: false, finished_unsignalled: 0 }
    }

    pub fn take_slot(&mut self) -> Result<(), String> {
        self.occupied += 1;
        if self.occupied > self.limits.depth {
            return Err(format!("overflowed a send queue of {} slots", self.limits.depth));
        }
        Ok(())
    }

    /// The error is the rule that was broken.
    pub fn post(&mut self, send: SendRequest, pool: &Pool) -> Result<Posted, String> {
        self.take_slot()?;
        let (size, SendLimits { packet, inline, .. }) = (send.size(), self.limits);
        if size > packet {
            return Err(format!("sent {size} bytes where the most is {packet}"));
        } else if send.inline && size > inline {
            return Err(format!("sent {size} bytes inline where the most is {inline}"));
        } else if !send.inline
            && !send.parts().all(|it| pool.addresses().contains(&it.as_ptr().addr()))
        {
            return Err("sent from memory that its key does not cover".into());
        }
        let bytes = [&send.head, send.body.as_deref().unwrap_or_default()].concat();
        Ok(Posted { bytes, signal: send.signal, request: (!send.inline).then_some(send) })
    }

    pub fn finish(&mut self, posted: &Posted) -> Result<Option<Completion>, String> {
        if let Some(send) = &posted.request {
            let (head, body) = posted.bytes.split_at(send.head.len());
            if *send.head != *head || send.body.as_deref().unwrap_or_default() != body {
                return Err("reused a buffer that was still posted".into());
            }
        }
        self.finished_unsignalled += 1;
        Ok(posted
            .signal
            .then(|| Completion::Sent { token: self.token, slots: self.take_finished() }))
    }

    pub fn take_finished(&mut self) -> usize {
        std::mem::take(&mut self.finished_unsignalled)
    }
}
