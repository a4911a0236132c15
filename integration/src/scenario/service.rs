//! Typed requests and replies on simulated hosts. Some requesters still use an older type.

use std::time::Duration;

use fabricast::{
    Broker, Encode, RecvError, RequestError, Requester, Responder, Schema, SubscriberOptions,
};
use rkyv::{Archive, Serialize};

use super::workload::{Phase, Program, ROUND};

const TOPIC: &str = "service";

#[derive(Archive, Serialize, Schema)]
struct Question {
    number: u64,
    filler: Vec<u8>,
}

impl Program {
    pub fn start_responder(mut self, broker: &Broker, host: usize) {
        let upgrade = |old: &rkyv::Archived<u32>| Question {
            number: old.to_native().into(),
            filler: Vec::new(),
        };
        let options = SubscriberOptions::new().also_accept::<u32>(upgrade);
        let options = if self.one_in(2) { options.queue("service") } else { options };
        self.stage.responders.borrow_mut().push(host);
        self.host.spawn(respond(broker.responder_with(TOPIC, options).unwrap()));
    }

    pub fn start_requester(mut self, broker: &Broker, host: usize) {
        let on = self.host.clone();
        if self.one_in(2) {
            on.spawn(self.request(broker.requester(TOPIC).unwrap(), host, |number| number));
        } else {
            let question = |number: u32| Question {
                number: number.into(),
                filler: vec![0; number as usize % 9000],
            };
            on.spawn(self.request(broker.requester(TOPIC).unwrap(), host, question));
        }
    }

    async fn request<Q: Encode>(
        mut self,
        requester: Requester<Q, u64>,
        host: usize,
        question: fn(u32) -> Q,
    ) {
        while self.stage.phase.get() != Phase::Closing {
            let number = self.random.u32(..);
            let gathered = async {
                let mut replies =
                    requester.gather(&question(number), self.span + Duration::from_secs(5)).await?;
                while let Some(reply) = replies.recv().await? {
                    assert_eq!(*reply, 2 * u64::from(number));
                }
                Ok(())
            };
            let gathered = gathered.await;
            self.stage.unanswered.borrow_mut().retain(|each| *each != host);
            match &gathered {
                Ok(()) => {}
                Err(RequestError::TimedOut { .. })
                    if self.stage.ledger.borrow().may_evict || self.stage.has_killed.get() => {}
                Err(RequestError::NoResponders { .. }) => {}
                Err(RequestError::Reply(RecvError::Stopped))
                    if self.stage.phase.get() == Phase::Closing => {}
                Err(other) => panic!("the requester on {host}: {other}"),
            }
            self.stage.unanswered.borrow_mut().extend(gathered.is_err().then_some(host));
            self.host.sleep(ROUND.mul_f32(self.random.f32().powi(3))).await;
        }
    }
}

async fn respond(mut responder: Responder<Question, u64>) {
    loop {
        match responder.recv().await {
            // It fails only when the broker stops.
            Ok(question) => _ = responder.reply(&question, &(2 * question.number)).await,
            Err(RecvError::Stopped) => return,
            Err(RecvError::PublisherLost(_) | RecvError::Gap(_)) => {}
            Err(other) => panic!("a responder: {other}"),
        }
    }
}
