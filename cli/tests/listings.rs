//! `top`, `nodes`, `topics`, `ids` and `mckey`, on loopback.

use std::process::{Command, Output};
use std::time::{Duration, Instant};

use fabricast::{Broker, Config, Publisher, Subscriber};
use serde_json::Value;

const PROGRAM: &str = env!("CARGO_BIN_EXE_fabricast");

/// `feed` has 1,000 topics, of which `reader` holds one back.
struct Cluster {
    name: String,
    _publishers: Vec<Publisher<[u8]>>,
    _subscribers: [Subscriber<[u8]>; 2],
}

impl Cluster {
    fn start(name: &str) -> Self {
        let name = format!("{name}-{}", std::process::id());
        let config = Config::builder().cluster(&name).set("send_buffer", "64KiB");
        let [feed, reader] = ["feed", "reader"]
            .map(|it| Broker::start(config.clone().name(it).build().unwrap()).unwrap());
        let mut publishers: Vec<_> =
            (0..1000).map(|it| feed.publisher(&format!("quotes.{it:03}")).unwrap()).collect();
        let subscribers = ["quotes.500", "typo.*"].map(|it| reader.subscribe(it).unwrap());
        publishers[500].wait_for_subscribers_blocking(1).unwrap();
        publishers[500]
            .publish_blocking(&[0; 200_000][..])
            .and(publishers[500].publish_blocking(&[0; 200_000]))
            .unwrap();
        Self { name, _publishers: publishers, _subscribers: subscribers }
    }

    fn run(&self, arguments: &str) -> Output {
        Command::new(PROGRAM)
            .args(arguments.split(' '))
            .args(["--cluster", &self.name])
            .output()
            .unwrap()
    }

    /// A loaded machine may keep a node from answering in time.
    fn listing(&self, arguments: &str, wanted: &str) -> String {
        eventually(
            || {
                Some(self.run(arguments))
                    .filter(|it| it.stderr.is_empty())
                    .and_then(|it| String::from_utf8(it.stdout).ok())
            },
            wanted,
        )
    }
}

#[track_caller]
fn eventually(text: impl Fn() -> Option<String>, wanted: &str) -> String {
    let start = Instant::now();
    loop {
        let text = text().unwrap_or_default();
        if text.split_whitespace().collect::<Vec<_>>().join(" ").contains(wanted) {
            return text;
        }
        assert!(start.elapsed() < Duration::from_secs(60), "{wanted:?} is not in:\n{text}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

#[test]
fn listings_print_as_tables_and_as_json() {
    let cluster = Cluster::start("listings");
    assert_eq!(cluster.listing("nodes", "reader healthy").lines().count(), 3);
    let topics = cluster.listing("topics", "quotes.500 feed 0 0 reader link 200k holds back");
    assert!(topics.lines().count() == 1002 && topics.ends_with("unmatched\n"));
    let one: Value =
        serde_json::from_str(&cluster.listing("topics quotes.500 --json", "reader")).unwrap();
    assert_eq!(one["publishers"].as_array().unwrap().len(), 1);
    assert_eq!(
        (&one["publishers"][0]["messages"], &one["publishers"][0]["held_back_by"]),
        (&2.into(), &"reader".into())
    );
    cluster.listing("ids --node feed", "peer reader 0 -");
    for (arguments, status, words) in [
        ("ids --node fed", 1, "no node named"),
        ("top", 1, "needs a terminal"),
        ("topics a..b", 2, "each dot needs a word"),
        ("watch --lid 9-4", 2, "rising range"),
        ("mckey -m 10.0.0.1", 1, "not a multicast address"),
        ("rping -c -a 127.0.0.1 -S 3", 2, "26..=65535"),
    ] {
        let output = cluster.run(arguments);
        assert_eq!(output.status.code(), Some(status), "{arguments}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(words), "{output:?}");
    }
}

#[test]
#[ignore = "needs tmux: ./x test"]
fn top_fits_a_thousand_topics_on_a_small_terminal() {
    let (cluster, folder) = (Cluster::start("top"), tempfile::tempdir().unwrap());
    let tmux = |arguments: &[&str]| {
        let output = Command::new("tmux")
            .args(["-u", "-f", "/dev/null", "-S"])
            .arg(folder.path().join("socket"))
            .args(arguments)
            .output()
            .unwrap();
        String::from_utf8(output.stdout).ok()
    };
    let shows = |wanted| eventually(|| tmux(&["capture-pane", "-p"]), wanted);
    let script = format!(
        "timeout --foreground 120 {PROGRAM} top --cluster {}; echo status $?; sleep 60",
        cluster.name
    );
    tmux(&["new-session", "-d", "-x", "80", "-y", "24", &script]);
    shows("NOTE quotes.500 feed 0 0 reader link 200k holds back quotes.000");
    tmux(&["send-keys", "End"]);
    shows("987-1001 of 1001");
    tmux(&["send-keys", "s", "Home"]);
    shows("NOTE quotes.000");
    for (width, height) in [("3", "2"), ("200", "60")] {
        tmux(&["resize-window", "-x", width, "-y", height]);
    }
    shows("1-51 of 1001");
    tmux(&["send-keys", "q"]);
    assert!(!shows("status 0").contains("TOPIC"));

    let top = format!("exec {PROGRAM} top --cluster {}", cluster.name);
    let pid = tmux(&["new-window", "-P", "-F", "#{pane_pid}", &top]).unwrap();
    shows("quotes.500");
    tmux(&["kill-server"]);
    let state = || std::fs::read_to_string(format!("/proc/{}/status", pid.trim()));
    eventually(|| Some(state().unwrap_or("State: Z".into())), "State: Z");
}
