//! Questions to the kernel about its links, routes and neighbours, as rtnetlink(7) describes them.

use std::io::{self, Read};
use std::iter;
use std::net::IpAddr;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

/// The size of `nlmsghdr`.
const MESSAGE_HEADER_BYTES: usize = 16;
/// The size of `nlattr`.
const ATTRIBUTE_HEADER_BYTES: usize = 4;
const ALIGNMENT: usize = 4;
/// The kernel puts at most 32 KiB in one datagram of a dump.
const DATAGRAM_BYTES: usize = 64 << 10;
const ANSWER_LIMIT: Duration = Duration::from_secs(2);

/// Sends one request, and gives the body of each message of the answer.
pub(crate) fn ask(kind: u16, flags: libc::c_int, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    let protocol = Some(libc::NETLINK_ROUTE.into());
    let mut socket = Socket::new(Domain::from(libc::AF_NETLINK), Type::RAW, protocol)?;
    socket.set_read_timeout(Some(ANSWER_LIMIT))?;

    // Every answer then has a last message: the end of a dump, or the acknowledgement.
    let flags = (flags | libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
    let mut request = Vec::new();
    request.extend(((MESSAGE_HEADER_BYTES + body.len()) as u32).to_ne_bytes());
    request.extend(kind.to_ne_bytes());
    request.extend(flags.to_ne_bytes());
    request.resize(MESSAGE_HEADER_BYTES, 0);
    request.extend(body);
    socket.send(&request)?;

    let mut bodies = Vec::new();
    let mut datagram = vec![0; DATAGRAM_BYTES];
    loop {
        let length = socket.read(&mut datagram)?;
        for (kind, body) in messages(&datagram[..length]) {
            if !matches!(kind.into(), libc::NLMSG_DONE | libc::NLMSG_ERROR) {
                bodies.push(body.to_vec());
                continue;
            }
            return match u32_at(body, 0).unwrap_or(0).cast_signed() {
                0 => Ok(bodies),
                negated => Err(io::Error::from_raw_os_error(negated.wrapping_neg())),
            };
        }
    }
}

/// The kind and the body of each message in a datagram.
fn messages(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    iter::from_fn(move || {
        let length = u32_at(bytes, 0)? as usize;
        let kind = u16_at(bytes, 4)?;
        let body = bytes.get(MESSAGE_HEADER_BYTES..length)?;
        bytes = after(bytes, length);
        Some((kind, body))
    })
}

/// The value of one of the attributes that follow the first `header_bytes` of `body`.
pub(crate) fn attribute(body: &[u8], header_bytes: usize, wanted: u16) -> Option<&[u8]> {
    let mut bytes = body.get(header_bytes..)?;
    loop {
        let length = usize::from(u16_at(bytes, 0)?);
        let kind = u16_at(bytes, 2)? & libc::NLA_TYPE_MASK as u16;
        let value = bytes.get(ATTRIBUTE_HEADER_BYTES..length)?;
        if kind == wanted {
            return Some(value);
        }
        bytes = after(bytes, length);
    }
}

/// Adds an attribute to the body of a request.
pub(crate) fn push_attribute(body: &mut Vec<u8>, kind: u16, value: &[u8]) {
    body.extend(((ATTRIBUTE_HEADER_BYTES + value.len()) as u16).to_ne_bytes());
    body.extend(kind.to_ne_bytes());
    body.extend(value);
    body.resize(body.len().next_multiple_of(ALIGNMENT), 0);
}

/// What follows an item of that length, and its padding.
fn after(bytes: &[u8], length: usize) -> &[u8] {
    let next = length.next_multiple_of(ALIGNMENT);
    bytes.get(next..).unwrap_or_default()
}

pub(crate) fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

pub(crate) fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// The number of an address's family.
pub(crate) fn family(address: IpAddr) -> u8 {
    match address {
        IpAddr::V4(_) => libc::AF_INET as u8,
        IpAddr::V6(_) => libc::AF_INET6 as u8,
    }
}

/// An address as attributes hold it.
pub(crate) fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_bytes_give_only_items_that_fit(
            bytes in vec(prop_oneof![3 => Just(0), 1 => 0..40_u8], 0..200),
        ) {
            let sizes = messages(&bytes).map(|(_, body)| MESSAGE_HEADER_BYTES + body.len());
            prop_assert!(sizes.sum::<usize>() <= bytes.len());
            if let Some(value) = attribute(&bytes, 0, 0) {
                prop_assert!(ATTRIBUTE_HEADER_BYTES + value.len() <= bytes.len());
            }
        }
    }

    #[test]
    fn attributes_are_found_past_padding_and_never_in_a_cut_message() {
        let mut body = vec![0; 8];
        push_attribute(&mut body, 1, b"odd");
        push_attribute(&mut body, 2 | libc::NLA_F_NESTED as u16, b"12345678");
        assert_eq!(attribute(&body, 8, 1), Some(&b"odd"[..]));
        assert_eq!(attribute(&body, 8, 2), Some(&b"12345678"[..]));
        assert_eq!(attribute(&body, 8, 3), None);
        for length in 0..body.len() {
            assert_eq!(attribute(&body[..length], 8, 2), None);
        }
    }

    #[test]
    fn a_length_of_zero_ends_the_reading() {
        assert_eq!(attribute(&[0; 64], 0, 1), None);
        assert_eq!(messages(&[0; 64]).count(), 0);
    }

    #[test]
    fn the_kernels_refusal_is_an_error() {
        let mut no_such_link = vec![0; 16];
        no_such_link[4..8].copy_from_slice(&i32::MAX.to_ne_bytes());
        let error = ask(libc::RTM_GETLINK, 0, &no_such_link).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::ENODEV));
    }
}
