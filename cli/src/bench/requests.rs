//! Requests and replies, as the transport of a ping and its echo.

use anyhow::{Context, Result};
use fabricast::{Replies, Requester, Responder, Sample};
use fabricast_workload::{Outcome, Plan, Role, Stamp, Transport};

use super::ends::PATIENCE;
use super::node::Node;

#[expect(clippy::large_enum_variant, reason = "there is only one")]
enum End {
    Asking(Requester<[u8], [u8]>, Option<Replies<[u8], [u8]>>),
    Answering(Responder<[u8], [u8]>, Option<Sample<[u8]>>),
}

struct Requests<'a> {
    node: &'a mut Node,
    message: Vec<u8>,
    end: End,
}

pub fn play(node: &mut Node, topic: &str, plan: &Plan) -> Result<Option<Outcome>> {
    let end = if plan.role == Role::Ping {
        let requester = node.broker.requester(topic)?;
        node.wait_for(PATIENCE, requester.wait_for_responders(1))
            .context("the other end never came")??;
        End::Asking(requester, None)
    } else {
        End::Answering(node.broker.responder(topic)?, None)
    };
    plan.run(&mut Requests { node, message: vec![1; plan.size], end })
}

impl Transport for Requests<'_> {
    fn send(&mut self, stamp: Stamp) -> Result<()> {
        stamp.write(&mut self.message);
        match &mut self.end {
            End::Asking(requester, replies) => {
                *replies = Some(requester.try_gather(&self.message, PATIENCE)?.context("no room")?);
            }
            End::Answering(responder, request) => {
                responder.try_reply(request.as_ref().context("nobody asked")?, &self.message)?;
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.node.driver.as_mut().map(|driver| driver.poll());
        Ok(())
    }

    fn receive(&mut self, _: bool, mut each: impl FnMut(Stamp, usize)) -> Result<()> {
        match &mut self.end {
            End::Asking(_, replies) => {
                let reply =
                    self.node.wait(replies.as_mut().context("nothing was asked")?.recv())?;
                reply.inspect(|reply| each(Stamp::read(reply), reply.len()));
            }
            End::Answering(responder, request) => {
                let request = request.insert(self.node.wait(responder.recv())?);
                each(Stamp::read(request), request.len());
            }
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}
