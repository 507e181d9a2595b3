//! Parses and prints the address of a cluster's role log, the external store that records who its
//! coordinator is. `--roles` and `cluster.roles` give the address.
//!
//! The address names either a stream on a witness, which is another Tidepost server, or a key in
//! etcd. It never holds a secret, since it is shown in the status and shared with new members. So a
//! user or a password in it is refused, with an error that does not repeat them.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use reqwest::Url;
use tidepost_wire::{StreamName, StreamRef};

use crate::base::url::{escaped, is_cleartext};

/// The remedy that ends most errors here.
const FORMS: &str = "write http(s)://HOST:PORT/v1/stream/NAME for a witness, or \
                     etcd://HOST:PORT[,HOST:PORT]/KEY";
/// What stands between a witness's address and the name of the stream.
const STREAM_ROUTE: &str = "/v1/stream/";
/// The most members of etcd that an address may name.
const MAX_ENDPOINTS: usize = 16;
/// The longest key in etcd.
const MAX_KEY_BYTES: usize = 1024;

/// The address of a role log: `http(s)://…/v1/stream/NAME` or `etcd://HOST:PORT[,HOST:PORT]…/KEY`.
#[derive(Clone, Debug, PartialEq)]
pub struct RolesUrl(pub(super) Backend);

/// The store that holds a role log, and where in it the log is.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Backend {
    Witness {
        /// All of the URL that comes before the route, with any prefix of a proxy.
        server: String,
        /// The stream's name, not escaped.
        stream: String,
    },
    Etcd {
        /// The `HOST:PORT` of each member of etcd. There is at least one.
        endpoints: Vec<String>,
        key: String,
    },
}

impl RolesUrl {
    /// Whether the witness's token would cross a network without TLS.
    pub(crate) fn exposes_token(&self) -> bool {
        matches!(&self.0, Backend::Witness { server, .. } if is_cleartext(server))
    }

    /// Whether this is an etcd of which some member is not on loopback.
    pub(crate) fn is_distant_etcd(&self) -> bool {
        let is_distant = |endpoint: &String| is_cleartext(&format!("http://{endpoint}"));
        matches!(&self.0, Backend::Etcd { endpoints, .. } if endpoints.iter().any(is_distant))
    }
}

impl FromStr for RolesUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let backend = match text.split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("etcd") => parse_etcd(rest)?,
            _ => parse_witness(text)?,
        };
        Ok(Self(backend))
    }
}

fn parse_witness(text: &str) -> Result<Backend, String> {
    let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let url = url.ok_or_else(|| format!("that is not the URL of a role log; {FORMS}"))?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err(
            "a witness takes no user or password; leave them out, and set TIDEPOST_ROLES_TOKEN"
                .into(),
        );
    }
    if url.query().is_some() || url.fragment().is_some() {
        return Err(
            "a witness's URL ends with its stream; leave out the '?' or '#' and what follows"
                .into(),
        );
    }
    let (prefix, stream) = url
        .path()
        .split_once(STREAM_ROUTE)
        .ok_or_else(|| format!("that URL names no stream; {FORMS}"))?;
    if prefix.ends_with('/') {
        return Err(format!("that URL has a '/' too many before {STREAM_ROUTE}; {FORMS}"));
    }
    let stream = percent_decode_str(stream).decode_utf8();
    let stream =
        stream.map_err(|_| "the stream's name is not text; write it as percent-encoded UTF-8")?;
    let checked = if stream.contains('@') {
        stream.parse::<StreamRef>().map(|stream| stream.to_string())
    } else {
        stream.parse::<StreamName>().map(|_| stream.to_string())
    };
    let server = url.origin().ascii_serialization() + prefix;
    Ok(Backend::Witness { server, stream: checked.map_err(|error| error.to_string())? })
}

/// Parses what follows `etcd://`.
fn parse_etcd(text: &str) -> Result<Backend, String> {
    let (endpoints, key) = text.split_once('/').unwrap_or((text, ""));
    if !(1..=MAX_KEY_BYTES).contains(&key.len()) || key.contains(char::is_control) {
        return Err(format!(
            "etcd needs a key of 1 to {MAX_KEY_BYTES} bytes, with no control character; {FORMS}"
        ));
    }
    let endpoints = endpoints.split(',').map(parse_endpoint).collect::<Result<Vec<_>, _>>()?;
    if endpoints.len() > MAX_ENDPOINTS {
        return Err(format!("that is more than {MAX_ENDPOINTS} members of etcd; name fewer"));
    }
    Ok(Backend::Etcd { endpoints, key: key.into() })
}

fn parse_endpoint(text: &str) -> Result<String, String> {
    if text.contains('@') {
        return Err(
            "the address holds no user or password; give --roles-user and --roles-password-file"
                .into(),
        );
    }
    let port = text
        .rsplit_once(':')
        .and_then(|(_, port)| port.parse::<u16>().ok())
        .filter(|port| *port > 0);
    let url = Url::parse(&format!("http://{text}"))
        .ok()
        .filter(|url| url.port_or_known_default() == port);
    match url.as_ref().and_then(Url::host_str).zip(port) {
        Some((host, port)) => Ok(format!("{host}:{port}")),
        None => Err(format!("{text:?} is not the HOST:PORT of a member of etcd; {FORMS}")),
    }
}

impl fmt::Display for RolesUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Backend::Witness { server, stream } => {
                write!(f, "{server}{STREAM_ROUTE}{}", escaped(stream))
            }
            Backend::Etcd { endpoints, key } => write!(f, "etcd://{}/{key}", endpoints.join(",")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_reads_back_as_it_is_shown() {
        for text in [
            "http://127.0.0.1:7401/v1/stream/roles/north",
            "https://witness.example/behind/v1/stream/r%C3%B4les@witness",
            "etcd://a.example:2379,[::1]:80,127.0.0.1:2381/tidepost/north",
            "etcd://a.example:2379//north",
        ] {
            assert_eq!(text.parse::<RolesUrl>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn a_bad_address_is_told_what_to_change() {
        for (text, words) in [
            ("", "not the URL of a role log"),
            ("witness:7401/v1/stream/a", "not the URL of a role log"),
            ("http://witness:7401", "names no stream"),
            ("http://witness:7401/v1/stream/", "stream name"),
            ("http://witness:7401/v1/stream/%ff", "UTF-8"),
            ("http://witness:7401/v1/stream/a?create=true", "leave out"),
            ("http://me:secret@witness/v1/stream/a", "TIDEPOST_ROLES_TOKEN"),
            ("etcd://me:secret@a:1/key", "--roles-user"),
            ("etcd://a:2379", "needs a key"),
            ("etcd://a/key", "HOST:PORT of a member"),
            ("etcd://a:1,/key", "HOST:PORT of a member"),
            ("etcd://a:99999/key", "HOST:PORT of a member"),
        ] {
            let error = text.parse::<RolesUrl>().unwrap_err();
            assert!(error.contains(words) && !error.contains("secret"), "{text}: {error}");
        }
    }
}
