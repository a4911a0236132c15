//! A subnet administrator's notices, and the request for them (InfiniBand Architecture, 13.4.8).

use std::fmt;
use std::net::Ipv6Addr;

use serde::Serialize;

/// A management datagram.
pub type Mad = [u8; 256];

pub const ADMINISTRATION: u8 = 3;
pub const REPORT: u8 = 0x06;
pub const RESPONSE: u8 = 0x80;
const SET: u8 = 0x02;
const NOTICE: u16 = 2;
const INFORM_INFO: u16 = 3;

/// A decoded notice.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Trap {
    pub number: u16,
    /// 0 is fatal, 1 urgent, 2 security, 3 subnet management, 4 information.
    pub severity: u8,
    /// 1 is an adapter, 2 a switch, 3 a router, 4 a class manager.
    pub producer: u32,
    pub issuer_lid: u16,
    pub issuer_gid: Ipv6Addr,
    /// The port or group that it is about. For 64 to 67 that is not the issuer.
    pub gid: Ipv6Addr,
    /// Of that port. Traps 64 to 67 do not tell it.
    pub lid: Option<u16>,
    /// Of trap 144.
    pub capability_mask: Option<u32>,
    /// Of trap 145.
    pub system_image_guid: Option<u64>,
    /// The 54 bytes that the fields above were read from.
    pub details: Vec<u8>,
}

fn field<const N: usize>(mad: &[u8], at: usize) -> Option<[u8; N]> {
    mad.get(at..)?.first_chunk().copied()
}

impl Trap {
    pub const PORT_IN_SERVICE: u16 = 64;
    pub const PORT_GONE: u16 = 65;
    pub const GROUP_CREATED: u16 = 66;
    pub const GROUP_DELETED: u16 = 67;
    pub const CAPABILITIES_CHANGED: u16 = 144;
    pub const SYSTEM_IMAGE_CHANGED: u16 = 145;
    /// What a filter that names none asks for.
    pub const ALL: [u16; 6] = [64, 65, 66, 67, 144, 145];

    /// `None` unless it is a whole report of a generic notice.
    pub(crate) fn read(mad: &[u8]) -> Option<Self> {
        let word = |at| field(mad, at).map(u16::from_be_bytes);
        let [kind, a, b, c] = field(mad, 56)?;
        (word(16)? == NOTICE && kind & 0x80 != 0).then_some(())?;
        let (number, issuer_lid, issuer_gid) =
            (word(60)?, word(62)?, field::<16>(mad, 120)?.into());
        let (gid, lid) = match number {
            64..=67 => (field::<16>(mad, 72)?.into(), None),
            144 | 145 => (issuer_gid, word(68)),
            _ => (issuer_gid, Some(issuer_lid)),
        };
        Some(Self {
            number,
            severity: kind & 0x7f,
            producer: u32::from_be_bytes([0, a, b, c]),
            issuer_lid,
            issuer_gid,
            gid,
            lid,
            capability_mask: field(mad, 72).map(u32::from_be_bytes).filter(|_| number == 144),
            system_image_guid: field(mad, 72).map(u64::from_be_bytes).filter(|_| number == 145),
            details: field::<54>(mad, 66)?.into(),
        })
    }

    /// A notice as the administrator would send it, for tests.
    #[doc(hidden)]
    pub fn about(number: u16, gid: Ipv6Addr) -> Option<Self> {
        Self::read(&mad_of(&[
            (16, &NOTICE.to_be_bytes()),
            (56, &[0x83]),
            (60, &number.to_be_bytes()),
            (72, &gid.octets()),
        ]))
    }
}

/// Zeros, but for these bytes at these places.
pub fn mad_of(fields: &[(usize, &[u8])]) -> Mad {
    let mut mad = [0; 256];
    fields.iter().for_each(|(at, bytes)| mad[*at..][..bytes.len()].copy_from_slice(bytes));
    mad
}

/// It is unfiltered, because the administrator would match a GID or a LID with the issuer's. To
/// take a registration back, every other field must be the same.
pub fn inform_info(trap: u16, subscribe: bool, transaction: u32) -> Mad {
    const ANY: [u8; 3] = [0xff; 3];
    mad_of(&[
        (0, &[1, ADMINISTRATION, 2, SET]),
        (12, &transaction.to_be_bytes()),
        (16, &INFORM_INFO.to_be_bytes()),
        (72, &ANY[..2]),
        (78, &[1, subscribe.into()]),
        (80, &ANY[..2]),
        (82, &trap.to_be_bytes()),
        // Reports go to QP 1, which has a second to answer.
        (84, &[0, 0, 1, 18]),
        (89, &ANY),
    ])
}

/// The transaction that this answers, and its status. The kernel owns the upper half of the id.
pub fn answer_in(mad: &[u8]) -> Option<(u32, u16)> {
    Some((u32::from_be_bytes(field(mad, 12)?), u16::from_be_bytes(field(mad, 4)?)))
}

impl fmt::Display for Trap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { number, gid, issuer_lid, .. } = self;
        let lid = self.lid.unwrap_or_default();
        write!(f, "trap {number}: ")?;
        match (*number, self.capability_mask, self.system_image_guid) {
            (Self::PORT_IN_SERVICE, ..) => write!(f, "port {gid} is in service"),
            (Self::PORT_GONE, ..) => write!(f, "port {gid} is gone"),
            (Self::GROUP_CREATED, ..) => write!(f, "group {gid} was created"),
            (Self::GROUP_DELETED, ..) => write!(f, "group {gid} was deleted"),
            (_, Some(mask), _) => write!(f, "LID {lid} has the capabilities {mask:#010x}"),
            (.., Some(guid)) => write!(f, "LID {lid} has the system image GUID {guid:#018x}"),
            _ => write!(f, "{:02x?}", self.details),
        }?;
        write!(f, ", says LID {issuer_lid}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_or_foreign_notice_is_refused() {
        let whole = mad_of(&[
            (16, &[0, 2]),
            (56, &[0x84, 0, 0, 1, 0, 144, 0, 9]),
            (68, &[0, 4, 0, 0, 0, 0, 0, 2]),
        ]);
        let trap = Trap::read(&whole).unwrap();
        assert_eq!(
            (trap.number, trap.issuer_lid, trap.lid, trap.capability_mask),
            (144, 9, Some(4), Some(2))
        );
        assert!((0..136).all(|len| Trap::read(&whole[..len]).is_none()));
        for (at, byte) in [(17, 3), (56, 0x04)] {
            let mut other = whole;
            other[at] = byte;
            assert_eq!(Trap::read(&other), None);
        }
    }
}
