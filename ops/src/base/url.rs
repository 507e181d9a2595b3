//! Escapes text for a URL, and tells whether a URL leaves this machine.
//!
//! The tests for loopback decide where a token may be sent without TLS, and which requests are
//! served without one. They look only at the text and resolve no name, and whatever is not plainly
//! loopback counts as remote.

use std::net::IpAddr;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

/// The bytes to percent-encode. `/` and `@` stay, so that a stream's name remains readable.
const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'/').remove(b'@');

/// Percent-encodes text for a path or a query.
pub(crate) fn escaped(text: impl ToString) -> String {
    utf8_percent_encode(&text.to_string(), ESCAPED).to_string()
}

/// Whether the host of a URL is `localhost` or a loopback address.
pub(crate) fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

/// Whether a request to this URL would cross a network without TLS. A malformed URL counts as one
/// that would.
pub(crate) fn is_cleartext(url: &str) -> bool {
    !reqwest::Url::parse(url)
        .is_ok_and(|url| url.scheme() == "https" || url.host_str().is_some_and(is_loopback))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_tls_and_loopback_are_not_cleartext() {
        for url in
            ["https://north.example", "http://LOCALHOST:1", "http://127.0.0.2", "http://[::1]:1"]
        {
            assert!(!is_cleartext(url), "{url}");
        }
        for url in ["http://north.example", "http://localhost.example", "http://192.0.2.1", "north"]
        {
            assert!(is_cleartext(url), "{url}");
        }
    }
}
