//! Each messaging feature on real back ends and each route: raw, by the command between hosts, and
//! typed, between the brokers of one process.

use std::time::Duration;

use fabricast::{
    Broker, Config, History, PublishError, PublisherOptions, RecvError, Route, Routing, Schema,
    SubscriberOptions,
};
use fabricast_integration::lab::{Host, Lab, wait_until};
use fabricast_integration::on_both_back_ends;
use rkyv::{Archive, Serialize};

const ROUTES: [&str; 2] = ["FABRICAST_ROUTE=link", "FABRICAST_ROUTE=multicast"];
const MINUTE: Duration = Duration::from_secs(60);

fn lines(numbers: std::ops::RangeInclusive<u32>) -> String {
    numbers.map(|number| format!("{number}\n")).collect()
}

on_both_back_ends!(
    fn a_queue_group_shares_what_a_pattern_gets_whole(lab: &mut Lab) {
        lab.write("input", lines(1..=5000).as_bytes());
        for route in ROUTES {
            let workers =
                [1, 2].map(|host| lab.hosts[host].spawn("fabricast sub jobs.a --queue workers"));
            let all = lab.hosts[1].spawn("fabricast sub 'jobs.*' --count 5000");
            lab.hosts[0]
                .spawn(&format!("{route} fabricast pub jobs.a --wait-for 3 <input"))
                .succeed();
            assert_eq!(all.succeed(), lines(1..=5000));
            workers.iter().for_each(|worker| worker.signal("TERM"));
            let shares = workers.map(|worker| worker.succeed());
            let mut taken: Vec<u32> =
                shares.concat().lines().map(|it| it.parse().unwrap()).collect();
            taken.sort();
            assert!(taken.into_iter().eq(1..=5000) && !shares.contains(&String::new()));
        }
    }

    fn history_is_served_and_a_stopped_tap_holds_nobody_back(lab: &mut Lab) {
        lab.write("input", lines(1..=400_000).as_bytes());
        for route in ROUTES {
            let tap = lab.hosts[2].spawn("fabricast tap '>'");
            let first =
                lab.hosts[0].spawn("fabricast pub first --name feed --wait-for 1 <input --rate 20");
            let _reader = lab.hosts[1].spawn("fabricast sub first");
            tap.wait_for("a line", |output| output.contains("first\tfeed\t").then_some(()));
            tap.signal("STOP");
            first.signal("TERM");

            let reader = lab.hosts[1].spawn("fabricast sub t --count 400000");
            let publisher = lab.hosts[0]
                .spawn(&format!("{route} fabricast pub t --wait-for 1 --history 3 --stay <input"));
            assert_eq!(reader.wait_while_printing(), 0);
            assert_eq!(
                lab.hosts[1].spawn("fabricast sub t --history --count 3").succeed(),
                lines(399_998..=400_000)
            );
            tap.signal("CONT");
            publisher.signal("TERM");
            publisher.succeed();
        }
    }

    fn requests_are_answered_by_all_responders(lab: &mut Lab) {
        let _responders = [1, 2].map(|host| lab.hosts[host].spawn("fabricast reply 'echo.*'"));
        for route in ROUTES {
            let ask = || {
                lab.hosts[0]
                    .spawn(&format!("{route} fabricast request echo.a hi --all --timeout 1m"))
            };
            let all_answer =
                || Some(ask()).filter(|it| it.wait() == 0 && it.output() == "hi\nhi\n");
            wait_until(all_answer).expect("not both answered");
        }
    }

    fn a_file_far_larger_than_lockable_memory_is_saved_whole(lab: &mut Lab) {
        let mut file = vec![0; 20 << 20];
        fastrand::Rng::with_seed(1).fill(&mut file);
        lab.write("weights.bin", &file);
        for (route, readers) in ROUTES.into_iter().zip([1, 2]) {
            let hosts = &lab.hosts[1..=readers];
            let folders: Vec<_> =
                hosts.iter().map(|it| it.run("cd $(mktemp -d); chmod 777 .; pwd")).collect();
            let save = |(host, folder)| {
                Host::spawn(host, &format!("fabricast sub weights --count 1 --output {folder}"))
            };
            let subscribers: Vec<_> =
                hosts.iter().zip(folders.iter().map(|it| it.trim())).map(save).collect();
            lab.hosts[0]
                .spawn(&format!(
                    "{route} fabricast pub weights --wait-for {readers} --file weights.bin"
                ))
                .succeed();
            for subscriber in subscribers {
                let printed = subscriber.succeed();
                let folder = printed.strip_suffix("/weights.bin\n").unwrap();
                subscriber
                    .host()
                    .run(&format!("cmp weights.bin {folder}/weights.bin; rm -r {folder}"));
            }
        }
    }
);

#[derive(Archive, Serialize, Schema)]
struct Quote {
    number: u64,
    filler: Vec<u8>,
}

