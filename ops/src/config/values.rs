//! Parses single values as people write them: addresses, times, sizes, rates and lists.
//!
//! The `parse_` functions take text, and serve the command line and the API as well as the
//! configuration. The others take a TOML value. Each error says what to write instead, and the
//! caller adds where the value stood.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use jiff::{Span, SpanRelativeTo, SpanRound, Unit};
use toml_edit::Value;

/// A value, or what to write instead of its text.
pub(super) type Parsed<T> = Result<T, String>;

/// The longest that a request may be set to wait, and the longest time between resends.
pub(super) const DAY: Duration = Duration::from_secs(86_400);
/// The longest time that can be written. Adding a century to a clock cannot overflow it.
pub(super) const LONGEST: Duration = Duration::from_secs(100 * 365 * 86_400);

/// An address to listen on, or `none`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Listen(pub(crate) Option<SocketAddr>);

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Parsed<Self> {
        if text.eq_ignore_ascii_case("none") {
            Ok(Self(None))
        } else {
            parse_socket(text).map(Some).map(Self)
        }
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

/// The format of the server's log.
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

/// Parses an address to listen on, which is `IP:PORT` or `localhost:PORT`.
pub(crate) fn parse_socket(text: &str) -> Parsed<SocketAddr> {
    let local = text
        .strip_prefix("localhost:")
        .and_then(|port| Some((Ipv4Addr::LOCALHOST, port.parse().ok()?).into()));
    local.or(text.parse().ok()).ok_or_else(|| {
        format!("{text:?} is no address to listen on; write IP:PORT, such as 127.0.0.1:7400")
    })
}

/// Checks a `HOST:PORT` that is to be dialled. The host is resolved at each dial, and not now.
pub(crate) fn parse_address(text: &str) -> Parsed<String> {
    let is_host = |host: &str| match host
        .strip_prefix('[')
        .and_then(|inner| inner.strip_suffix(']'))
    {
        Some(inner) => inner.split('%').next().is_some_and(|ip| ip.parse::<Ipv6Addr>().is_ok()),
        None => {
            !host.is_empty()
                && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        }
    };
    match text.rsplit_once(':') {
        Some((host, port)) if is_host(host) && port.parse::<u16>().is_ok_and(|port| port > 0) => {
            Ok(text.to_owned())
        }
        _ => Err(format!(
            "{text:?} is no address; write HOST:PORT, such as north.example:7400 or \
             [2001:db8::1]:7400"
        )),
    }
}

/// Checks the base URL of a server's API, and gives it with no closing slash.
pub(crate) fn parse_url(text: &str) -> Parsed<String> {
    match reqwest::Url::parse(text) {
        Ok(url) if ["http", "https"].contains(&url.scheme()) && url.query().is_none() => {
            Ok(url.as_str().trim_end_matches('/').into())
        }
        _ => {
            Err("write http://HOST:PORT or https://HOST:PORT, with the server's api.listen".into())
        }
    }
}

/// Parses a time of at most [`LONGEST`]. Only 0 needs no unit, and a day is 24 hours.
pub(crate) fn parse_duration(text: &str) -> Parsed<Duration> {
    let text = text.trim().to_ascii_lowercase();
    let span = if text == "0" { Ok(Span::new()) } else { text.parse::<Span>() };
    let signed = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours())).ok();
    let duration = signed
        .and_then(|signed| Duration::try_from(signed).ok())
        .filter(|duration| *duration <= LONGEST);
    duration
        .ok_or_else(|| "write a time with its unit, such as \"90s\", \"1h 30m\" or \"7d\"".into())
}

/// Parses a size of at least one byte.
pub(crate) fn parse_size(text: &str) -> Parsed<u64> {
    size(&text.into(), 1..=u64::MAX)
}

/// A time as it would be written in the file, such as `7d` or `1h 30m`.
pub(crate) fn duration_text(duration: Duration) -> String {
    let in_days = SpanRound::new().largest(Unit::Day).days_are_24_hours();
    let span = Span::try_from(duration).and_then(|span| span.round(in_days));
    span.map_or_else(|_| format!("{}s", duration.as_secs()), |span| format!("{span:#}"))
}

