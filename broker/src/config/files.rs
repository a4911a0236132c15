//! The configuration file and the key file.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use zeroize::Zeroizing;

use crate::Keys;

const LONGEST: u64 = 1 << 20;

fn read(path: &Path) -> io::Result<Zeroizing<Vec<u8>>> {
    // With room from the start, no copy of a key is left behind.
    let mut bytes = Zeroizing::new(Vec::with_capacity(4096));
    if File::open(path)?.take(LONGEST + 1).read_to_end(&mut bytes)? as u64 > LONGEST {
        return Err(io::Error::other("it is larger than 1 MiB"));
    }
    Ok(bytes)
}

pub fn read_text(path: &Path) -> Result<String, String> {
    let bytes = read(path).map_err(|error| format!("cannot read {path:?}: {error}"))?;
    match encoding_rs::UTF_8.decode(&bytes) {
        _ if Keys::parse(&bytes).is_ok() => {
            Err(format!("{path:?} is a key file; give it as `key_file`"))
        }
        (text, _, false) => Ok(text.into()),
        _ => Err(format!("{path:?} is not UTF-8; save it as that")),
    }
}

pub fn read_keys(path: &Path) -> Result<Keys, String> {
    let bytes = read(path).map_err(|error| format!("cannot be read: {error}"))?;
    Keys::parse(&bytes).map_err(|error| format!("is no key file: {error}"))
}
