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
        ("core = -1", "number of a core"),
        ("prefault = 'maybe'", "true, false"),
        ("cluster = ", "line 1"),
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
        let error =
            Broker::start(Cluster::new().node("b").set(key, value).build().unwrap()).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}
