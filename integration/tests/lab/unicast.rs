//! Faults on a real kernel while one subscriber is sent UDP datagrams of its own.

use fabricast_integration::flow::{Flow, Since};
use fabricast_integration::lab::{Kind, Lab};

const VARIABLES: &str = "FABRICAST_ROUTE=unicast FABRICAST_PEER_TIMEOUT=60s";

#[track_caller]
fn goes_by(flow: &Flow, route: &str) {
    Since::now(&flow.programs[0]).shows(&["routes", &format!("host2={route}")]);
    flow.wait_for_progress();
}

#[test]
#[ignore = "needs network namespaces: ./x test"]
fn loss_is_repaired_and_a_path_that_fails_gives_way_to_the_link_until_it_works() {
    let lab = Lab::start(Kind::Namespaces, 2);
    let flow = Flow::start(&lab, VARIABLES, "--size 3000 --rate 500");
    let subscriber = &lab.hosts[1];
    // As in a cloud. They have met by now.
    subscriber.block_multicast();
    goes_by(&flow, "Unicast");

    let publisher = Since::now(&flow.programs[0]);
    subscriber.lose_unicast_datagrams(20);
    publisher.shows_repairs();
    subscriber.lose_unicast_datagrams(100);
    goes_by(&flow, "Link");
    subscriber.mend();
    goes_by(&flow, "Unicast");

    subscriber.lower_mtu();
    goes_by(&flow, "Link");
    subscriber.mend();
    goes_by(&flow, "Unicast");

    let (published, tallies) = flow.finish();
    assert_eq!((tallies[0].received, tallies[0].missed), (published, 0));
}

#[test]
#[ignore = "needs network namespaces: ./x test"]
fn a_full_socket_that_is_told_of_a_closed_port_sends_again() {
    let lab = Lab::start(Kind::Namespaces, 2);
    // The kernel charges so much for short datagrams that one window of them fills the socket.
    let variables = format!("{VARIABLES} FABRICAST_DATAGRAM_SIZE=512");
    let flow = Flow::start(&lab, &variables, "--size 400");
    goes_by(&flow, "Unicast");
    lab.hosts[0].slow_sending();
    goes_by(&flow, "Unicast");
    lab.hosts[1].refuse_unicast_datagrams();
    goes_by(&flow, "Link");

    let (published, tallies) = flow.finish();
    assert_eq!((tallies[0].received, tallies[0].missed), (published, 0));
}
