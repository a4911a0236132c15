//! What every back end must do. Each test runs on the simulator, and on sockets; or on verbs when
//! `CONFORMANCE_RDMA` holds the address of an RDMA device, as it does in the lab.

mod rig;

use std::net::Ipv4Addr;

use fabricast_fabric::memory::Payload;
use fabricast_fabric::{
    Completion, Error, EventKind, Fault, Membership, SendLimits, SendRequest, Token,
};
use fabricast_integration::lab::Kind;
use nix::poll::{PollFd, PollFlags, poll};
use rig::{Rig, pattern, run, starts_with};

#[test]
fn private_data_crosses_both_ways() {
    run(async |rig| {
        let listener = rig.device.listen(Token(1), 0).unwrap();
        let _dialled = rig.device.connect(Token(2), listener.address(), &pattern(56, 1)).unwrap();
        assert_eq!(rig.event(Token(1)).await, EventKind::ConnectRequest);
        let request = listener.take_request().unwrap();
        assert!(starts_with(request.private_data(), &pattern(56, 1)));

        let _accepted = request.accept(Token(3), &pattern(56, 2)).unwrap();
        let EventKind::Established { private_data } = rig.event(Token(2)).await else { panic!() };
        assert!(starts_with(&private_data, &pattern(56, 2)));
    });
}

#[test]
fn an_armed_devices_descriptor_shows_each_later_packet_and_then_goes_quiet() {
    run(async |rig| {
        let (dialled, _accepted) = rig.link(Token(1), Token(2)).await;
        let device = rig.device.clone();
        // The simulator has none.
        let Some(descriptor) = device.descriptor() else { return };
        let shows = |milliseconds: u16| {
            poll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], milliseconds).unwrap() > 0
        };
        for round in 0..20 {
            let goes_quiet = (0..100).any(|_| {
                device.arm();
                device.poll(&mut Vec::new());
                !shows(0)
            });
            assert!(goes_quiet);
            dialled.post(&mut vec![rig.send(&pattern(9, round), None, dialled.limits())]).unwrap();
            assert!(shows(60_000), "round {round}");
            assert_eq!(*rig.packet(Token(2)).await, pattern(9, round));
        }
    });
}

#[test]
fn a_refusal_gives_its_reason() {
    run(async |rig| {
        let listener = rig.device.listen(Token(1), 0).unwrap();
        let _dialled = rig.device.connect(Token(2), listener.address(), b"may I").unwrap();
        rig.event(Token(1)).await;
        listener.take_request().unwrap().reject(b"no");
        let EventKind::Rejected { private_data } = rig.event(Token(2)).await else { panic!() };
        assert!(starts_with(&private_data, b"no"));
    });
}

#[test]
fn a_dropped_listener_refuses_and_frees_its_port() {
    run(async |rig| {
        let listener = rig.device.listen(Token(1), 0).unwrap();
        let address = listener.address();
        let second = rig.device.listen(Token(2), address.port());
        assert!(matches!(second, Err(Error::PortInUse(taken)) if taken == address));

        drop(listener);
        let _dialled = rig.device.connect(Token(3), address, b"anyone").unwrap();
        let EventKind::Rejected { private_data } = rig.event(Token(3)).await else { panic!() };
        assert!(starts_with(&private_data, b""));
        rig.device.listen(Token(4), address.port()).unwrap();
    });
}

#[test]
fn packets_of_every_size_arrive_whole_aligned_and_in_order() {
    run(async |rig| {
        let (dialled, _accepted) = rig.link(Token(1), Token(2)).await;
        let limits = dialled.limits();
        let SendLimits { inline, packet, longest, .. } = limits;
        let sizes = [1, 15, 16, 17, inline, 1000, longest, 4097, packet - 1, packet, longest / 9];
        // Several times what the queues hold, so that receives must be posted again.
        for round in 0..20 {
            let packets = sizes.map(|size| pattern(size, round));
            let mut sends: Vec<_> = packets.iter().map(|it| rig.send(it, None, limits)).collect();
            sends.last_mut().unwrap().signal = true;
            dialled.post(&mut sends).unwrap();
            for packet in packets {
                let received = rig.packet(Token(2)).await;
                assert!(*received == packet, "a packet of {} bytes differs", packet.len());
                assert_eq!(received.as_ptr().addr() % 16, 0);
            }
            assert_eq!(rig.sent(Token(1)).await, sizes.len());
        }
    });
}

