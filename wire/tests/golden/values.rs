//! The fixed keys and values from which several golden samples are built. Changing one changes the
//! bytes that are compared with `samples.txt`, so none may change. Neighbouring fields have
//! different values, so that two cannot swap places unnoticed.
//!
//! In the samples, south submits writes (*deltas*) and signs them as one *batch*, in which the
//! deltas for each stream form a *run*. North hosts the streams: it orders the runs, and signs a
//! commit *notice* for each run and the *outcome* of each delta.

use std::fmt::Debug;
use std::str::FromStr;

use bytes::Bytes;
use tidepost_wire::*;

pub(crate) const LANE: LaneId = LaneId(0x5f0c_2a9e_41d7_b386);
pub(crate) const TIME: Timestamp = Timestamp(1_790_000_000_000);
pub(crate) const PLACE: Place = Place { since: 3, version: 300, index: 30 };
pub(crate) const INCARNATION: Incarnation = Incarnation(0x0102_0304_0506_0708);
pub(crate) const TAIL: Tail = Tail { incarnation: INCARNATION, version: 301, closed: true };

/// Parses a name or any other value from its text.
pub(crate) fn of<T: FromStr<Err: Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

/// The key of the server that submits the sample deltas.
pub(crate) fn south_key() -> SecretKey {
    SecretKey::from_seed([1; 32])
}

/// The key of the server that hosts the sample streams.
pub(crate) fn north_key() -> SecretKey {
    SecretKey::from_seed([2; 32])
}

/// A key's history with one step after a loss, and one that both keys signed.
pub(crate) fn lineage() -> Lineage {
    south_key()
        .rotated(&of("south"), [3; 32])
        .lineage_from(&of("south"), &[SecretKey::from_seed([4; 32]).public()])
}

pub(crate) fn mark() -> Mark {
    Mark { place: PLACE, hash: Hash::of(b"a mark") }
}

pub(crate) fn life() -> Life {
    let expiry = Some(Expiry::Idle { seconds: 3600 });
    let apply = Some(of("ledger"));
    Life {
        incarnation: INCARNATION,
        content_type: ContentType::json(),
        closed: false,
        expiry,
        apply,
    }
}

pub(crate) fn conditions() -> Vec<Condition> {
    vec![
        Condition::Incarnation(INCARNATION),
        Condition::Once(IdempotencyKey::new(b"order 17")),
        Condition::AtTail { incarnation: INCARNATION, version: 2 },
        Condition::Producer(Producer::new(b"till 4", 5, 6)),
        Condition::Sequence("0007".into()),
        Condition::Expired { since: 8, through: 9 },
    ]
}

