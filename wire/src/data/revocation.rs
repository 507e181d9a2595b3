//! A server's record of *revocations*: the access and the records that its operator has taken away.
//!
//! A restore from an older backup would undo those. So the server's peers keep the record, in pages
//! that only the server can decrypt, and give it back. The record has one entry for each peer, token
//! and stream, with the latest change. Two copies of a page can therefore be merged in any order.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::grant::glob_matches;
use super::stream::Incarnation;
use crate::base::codec::encode;
use crate::base::hash::Hash;
use crate::base::id::Timestamp;
use crate::base::limits::{DEPOSIT_BYTES, REVOCATION_PAGES};
use crate::base::name::{ServerName, StreamRef};

/// The first this many pages are for access, so that no number of trims can push that out.
const ACCESS_PAGES: u8 = 16;
/// The most bytes in an encoded page, which leaves room for its encryption.
const PAGE_BYTES: usize = DEPOSIT_BYTES - 64;

/// Someone to whom a server grants access.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Grantee {
    Peer(ServerName),
    /// An application's token, by its name.
    Token(String),
}

impl Grantee {
    /// The page of the record that has this grantee's entry.
    pub fn page(&self) -> u8 {
        Hash::of(&encode(self)).as_bytes()[0] % ACCESS_PAGES
    }
}

impl fmt::Display for Grantee {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Peer(name) => write!(f, "the peer {name}"),
            Self::Token(name) => write!(f, "the token {name}"),
        }
    }
}

/// What a grantee may do, as patterns in which `*` stands for any characters.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    /// What the grantee is known by: a peer's encoded key, or the hash of a token's secret.
    pub credential: Bytes,
    pub read: Vec<String>,
    pub append: Vec<String>,
    /// These patterns also allow appending.
    pub write: Vec<String>,
}

impl Access {
    /// This access, without what `limit` does not allow. It never allows more than either.
    pub fn within(&self, limit: &Self) -> Self {
        let write = common(&self.write, &limit.write);
        let mut append = common(&self.append, &[&limit.append[..], &limit.write].concat());
        // What may no longer be written may still be appended to.
        for pattern in common(&self.write, &limit.append) {
            if !covers(&write, &pattern) && !covers(&append, &pattern) {
                append.push(pattern);
            }
        }
        Self { read: common(&self.read, &limit.read), append, write, ..self.clone() }
    }
}

/// Whether one of `patterns` matches every name that `pattern` does. Only a `*` matches a `*`.
fn covers(patterns: &[String], pattern: &str) -> bool {
    patterns.iter().any(|wider| glob_matches(wider, pattern))
}

/// The patterns of `ours` that `limit` covers, and then those of `limit` that lie within the rest.
fn common(ours: &[String], limit: &[String]) -> Vec<String> {
    let (mut kept, cut): (Vec<_>, Vec<_>) =
        ours.iter().cloned().partition(|pattern| covers(limit, pattern));
    for pattern in limit {
        if covers(&cut, pattern) && !kept.contains(pattern) {
            kept.push(pattern.clone());
        }
    }
    kept
}

/// The records that an operator has trimmed from the start of a stream.
///
/// A recovery may give records other versions, and new records those of lost ones. So the part is
/// also described by what a record keeps: the stamp and the time of its run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrimmedPart {
    pub stream: StreamRef,
    pub incarnation: Incarnation,
    /// The last version that was trimmed.
    pub through: u64,
    /// The stream's index after the run with that version.
    pub index: u64,
    /// The Lamport stamp of that run.
    pub stamp: u64,
    /// The number of that run's records that were not trimmed.
    pub spared: u64,
    /// No trimmed run has a later time.
    pub time: Timestamp,
}

impl TrimmedPart {
    /// The page of the record that has a stream's entry.
    pub fn page_of(stream: &StreamRef) -> u8 {
        let pages = REVOCATION_PAGES as u8 - ACCESS_PAGES;
        ACCESS_PAGES + Hash::of(&encode(stream)).as_bytes()[0] % pages
    }
}

/// The latest change of one grantee or stream.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Revoked {
    Access {
        grantee: Grantee,
        /// What the grantee has now, or `None` if it has been removed.
        left: Option<Access>,
    },
    Trim(TrimmedPart),
}

impl Revoked {
    /// The page of the record that this belongs on.
    pub fn page(&self) -> u8 {
        match self {
            Self::Access { grantee, .. } => grantee.page(),
            Self::Trim(part) => TrimmedPart::page_of(&part.stream),
        }
    }

    /// What the entry is about, as bytes by which the entries of a page are sorted.
    fn subject(&self) -> Bytes {
        match self {
            Self::Access { grantee, .. } => encode(grantee),
            Self::Trim(part) => encode(&part.stream),
        }
    }
}

