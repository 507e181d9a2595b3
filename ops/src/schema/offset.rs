//! A Durable Streams offset: opaque to clients, and sorting as the records do.

use std::fmt;

use tidepost_wire::{Hash, Incarnation, Tail};

/// The place after a version of one incarnation of a stream, in one history of it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Offset {
    pub(crate) incarnation: Incarnation,
    pub(crate) version: u64,
    /// The start of the history hash at `version`. A restore or a repair can give the same version to other records,
    /// and this tells the two apart. It is absent at version 0, where the incarnation says all, and in an offset from a
    /// server that did not know the hash.
    pub(crate) history: Option<u64>,
}

impl Offset {
    /// The start of whichever stream has the name. The protocol forbids a server to give out `-1`, which means the same.
    pub(crate) const START: Self = Self { incarnation: Incarnation(0), version: 0, history: None };

    pub(crate) fn new(incarnation: Incarnation, version: u64, hash: Option<Hash>) -> Self {
        Self { incarnation, version, history: hash.filter(|_| version > 0).map(start_of) }
    }

    pub(crate) fn of(tail: Tail, hash: Option<Hash>) -> Self {
        Self::new(tail.incarnation, tail.version, hash)
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (incarnation, version, history) = match text.split('_').collect::<Vec<_>>()[..] {
            [incarnation, version] => (incarnation, version, None),
            [incarnation, version, history] => (incarnation, version, Some(hex(history)?)),
            _ => return None,
        };
        let version = Some(version).filter(|digits| digits.len() == 20)?.parse().ok()?;
        Some(Self { incarnation: Incarnation(hex(incarnation)?), version, history })
    }

    /// Whether the two are known to be of different histories. Both must be at the same version.
    pub(crate) fn contradicts(&self, other: &Self) -> bool {
        assert_eq!(self.version, other.version, "hashes are compared only at one version");
        self.history.zip(other.history).is_some_and(|(ours, theirs)| ours != theirs)
    }
}

fn start_of(hash: Hash) -> u64 {
    u64::from_be_bytes(hash.start())
}

fn hex(digits: &str) -> Option<u64> {
    u64::from_str_radix(Some(digits).filter(|digits| digits.len() == 16)?, 16).ok()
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
            let (a, b) = (offset(), offset());
            assert_eq!(Offset::parse(&a.to_string()), Some(a));
            assert!(a.version == b.version || (a.version < b.version) == (a.to_string() < b.to_string()));
            assert_eq!(Offset::parse(&a.to_string()[1..]), None);
            assert_eq!(Offset::parse(&format!("{a}_")), None);
        }
    }
}
