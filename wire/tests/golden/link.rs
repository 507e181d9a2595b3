//! Golden samples of what passes over a link, the TLS connection between two servers. A *frame* is
//! the unit on that connection, and a *message* is a group of writes or of history that data frames
//! carry in pieces. With *questions* and *answers*, a server gets lost data back from a peer.
//!
//! Each value here must encode to the bytes that `samples.txt` has recorded for it, and decode from
//! them, so that servers of different releases understand each other. A compressed message need
//! only decode, since zstd's output may change.

use bytes::BytesMut;
use tidepost_wire::*;

use crate::samples::Samples;
use crate::values::*;

pub(crate) fn check(samples: &mut Samples) {
    let write = |frame: &Frame| {
        let mut bytes = Vec::new();
        frame.write_to(&mut bytes);
        bytes
    };
    samples.variants_as(frames(), write, |bytes| {
        Frame::read_from(&mut BytesMut::from(bytes)).unwrap().unwrap()
    });
    samples.variants([
        Goodbye::Leaving,
        Goodbye::Refused("who?".into()),
        Goodbye::Fault("full".into()),
    ]);
    samples.variants(grantees());
    samples.variants(revocations());
    samples.variants([
        Question::Marks { after: Some(of("notes")) },
        Question::Runs { host: of("north"), after: vec![(of("notes"), PLACE)] },
        Question::Lanes { from: 60 },
        Question::Kept { after: 61, through: 62 },
    ]);
    let noticed =
        CommittedRun { applied: started_run(), life: Some(life()), notice: proofs().remove(1) };
    samples.variants([
        Answer::Marks(vec![(of("notes"), mark())]),
        Answer::Runs(vec![StreamRuns { runs: vec![noticed], head: PLACE, more: true }]),
        Answer::Lanes {
            lanes: vec![KeptLane { lane: LANE, start: 63, settled: 64, sent: 65 }],
            next: Some(66),
        },
        Answer::Kept { batches: vec![(batch().bytes().clone(), sealed_outcomes())], reached: 67 },
    ]);
    messages(samples);
}

fn started_run() -> AppliedRun {
    AppliedRun {
        start: Some(ResumePoint { life: Some(life()), floor: 68, is_chosen: true }),
        ..applied_runs().remove(1)
    }
}

fn messages(samples: &mut Samples) {
    for message in [
        Message::Deltas(vec![batch().bytes().clone()]),
        Message::History(vec![applied_runs().remove(0), started_run()]),
        Message::Answer(encode(&Answer::Marks(vec![(of("notes"), mark())]))),
        Message::Carried(items().iter().map(encode).collect()),
    ] {
        // This match stops compiling for a new kind of message, which then needs a value above.
        let name = match message {
            Message::Deltas(_) => "Message/Deltas",
            Message::History(_) => "Message/History",
            Message::Answer(_) => "Message/Answer",
            Message::Carried(_) => "Message/Carried",
        };
        assert_eq!(Message::from_bytes(&samples.bytes(name, message.to_bytes())), Ok(message));
    }
    let twice = Message::Deltas(vec![batch().bytes().clone(); 2]);
    let packed = Message::compress(&twice.to_bytes()).unwrap();
    let released = samples.packed("Message/Compressed", &packed);
    // The first three bytes do not depend on zstd. They are the message's kind and its uncompressed
    // length.
    assert_eq!(packed[..3], released[..3]);
    assert_eq!(Message::from_bytes(&released), Ok(twice));
}