fn a_dashboard_comes_to_the_latest_and_one_that_leaves_is_named(a: &Broker, b: &Broker) {
    let options = SubscriberOptions::new().latest_per_key().boundaries();
    let mut dashboard = b.subscribe_with::<u8>("gauges", options).unwrap();
    let leaver = b.subscribe::<u8>("gauges").unwrap();
    let mut gauges = a.publisher::<u8>("gauges").unwrap();
    gauges.wait_for_subscribers_blocking(2).unwrap();
    (0..100).for_each(|number| gauges.publish_keyed_blocking([number % 3], &number).unwrap());
    gauges.flush_blocking().unwrap();
    drop(leaver);
    assert!(matches!(dashboard.recv_blocking(), Err(RecvError::Live(_))));
    assert_eq!([(); 3].map(|()| *dashboard.recv_blocking().unwrap()), [97, 98, 99]);
    let waited = gauges.wait_until_consumed_blocking(99, MINUTE);
    assert!(matches!(waited, Err(PublishError::Unconsumed { nodes, .. }) if nodes == ["b"]));
    drop(gauges);
    assert!(matches!(dashboard.recv_blocking(), Err(RecvError::Closed(_))));
}

/// It runs on sockets, or on whatever the `FABRICAST_*` variables say.
#[test]
fn typed_messages_use_every_feature() {
    for routing in [Routing::Link, Routing::Multicast, Routing::Unicast] {
        let config =
            Config::builder().environment().cluster(format!("messaging-{}", std::process::id()));
        let config = config.route(routing).pool_size(2 << 20).repair_rate(100 << 20);
        let [a, b] = ["a", "b"]
            .map(|name| Broker::start(config.clone().name(name).build().unwrap()).unwrap());
        let route = match routing {
            Routing::Multicast => Route::Multicast,
            Routing::Unicast if a.fabric() == "socket" => Route::Unicast,
            _ => Route::Link,
        };
        let upgrade =
            |old: &rkyv::Archived<u64>| Quote { number: old.to_native(), filler: Vec::new() };

        let options = PublisherOptions::new()
            .history(History::LastPerKey)
            .timestamps()
            .messages_per_second(1e4);
        let mut older = a.publisher_with::<u64>("quotes.old", options).unwrap();
        (0..100)
            .for_each(|number| older.publish_keyed_blocking([number as u8 % 3], &number).unwrap());
        older.flush_blocking().unwrap();
        let options = SubscriberOptions::new().history().also_accept::<u64>(upgrade);
        let mut late = b.subscribe_with::<Quote>("quotes.*", options).unwrap();
        older.wait_for_nodes_blocking(&["b"]).unwrap();
        wait_until(|| (older.audience()[0].route == route).then_some(())).unwrap();
        older.publish_blocking(&100).unwrap();
        for number in 97..=100 {
            let sample = late.recv_blocking().unwrap();
            assert!(
                sample.number == number
                    && sample.is_history() == (number < 100)
                    && sample.sent_at().is_some()
            );
        }
        older.wait_until_consumed_blocking(100, MINUTE).unwrap();
        a_dashboard_comes_to_the_latest_and_one_that_leaves_is_named(&a, &b);

        let mut skipping =
            b.subscribe_with::<Quote>("quotes.new", SubscriberOptions::new().skipping()).unwrap();
        let options = PublisherOptions::new().max_hold(Duration::from_millis(100));
        let mut newer = a.publisher_with::<Quote>("quotes.new", options).unwrap();
        newer.wait_for_subscribers_blocking(2).unwrap();
        (0..200).for_each(|number| {
            newer.publish_blocking(&Quote { number, filler: vec![0; 10_000] }).unwrap()
        });
        assert!(
            matches!(newer.close_blocking(), Err(PublishError::Undelivered { nodes, .. }) if nodes == ["b"])
        );
        for subscriber in [&mut late, &mut skipping] {
            let first_error =
                std::iter::repeat_with(|| subscriber.recv_blocking()).find_map(Result::err);
            assert!(matches!(first_error, Some(RecvError::Gap(_))), "{first_error:?}");
        }

        let mut responder =
            b.responder_with::<u64, u64>("double", SubscriberOptions::new().queue("q")).unwrap();
        let requester = a.requester::<u64, u64>("double").unwrap();
        requester.wait_for_responders_blocking(1).unwrap();
        let mut replies = requester.gather_blocking(&21, MINUTE).unwrap();
        let request = responder.recv_blocking().unwrap();
        responder.reply_blocking(&request, &(2 * *request)).unwrap();
        assert_eq!(*replies.recv_blocking().unwrap().unwrap(), 42);
    }
}

#[test]
#[ignore = "needs the lab: ./x test"]
fn verbs_passes_that_too() {
    Lab::shared().hosts[0].pass_these_tests("");
}
