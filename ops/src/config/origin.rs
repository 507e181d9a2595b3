//! The web pages that may call the API.

use std::str::FromStr;

use reqwest::Url;

/// An item of `api.cors_origins`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Origin {
    Any,
    /// As a browser writes it: in lower case, with no default port and no closing slash.
    Exactly(String),
}

impl FromStr for Origin {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text == "*" {
            return Ok(Self::Any);
        }
        let origin = Url::parse(text).ok().filter(|_| !text.contains('*')).and_then(|url| {
            let port = url.port().map_or(String::new(), |port| format!(":{port}"));
            let origin = format!("{}://{}{port}", url.scheme(), url.host_str()?);
            (url.as_str().trim_end_matches('/') == origin).then_some(origin)
        });
        origin.map(Self::Exactly).ok_or_else(|| {
            format!("{text:?} is no origin; write one with no path, such as \"https://app.example\", or \"*\" alone")
        })
    }
}
