//! `sub --output`: a file for each message.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use fabricast::{Name, Sample};

/// Leaves room for a suffix.
const LONGEST_STEM: usize = 200;

/// Fails before anything is received, if nothing could be saved there.
pub fn prepare(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    tempfile::tempfile_in(folder).map(drop)
}

/// The file appears whole, under the message's key if that is a plain name. It replaces no other.
pub fn save(folder: &Path, sample: &Sample<[u8]>) -> io::Result<PathBuf> {
    let mut file =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
    file.write_all(sample)?;
    let is_plain =
        |key: &&str| Name::new(key).is_ok() && !key.contains('/') && !key.starts_with('.');
    let (key, sequence) = (str::from_utf8(sample.key()).ok().filter(is_plain), sample.sequence());
    let stem = key.unwrap_or(sample.topic()).replace('/', "_");
    let stem = &stem[..stem.floor_char_boundary(LONGEST_STEM)];
    let mut names = key.map(String::from).into_iter().chain([format!("{stem}.{sequence}")]);
    for attempt in 1u64.. {
        let path =
            folder.join(names.next().unwrap_or_else(|| format!("{stem}.{sequence}.{attempt}")));
        match file.persist_noclobber(&path) {
            Ok(_) => return Ok(path),
            Err(taken) if taken.error.kind() == ErrorKind::AlreadyExists => file = taken.file,
            Err(failed) => return Err(failed.error),
        }
    }
    Err(ErrorKind::AlreadyExists.into())
}
