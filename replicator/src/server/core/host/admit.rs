//! Admitting a batch of writes from another server to the host's inbound queue, the *FIFO*. This is
//! step 2 of `docs/protocol.md`.
//!
//! The *host* is this server, which orders the streams that the writes (*deltas*) are for. Their
//! *origin* is the server that accepted and signed them. Every such batch comes through [`admit`],
//! whether over a link, through a relay or in a bundle file. A *lane* is the numbered sequence of
//! deltas from one start of an origin, and the host stores one high-water *mark* for each.
//!
//! A batch enters only if it is the very next of its lane, so a resend never enters twice and
//! nothing is skipped. Whatever depends on the configuration (grants and size limits) or on the
//! room on the disk is decided here and stored with the entry, so that a replay after a crash gives
//! the same outcomes.

use tidepost_queues::{BatchReceipt, HostTables, Lane, QueuedAt, Store};
use tidepost_wire::{Batch, Delta, Grants, LaneId, LaneOffer, Rejection, ServerName, StreamName};

use super::fifo::HostFifo;
use super::outcome_sender::OutcomeSender;
use crate::api::{Event, PeerSettings};
use crate::server::core::base::{Effects, Env, PeerError, ensure};

/// Where a batch came from.
pub(crate) struct BatchSource<'a> {
    pub(crate) origin: &'a ServerName,
    /// The origin's key and grants, as this server's configuration has them.
    pub(crate) settings: &'a PeerSettings,
    /// The outcome sender of the link that the batch came over, or `None` for a relay or a bundle.
    pub(crate) link: Option<&'a mut OutcomeSender>,
}

/// Verifies a batch and appends it to the FIFO, unless its lane's mark shows it to be a resend.
///
/// A delta that the origin may not submit still enters, with its rejection, so that the lane's
/// numbers have no holes and the origin gets an outcome for it.
pub(crate) fn admit(
    tables: &mut HostTables,
    env: &Env,
    out: &mut Effects,
    fifo: &mut HostFifo,
    source: BatchSource<'_>,
    batch: Batch,
) -> Result<(), PeerError> {
    let BatchSource { origin, settings, link } = source;
    let header = batch.header();
    if header.origin != *origin || header.host != *env.name() {
        let detail = format!(
            "a batch from {} to {} came from {origin} to {}",
            header.origin,
            header.host,
            env.name()
        );
        return Err(PeerError::Link { reason: "misaddressed", detail });
    }
    batch.verify(&settings.key)?;

    let admitted = lane_mark(tables, env, origin, header.lane)?;
    if batch.last().number <= admitted {
        out.report(Event::Duplicates { from: origin.clone(), deltas: batch.delta_count() });
        if let Some(link) = link {
            link.expect_again(&batch)?;
        }
        return Ok(());
    }
    ensure(batch.first().number == admitted + 1, "a batch is not the next in its lane")?;
    // The origin has the outcomes of every lane before the first that its hello offered, so such a
    // lane is not waited for, even if this host has lost its mark.
    if let Some(previous) = header.follows
        && !link.as_ref().is_some_and(|link| link.is_first_offered(header.lane))
    {
        let is_whole = lane_mark(tables, env, origin, previous.lane)? >= previous.number;
        ensure(is_whole, "a lane began before the one that it follows was whole")?;
    }
    if let Some(link) = link {
        link.expect(&batch)?;
    }

    let refused = refused_deltas(env, &settings.grants, &batch);
    for (_, rejection) in &refused {
        let reason = match rejection {
            Rejection::NotGranted => "not_granted",
            Rejection::TooLarge { .. } => "too_large",
            _ if rejection.is_stream_full() => "stream_full",
            _ => "malformed",
        };
        out.report_refusal(Some(origin), reason, format!("a delta: {rejection}"));
    }
    let waits = QueuedAt::Fifo(tables.host_fifo().end);
    tables.receipts().set_batch_receipt(batch.last(), BatchReceipt::admitted(&batch, waits));
    Ok(fifo.enqueue(tables, env, out, batch, refused)?)
}

/// The number and the rejection of each delta in `batch` that is refused on entry.
pub(crate) fn refused_deltas(env: &Env, grants: &Grants, batch: &Batch) -> Vec<(u64, Rejection)> {
    let mut refused = Vec::new();
    for run in batch.runs() {
        for (number, delta) in run.deltas() {
            if let Some(rejection) = refusal(env, grants, &run.stream, delta) {
                refused.push((number, rejection));
            }
        }
    }
    refused
}

/// Why a delta is refused on entry, if it is.
fn refusal(env: &Env, grants: &Grants, stream: &StreamName, delta: &Delta) -> Option<Rejection> {
    if !grants.may_submit(stream, delta) {
        return Some(Rejection::NotGranted);
    }
    let Ok(bytes) = delta.check() else {
        return Some(Rejection::Malformed);
    };
    let bytes = bytes as u64;
    let limit = env.settings.max_delta;
    if bytes > limit {
        return Some(Rejection::TooLarge { bytes, limit });
    }
    env.full_streams.rejects(stream, delta).then(Rejection::stream_full)
}

/// The number of the last delta of `lane` that has entered the FIFO, or 0 for a new lane. It is a
/// protocol error if the lane is not from `origin` to this server.
pub(crate) fn lane_mark(
    store: &Store,
    env: &Env,
    origin: &ServerName,
    lane: LaneId,
) -> Result<u64, PeerError> {
    let Some(lane) = store.lane(lane)? else {
        return Ok(0);
    };
    ensure(lane.origin == *origin && lane.host == *env.name(), "a lane belongs to another server")?;
    Ok(lane.admitted)
}

