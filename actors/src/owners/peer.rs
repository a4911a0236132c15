//! Owns one link: an id and its RC QP, or a TCP connection.

use std::rc::Rc;

use actix::{Actor, ActorContext, Context, Handler, Message};
use fabricast_fabric::Link;
use fabricast_wire::LinkId;

use super::{Owner, Tether};
use crate::Engine;

pub struct PeerActor {
    pub(super) id: LinkId,
    pub(super) link: Rc<dyn Link>,
    pub(super) engine: Engine,
    pub(super) _tether: Tether,
}

pub enum PeerMessage {
    Established(Vec<u8>),
    Rejected(Vec<u8>),
    Stop,
}

impl Actor for PeerActor {
    type Context = Context<Self>;
}

impl Message for PeerMessage {
    type Result = ();
}

impl Handler<PeerMessage> for PeerActor {
    type Result = ();

    fn handle(&mut self, message: PeerMessage, ctx: &mut Context<Self>) {
        match message {
            PeerMessage::Established(answer) => {
                self.engine.lend_link(Owner::Link(self.id), self.link.clone());
                self.engine.tell(|state| state.node.link_established(self.id, &answer));
            }
            PeerMessage::Rejected(answer) => {
                self.engine.tell(|state| state.node.link_rejected(self.id, &answer));
            }
            PeerMessage::Stop => {
                self.engine.tell(|state| state.revoke(Owner::Link(self.id)));
                ctx.stop();
            }
        }
    }
}