/// A batch of three runs, so that one leaf of its Merkle tree has no sibling. The batch has each
/// change, framing and condition.
pub(crate) fn batch() -> Batch {
    let slot = |change, conditions: &[Condition], records: Result<Records, RecordsError>| {
        Slot::Delta(Delta::new(change, conditions.to_vec(), records.unwrap()).into())
    };
    let append = |content_type, create| Change::Append { content_type, create, close: !create };
    let create = Change::Create {
        content_type: ContentType::json(),
        close: false,
        expiry: life().expiry,
        apply: life().apply,
    };
    let notes = vec![
        slot(create, &[], Records::json(r#"[{"tide": "high"}, 1.10]"#.into())),
        Slot::Dropped,
        slot(
            append(ContentType::json(), false),
            &conditions()[..5],
            Records::json("\"low\"".into()),
        ),
    ];
    let lines = vec![
        slot(
            append(of("text/plain; charset=utf-8"), true),
            &[],
            Records::lines("ebb\n\nflöd\n".into()),
        ),
        slot(Change::Close, &[], Ok(Records::none())),
    ];
    let blob = vec![
        slot(
            append(ContentType::binary(), true),
            &[],
            Records::whole(Bytes::from_static(&[0, 255])),
        ),
        slot(Change::Delete, &conditions()[5..], Ok(Records::none())),
    ];
    let runs = [("notes", 1, notes), ("logs/é", 4, lines), ("blob", 6, blob)];
    let runs = runs.map(|(stream, first, slots)| Run { stream: of(stream), first, slots });
    let follows = Some(LaneId(0x1111_2222_3333_4444).delta(200));
    let header =
        BatchHeader { origin: of("south"), host: of("north"), lane: LANE, follows, lamport: 1000 };
    Batch::seal(header, runs.into(), &south_key())
}

/// The runs of the batch, each at the start of its stream. The last delta of the first run did not
/// commit, so only its hash is left.
pub(crate) fn applied_runs() -> Vec<AppliedRun> {
    let batch = batch();
    let applied = |(mut run, authorship): (Run, _)| {
        run.withhold(&[3]);
        let before = StreamState::start(&run.stream.at(&of("north"))).mark;
        let lamport = 1000 + run.first;
        let placement =
            Placement { origin: of("south"), lane: LANE, time: TIME, lamport, before, authorship };
        AppliedRun { placement, start: None, run: run.to_bytes() }
    };
    batch.runs().iter().cloned().zip(batch.authorships()).map(applied).collect()
}

pub(crate) fn state_after(AppliedRun { placement, run, .. }: &AppliedRun) -> StreamState {
    placement.state_after(
        StreamState { mark: placement.before, life: None },
        &Run::from_bytes(run).unwrap(),
    )
}

pub(crate) fn notice(applied: &AppliedRun) -> Statement {
    Statement::notice(
        &applied.placement,
        &Run::from_bytes(&applied.run).unwrap(),
        &state_after(applied),
    )
}

pub(crate) fn outcomes() -> Outcomes {
    let rejected = [Rejection::Dropped, Rejection::Replaced].map(Outcome::Rejected);
    let outcomes = [Outcome::Committed(TAIL)].into_iter().chain(rejected).collect();
    let runs = vec![RunOutcomes { stream: of("notes"), index: 2, outcomes }];
    Outcomes { lane: LANE, first: 1, time: TIME, lamport: 1001, digest: batch().digest(), runs }
}

/// The proofs, all under one signature of north's, of each applied run's notice and then of the
/// outcomes.
pub(crate) fn proofs() -> Vec<CommitProof> {
    let mut statements: Vec<_> = applied_runs().iter().map(notice).collect();
    statements.push(Statement::outcomes(&of("south"), &encode(&outcomes())));
    CommitProof::seal(&of("north"), &north_key(), &statements)
}

pub(crate) fn sealed_outcomes() -> SealedOutcomes {
    SealedOutcomes { encoded: encode(&outcomes()), proof: proofs().remove(3) }
}

/// Asserts that the proof shows north's signature over `statement`.
pub(crate) fn assert_north_said(statement: Statement, word: &CommitProof) {
    ProofVerifier::new(of("north"), &[north_key().public()]).check(statement, word).unwrap();
}

pub(crate) fn invite() -> Invite {
    Invite::new(
        of("north"),
        north_key().public(),
        "north.example:7400".into(),
        of("south"),
        [5; 16],
    )
}

pub(crate) fn route() -> Route {
    Route { from: of("south"), to: of("north"), kind: EnvelopeKind::Deltas, series: Serial(41) }
}

pub(crate) fn gossip() -> Gossip {
    let beat = AnnouncementBody::Heartbeat(Heartbeat { instance: Serial(42), clock_ms: 43 });
    let holding =
        Holding { ranges: vec![(Place::after(1), PLACE)].into(), copied: Place::after(2) };
    let hops = vec![(of("east"), 200)];
    Gossip {
        announcements: vec![(
            Announcement::sign_speaking(1, &of("south"), Serial(44), &beat, &south_key()),
            Some(45),
        )],
        holdings: vec![(Subject::Envelopes(route()), holding)],
        summary: Some(GossipSummary {
            messages_received: 46,
            messages_sent: Some(47),
            room: Room { envelope_bytes: 48, history_bytes: 49 },
            routes_version: 50,
            room_version: 51,
            hops,
        }),
    }
}

/// One of each kind of item that a relay carries: the batch in an envelope that south has signed,
/// and the first applied run with a skip, which is north's signed permission to jump over missing
/// history.
pub(crate) fn items() -> [Item; 2] {
    let header = EnvelopeHeader { route: route(), era: Era(52), floor: 190, start: 200, end: 207 };
    let body = batch().bytes().clone();
    let word =
        CommitProof::seal(&of("south"), &south_key(), &[Statement::envelope(&header, &body)])
            .remove(0);
    let applied = applied_runs().remove(0);
    let skipped = Statement::skip(&of("notes"), PLACE, &state_after(&applied).mark, 53);
    let skip = Some(Skip {
        from: PLACE,
        floor: 53,
        proof: CommitProof::seal(&of("north"), &north_key(), &[skipped]).remove(0),
    });
    let AppliedRun { placement, run, .. } = applied;
    let notice = proofs().remove(0);
    let carried =
        CarriedRun { host: of("north"), era: Era(52), placement, run, life: None, notice, skip };
    [Item::Envelope(Envelope { header, body, proof: word }.into()), Item::Run(carried.into())]
}

pub(crate) fn erasures() -> Vec<Erasure> {
    vec![Erasure { stream: of("notes"), through: LANE.delta(42) }]
}
