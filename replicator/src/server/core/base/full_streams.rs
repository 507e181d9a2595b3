//! The streams hosted here that take no more records, because too much of them cannot be trimmed.
//!
//! A retention rule never trims what a follower has yet to copy, so a follower that is gone would
//! make its streams fill the disk. What is left *untrimmed* for one follower therefore has a limit.
//! At two thirds of it the streams are *full*, and every server that knows so refuses new records
//! for them. The last third is for the writes that other servers had accepted already. Beyond the
//! limit the host rejects even those, because making them wait would hold up the writes to other
//! streams that are queued behind them.
//!
//! `maintenance::untrimmed` does the counting. This file holds the result, for the parts that
//! accept and admit writes.

use std::collections::BTreeSet;

use tidepost_wire::{Delta, ServerName, StreamName};

use crate::api::FullStreams;

/// The most streams of one group that the status lists.
const LISTED: usize = 100;

/// The streams whose trims wait for the same thing.
#[derive(Debug, Default)]
pub(crate) struct UntrimmedGroup {
    /// The follower that they wait for, or `None` if they wait for a repair.
    pub(crate) follower: Option<ServerName>,
    pub(crate) streams: BTreeSet<StreamName>,
    /// How much the rules would trim from all of them.
    pub(crate) bytes: u64,
}

/// The groups that are full.
#[derive(Default)]
pub(crate) struct FullStreamSet {
    groups: Vec<UntrimmedGroup>,
    /// The limit on each group's bytes when they were counted.
    limit: u64,
    /// Rises whenever a stream becomes full or ceases to be.
    version: u64,
}

impl FullStreamSet {
    /// Takes a new count, and keeps the groups that are full under `limit`.
    pub(crate) fn update(&mut self, mut groups: Vec<UntrimmedGroup>, limit: u64) {
        groups.retain(|group| group.bytes >= limit - limit / 3);
        let is_same = self.names().eq(groups.iter().flat_map(|group| &group.streams));
        *self = Self { groups, limit, version: self.version + u64::from(!is_same) };
    }

    pub(crate) fn version(&self) -> u64 {
        self.version
    }

    pub(crate) fn limit(&self) -> u64 {
        self.limit
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &StreamName> {
        self.groups.iter().flat_map(|group| &group.streams)
    }

    /// The group of a stream that is full.
    pub(crate) fn group_of(&self, stream: &StreamName) -> Option<&UntrimmedGroup> {
        self.groups.iter().find(|group| group.streams.contains(stream))
    }

    /// Whether a delta that its origin has accepted must be rejected here.
    pub(crate) fn rejects(&self, stream: &StreamName, delta: &Delta) -> bool {
        let is_at_limit = self.group_of(stream).is_some_and(|group| group.bytes >= self.limit);
        is_at_limit && delta.records().count() > 0
    }

    /// The full streams for the status of their `host`, which is this server.
    pub(crate) fn status(&self, host: &ServerName) -> Vec<FullStreams> {
        let status_of = |group: &UntrimmedGroup| FullStreams {
            streams: group.streams.iter().take(LISTED).map(|name| name.at(host)).collect(),
            follower: group.follower.clone(),
            bytes: group.bytes,
            limit_bytes: self.limit,
        };
        self.groups.iter().map(status_of).collect()
    }
}
