//! QEMU's control socket.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use super::PATIENCE;

pub struct Monitor(UnixStream);

impl Monitor {
    pub fn connect(path: &Path) -> Self {
        let monitor = Self(UnixStream::connect(path).expect("QEMU has gone"));
        monitor.0.set_read_timeout(Some(PATIENCE)).unwrap();
        monitor.start("qmp_capabilities")();
        monitor
    }

    /// Gives a function that waits until the command is done.
    pub fn start(&self, command: &str) -> impl FnOnce() {
        let request = serde_json::json!({ "execute": command }).to_string();
        (&self.0).write_all(request.as_bytes()).expect("QEMU has gone");
        move || {
            let mut lines = BufReader::new(&self.0).lines().map_while(Result::ok);
            assert!(lines.any(|it| it.contains(r#"{"return""#)), "QEMU did not answer {request}");
        }
    }
}
