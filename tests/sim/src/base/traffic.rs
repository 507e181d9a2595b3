//! A record of what has crossed the links: the signed items (writes, outcomes and history) that
//! relays carry, and the announcements that servers gossip. Tests use it to show that nothing is
//! sent twice, and hostile relays use it as material to replay. The event loop fills it, and no
//! server reads it.

use std::collections::BTreeMap;

use bytes::Bytes;
use tidepost_wire::{Announcement, Frame, Item, Message, Place, Route, Run, ServerName, StreamRef, decode};

/// What an item is, whoever sends it and under whichever proof.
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
    /// The bytes of each item that was carried through the mesh, repeats included.
    pub items: Vec<Bytes>,
    /// Each announcement that was sent, repeats included.
    pub announcements: Vec<Announcement>,
}

impl Traffic {
    pub(crate) fn message(&mut self, from: &ServerName, to: &ServerName, message: &Message) {
        let run =
            |bytes, host: &ServerName, before| Identity::Run(Run::from_bytes(bytes).unwrap().stream.at(host), before);
        let mut count = |identity| *self.crossings.entry((from.clone(), to.clone(), identity)).or_default() += 1;
        match message {
            Message::History(runs) => {
                for each in runs {
                    count(run(&each.run, from, each.placement.before.place));
                }
            }
            Message::Carried(items) => {
                for bytes in items {
                    count(match decode(bytes).unwrap() {
                        Item::Envelope(envelope) => Identity::Envelope(envelope.header.route, envelope.header.end),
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

    pub(crate) fn frame(&mut self, frame: &Frame) {
        if let Frame::Gossip(_, gossip) = frame {
            self.announcements.extend(gossip.announcements.iter().map(|(announcement, _)| announcement.clone()));
        }
    }
}
