//! Replaces the port numbers that a page of the manual prints with free ones, so that its commands
//! can run beside other tests and beside a real server.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;

use regex_lite::{Captures, Regex};

/// The ports to choose from. They lie below those that systems give out for port 0, so that no
/// other test gets one while its server is stopped.
const CHOICE: Range<u16> = 7500..10_000;

/// For each printed port, a UDP socket with the number of its stand-in. That keeps other runs of
/// these tests off it.
#[derive(Default)]
pub(super) struct Ports(BTreeMap<String, UdpSocket>);

impl Ports {
    pub(super) fn rewrite(&mut self, text: &str) -> String {
        let stand_in = |address: &Captures<'_>| {
            self.0.entry(address[0].into()).or_insert_with(claim).local_addr().unwrap().to_string()
        };
        Regex::new(r"127\.0\.0\.1:\d+").unwrap().replace_all(text, stand_in).into()
    }
}

fn claim() -> UdpSocket {
    let is_free = |claim: &UdpSocket| TcpListener::bind(claim.local_addr().unwrap()).is_ok();
    let mut claims = CHOICE.filter_map(|port| UdpSocket::bind((Ipv4Addr::LOCALHOST, port)).ok());
    claims.find(is_free).expect("a port is free")
}
