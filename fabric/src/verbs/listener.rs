//! The listening id, and the requests that it has been given.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::rc::Rc;

use super::device::{Endpoint, Resources};
use super::link::VerbsLink;
use super::raw::{CmEvent, CmId, PortSpace, ReadDepth};
use crate::error::Doing;
use crate::{EventKind, Link, Listener, Request, Result, Token};

const BACKLOG: i32 = 1024;

pub struct VerbsListener {
    token: Token,
    requests: RefCell<VecDeque<VerbsRequest>>,
    id: CmId,
    resources: Rc<Resources>,
}

impl VerbsListener {
    pub fn open(resources: &Rc<Resources>, token: Token, port: u16) -> Result<Rc<Self>> {
        let address = SocketAddr::new(resources.address, port);
        let id = resources.new_id(token, PortSpace::Reliable)?;
        id.bind(address).and_then(|()| id.listen(BACKLOG)).listening_on(address)?;
        let requests = RefCell::default();
        let listener = Rc::new(Self { token, requests, id, resources: resources.clone() });
        resources.add_endpoint(token, Rc::<Self>::downgrade(&listener));
        Ok(listener)
    }
}

impl Endpoint for VerbsListener {
    fn on_cm_event(&self, event: CmEvent) -> Option<EventKind> {
        match event {
            CmEvent::ConnectRequest { id, private_data, depth } => {
                let resources = self.resources.clone();
                let request = VerbsRequest { id, private_data, depth, resources };
                self.requests.borrow_mut().push_back(request);
                Some(EventKind::ConnectRequest)
            }
            CmEvent::Fault(fault) => Some(EventKind::Fault(fault)),
            _ => None,
        }
    }
}

impl Listener for Rc<VerbsListener> {
    fn address(&self) -> SocketAddr {
        SocketAddr::new(self.resources.address, self.id.port())
    }

    fn take_request(&self) -> Option<Box<dyn Request>> {
        Some(Box::new(self.requests.borrow_mut().pop_front()?))
    }
}

impl Drop for VerbsListener {
    fn drop(&mut self) {
        self.resources.remove(self.token, None);
    }
}

struct VerbsRequest {
    id: CmId,
    private_data: Vec<u8>,
    depth: ReadDepth,
    resources: Rc<Resources>,
}

impl Request for VerbsRequest {
    fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    fn accept(self: Box<Self>, token: Token, private_data: &[u8]) -> Result<Rc<dyn Link>> {
        Ok(VerbsLink::accept(&self.resources, token, self.id, self.depth, private_data)?)
    }

    fn reject(self: Box<Self>, private_data: &[u8]) {
        // A peer that has gone needs no reason.
        let _ = self.id.reject(private_data);
    }
}
