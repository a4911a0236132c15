//! Splits what a netlink socket gives into messages.

use std::io;

use netlink_packet_core::{DecodeError, NetlinkDeserializable, NetlinkMessage, NetlinkPayload};

pub fn malformed(error: impl Into<DecodeError>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("malformed netlink reply: {}", error.into()))
}

/// Adds the messages of one datagram. True if they end a dump.
pub fn split<T: NetlinkDeserializable>(
    mut datagram: &[u8],
    messages: &mut Vec<T>,
) -> io::Result<bool> {
    while !datagram.is_empty() {
        let (header, payload) =
            NetlinkMessage::deserialize(datagram).map_err(malformed)?.into_parts();
        match payload {
            NetlinkPayload::InnerMessage(message) => messages.push(message),
            NetlinkPayload::Error(error) if !error.is_ack() => return Err(error.to_io()),
            NetlinkPayload::Done(done) => match done.code.unwrap_or(0) {
                code @ ..0 => return Err(io::Error::from_raw_os_error(code.saturating_neg())),
                _ => return Ok(true),
            },
            _ => {}
        }
        datagram = datagram.get((header.length as usize).next_multiple_of(4)..).unwrap_or_default();
    }
    Ok(false)
}
