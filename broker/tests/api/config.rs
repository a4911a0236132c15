use fabricast::Keys;

use crate::*;

fn from_file(contents: &[u8]) -> Result<Config, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, contents).unwrap();
    Config::builder().file(file.path()).build().map_err(|error| error.to_string())
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean =
        "cluster = \"trading\"\npool_size = \"4MiB\"\npeers = [\"127.0.0.1:1\", \"127.0.0.2\"]\n";
    let wanted = Config::builder().cluster("trading").pool_size(4 << 20);
    let wanted = wanted.peer("127.0.0.1:1").peer("127.0.0.2:7643").build().unwrap();
    for saved in [clean.into(), clean.replace('\n', "\r\n"), format!("\u{feff}{}", clean.trim())] {
        assert_eq!(from_file(saved.as_bytes()).as_ref(), Ok(&wanted));
    }
}

#[test]
fn an_unknown_key_or_a_bad_value_is_named() {
    for (line, words) in [
        ("bnid = '127.0.0.1'", "unknown setting \"bnid\""),
        ("[fabricast]\nbind = '127.0.0.1'", "unknown setting \"fabricast\""),
        ("bind = '0.0.0.0'", "`bind`"),
        ("fabric = 'infiniband'", "auto, rdma, socket"),
        ("multicast_group = '192.168.1.1'", "`multicast_group`"),
        ("peer_timeout = 10", "with its unit"),
        ("pool_size = '12'", "`pool_size`"),
        ("peers = ['192.0.2.1:7643']", "set `bind`"),
        ("name = \"a\\u001b[2J\"", "printable"),
        ("idle = 'busy'", "sleep, adaptive, spin"),
        ("core = -1", "`core`"),
        ("prefault = 'maybe'", "true, false"),
        ("cluster = ", "line 1"),
        ("bind = 'nosuch0'", "127.0.0.1 on lo"),
        ("bind = '203.0.113.0/24:1'", "holds no address of this host"),
        ("key_file = '/nonexistent'", "cannot be read"),
        ("dscp = 64", "from 0 to 63"),
        ("pinned_groups = ['a.b']", "PATTERN=GROUP"),
        ("pinned_groups = ['a.b=239.192.76.0']", "for discovery"),
        ("topic_groups = 19\npinned_groups = ['a=239.1.1.1']", "lower `topic_groups`"),
        ("pool_size = '4MiB'\nsend_buffer = '2MiB'", "a quarter of `pool_size`"),
        ("memory_limit = '64MiB'\nmax_message_size = '5MiB'", "1/16 of `memory_limit`"),
        ("memory_limit = '16MiB'\nsend_buffer = '1GiB'", "a quarter of `pool_size`"),
        ("fabric = 'socket'\nservice_level = 3", "set `dscp`"),
    ] {
        let error = from_file(line.as_bytes()).unwrap_err();
        assert!(error.contains(words) && !error.contains('\u{1b}'), "{error}");
    }
}