#[test]
fn links_that_share_the_receive_queue_do_not_mix() {
    run(async |rig| {
        let links = [rig.link(Token(1), Token(2)).await, rig.link(Token(3), Token(4)).await];
        let limits = links[0].0.limits();
        let packet = |link: usize, number: usize| pattern(limits.packet - 100, link * 8 + number);
        for (index, (dialled, _)) in links.iter().enumerate() {
            let sends = (0..8).map(|number| rig.send(&packet(index, number), None, limits));
            dialled.post(&mut sends.collect()).unwrap();
        }
        for (index, token) in [Token(2), Token(4)].into_iter().enumerate() {
            for number in 0..8 {
                assert!(*rig.packet(token).await == packet(index, number));
            }
        }
    });
}

#[test]
fn a_link_that_was_long_the_only_busy_one_wakes_the_task_and_shuts_no_other_out() {
    run(async |rig| {
        let links = [rig.link(Token(1), Token(2)).await, rig.link(Token(3), Token(4)).await];
        let limits = links[0].0.limits();
        let tick =
            |rig: &Rig| vec![SendRequest { signal: true, ..rig.send(b"tick", None, limits) }];
        for (next, (sender, receiver)) in links.iter().zip([(1, 2), (3, 4)]) {
            for _ in 0..200 {
                links[0].0.post(&mut tick(rig)).unwrap();
                rig.packet_by_spinning(Token(2)).await;
                rig.sent(Token(1)).await;
            }
            let mut sends = tick(rig);
            let post_once_it_waits = async { next.0.post(&mut sends).unwrap() };
            tokio::join!(biased; rig.packet(Token(receiver)), post_once_it_waits);
            rig.sent(Token(sender)).await;
        }
    });
}

#[test]
fn closing_a_link_tells_the_peer() {
    run(async |rig| {
        let (dialled, _accepted) = rig.link(Token(1), Token(2)).await;
        dialled.post(&mut vec![rig.send(b"hello", None, dialled.limits())]).unwrap();
        rig.packet(Token(2)).await;
        drop(dialled);
        assert_eq!(rig.fault(Token(2)).await, Fault::Disconnected);
    });
}

/// An id that is destroyed with an event unacknowledged would hang here.
#[test]
fn a_thousand_connections_are_killed_at_every_stage() {
    run(async |rig| {
        for round in 0..1000 {
            let [listening, dialled, accepted] = [1, 2, 3].map(|token| Token(round * 3 + token));
            let listener = rig.device.listen(listening, 0).unwrap();
            let _dialled = rig.device.connect(dialled, listener.address(), b"hello").unwrap();
            if round % 4 > 0 {
                assert_eq!(rig.event(listening).await, EventKind::ConnectRequest);
            }
            if round % 4 > 1 {
                let _accepted = listener.take_request().unwrap().accept(accepted, b"").unwrap();
                if round % 4 > 2 {
                    assert!(matches!(rig.event(dialled).await, EventKind::Established { .. }));
                }
            }
        }
    });
}

#[test]
fn exposed_bytes_can_be_read_and_their_neighbours_cannot() {
    run(async |rig| {
        let (reader, _peer) = rig.link(Token(1), Token(2)).await;
        let bytes = rig.bytes(&pattern(30_000, 7));
        let exposed = match rig.device.expose(bytes.slice(0..20_000)) {
            Err(Error::Unsupported(_)) => return assert_eq!(rig.fabric.name(), "socket"),
            other => other.unwrap(),
        };
        let pool = rig.pool.clone();
        let target = || pool.registered().unwrap().into_buffer();
        reader.read(exposed.remote(), target()).unwrap();
        let read = rig.completion(|it| matches!(it, Completion::Read { .. })).await;
        assert!(
            matches!(read, Completion::Read { bytes: read, slots: 1, .. } if *read == bytes[..20_000])
        );

        let beyond = fabricast_fabric::RemoteBytes { len: 20_001, ..exposed.remote() };
        reader.read(beyond, target()).unwrap();
        assert_eq!(rig.fault(Token(1)).await, Fault::QueuePairError);
    });
}

