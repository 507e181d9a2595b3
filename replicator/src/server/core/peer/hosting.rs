//! This server's part as a host on one connection.
//!
//! A host orders the writes to its streams. Towards a peer, that means admitting the peer's deltas
//! (writes) to the host's inbound queue (the *FIFO*), returning their outcomes (committed,
//! duplicate or rejected), and sending the history of the streams that the peer follows. The
//! connection's `Exchange` begins this part with a *welcome* frame, before which the peer sends no
//! deltas. It must not begin while this server may have lost data.

use bytes::Bytes;
use tidepost_queues::HostTables;
use tidepost_wire::{Ack, Batch, Frame, Hello};

use super::queues::Queues;
use crate::server::core::base::{ConnectionId, Effect, Effects, Env, PeerError};
use crate::server::core::host::{
    BatchSource, ErasureSender, HistorySender, HostFifo, Lag, OutcomeSender, accept_lane_offers,
    admit,
};

/// The host's senders on one connection.
pub(super) struct Hosting {
    pub(super) outcome_sender: OutcomeSender,
    pub(super) history_sender: HistorySender,
    pub(super) erasure_sender: ErasureSender,
    /// The number of `Erase` frames that have been sent.
    pub(super) erase_frames: u64,
}

impl Hosting {
    /// Welcomes the peer. The welcome tells it how much of each lane (sequence of its deltas) is
    /// admitted here, so it leaves only after a sync.
    pub(super) fn begin(
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        queues: &mut Queues,
        connection: ConnectionId,
        hello: &Hello,
    ) -> Result<Self, PeerError> {
        assert!(tables.is_past_recovery(), "a server that is recovering welcomes no peer");
        let admitted = accept_lane_offers(tables, env, out, &queues.peer, &hello.lanes)?;
        let history_sender = HistorySender::new(
            tables,
            env,
            connection,
            hello,
            &queues.settings,
            &mut queues.lag,
            queues.knows_erasing,
        )?;
        let outcome_sender = OutcomeSender::new(tables, &hello.lanes, &admitted);
        out.after_sync(tables, Effect::Send(connection, Frame::Welcome { admitted }));
        Ok(Self {
            outcome_sender,
            history_sender,
            erasure_sender: ErasureSender::default(),
            erase_frames: 0,
        })
    }

    /// Admits a message of encoded batches to the host's FIFO, in order.
    pub(super) fn admit_batches(
        &mut self,
        tables: &mut HostTables,
        env: &Env,
        out: &mut Effects,
        fifo: &mut HostFifo,
        queues: &Queues,
        batches: Vec<Bytes>,
    ) -> Result<(), PeerError> {
        // A recovery may have begun since the welcome, and the connection has not been ended yet.
        if !tables.is_ordering() {
            let detail = format!("{} has begun to recover", env.name());
            return Err(PeerError::Link { reason: "not_writing", detail });
        }
        for bytes in batches {
            let source = BatchSource {
                origin: &queues.peer,
                settings: &queues.settings,
                link: Some(&mut self.outcome_sender),
            };
            admit(tables, env, out, fifo, source, Batch::from_bytes(bytes)?)?;
        }
        Ok(())
    }

    /// Takes what an ack says of the history and the outcomes that were sent. Returns the number of
    /// deltas that the peer has newly committed to its copies.
    pub(super) fn acked(
        &mut self,
        tables: &mut HostTables,
        lag: &mut Lag,
        ack: &Ack,
    ) -> Result<u64, PeerError> {
        let deltas = self.history_sender.acked(tables, lag, ack.committed)?;
        self.outcome_sender.acked(tables, ack.settled)?;
        Ok(deltas)
    }
}
