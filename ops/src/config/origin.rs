//! Parses the items of `api.cors_origins`, which name the web pages that may call the API.
//!
//! Each is stored as a browser writes its `Origin` header, so that the API can compare plain text.
//! An item with a path or a wildcard in it could never match, and is refused.

use std::str::FromStr;

use reqwest::Url;

/// An item of `api.cors_origins`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Origin {
    /// `*`, which allows every page.
    Any,
    /// One origin, in lower case, with no default port and no closing slash.
    Exactly(String),
}

impl FromStr for Origin {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text == "*" {
            return Ok(Self::Any);
        }
        normalized(text).map(Self::Exactly).ok_or_else(|| {
            format!(
                "{text:?} is no origin; write one with no path, such as \"https://app.example\", \
                 or \"*\" alone"
            )
        })
    }
}

/// The origin as a browser writes it, unless `text` holds anything more than an origin.
fn normalized(text: &str) -> Option<String> {
    if text.contains('*') {
        return None;
    }
    let url = Url::parse(text).ok()?;
    let port = url.port().map_or(String::new(), |port| format!(":{port}"));
    let origin = format!("{}://{}{port}", url.scheme(), url.host_str()?);
    (url.as_str().trim_end_matches('/') == origin).then_some(origin)
}