/// A string, without the spaces around it.
pub(super) fn text(value: &Value) -> Parsed<&str> {
    value.as_str().map(str::trim).ok_or_else(|| "write it as text, in quotes".into())
}

/// A string, parsed as a `T`.
pub(super) fn parsed<T: FromStr<Err: fmt::Display>>(value: &Value) -> Parsed<T> {
    text(value)?.parse().map_err(|error: T::Err| error.to_string())
}

/// A list whose items are parsed by `item`. One item alone needs no brackets.
pub(super) fn list<T>(value: &Value, item: impl Fn(&Value) -> Parsed<T>) -> Parsed<Vec<T>> {
    match value.as_array() {
        Some(items) if items.len() > tidepost_wire::limits::PATTERNS => {
            Err("a list holds at most 1024 items".into())
        }
        Some(items) => items.iter().map(item).collect(),
        None => Ok(vec![item(value)?]),
    }
}

/// The hash of a token. The error does not quote the value, which may be the secret itself.
pub(super) fn hash(value: &Value) -> Parsed<blake3::Hash> {
    text(value)?.parse().map_err(|_| {
        "write the BLAKE3 hash of the secret as 64 hex digits, and never the secret".into()
    })
}

pub(super) fn flag(value: &Value) -> Parsed<bool> {
    value.as_bool().ok_or_else(|| "write true or false, with no quotes".into())
}

pub(super) fn duration(value: &Value, allowed: RangeInclusive<Duration>) -> Parsed<Duration> {
    // Any other value that is no string gets the error for empty text, which shows how to write
    // one.
    let text = if value.as_integer() == Some(0) { "0" } else { value.as_str().unwrap_or_default() };
    within(parse_duration(text)?, allowed, |limit| {
        jiff::SignedDuration::try_from(limit).map_or(String::new(), |limit| format!("{limit:#}"))
    })
}

/// A time of at least a millisecond, since a timer of zero would spin.
pub(super) fn timer(value: &Value) -> Parsed<Duration> {
    duration(value, Duration::from_millis(1)..=LONGEST)
}

/// A number of bytes, written as a whole number or as a string with a unit.
pub(super) fn size(value: &Value, allowed: RangeInclusive<u64>) -> Parsed<u64> {
    let bytes = match value.as_integer() {
        Some(bytes) => u64::try_from(bytes).ok(),
        None => value
            .as_str()
            .and_then(|text| text.trim().parse::<ByteSize>().ok())
            .map(|size| size.as_u64()),
    };
    within(bytes.ok_or("write a size, such as \"512 KiB\" or \"10 GiB\"")?, allowed, |limit| {
        ByteSize(limit).to_string()
    })
}

/// A rate in bytes a second, written as a size with or without `/s`, or in bits.
pub(super) fn rate(value: &Value) -> Parsed<u64> {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_ascii_lowercase);
    let text = text.trim().trim_end_matches("/s").trim_end();
    let in_bits =
        text.strip_suffix("bit").or(text.strip_suffix("bits")).or(text.strip_suffix("bps"));
    let amount = in_bits.unwrap_or(text).trim().parse::<ByteSize>();
    let amount =
        amount.map_err(|_| "write a rate, such as \"500 KiB/s\" or \"2 Mbit/s\"")?.as_u64();
    let bytes = if in_bits.is_some() { amount / 8 } else { amount };
    within(bytes, 100..=u64::MAX, |limit| format!("{limit} bytes a second"))
}

pub(super) fn number(value: &Value, allowed: RangeInclusive<u64>) -> Parsed<u64> {
    let number = value.as_integer().and_then(|number| u64::try_from(number).ok());
    within(number.ok_or("write a whole number, with no quotes")?, allowed, |limit| {
        limit.to_string()
    })
}

/// Fails unless `value` is `allowed`. The error gives the limit in the words of `show`.
fn within<T: PartialOrd + Copy>(
    value: T,
    allowed: RangeInclusive<T>,
    show: impl Fn(T) -> String,
) -> Parsed<T> {
    if value < *allowed.start() {
        Err(format!("the least allowed is {}", show(*allowed.start())))
    } else if value > *allowed.end() {
        Err(format!("the most allowed is {}", show(*allowed.end())))
    } else {
        Ok(value)
    }
}