#[test]
fn a_bad_address_or_port_or_a_missing_device_says_what_to_do() {
    let taken = Cluster::new().start("a");
    let _other_program = std::net::UdpSocket::bind("0.0.0.0:19998").unwrap();
    for (key, value, words) in [
        ("bind", "192.0.2.77", "is not an address of this host"),
        ("bind", &taken.address().unwrap().to_string(), "is in use"),
        ("multicast_port", "19998", "`multicast_port`"),
        ("fabric", "rdma", "no RDMA device"),
    ] {
        let error = Broker::start(
            Cluster::new().node("b").trusted_network(true).set(key, value).build().unwrap(),
        )
        .unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn a_key_is_never_shown() {
    let keys = fabricast::Keys::generate().unwrap();
    let (secret, builder) = (keys.reveal(), Config::builder().keys(keys));
    let misplaced = [
        from_file(secret.as_bytes()),
        from_file(format!("key_file = '{}'", secret.trim()).as_bytes()),
    ];
    assert!(misplaced.iter().all(Result::is_err));
    assert!(
        !format!("{builder:?} {:?} {misplaced:?}", builder.clone().build()).contains(&secret[..12])
    );
}

#[test]
fn a_peer_with_other_multicast_settings_is_refused_by_name() {
    for (key, value) in [("multicast_port", "19997"), ("multicast_group", "239.7.7.0")] {
        let cluster = Cluster::new();
        let a = cluster.start("a");
        let b = Broker::start(
            cluster.node("b").set(key, value).peer(a.address().unwrap()).build().unwrap(),
        )
        .unwrap();
        assert!(wait_for_event(&mut b.events(), Event::is_trouble).to_string().contains(key));
    }
}

#[test]
fn past_the_memory_limit_a_message_is_refused_and_the_stream_goes_on() {
    let broker = Cluster::new().with("memory_limit", "64MiB").start("a");
    let mut subscriber = broker.subscribe::<[u8]>("*").unwrap();
    let (mut publisher, message) = (broker.publisher::<[u8]>("a").unwrap(), vec![1; 3 << 20]);
    let mut held = Vec::new();
    let refusal = loop {
        match wait(publisher.publish(&message)) {
            Ok(_) => held.push(wait(subscriber.recv()).unwrap()),
            Err(refusal) => break refusal,
        }
        assert!(held.len() * message.len() < 64 << 20);
    };
    assert!(refusal.to_string().contains("`memory_limit`"));
    let next = std::mem::take(&mut held).len() as u64;
    wait_until(|| publisher.try_publish(&message).is_ok());
    assert_eq!(wait(subscriber.recv()).unwrap().sequence(), next);
}

#[test]
fn the_longest_messages_flow_under_a_low_memory_limit() {
    for (limit, is_sealed) in
        [(16 << 20, false), (16 << 20, true), (64 << 20, false), (64 << 20, true)]
    {
        let (cluster, keys) = (Cluster::new(), Keys::generate().unwrap());
        let config = |name| {
            let node = cluster.node(name).memory_limit(limit);
            if is_sealed { node.keys(keys.clone()) } else { node }.build().unwrap()
        };
        let message = vec![1; config("a").max_message_size()];
        let [a, b] = ["a", "b"].map(|name| Broker::start(config(name)).unwrap());
        let mut subscriber = b.subscribe::<[u8]>("t").unwrap();
        let mut publisher = a.publisher::<[u8]>("t").unwrap();
        wait(publisher.wait_for_subscribers(1)).unwrap();
        std::thread::scope(|threads| {
            threads.spawn(|| {
                (0..20).for_each(|_| assert!(*wait(subscriber.recv()).unwrap() == message[..]))
            });
            for _ in 0..20 {
                wait(publisher.publish(&message)).unwrap();
            }
        });
    }
}

#[test]
fn a_key_in_the_wrong_place_is_not_repeated() {
    let key = "a1".repeat(32);
    let errors = [
        from_file(format!("key_file = {key}").as_bytes()).unwrap_err(),
        from_file(format!("key_file = '{key},{key}'").as_bytes()).unwrap_err(),
        from_file(format!("{key}\n").repeat(3).as_bytes()).unwrap_err(),
        Config::builder().file(&key).build().unwrap_err().to_string(),
    ];
    assert!(errors.iter().all(|it| !it.contains("a1a1")), "{errors:?}");
}

#[test]
fn a_key_file_is_found_beside_the_file_that_names_it() {
    let (folder, keys) = (tempfile::tempdir().unwrap(), Keys::generate().unwrap());
    std::fs::write(folder.path().join("key"), keys.reveal()).unwrap();
    std::fs::write(folder.path().join("node.toml"), "key_file = 'key'").unwrap();
    let config = Config::builder().file(folder.path().join("node.toml")).build().unwrap();
    assert_eq!(config.keys(), Some(&keys));
}
