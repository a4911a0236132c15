//! Sealed clusters. Every odd seed of the random scenarios has a key too.

use fabricast::Keys;

use super::*;

fn sealed(seed: u64) -> Cluster {
    Cluster::start_with(
        seed,
        3,
        &Nic::default(),
        config().keys(Keys::parse("1".repeat(64)).unwrap()),
    )
}

#[test]
fn whatever_is_changed_or_replayed_nothing_wrong_is_delivered_and_nothing_lost() {
    for seed in 0..20 {
        let (mut cluster, mut random) = (sealed(seed), fastrand::Rng::with_seed(seed));
        let mut earlier = [Vec::<Vec<u8>>::new(), Vec::new()];
        cluster.simulation.tamper(move |_, is_datagram, packet| {
            let earlier = &mut earlier[usize::from(is_datagram)];
            earlier.push(packet.clone());
            match random.u8(..if is_datagram { 10 } else { 100 }) {
                0 => fabricast_integration::fuzz::mutate(packet, &mut random),
                1 => packet.clone_from(&earlier[random.usize(..earlier.len())]),
                _ => {}
            }
        });
        (0..200).for_each(|number| _ = cluster.time_delivery(number * 97));
        let stats = cluster.brokers.iter().map(Broker::stats);
        assert!(
            cluster.missed == 0
                && stats.clone().any(|it| it.faults > 0)
                && stats.clone().any(|it| it.stray_datagrams > 0)
        );
        assert!(cluster.simulation.nonces() > 500);
    }
}

#[test]
fn keys_change_in_three_steps_with_no_loss_and_no_nonce_twice() {
    let mut cluster = sealed(1);
    for keys in ["12", "21", "2", "21", "12", "1"] {
        let keys: String = keys.chars().map(|digit| digit.to_string().repeat(64) + "\n").collect();
        for node in 0..3 {
            cluster.brokers[node].set_keys(Keys::parse(&keys).unwrap()).unwrap();
            assert!(cluster.time_delivery(5000) < SECOND / 4);
            cluster.simulation.run_for(SECOND);
        }
        cluster.wait_for_multicast();
    }
    assert_eq!((cluster.missed, cluster.brokers[0].stats().evictions), (0, 0));
}
