//! Deleting the copy of a stream that is hosted elsewhere. The link to its host is closed until that
//! is done, and then starts from our marks, so a stream that is still followed is copied anew.

use std::collections::BTreeMap;

use tidepost_queues::{Result, Rows};
use tidepost_wire::StreamRef;

use crate::server::core::base::{Effect, Milestone, Reply, Ticket};
use crate::server::core::follower::FollowerFifo;
use crate::server::core::{Core, Mode};

pub(crate) struct Forgetting {
    /// Each stream, with those who wait for it to be gone, and what they are then told.
    streams: BTreeMap<StreamRef, Vec<(Ticket, Reply)>>,
    /// The last step is not on disk yet.
    pub(crate) is_writing: bool,
}

impl Forgetting {
    pub(crate) fn load(rows: &Rows) -> Result<Self> {
        Ok(Self {
            streams: rows.forgetting()?.into_iter().map(|stream| (stream, Vec::new())).collect(),
            is_writing: false,
        })
    }
}

impl Core {
    pub(crate) fn forget(&mut self, ticket: Ticket, stream: StreamRef) -> Result<()> {
        if stream.host == *self.env.name() || self.mode == Mode::Inspect {
            self.out.reply(&self.store, ticket, Reply::Unknown);
            return Ok(());
        }
        if !self.store.is_forgetting(&stream)? {
            self.store.history().begin_forgetting(&stream)?;
            self.store.history().drop_kept_floor(&stream);
        }
        self.erase_then(stream, ticket, Reply::Synced)
    }

    /// The store has begun to erase some or all of a stream.
    pub(crate) fn erase_then(&mut self, stream: StreamRef, ticket: Ticket, reply: Reply) -> Result<()> {
        self.out.publish_change(&self.store, &stream);
        match self.peers.get_mut(&stream.host) {
            Some(host) => {
                host.reconsider(&mut self.store.origin(), &self.env, &mut self.out, &mut self.shared)?;
                host.queues.inbound.forget(&mut self.store.follower(), &stream.name)?;
            }
            None if stream.host == *self.env.name() => {}
            None => FollowerFifo::load(&self.store, &stream.host)?.forget(&mut self.store.follower(), &stream.name)?,
        }
        self.forgetting.streams.entry(stream).or_default().push((ticket, reply));
        Ok(())
    }

    /// Takes the next step, once the last is on disk.
    pub(crate) fn erase_forgotten(&mut self) -> Result<()> {
        let Forgetting { streams, is_writing } = &mut self.forgetting;
        let Some(next) = streams.first_entry().filter(|_| !*is_writing) else {
            return Ok(());
        };
        if self.store.history().erase_some(next.key())? {
            let (stream, tickets) = next.remove_entry();
            tickets.into_iter().for_each(|(ticket, reply)| self.out.reply(&self.store, ticket, reply));
            self.peers
                .get_mut(&stream.host)
                .map(|host| host.reconsider(&mut self.store.origin(), &self.env, &mut self.out, &mut self.shared))
                .transpose()?;
        }
        *is_writing = true;
        self.out.after_sync(&self.store, Effect::Reached(Milestone::Erased));
        Ok(())
    }
}
