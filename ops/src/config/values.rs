//! Values as people write them. Each error says what to write instead.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use jiff::{Span, SpanRelativeTo, SpanRound, Unit};
use toml_edit::Value;

pub(super) type Parsed<T> = Result<T, String>;

/// No timer is set further off than a century.
pub(super) const LONGEST: Duration = Duration::from_secs(100 * 365 * 86_400);

/// An address to listen on, or `none`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Listen(pub(crate) Option<SocketAddr>);

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Parsed<Self> {
        if text.eq_ignore_ascii_case("none") { Ok(Self(None)) } else { parse_socket(text).map(Some).map(Self) }
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(address) => address.fmt(f),
            None => f.write_str("none"),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

impl FromStr for LogFormat {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "text" => Ok(Self::Text),
            "json" => Ok(Self::Json),
            _ => Err("write \"text\" or \"json\""),
        }
    }
}

pub(crate) fn parse_socket(text: &str) -> Parsed<SocketAddr> {
    let local = text.strip_prefix("localhost:").and_then(|port| Some((Ipv4Addr::LOCALHOST, port.parse().ok()?).into()));
    local
        .or(text.parse().ok())
        .ok_or_else(|| format!("{text:?} is no address to listen on; write IP:PORT, such as 127.0.0.1:7400"))
}

/// A peer's address. Its name is resolved at each dial, not now.
pub(crate) fn parse_address(text: &str) -> Parsed<String> {
    let is_host = |host: &str| match host.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')) {
        Some(inner) => inner.split('%').next().is_some_and(|ip| ip.parse::<Ipv6Addr>().is_ok()),
        None => !host.is_empty() && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)),
    };
    match text.rsplit_once(':') {
        Some((host, port)) if is_host(host) && port.parse::<u16>().is_ok_and(|port| port > 0) => Ok(text.to_owned()),
        _ => Err(format!("{text:?} is no address; write HOST:PORT, such as north.example:7400 or [2001:db8::1]:7400")),
    }
}

/// Where an API is.
pub(crate) fn parse_url(text: &str) -> Parsed<String> {
    match reqwest::Url::parse(text) {
        Ok(url) if ["http", "https"].contains(&url.scheme()) && url.query().is_none() => {
            Ok(url.as_str().trim_end_matches('/').into())
        }
        _ => Err("write http://HOST:PORT or https://HOST:PORT, with the server's api.listen".into()),
    }
}

pub(crate) fn parse_duration(text: &str) -> Parsed<Duration> {
    let text = text.trim().to_ascii_lowercase();
    let span = if text == "0" { Ok(Span::new()) } else { text.parse::<Span>() };
    let signed = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours())).ok();
    let duration = signed.and_then(|signed| Duration::try_from(signed).ok()).filter(|duration| *duration <= LONGEST);
    duration.ok_or_else(|| "write a time with its unit, such as \"90s\", \"1h 30m\" or \"7d\"".into())
}

pub(crate) fn parse_size(text: &str) -> Parsed<u64> {
    size(&text.into(), 1..=u64::MAX)
}

/// As it would be written in the file, such as `7d` or `1h 30m`.
pub(crate) fn duration_text(duration: Duration) -> String {
    let in_days = SpanRound::new().largest(Unit::Day).days_are_24_hours();
    let span = Span::try_from(duration).and_then(|span| span.round(in_days));
    span.map_or_else(|_| format!("{}s", duration.as_secs()), |span| format!("{span:#}"))
}

pub(super) fn text(value: &Value) -> Parsed<&str> {
    value.as_str().map(str::trim).ok_or_else(|| "write it as text, in quotes".into())
}

pub(super) fn parsed<T: FromStr<Err: fmt::Display>>(value: &Value) -> Parsed<T> {
    text(value)?.parse().map_err(|error: T::Err| error.to_string())
}

/// A list, or one item alone.
pub(super) fn list<T>(value: &Value, item: impl Fn(&Value) -> Parsed<T>) -> Parsed<Vec<T>> {
    match value.as_array() {
        Some(items) if items.len() > tidepost_wire::limits::PATTERNS => Err("a list holds at most 1024 items".into()),
        Some(items) => items.iter().map(item).collect(),
        None => Ok(vec![item(value)?]),
    }
}

/// The error does not quote the value, which may be a secret that was pasted in its place.
pub(super) fn hash(value: &Value) -> Parsed<blake3::Hash> {
    text(value)?
        .parse()
        .map_err(|_| "write the BLAKE3 hash of the secret as 64 hex digits, and never the secret".into())
}

pub(super) fn flag(value: &Value) -> Parsed<bool> {
    value.as_bool().ok_or_else(|| "write true or false, with no quotes".into())
}

pub(super) fn duration(value: &Value, allowed: RangeInclusive<Duration>) -> Parsed<Duration> {
    let duration = parse_duration(value.as_str().unwrap_or(if value.as_integer() == Some(0) { "0" } else { "" }))?;
    within(duration, allowed, |limit| {
        jiff::SignedDuration::try_from(limit).map_or(String::new(), |limit| format!("{limit:#}"))
    })
}

/// At least a millisecond, since a timer of zero would spin.
pub(super) fn timer(value: &Value) -> Parsed<Duration> {
    duration(value, Duration::from_millis(1)..=LONGEST)
}

pub(super) fn size(value: &Value, allowed: RangeInclusive<u64>) -> Parsed<u64> {
    let bytes = match value.as_integer() {
        Some(bytes) => u64::try_from(bytes).ok(),
        None => value.as_str().and_then(|text| text.trim().parse::<ByteSize>().ok()).map(|size| size.as_u64()),
    };
    within(bytes.ok_or("write a size, such as \"512 KiB\" or \"10 GiB\"")?, allowed, |limit| {
        ByteSize(limit).to_string()
    })
}

/// Bytes a second, written as a size with or without `/s`, or in bits.
pub(super) fn rate(value: &Value) -> Parsed<u64> {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_ascii_lowercase);
    let text = text.trim().trim_end_matches("/s").trim_end();
    let in_bits = text.strip_suffix("bit").or(text.strip_suffix("bits")).or(text.strip_suffix("bps"));
    let bytes = in_bits
        .unwrap_or(text)
        .trim()
        .parse::<ByteSize>()
        .map(|size| size.as_u64() / if in_bits.is_some() { 8 } else { 1 });
    let bytes = bytes.map_err(|_| "write a rate, such as \"500 KiB/s\" or \"2 Mbit/s\"")?;
    within(bytes, 100..=u64::MAX, |limit| format!("{limit} bytes a second"))
}

pub(super) fn number(value: &Value, allowed: RangeInclusive<u64>) -> Parsed<u64> {
    let number = value.as_integer().and_then(|number| u64::try_from(number).ok());
    within(number.ok_or("write a whole number, with no quotes")?, allowed, |limit| limit.to_string())
}

fn within<T: PartialOrd + Copy>(value: T, allowed: RangeInclusive<T>, show: impl Fn(T) -> String) -> Parsed<T> {
    if value < *allowed.start() {
        Err(format!("the least allowed is {}", show(*allowed.start())))
    } else if value > *allowed.end() {
        Err(format!("the most allowed is {}", show(*allowed.end())))
    } else {
        Ok(value)
    }
}