fn frames() -> Vec<Frame> {
    let host_committed = BranchPosition { position: Position(10), branch: 0x0a0b_0c0d_0e0f_1011 };
    let cursor = Some(Cursor {
        patterns_hash: Hash::of(b"a view"),
        committed: BranchPosition { position: Position(9), ..host_committed },
    });
    let hello = Hello {
        from: of("south"),
        to: of("north"),
        former_keys: vec![SecretKey::from_seed([4; 32]).public()],
        dead_after_ms: 30_000,
        grants: Grants {
            read: vec![of("*")],
            append: vec![of("in/*")],
            write: vec![of("a"), of("b")],
        },
        max_delta: 1 << 24,
        follow: vec![of("notes")],
        follows_from_now: true,
        cursor,
        has_carried_history: false,
        host_committed,
        lanes: vec![LaneOffer { lane: LANE, floor: 11, acked: 12, length: 13 }],
        partial: Some(PartialMessage { length: 14, hash: Hash::of(b"a start") }),
        epoch: 15,
    };
    let ack = Ack {
        received: 18,
        credit: u64::MAX,
        committed: 19,
        settled: 20,
        announced: Some(Position(21)),
        clock_us: 22,
    };
    let instance = Instance { id: 0x1213_1415_1617_1819, started_at: Timestamp(34) };
    let twin =
        |id, address: &str| Twin { instance: Instance { id, ..instance }, address: address.into() };
    let twins =
        Twins { linked: twin(1, "192.0.2.1:1"), refused: twin(2, "192.0.2.2:2"), valid_for_ms: 39 };
    vec![
        Frame::Hello(hello.into()),
        Frame::Welcome { admitted: vec![16] },
        Frame::Goodbye(Goodbye::Leaving),
        Frame::Data { offset: 17, ends_message: true, bytes: "a piece".into() },
        Frame::Ack(ack),
        Frame::Notices { message: 23, proofs: proofs()[..3].to_vec(), cursor, host_committed },
        Frame::Outcomes { number: 24, batches: vec![sealed_outcomes()] },
        Frame::AskMarks { page: 25 },
        Frame::Marks {
            page: 26,
            marks: vec![StreamMark { stream: of("notes"), mark: mark(), has_diverged: true }],
            more: false,
        },
        Frame::Diverged(of("notes")),
        Frame::Replayed,
        Frame::Resume { offset: 27 },
        Frame::Renew(vec![of("notes"), of("blob")]),
        Frame::Agreed(of("notes")),
        Frame::Question(28, Question::Lanes { from: 29 }),
        Frame::OutcomesLost { number: 30, through: LANE.delta(31) },
        Frame::Lineage(lineage()),
        Frame::Gossip(32, gossip().into()),
        Frame::GossipAck(33),
        Frame::Join(invite().request()),
        Frame::Joined(Joining::Expired),
        Frame::Introduction(Introduction {
            capabilities: Capabilities::TWINS,
            instance,
            epoch: 35,
            redial_max_ms: 36,
        }),
        Frame::Probe(37),
        Frame::ProbeReply(38),
        Frame::Twins(twins.into()),
        Frame::Flush(40),
        Frame::Flushed(41),
        Frame::Full { number: 51, delete_room: Some(52), streams: vec!["logs".parse().unwrap()] },
        Frame::Freeing { offset: 53 },
        Frame::Erase(54, erasures()),
        Frame::Erased(erasures()),
        Frame::DepositsHeld(vec![(55, DepositTag([56; 8]))]),
        Frame::DepositRequest { number: 57, page: 58, deposit: Some(deposit()) },
        Frame::DepositReply { number: 59, deposit: Deposit::default() },
        Frame::BrokenCopies(vec!["logs".parse().unwrap()]),
    ]
}

fn grantees() -> [Grantee; 2] {
    [Grantee::Peer(of("east")), Grantee::Token("app".into())]
}

fn revocations() -> [Revoked; 2] {
    let list = |pattern: &str| vec![pattern.to_owned()];
    let access =
        Access { credential: "new".into(), read: list("a"), append: list("b"), write: list("c") };
    let part = TrimmedPart {
        stream: of("notes@north"),
        incarnation: Incarnation(1),
        through: 2,
        index: 3,
        stamp: 4,
        spared: 5,
        time: Timestamp(6),
    };
    let [_, grantee] = grantees();
    [Revoked::Access { grantee, left: Some(access) }, Revoked::Trim(part)]
}

/// A deposit with one entry of each kind.
fn deposit() -> Deposit {
    let mut page = RevocationPage::default();
    for revoked in revocations() {
        page.record(revoked, Timestamp(7));
    }
    Deposit::new(&page, &SecretKey::from_seed([8; 32]))
}