/// Returns the mark of each lane that `origin` offers, which tells it where to resume.
///
/// An offer's `floor` is the last delta for which the origin has an outcome, and it never resends
/// those. A mark below that floor could never be filled, so the gap is reported and the mark is
/// raised to the floor.
pub(crate) fn accept_lane_offers(
    tables: &mut HostTables,
    env: &Env,
    out: &mut Effects,
    origin: &ServerName,
    offers: &[LaneOffer],
) -> Result<Vec<u64>, PeerError> {
    let mut marks = Vec::with_capacity(offers.len());
    for &LaneOffer { lane, floor, .. } in offers {
        let admitted = lane_mark(tables, env, origin, lane)?;
        if admitted < floor {
            let raised = Lane { origin: origin.clone(), host: env.name().clone(), admitted: floor };
            tables.receipts().set_lane(lane, &raised);
            out.report(Event::LaneGap { origin: origin.clone(), through: lane.delta(floor) });
        }
        marks.push(admitted.max(floor));
    }
    Ok(marks)
}

#[cfg(test)]
mod tests {
    use tidepost_wire::{
        BatchHeader, Change, ContentType, DeltaId, Outcome, Pattern, Records, Run, Slot,
    };

    use super::*;
    use crate::server::core::base::testing::{Fixture, key_of};
    use crate::server::core::base::{Milestone, Released};
    use crate::server::core::origin::Waiters;

    const LANE: LaneId = LaneId(7);

    /// The host north, whose peer south may append to every stream.
    struct Host {
        server: Fixture,
        fifo: HostFifo,
        south: PeerSettings,
    }

    impl Host {
        fn new() -> Self {
            let server = Fixture::new("north");
            let mut south = PeerSettings::new(key_of("south").public());
            south.grants.append = vec![Pattern::all()];
            Self { fifo: HostFifo::load(&server.store), server, south }
        }

        /// Offers a batch of one append from south, and returns whether it was taken without error.
        fn offer(&mut self, id: DeltaId, follows: Option<DeltaId>) -> bool {
            let Fixture { store, env, out, .. } = &mut self.server;
            let origin: ServerName = "south".parse().unwrap();
            let change =
                Change::Append { content_type: ContentType::binary(), create: true, close: false };
            let delta = Delta::new(change, Vec::new(), Records::whole("x".into()).unwrap());
            let run = Run {
                stream: "a".parse().unwrap(),
                first: id.number,
                slots: vec![Slot::Delta(delta.into())],
            };
            let header = BatchHeader {
                origin: origin.clone(),
                host: env.name().clone(),
                lane: id.lane,
                follows,
                lamport: 0,
            };
            let batch = Batch::seal(header, vec![run], &key_of("south"));
            let source = BatchSource { origin: &origin, settings: &self.south, link: None };
            admit(&mut store.host(), env, out, &mut self.fifo, source, batch).is_ok()
        }

        fn sync(&mut self) {
            for released in self.server.sync() {
                if let Released::Reached(Milestone::Admitted { end }) = released {
                    self.fifo.synced(end);
                }
            }
        }

        /// Applies what may be applied, and returns the stream's version after that.
        fn apply(&mut self) -> u64 {
            let Fixture { store, env, out, .. } = &mut self.server;
            self.fifo.apply(&mut store.host(), env, out, &mut Waiters::default(), None).unwrap();
            store.stream_state(&"a@north".parse().unwrap()).unwrap().mark.place.version
        }
    }

    #[test]
    fn a_delta_commits_once_and_only_after_its_entry_is_on_disk() {
        let mut host = Host::new();
        assert!(host.offer(LANE.delta(1), None));
        assert!(host.offer(LANE.delta(1), None));
        assert_eq!(host.apply(), 0);
        host.sync();
        assert!(host.offer(LANE.delta(2), None));
        assert_eq!(host.apply(), 1);
        assert!(host.offer(LANE.delta(1), None));
        host.sync();
        assert_eq!(host.apply(), 2);
        assert_eq!(host.server.store.host_fifo(), 2..2);
    }

    #[test]
    fn a_batch_may_skip_nothing_of_its_lane_or_of_the_lane_before() {
        let mut host = Host::new();
        assert!(host.offer(LANE.delta(1), None));
        assert!(!host.offer(LANE.delta(3), None));
        assert!(!host.offer(LaneId(8).delta(1), Some(LANE.delta(2))));
        assert!(host.offer(LANE.delta(2), None));
        assert!(host.offer(LaneId(8).delta(1), Some(LANE.delta(2))));
        assert_eq!(host.server.store.host_fifo(), 0..3);
    }

    #[test]
    fn grants_count_as_they_were_on_entry_and_a_refused_delta_uses_its_number() {
        let mut host = Host::new();
        let granted = std::mem::take(&mut host.south.grants);
        assert!(host.offer(LANE.delta(1), None));
        host.south.grants = granted;
        assert!(host.offer(LANE.delta(2), None));
        host.sync();
        assert_eq!(host.apply(), 1);
        let Some(BatchReceipt::Settled(sealed)) =
            host.server.store.batch_receipt(LANE.delta(1)).unwrap()
        else {
            panic!("the refused delta has an outcome");
        };
        let outcomes = BatchReceipt::outcomes(&sealed).unwrap();
        assert_eq!(outcomes.runs[0].outcomes, [Outcome::Rejected(Rejection::NotGranted)]);
    }
}
