//! Owns the listening id, and answers connection requests.

use actix::{Actor, ActorContext, Context, Handler, Message};
use fabricast_fabric::{Fault, Listener, Request};

use super::peer::PeerActor;
use super::{Owner, Signal, Tether};
use crate::Engine;

pub struct ListenerActor {
    pub(super) listener: Box<dyn Listener>,
    pub(super) engine: Engine,
    pub(super) tether: Tether,
}

pub enum ListenerMessage {
    Request,
    Stop,
}

impl ListenerActor {
    fn answer(&self, request: Box<dyn Request>) {
        let (id, answer) = match self.engine.tell(|state| state.node.admit(request.private_data()))
        {
            Ok(admitted) => admitted,
            Err(refusal) => return request.reject(&refusal),
        };
        let (owner, supervisor) = (Owner::Link(id), &self.tether.supervisor);
        match request.accept(owner.into(), &answer) {
            Ok(link) => {
                self.engine.lend_link(owner, link.clone());
                let _tether = Tether { owner, supervisor: supervisor.clone() };
                let actor = PeerActor { id, link, engine: self.engine.clone(), _tether };
                supervisor.do_send(Signal::Adopt(id, actor.start()));
            }
            Err(error) => {
                tracing::debug!(%error, "cannot accept a connection");
                self.engine.tell(|state| state.failed(owner, Fault::ConnectError));
            }
        }
    }
}

impl Actor for ListenerActor {
    type Context = Context<Self>;
}

impl Message for ListenerMessage {
    type Result = ();
}

impl Handler<ListenerMessage> for ListenerActor {
    type Result = ();

    fn handle(&mut self, message: ListenerMessage, ctx: &mut Context<Self>) {
        match message {
            ListenerMessage::Request => {
                self.listener.take_request().into_iter().for_each(|it| self.answer(it))
            }
            ListenerMessage::Stop => ctx.stop(),
        }
    }
}
