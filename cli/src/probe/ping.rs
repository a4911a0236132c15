//! What the two ends of `rping` say to each other.

use fabricast_fabric::{MAX_PRIVATE_DATA, RemoteBytes};

pub const SIZES: std::ops::RangeInclusive<i64> = 26..=65535;
const MAGIC: &[u8] = b"Fcst-rping";

/// The address, the key and the length, big-endian. The server's "go ahead" is as long.
pub fn advertisement(RemoteBytes { address, len, key }: RemoteBytes) -> Vec<u8> {
    [&address.to_be_bytes()[..], &key.to_be_bytes(), &len.to_be_bytes()].concat()
}

pub fn advertised(packet: &[u8]) -> Option<RemoteBytes> {
    let all = u128::from_be_bytes(packet.try_into().ok()?);
    let remote =
        RemoteBytes { address: (all >> 64) as u64, key: (all >> 32) as u32, len: all as u32 };
    (1..=*SIZES.end()).contains(&remote.len.into()).then_some(remote)
}

/// The stock tool's text for this ping, with its final zero.
pub fn text(number: u64, size: usize) -> Vec<u8> {
    let letters = (b'A'..=b'z').cycle().skip((number % 58) as usize);
    format!("rdma-ping-{number}: ").bytes().chain(letters).take(size - 1).chain([0]).collect()
}

/// As much private data as a request can carry, all of which follows from the number in it.
pub fn greeting(number: u64) -> Vec<u8> {
    let filler = (0..).map(|index: u64| (number.wrapping_add(index * 31) % 255 + 1) as u8);
    MAGIC.iter().copied().chain(number.to_le_bytes()).chain(filler).take(MAX_PRIVATE_DATA).collect()
}

#[derive(Debug, PartialEq)]
pub enum Greeting {
    OfAnotherTool,
    Whole(u64),
    Damaged,
}

pub fn check_greeting(private_data: &[u8]) -> Greeting {
    let Some(rest) = private_data.strip_prefix(MAGIC) else { return Greeting::OfAnotherTool };
    let number = rest.first_chunk().map(|it| u64::from_le_bytes(*it));
    number
        .filter(|it| private_data.starts_with(&greeting(*it)))
        .map_or(Greeting::Damaged, Greeting::Whole)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn private_data_that_is_cut_or_changed_is_damaged() {
        let mut padded = [greeting(7), vec![0; 140]].concat();
        assert_eq!(check_greeting(&padded), Greeting::Whole(7));
        assert_eq!(check_greeting(&padded[..55]), Greeting::Damaged);
        padded[55] = 0;
        assert_eq!(check_greeting(&padded), Greeting::Damaged);
        assert_eq!(check_greeting(&[0; 56]), Greeting::OfAnotherTool);
    }
}
