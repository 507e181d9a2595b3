//! Parses and prints an offset: a read position in a stream, as the Durable Streams protocol (the
//! HTTP API under `/v1/stream`) passes it to and from clients.
//!
//! Clients treat an offset as opaque text, but may compare two, so the text of one stream's offsets
//! sorts as their records do. An offset means the same at every server. It names the incarnation
//! (one lifetime of the stream's name) and the version (the number of the last record read).
//! Usually it also has part of the history hash, a hash chain over all writes up to that version.

use std::fmt;

use tidepost_wire::{Hash, Incarnation, Tail};

/// The point just after one version of a stream, in one history of that stream.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Offset {
    pub(crate) incarnation: Incarnation,
    pub(crate) version: u64,
    /// The first 8 bytes of the history hash at `version`. A restore or a repair can give the same
    /// version to other records, and this tells the two apart. It is absent at version 0, where
    /// there is no history, and in an offset from a server that did not know the hash.
    pub(crate) history: Option<u64>,
}

impl Offset {
    /// The start of whichever stream has the name. It stands for `-1`, which the protocol forbids a
    /// server to give out.
    pub(crate) const START: Self = Self { incarnation: Incarnation(0), version: 0, history: None };

    pub(crate) fn new(incarnation: Incarnation, version: u64, hash: Option<Hash>) -> Self {
        Self { incarnation, version, history: hash.filter(|_| version > 0).map(start_of) }
    }

    /// The offset at the end of a stream.
    pub(crate) fn of(tail: Tail, hash: Option<Hash>) -> Self {
        Self::new(tail.incarnation, tail.version, hash)
    }

    /// Reads what `Display` writes: two or three fields of fixed width, joined by `_`.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (incarnation, version, history) = match text.split('_').collect::<Vec<_>>()[..] {
            [incarnation, version] => (incarnation, version, None),
            [incarnation, version, history] => (incarnation, version, Some(hex(history)?)),
            _ => return None,
        };
        if version.len() != 20 {
            return None;
        }
        let version = version.parse().ok()?;
        Some(Self { incarnation: Incarnation(hex(incarnation)?), version, history })
    }

    /// Whether the two offsets are known to be of different histories. Both must be at one version.
    pub(crate) fn contradicts(&self, other: &Self) -> bool {
        assert_eq!(self.version, other.version, "hashes are compared only at one version");
        self.history.zip(other.history).is_some_and(|(ours, theirs)| ours != theirs)
    }
}

fn start_of(hash: Hash) -> u64 {
    u64::from_be_bytes(hash.prefix())
}

/// Reads a field of exactly 16 hexadecimal digits.
fn hex(digits: &str) -> Option<u64> {
    if digits.len() != 16 {
        return None;
    }
    u64::from_str_radix(digits, 16).ok()
}

impl fmt::Display for Offset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}_{:020}", self.incarnation.0, self.version)?;
        self.history.map_or(Ok(()), |history| write!(f, "_{history:016x}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offsets_read_back_and_sort_by_version_with_or_without_a_hash() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let incarnation = Incarnation(rng.u64(..));
            let mut offset = || {
                let version = rng.u64(..) >> rng.u32(..64);
                Offset { incarnation, version, history: rng.bool().then(|| rng.u64(..)) }
            };
            let a = offset();
            let b = offset();
            assert_eq!(Offset::parse(&a.to_string()), Some(a));
            assert!(
                a.version == b.version
                    || (a.version < b.version) == (a.to_string() < b.to_string())
            );
            assert_eq!(Offset::parse(&a.to_string()[1..]), None);
            assert_eq!(Offset::parse(&format!("{a}_")), None);
        }
    }
}
