//! A bash at the other end of a socket.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

use super::PATIENCE;

const END: &str = "--- exit status ";

pub struct Shell(Mutex<BufReader<UnixStream>>);

pub fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

impl Shell {
    pub fn new(stream: UnixStream) -> Self {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(BufReader::new(stream).into())
    }

    /// Reads up to a line that starts with `prefix`. Gives what came before, and that line's rest.
    fn read_until(stream: &mut impl BufRead, prefix: &str, what: &str) -> (String, String) {
        let mut before = String::new();
        for line in stream.lines().map_while(Result::ok) {
            match line.strip_prefix(prefix) {
                Some(rest) => return (before.trim().into(), rest.into()),
                None => before.extend([&line, "\n"]),
            }
        }
        panic!("the host gave no answer to: {what}\n{before}");
    }

    pub fn wait_for_boot(&self) {
        Self::read_until(&mut *self.0.lock().unwrap(), "booted", "booting");
    }

    /// Starts a script in the shell itself, and gives a function that waits for its output.
    pub fn start(&self, script: &str) -> impl FnOnce() -> Result<String, String> {
        let mut stream = self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let line = format!("eval {} </dev/null 2>&1; printf '\\n{END}%d\\n' $?\n", quoted(script));
        stream.get_mut().write_all(line.as_bytes()).expect("the host has gone");
        move || match Self::read_until(&mut *stream, END, script) {
            (output, status) if status == "0" => Ok(output),
            (output, status) => Err(format!("exit status {status} from: {script}\n{output}")),
        }
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.start(script)().unwrap_or_else(|failure| panic!("{failure}"))
    }
}