async fn send_and_receive(rig: &mut Rig, group: Ipv4Addr, rounds: usize) {
    let sender = rig.device.multicast(Token(9)).unwrap();
    let handle = rig.join(&*sender, Token(9), group, Membership::SendOnly).await;
    let limits = sender.limits();
    for round in 0..rounds {
        let datagrams = [40, 700, 700, 690, limits.packet].map(|size| pattern(size, round));
        let sends = datagrams.iter().map(|it| rig.send(it, Some(handle), limits));
        sender.post(&mut sends.map(|send| SendRequest { signal: true, ..send }).collect()).unwrap();
        for datagram in datagrams {
            let received = rig.datagram().await;
            assert!(starts_with(&received, &datagram), "{} bytes differ", datagram.len());
            assert_eq!(received.as_ptr().addr() % 16, 0);
        }
    }
}

#[test]
fn a_member_gets_datagrams_of_every_size() {
    run(async |rig| {
        let (member, group) = (rig.device.multicast(Token(1)).unwrap(), rig.group(0));
        rig.join(&*member, Token(1), group, Membership::Full).await;
        assert!(member.capacity() >= member.limits().packet);
        send_and_receive(rig, group, 100).await;
    });
}

#[test]
fn a_group_is_silent_after_leaving_and_heard_after_joining_again() {
    run(async |rig| {
        let (left, kept) = (rig.group(0), rig.group(1));
        let member = rig.device.multicast(Token(1)).unwrap();
        rig.join(&*member, Token(1), left, Membership::Full).await;
        rig.join(&*member, Token(1), kept, Membership::Full).await;
        member.leave(left);

        let sender = rig.device.multicast(Token(2)).unwrap();
        for (group, text) in [(left, b"left"), (kept, b"kept")] {
            let handle = rig.join(&*sender, Token(2), group, Membership::SendOnly).await;
            sender.post(&mut vec![rig.send(text, Some(handle), sender.limits())]).unwrap();
        }
        assert!(starts_with(&rig.datagram().await, b"kept"));

        // Twice, since a join that stacked would deliver everything twice.
        rig.join(&*member, Token(1), left, Membership::Full).await;
        rig.join(&*member, Token(1), left, Membership::Full).await;
        send_and_receive(rig, left, 2).await;
    });
}

#[test]
fn resources_may_be_dropped_in_any_order_and_give_all_memory_back() {
    let leftovers = run(async |rig| {
        let links = rig.link(Token(1), Token(2)).await;
        let member = rig.device.multicast(Token(3)).unwrap();
        rig.join(&*member, Token(3), rig.group(0), Membership::Full).await;
        links.0.post(&mut vec![rig.send(&pattern(5000, 0), None, links.0.limits())]).unwrap();
        rig.packet(Token(2)).await;
        (rig.pool.clone(), links, member)
    });
    for (pool, links, member) in leftovers {
        drop((links, member));
        let free: Vec<_> = std::iter::from_fn(|| pool.registered()).collect();
        assert_eq!(free.len() * pool.block_size(), pool.size());
    }
}

#[test]
fn an_address_of_another_host_is_refused_by_name() {
    let elsewhere = "198.51.100.77".parse().unwrap();
    for result in [
        fabricast_fabric::socket(elsewhere, Default::default()),
        fabricast_fabric::verbs(elsewhere, Default::default()),
    ] {
        let error = result.err().unwrap().to_string();
        assert!(error.starts_with("198.51.100.77 is not an address of this host"), "{error}");
    }
}

#[test]
#[ignore = "needs the lab: ./x test"]
fn verbs_passes_this_suite() {
    let lab = fabricast_integration::lab::Lab::start(Kind::SoftRoce, 1);
    lab.hosts[0].pass_these_tests(&format!("CONFORMANCE_RDMA={}", lab.hosts[0].address));
}
