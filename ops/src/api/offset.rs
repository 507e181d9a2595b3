//! A Durable Streams offset: opaque to clients, and sorting as the records do.

use std::fmt;

use tidepost_wire::{Incarnation, Tail};

/// The place after a version of one incarnation of a stream.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Offset {
    pub(crate) incarnation: Incarnation,
    pub(crate) version: u64,
}

impl Offset {
    /// The start of whichever stream has the name. The protocol forbids a server to give out `-1`, which means the same.
    pub(super) const START: Self = Self { incarnation: Incarnation(0), version: 0 };

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (incarnation, version) = text.split_once('_').filter(|(a, b)| (a.len(), b.len()) == (16, 20))?;
        Some(Self {
            incarnation: Incarnation(u64::from_str_radix(incarnation, 16).ok()?),
            version: version.parse().ok()?,
        })
    }
}

impl From<Tail> for Offset {
    fn from(Tail { incarnation, version, .. }: Tail) -> Self {
        Self { incarnation, version }
    }
}

impl fmt::Display for Offset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}_{:020}", self.incarnation.0, self.version)
    }
}
