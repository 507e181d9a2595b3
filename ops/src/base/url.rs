//! Escaping text for a URL, and telling whether a URL leaves this machine.

use std::net::IpAddr;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'/').remove(b'@');

/// Text as it stands in a path or a query.
pub(crate) fn escaped(text: impl ToString) -> String {
    utf8_percent_encode(&text.to_string(), ESCAPED).to_string()
}

/// Whether the host of a URL is this machine.
pub(crate) fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

/// Whether a request to this URL would cross a network without TLS.
pub(crate) fn is_cleartext(url: &str) -> bool {
    !reqwest::Url::parse(url).is_ok_and(|url| url.scheme() == "https" || url.host_str().is_some_and(is_loopback))
}
