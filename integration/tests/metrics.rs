//! The Prometheus endpoint, and the `metrics` crate's facade.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Command, Stdio};

use fabricast::{Broker, Config, ConfigBuilder, Error};
use fabricast_integration::lab::wait_until;
use metrics_util::debugging::{DebugValue, DebuggingRecorder};

const ODD_NAME: &str = r#"a"} 1 \"#;

fn config(cluster: &str) -> ConfigBuilder {
    Config::builder().cluster(format!("{cluster}-{}", std::process::id()))
}

fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

fn get(address: SocketAddr, path: &str) -> (u16, String) {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.into())
}

#[test]
#[ignore = "needs promtool: ./x test"]
fn promtool_accepts_the_endpoint_whatever_the_names() {
    let address = free_address();
    let a =
        Broker::start(config("promtool").name("a").metrics_bind(address).build().unwrap()).unwrap();
    let b = Broker::start(config("promtool").name(ODD_NAME).build().unwrap()).unwrap();
    let _subscriber = b.subscribe::<[u8]>(">").unwrap();
    let _idle: Vec<_> =
        (0..1500).map(|it| a.publisher::<[u8]>(&format!("idle.{it}")).unwrap()).collect();
    let _twins = [(); 2].map(|()| {
        let mut publisher = a.publisher::<[u8]>(r#"t"\n"#).unwrap();
        publisher.wait_for_subscribers_blocking(1).unwrap();
        publisher.publish_blocking(b"one").and(publisher.flush_blocking()).unwrap();
        publisher
    });
    let (status, page) = get(address, "/metrics");
    let series = |name: &str, label: &str| {
        page.lines()
            .filter(move |it| it.starts_with(name) && it.contains(label))
            .map(|it| it.rsplit(' ').next().unwrap())
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!((status, &*series("fabricast_published_messages_total", r#"node="a""#)), (200, "2"));
    assert_eq!(series("fabricast_topic_messages_total", r#"topic="t\"\\n""#), "1 1");
    assert_eq!(series("fabricast_peer_linked", r#"peer="a\"} 1 \\""#), "1");
    assert_eq!(
        page.lines().filter(|it| it.starts_with("fabricast_topic_bytes_total")).count(),
        1000
    );

    let mut promtool =
        Command::new("promtool").args(["check", "metrics"]).stdin(Stdio::piped()).spawn().unwrap();
    promtool.stdin.take().unwrap().write_all(page.as_bytes()).unwrap();
    assert!(promtool.wait().unwrap().success());
}

#[test]
fn a_broker_is_ready_only_while_it_runs_however_many_connections_idle() {
    let address = free_address();
    let config = config("ready").metrics_bind(address).build().unwrap();
    let (_broker, mut driver) = Broker::inline(config.clone()).unwrap();
    assert!(matches!(Broker::start(config), Err(Error::Metrics { .. })));
    let _idle: Vec<_> = (0..100).map(|_| TcpStream::connect(address).unwrap()).collect();
    let asking = std::thread::spawn(move || {
        wait_until(|| Some(get(address, "/ready")).filter(|it| it.0 == 200))
    });
    wait_until(|| (driver.poll(), asking.is_finished()).1.then_some(()));
    assert_eq!(asking.join().unwrap(), Some((200, "healthy\n".into())));
    assert_eq!(get(address, "/ready"), (503, "the broker does not answer\n".into()));
    assert_eq!(get(address, "/").0, 404);
    drop(driver);
    wait_until(|| TcpStream::connect(address).err()).expect("it still listens");
}

#[test]
fn totals_reach_the_programs_recorder() {
    let recorder = DebuggingRecorder::new();
    let snapshots = recorder.snapshotter();
    recorder.install().unwrap();
    let broker = Broker::start(config("facade").name("recorded").build().unwrap()).unwrap();
    let mut publisher = broker.publisher::<[u8]>("t").unwrap();
    (0..3).for_each(|_| publisher.publish_blocking(b"").unwrap());
    let recorded = wait_until(|| {
        snapshots.snapshot().into_vec().into_iter().find(|(key, .., value)| {
            let is_ours = key.key().labels().any(|it| it.value() == "recorded");
            is_ours
                && key.key().name() == "fabricast_published_messages_total"
                && *value == DebugValue::Counter(3)
        })
    });
    assert!(recorded.is_some());
}
