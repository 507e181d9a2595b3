//! Two ends that speak no protocol in common. Each learns what the other speaks, so that both operators can be told.
//!
//! TLS alone would end the handshake with an alert, before either key is shown and without a word of what would have
//! been accepted. So an end that is offered only Tidepost protocols which it does not speak finishes the handshake with
//! none chosen, writes the names of its own with spaces between them, and closes. No later release may change this.

use std::{fmt, io};

use tidepost_wire::PublicKey;

/// How the name of each of our protocols starts, in every release.
const FAMILY: &str = "tidepost";
/// What is read of the other end's list.
pub(super) const LIST_BYTES: usize = 256;

/// Names of protocols, such as `tidepost/1`, in a form that is safe to show.
#[derive(Debug, Clone)]
pub(super) struct Protocols(Vec<String>);

impl Protocols {
    /// Leaves out all that are not Tidepost's.
    pub(super) fn among<'a>(names: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let (names, mut bytes) = (names.into_iter().filter_map(|name| str::from_utf8(name).ok()), 0);
        let ours = names.filter(|name| name.starts_with(FAMILY) && name.bytes().all(|byte| byte.is_ascii_graphic()));
        let fits = |name: &&str| {
            bytes += name.len();
            bytes <= LIST_BYTES
        };
        Self(ours.take_while(fits).map(String::from).collect())
    }

    pub(super) fn from_list(list: &[u8]) -> Self {
        Self::among(list.split(u8::is_ascii_whitespace))
    }

    pub(super) fn to_list(&self) -> String {
        self.0.join(" ")
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn versions(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().filter_map(|name| name.split_once('/').and_then(|(kind, n)| Some((kind, n.parse().ok()?))))
    }
}

impl fmt::Display for Protocols {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join(", "))
    }
}

/// Why a handshake gave no connection, as it travels inside an [`io::Error`].
#[derive(Debug, thiserror::Error)]
#[error("it speaks {theirs}, and this end speaks {ours}; {}", self.remedy())]
pub(crate) struct Mismatch {
    /// That which the other end has proved.
    pub(crate) key: PublicKey,
    pub(super) ours: Protocols,
    pub(super) theirs: Protocols,
}

impl Mismatch {
    /// The reason under which it is counted.
    pub(crate) const REASON: &str = "version";

    pub(crate) fn inside(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }

    fn remedy(&self) -> &'static str {
        let is_newer = |(kind, theirs)| Some(theirs > self.ours.versions().find(|(ours, _)| *ours == kind)?.1);
        match self.theirs.versions().find_map(is_newer) {
            Some(true) => "upgrade tidepost here",
            Some(false) => "upgrade tidepost there",
            None => "check the address that is dialled, since peers and the members of a cluster have separate ports",
        }
    }
}
