//! Explains a handshake between two ends that share no protocol version, so that both operators can
//! be told which to upgrade.
//!
//! TLS alone would end the handshake with an alert, before either key is shown and without saying
//! what would have been accepted. So an end that is offered only Tidepost protocols which it does
//! not speak finishes the handshake with none chosen, writes the names of its own with spaces
//! between them, and closes. No later release may change this.

use std::{fmt, io};

use tidepost_wire::PublicKey;

/// How the name of each of our protocols starts, in every release.
const FAMILY: &str = "tidepost";
/// The most bytes that are read or kept of the other end's list.
pub(super) const LIST_BYTES: usize = 256;

/// Names of protocols, such as `tidepost/1`, in a form that is safe to show.
#[derive(Debug, Clone)]
pub(super) struct Protocols(Vec<String>);

impl Protocols {
    /// Keeps the printable names of Tidepost's protocols, up to [`LIST_BYTES`] of them.
    pub(super) fn among<'a>(names: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut kept = Vec::new();
        let mut bytes = 0;
        for name in names.into_iter().filter_map(|name| str::from_utf8(name).ok()) {
            if name.starts_with(FAMILY) && name.bytes().all(|byte| byte.is_ascii_graphic()) {
                bytes += name.len();
                if bytes > LIST_BYTES {
                    break;
                }
                kept.push(name.to_owned());
            }
        }
        Self(kept)
    }

    /// Parses the list that the other end has written.
    pub(super) fn from_list(list: &[u8]) -> Self {
        Self::among(list.split(u8::is_ascii_whitespace))
    }

    /// The list as it is written to the other end.
    pub(super) fn to_list(&self) -> String {
        self.0.join(" ")
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each name as its kind and its version, such as `tidepost-member` and 2.
    fn versions(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().filter_map(|name| {
            name.split_once('/').and_then(|(kind, n)| Some((kind, n.parse().ok()?)))
        })
    }
}

impl fmt::Display for Protocols {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join(", "))
    }
}

/// The error of a handshake with no protocol in common. It travels inside an [`io::Error`].
#[derive(Debug, thiserror::Error)]
#[error("it speaks {theirs}, and this end speaks {ours}; {}", self.remedy())]
pub(crate) struct Mismatch {
    /// The key that the other end has proved.
    pub(crate) key: PublicKey,
    pub(super) ours: Protocols,
    pub(super) theirs: Protocols,
}

impl Mismatch {
    /// The reason under which such refusals are counted.
    pub(crate) const REASON: &str = "version";

    /// The mismatch that `error` carries, if it is one.
    pub(crate) fn inside(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }

    fn remedy(&self) -> &'static str {
        let is_newer =
            |(kind, theirs)| Some(theirs > self.ours.versions().find(|(ours, _)| *ours == kind)?.1);
        match self.theirs.versions().find_map(is_newer) {
            Some(true) => "upgrade tidepost here",
            Some(false) => "upgrade tidepost there",
            None => {
                "check the address that is dialled, since peers and the members of a cluster have separate ports"
            }
        }
    }
}
