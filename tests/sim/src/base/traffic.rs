//! A record of the items that have crossed links, and of the bulletins that have.

use std::collections::BTreeMap;

use bytes::Bytes;
use tidepost_wire::{Announcement, Frame, Item, Message, Place, Route, Run, ServerName, StreamRef, decode};

/// What an item is, whoever sends it and under whichever proof.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Identity {
    Envelope(Route, u64),
    /// With the place that it starts from.
    Run(StreamRef, Place),
}

#[derive(Default)]
pub struct Traffic {
    /// How often each item has gone from one server to another. The runs that a host feeds over a link count too.
    pub crossings: BTreeMap<(ServerName, ServerName, Identity), u64>,
    /// As they were sent, repeats included.
    pub items: Vec<Bytes>,
    pub announcements: Vec<Announcement>,
}

impl Traffic {
    pub(crate) fn message(&mut self, from: &ServerName, to: &ServerName, message: &Message) {
        let run =
            |bytes, host: &ServerName, before| Identity::Run(Run::from_bytes(bytes).unwrap().stream.at(host), before);
        let mut count = |identity| *self.crossings.entry((from.clone(), to.clone(), identity)).or_default() += 1;
        match message {
            Message::History(runs) => {
                runs.iter().for_each(|each| count(run(&each.run, from, each.placement.before.place)))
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
