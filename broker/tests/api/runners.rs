//! Where a broker can run.

use fabricast::{Error, Idle, PublishError, RecvError};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::*;

async fn exchange(a: &Broker, b: &Broker) {
    let mut subscriber = b.subscribe::<Quote>("quotes").unwrap();
    let mut publisher = a.publisher::<Quote>("quotes").unwrap();
    publisher.wait_for_subscribers(1).await.unwrap();
    publisher.publish(&quote(3)).await.unwrap();
    publisher.close().await.unwrap();
    assert_eq!(subscriber.recv().await.unwrap().size, 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn handles_move_between_tokio_threads() {
    let cluster = Cluster::new();
    let [a, b] = ["a", "b"].map(|name| cluster.start(name));
    tokio::spawn(async move { exchange(&a, &b).await }).await.unwrap();

    let config = || cluster.node("c").build().unwrap();
    assert!(matches!(Broker::start_here(config()), Err(Error::NoArbiter)));
    assert!(matches!(Broker::inline(config()), Err(Error::InRuntime)));
}

#[test]
fn two_brokers_share_an_actix_arbiter_where_blocking_is_refused() {
    actix::System::new().block_on(async {
        let cluster = Cluster::new();
        let [a, b] =
            ["a", "b"].map(|name| Broker::start_here(cluster.node(name).build().unwrap()).unwrap());
        exchange(&a, &b).await;
        let blocked = a.subscribe::<Quote>("idle").unwrap().recv_blocking();
        assert!(matches!(blocked, Err(RecvError::WouldDeadlock)));
        a.shutdown(MINUTE).await.unwrap();
    });
}

#[test]
fn handles_learn_that_the_arbiter_has_gone() {
    let system = actix::System::new();
    let broker =
        system.block_on(async { Broker::start_here(Cluster::new().node("a").build().unwrap()) });
    let broker = broker.unwrap();
    let mut subscriber = broker.subscribe::<Quote>("quotes").unwrap();
    let mut publisher = broker.publisher::<Quote>("quotes").unwrap();
    drop(system);
    assert!(matches!(wait(subscriber.recv()), Err(RecvError::Stopped)));
    assert!(matches!(publisher.try_publish(&quote(1)), Err(PublishError::Stopped)));
    assert!(matches!(broker.subscribe::<Quote>("quotes"), Err(Error::Stopped)));
    assert!(wait(broker.events().recv()).is_none());
}

#[test]
fn an_inline_broker_runs_on_polls_alone() {
    let cluster = Cluster::new();
    let (a, mut driver) = Broker::inline(cluster.node("a").build().unwrap()).unwrap();
    let b = cluster.start("b");
    let mut exchange = std::pin::pin!(exchange(&a, &b));
    wait_until(|| {
        driver.poll();
        block_for(Duration::ZERO, &mut exchange).is_some()
    });
}

#[test]
fn peers_are_reported_as_they_join_and_leave() {
    let cluster = Cluster::new();
    let [a, b] = ["a", "b"].map(|name| cluster.start(name));
    let mut events = a.events();
    assert!(matches!(wait(events.recv()), Some(Event::PeerJoined { node, .. }) if node == "b"));
    drop(b);
    assert!(matches!(wait(events.recv()), Some(Event::PeerLeft { node }) if node == "b"));
}

#[test]
fn messages_flow_under_each_way_to_idle_and_each_kind_of_page() {
    let cluster = Cluster::new().with("pool_size", "3MiB");
    for (idle, paged) in [(Idle::Sleep, false), (Idle::Adaptive, true), (Idle::Spin, true)] {
        let config =
            |name| cluster.node(name).idle(idle).prefault(paged).huge_pages(paged).build().unwrap();
        let (a, mut driver) = Broker::inline(config("a")).unwrap();
        let b = Broker::start(config("b")).unwrap();
        driver.block_for(Duration::from_secs(60), exchange(&a, &b)).unwrap();
        assert!(driver.block_for(Duration::from_millis(5), std::future::pending::<()>()).is_none());
    }
}

#[test]
fn a_broker_pins_its_thread_to_a_core_that_it_may_use() {
    let (cluster, allowed) = (Cluster::new(), sched_getaffinity(None).unwrap());
    let [mine, foreign] = [true, false]
        .map(|is_mine| (0..CpuSet::MAX_CPU).rfind(|&it| allowed.is_set(it) == is_mine).unwrap());
    let on = |core| cluster.node("a").core(core).build().unwrap();
    assert!(matches!(Broker::start(on(foreign)), Err(Error::Core(core)) if core == foreign));
    let _broker = Broker::inline(on(mine)).unwrap();
    let pinned = sched_getaffinity(None).unwrap();
    assert!(pinned.is_set(mine) && pinned.count() == 1);
}
