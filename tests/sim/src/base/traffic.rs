//! A record of what servers have sent each other. Tests use it to show that nothing is sent twice,
//! and hostile relays (servers that forward for others) use it as material to replay.
//!
//! It keeps items and announcements. An item is the signed unit that relays carry: an envelope of
//! writes or of their outcomes, or a run, which is a piece of one stream's history. An announcement
//! is a signed statement that servers gossip. The event loop fills the record, and no server reads
//! it, so it cannot change what an honest server does.

use super::trace::trace;
use std::collections::BTreeMap;

use bytes::Bytes;
use tidepost_wire::{
    Announcement, Frame, Item, Message, Place, Route, Run, ServerName, StreamRef, decode,
};

/// What makes two items the same, whoever sends them and whichever signature covers them.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Identity {
    /// Deltas or outcomes between two servers, by their route and the offset at which they end.
    Envelope(Route, u64),
    /// Part of a stream's history, by the place that it starts from.
    Run(StreamRef, Place),
}

/// Everything that has been sent so far.
#[derive(Default)]
pub struct Traffic {
    /// How often each item has gone from one server to another. History that a host sends directly
    /// counts too.
    pub crossings: BTreeMap<(ServerName, ServerName, Identity), u64>,
    /// The bytes of each item that went to or from a relay, repeats included.
    pub items: Vec<Bytes>,
    /// Each announcement that was sent, repeats included.
    pub announcements: Vec<Announcement>,
}

impl Traffic {
    /// The items that have crossed a link twice. Runs that a delete or a new stream has replaced are
    /// left out: a relay drops those at once, so a neighbour that lags may send them again.
    pub fn repeats(&self) -> Vec<&(ServerName, ServerName, Identity)> {
        let is_replaced = |item: &Identity| {
            self.crossings.keys().any(|(.., other)| match (item, other) {
                (Identity::Run(stream, before), Identity::Run(same, later)) => {
                    stream == same && later.since > before.index + 1
                }
                _ => false,
            })
        };
        let repeated = self.crossings.iter().filter(|(_, times)| **times > 1);
        repeated.map(|(crossing, _)| crossing).filter(|(.., item)| !is_replaced(item)).collect()
    }

    /// Records the items or the history in a whole message.
    pub(crate) fn message(&mut self, from: &ServerName, to: &ServerName, message: &Message) {
        let run = |bytes, host: &ServerName, before| {
            Identity::Run(Run::from_bytes(bytes).unwrap().stream.at(host), before)
        };
        let mut count = |identity: Identity| {
            trace!("crossing {from} {to} {identity:?}");
            *self.crossings.entry((from.clone(), to.clone(), identity)).or_default() += 1
        };
        match message {
            Message::History(runs) => {
                for each in runs {
                    count(run(&each.run, from, each.placement.before.place));
                }
            }
            Message::Carried(items) => {
                for bytes in items {
                    count(match decode(bytes).unwrap() {
                        Item::Envelope(envelope) => {
                            Identity::Envelope(envelope.header.route, envelope.header.end)
                        }
                        Item::Run(each) => Identity::Run(
                            Run::from_bytes(&each.run).unwrap().stream.at(&each.host),
                            each.placement.before.place,
                        ),
                    });
                }
                self.items.extend(items.iter().cloned());
            }
            Message::Deltas(_) | Message::Answer(_) => {}
        }
    }

    /// Records the announcements in a frame, if it is gossip.
    pub(crate) fn frame(&mut self, frame: &Frame) {
        if let Frame::Gossip(_, gossip) = frame {
            self.announcements
                .extend(gossip.announcements.iter().map(|(announcement, _)| announcement.clone()));
        }
    }
}