/// One entry of the record.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revocation {
    /// A later change has a higher number. It is at least the time of the change in milliseconds, so
    /// that a server which has lost its record does not begin again from 1.
    pub number: u64,
    pub revoked: Revoked,
}

impl Revocation {
    /// Whether this entry replaces `other`, which has the same subject.
    fn replaces(&self, other: &Self) -> bool {
        match (&self.revoked, &other.revoked) {
            (Revoked::Trim(new), Revoked::Trim(old)) if new.incarnation == old.incarnation => {
                (new.stamp, new.through) > (old.stamp, old.through)
            }
            _ => self.number > other.number,
        }
    }
}

/// One page of the record: entries that are sorted by subject, at most one for each.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RevocationPage(Vec<Revocation>);

impl RevocationPage {
    /// Whether the page with this number is for access, and not for trims.
    pub fn is_for_access(page: u8) -> bool {
        page < ACCESS_PAGES
    }

    pub fn entries(&self) -> &[Revocation] {
        &self.0
    }

    /// Whether the page has an entry for this grantee.
    pub fn has_entry_for(&self, grantee: &Grantee) -> bool {
        self.find(&encode(grantee)).is_ok()
    }

    /// The part of a stream that the page says has been trimmed.
    pub fn trimmed_part(&self, stream: &StreamRef) -> Option<&TrimmedPart> {
        match &self.0[self.find(&encode(stream)).ok()?].revoked {
            Revoked::Trim(part) => Some(part),
            Revoked::Access { .. } => None,
        }
    }

    /// The place of the entry for a subject, or else the place where it belongs.
    fn find(&self, subject: &Bytes) -> Result<usize, usize> {
        self.0.binary_search_by(|entry| entry.revoked.subject().cmp(subject))
    }

    /// Adds a change that has been made at `now`, and returns its number.
    pub fn record(&mut self, revoked: Revoked, now: Timestamp) -> u64 {
        let highest = self.0.iter().map(|entry| entry.number).max().unwrap_or(0);
        let number = now.0.max(highest.saturating_add(1));
        self.merge(Revocation { number, revoked });
        number
    }

    /// Adds an entry unless the page has a later one for its subject, and returns whether it did.
    /// The oldest entries give way to it if the page is full. One that would take half of the page
    /// is left out.
    pub fn merge(&mut self, new: Revocation) -> bool {
        let at = match self.find(&new.revoked.subject()) {
            Ok(at) if !new.replaces(&self.0[at]) => return false,
            Ok(at) => {
                self.0.remove(at);
                at
            }
            Err(at) => at,
        };
        if encode(&new).len() > PAGE_BYTES / 2 {
            return false;
        }
        self.0.insert(at, new.clone());
        while encode(self).len() > PAGE_BYTES {
            let oldest = (0..self.0.len()).min_by_key(|at| self.0[*at].number);
            self.0.remove(oldest.expect("an empty page is not too long"));
        }
        self.0.contains(&new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn access(read: &[&str], append: &[&str], write: &[&str]) -> Access {
        let list = |patterns: &[&str]| patterns.iter().map(ToString::to_string).collect();
        Access {
            credential: "k".into(),
            read: list(read),
            append: list(append),
            write: list(write),
        }
    }

    fn removal(name: &str, number: u64) -> Revocation {
        let grantee = Grantee::Token(name.into());
        Revocation { number, revoked: Revoked::Access { grantee, left: None } }
    }

    #[test]
    fn access_is_cut_down_to_a_limit_and_never_widened() {
        let all = access(&["*"], &[], &["*"]);
        let narrow = access(&["logs/*", "a"], &["b*"], &["c"]);
        assert_eq!(all.within(&narrow), narrow);
        assert_eq!(narrow.within(&all), narrow);
        let overlapping = access(&["*/1"], &[], &[]);
        assert_eq!(narrow.within(&overlapping), access(&[], &[], &[]));
        let redundant = access(&[], &["a"], &["a", "b"]);
        assert_eq!(redundant.within(&redundant), redundant);
    }

    #[test]
    fn pages_merge_to_the_same_in_any_order_and_keep_the_newest_that_fit() {
        let name = |number: u64| format!("{:060}", number % 400);
        let merged = |numbers: &mut dyn Iterator<Item = u64>| {
            let mut page = RevocationPage::default();
            for number in numbers {
                page.merge(removal(&name(number), number));
            }
            page
        };
        let mut page = merged(&mut (1000..1500));
        assert_eq!(page, merged(&mut (1000..1500).rev()));
        assert!(page.entries().contains(&removal(&name(1499), 1499)));
        assert!(encode(&page).len() <= PAGE_BYTES && page.entries().len() > 200);
        assert!(!page.merge(removal(&name(1100), 1100)));
    }
}
