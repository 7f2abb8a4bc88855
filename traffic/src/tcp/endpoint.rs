//! Where each end listens, and what the two tell each other through the coordinator.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpListener};

use fleet_platform::neighbours::{self, ArpSetup};
use fleet_platform::tcp;
use fleet_proto::ending::Kind;
use fleet_proto::{Ending, Flow, ListenRange};

use crate::FlowEnd;
use crate::secret::Secret;

const ARP_SETUPS: [(ArpSetup, &str); 3] = [
    (ArpSetup::Plain, "plain"),
    (ArpSetup::Flux, "flux"),
    (ArpSetup::Ignores, "ignores"),
];

/// What one end tells the other.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Endpoint {
    pub address: SocketAddr,
    /// What the other end has to show.
    pub secret: Secret,
    pub arp: ArpSetup,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = ARP_SETUPS.iter().find(|(setup, _)| *setup == self.arp);
        let arp = named.map_or("", |(_, name)| name);
        write!(out, "{} {} {arp}", self.address, self.secret)
    }
}

impl Endpoint {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split(' ');
        let address = fields.next()?.parse().ok()?;
        let secret = fields.next()?.parse().ok()?;
        let arp = fields.next()?;
        let (arp, _) = ARP_SETUPS.into_iter().find(|(_, name)| *name == arp)?;
        Some(Self {
            address,
            secret,
            arp,
        })
    }
}

/// Both ends of a flow.
pub(super) struct Endpoints {
    pub own: Endpoint,
    pub partner: Endpoint,
}

impl Endpoints {
    /// Opens this end's listener, and waits until the partner has opened its own.
    pub(super) fn listen_and_meet(end: &FlowEnd<'_>) -> Result<(TcpListener, Self), Ending> {
        let own_ip = ip_of(&end.flow.address)?;
        let partner_ip = ip_of(&end.flow.partner_address)?;
        let (listener, address) = listen(end.flow, own_ip)?;
        let own = Endpoint {
            address,
            secret: Secret::new()?,
            arp: neighbours::arp_setup(&end.flow.port, own_ip, partner_ip),
        };

        let members = end.agent.meet(own.to_string());
        let partner = match &members[..] {
            [_, second] if end.sends_first() => Endpoint::parse(second),
            [first, _] => Endpoint::parse(first),
            _ => None,
        };
        let partner = partner.ok_or_else(|| failed("the partner did not say where it listens"))?;
        let offered_ip = partner.address.ip();
        if offered_ip != partner_ip {
            return Err(failed(format!(
                "the partner listens on {offered_ip}, and this flow may only reach {partner_ip}"
            )));
        }
        Ok((listener, Self { own, partner }))
    }

    /// A clause on how either node's own set-up can misdirect the flow.
    pub(super) fn arp_warning(&self) -> Option<String> {
        let ends = [self.partner, self.own];
        let odd = ends.iter().find(|end| end.arp != ArpSetup::Plain)?;
        let ip = odd.address.ip();
        Some(format!(
            "the node of {ip} has another interface in that subnet or on that route, which needs \
             arp_ignore=1, arp_announce=2 and a routing rule for each source address"
        ))
    }
}

fn failed(detail: impl Into<String>) -> Ending {
    Ending::new(Kind::ToolFailed, detail.into())
}

/// Reads an address, with or without the length of its prefix.
fn ip_of(address: &str) -> Result<IpAddr, Ending> {
    let ip = address.split('/').next().unwrap_or_default();
    match ip.parse::<IpAddr>() {
        Ok(ip) if !ip.is_unspecified() && !ip.is_multicast() => Ok(ip),
        _ => Err(failed(format!("{address:?} is not the address of a port"))),
    }
}

/// Listens on the first free port of the flow's range.
fn listen(flow: &Flow, ip: IpAddr) -> Result<(TcpListener, SocketAddr), Ending> {
    let range = flow.listen.unwrap_or(ListenRange::USUAL);
    let mut last_error = io::Error::from(ErrorKind::AddrInUse);
    for port in range.ports() {
        let address = SocketAddr::new(ip, port);
        match tcp::listen(&flow.port, address) {
            Ok(listener) => return Ok((listener, address)),
            Err(error) => last_error = error,
        }
        // A range may begin with ports that only root can have.
        if !matches!(
            last_error.kind(),
            ErrorKind::AddrInUse | ErrorKind::PermissionDenied
        ) {
            break;
        }
    }
    let remedy = match last_error.kind() {
        ErrorKind::AddrInUse => "Give a range with a free port in --listen-ports.",
        ErrorKind::PermissionDenied => {
            "Give ports from 1024 up in --listen-ports. On Linux before 5.7, also give the agent \
             CAP_NET_RAW."
        }
        _ => "Check that the interface still exists and has that address, and run the test again.",
    };
    let name = &flow.port;
    let detail = format!("cannot listen on {ip} of {name}, TCP ports {range}: {last_error}");
    Err(Ending::new(Kind::Setup, detail).with_remedy(remedy))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::tcp::tests::seeded())]

        #[test]
        fn an_endpoint_is_read_back(ip: IpAddr, port: u16, secret: u128, arp in 0..3_usize) {
            let endpoint = Endpoint {
                address: SocketAddr::new(ip, port),
                secret: Secret(secret),
                arp: ARP_SETUPS[arp].0,
            };
            let text = endpoint.to_string();
            prop_assert!(Endpoint::parse(&text) == Some(endpoint));
            for length in 0..text.len() {
                prop_assert!(Endpoint::parse(&text[..length]).is_none());
            }
        }
    }
}
