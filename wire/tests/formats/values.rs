//! The proptest strategies that generate valid values of each wire format, for the round-trip tests
//! in `main.rs`. Every value stays within the protocol's limits, so a decoder must accept it.
//!
//! Two fixed keys do the signing. One is the *origin's*, the server at which writes (deltas) are
//! submitted and signed in batches. The other is the *host's*, the server that orders a stream and
//! signs what it has committed.

use bytes::Bytes;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use tidepost_wire::*;

pub(crate) fn origin_key() -> SecretKey {
    SecretKey::from_seed([1; 32])
}

pub(crate) fn host_key() -> SecretKey {
    SecretKey::from_seed([2; 32])
}

pub(crate) fn server() -> impl Strategy<Value = ServerName> {
    "[a-z0-9_]{1,6}(\\.[a-z]{1,3})?".prop_map(|text| text.parse().unwrap())
}

pub(crate) fn stream() -> impl Strategy<Value = StreamName> {
    "[a-cé🌊 ]{1,4}(/[a-z]{1,3}){0,2}".prop_map(|text| text.parse().unwrap())
}

fn patterns() -> impl Strategy<Value = Vec<Pattern>> {
    vec("[ab*]{1,4}".prop_map(|text| text.parse().unwrap()), 0..3)
}

fn bytes() -> impl Strategy<Value = Bytes> {
    prop_oneof![vec(any::<u8>(), 0..40), vec(Just(b'a'), 0..400)].prop_map(Bytes::from)
}

fn hash() -> impl Strategy<Value = Hash> {
    any::<[u8; 2]>().prop_map(|bytes| Hash::of(&bytes))
}

fn number() -> impl Strategy<Value = u64> {
    prop_oneof![0..200u64, 0..1u64 << 61]
}

pub(crate) fn mark() -> impl Strategy<Value = Mark> {
    (number(), number(), number(), hash()).prop_map(|(since, version, index, hash)| Mark {
        place: Place { since, version, index },
        hash,
    })
}

fn stream_mark() -> impl Strategy<Value = StreamMark> {
    (stream(), mark(), any::<bool>()).prop_map(|(stream, mark, has_diverged)| StreamMark {
        stream,
        mark,
        has_diverged,
    })
}

pub(crate) fn json_text() -> impl Strategy<Value = String> {
    let leaf = prop_oneof![
        "null|true|-?[1-9][0-9]{0,25}(\\.[0-9]0)?(e400)?",
        "\"([a-z\\[{é]|\\\\\"|\\\\u00e9){0,6}\""
    ];
    leaf.prop_recursive(3, 8, 3, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..3).prop_map(|items| format!("[{}]", items.join(", "))),
            inner.prop_map(|value| format!("{{\"k\" :\n{value}}}")),
        ]
    })
}

fn expiry() -> impl Strategy<Value = Option<Expiry>> {
    let at = any::<u64>().prop_map(|ms| Expiry::At(Timestamp(ms)));
    option::of(prop_oneof![any::<u64>().prop_map(|seconds| Expiry::Idle { seconds }), at])
}

fn apply() -> impl Strategy<Value = ApplyName> {
    "[a-z0-9./]{1,8}".prop_map(|text| text.parse().unwrap())
}

fn delta() -> impl Strategy<Value = Delta> {
    let content = prop_oneof![
        vec(json_text(), 1..4).prop_map(|texts| (
            ContentType::json(),
            Records::json(format!("[{}]", texts.join(",")).into())
        )),
        bytes()
            .prop_map(|body| ("text/plain; charset=utf-8".parse().unwrap(), Records::lines(body))),
        bytes().prop_map(|body| (ContentType::binary(), Records::whole(body))),
    ];
    let condition = prop_oneof![
        any::<u64>().prop_map(|n| Condition::Incarnation(Incarnation(n))),
        bytes().prop_map(|key| Condition::Once(IdempotencyKey::new(&key))),
        (any::<u64>(), number())
            .prop_map(|(n, version)| Condition::AtTail { incarnation: Incarnation(n), version }),
        (bytes(), number(), number())
            .prop_map(|(id, epoch, seq)| Condition::Producer(Producer::new(&id, epoch, seq))),
        bytes().prop_map(Condition::Sequence),
        (number(), number()).prop_map(|(since, through)| Condition::Expired { since, through }),
    ];
    (0..8, content, any::<[bool; 2]>(), vec(condition, 0..3), expiry(), option::of(apply()))
        .prop_map(|(kind, (content_type, records), [create, close], conditions, expiry, apply)| {
            match kind {
                0 => Delta::new(Change::Close, conditions, Records::none()),
                1 => Delta::new(Change::Delete, conditions, Records::none()),
                2 => Delta::new(
                    Change::Create { content_type, close, expiry, apply },
                    conditions,
                    records.unwrap(),
                ),
                _ => Delta::new(
                    Change::Append { content_type, create, close },
                    conditions,
                    records.unwrap(),
                ),
            }
        })
}

/// A batch of up to six deltas for two streams, which is signed with [`origin_key`].
pub(crate) fn batch() -> impl Strategy<Value = Batch> {
    let follows = option::of(
        (any::<u64>(), 1..1000u64).prop_map(|(lane, number)| LaneId(lane).delta(number)),
    );
    let deltas = vec((0..2usize, option::weighted(0.9, delta())), 1..7);
    (server(), any::<u64>(), follows, number(), number(), [stream(), stream()], deltas).prop_map(
        |(origin, lane, follows, lamport, floor, streams, deltas)| {
            let mut runs = Vec::<Run>::new();
            for (first, (which, delta)) in (floor + 1..).zip(deltas) {
                let stream = streams[which].clone();
                let slot = delta.map(Box::new).map_or(Slot::Dropped, Slot::Delta);
                match runs.last_mut().filter(|run| run.continues_with(&stream, &slot)) {
                    Some(run) => run.slots.push(slot),
                    None => runs.push(Run { stream, first, slots: vec![slot] }),
                }
            }
            let header = BatchHeader {
                origin,
                host: "the-host".parse().unwrap(),
                lane: LaneId(lane),
                follows,
                lamport,
            };
            Batch::seal(header, runs, &origin_key())
        },
    )
}

/// The place in history that a host would give the batch's run at the index `run`, as the first of
/// its stream. A run is consecutive deltas for one stream.
pub(crate) fn placement_of(batch: &Batch, run: usize) -> Placement {
    let BatchHeader { origin, host, lane, lamport, .. } = batch.header().clone();
    let before = StreamState::start(&batch.runs()[run].stream.at(&host)).mark;
    Placement {
        origin,
        lane,
        time: Timestamp(lamport / 3),
        lamport,
        before,
        authorship: batch.authorships().swap_remove(run),
    }
}

fn sealed_outcomes() -> impl Strategy<Value = SealedOutcomes> {
    (outcomes(), proofs()).prop_map(|(outcomes, mut words)| SealedOutcomes {
        encoded: encode(&outcomes),
        proof: words.remove(0),
    })
}

fn question() -> impl Strategy<Value = Question> {
    let places = vec((stream(), mark().prop_map(|mark| mark.place)), 0..3);
    prop_oneof![
        option::of(stream()).prop_map(|after| Question::Marks { after }),
        (server(), places).prop_map(|(host, after)| Question::Runs { host, after }),
        number().prop_map(|from| Question::Lanes { from }),
        (number(), number()).prop_map(|(after, through)| Question::Kept { after, through }),
    ]
}

fn answer() -> impl Strategy<Value = Answer> {
    let run = (batch(), proofs()).prop_map(|(batch, mut words)| {
        let applied = AppliedRun {
            placement: placement_of(&batch, 0),
            start: None,
            run: batch.runs()[0].to_bytes(),
        };
        CommittedRun { applied, life: None, notice: words.remove(0) }
    });
    let runs = (vec(run, 0..2), mark(), any::<bool>()).prop_map(|(runs, mark, more)| StreamRuns {
        runs,
        head: mark.place,
        more,
    });
    let lane = any::<[u64; 4]>().prop_map(|[lane, start, settled, sent]| KeptLane {
        lane: LaneId(lane),
        start,
        settled,
        sent,
    });
    prop_oneof![
        vec((stream(), mark()), 0..3).prop_map(Answer::Marks),
        vec(runs, 0..2).prop_map(Answer::Runs),
        (vec(lane, 0..3), option::of(number()))
            .prop_map(|(lanes, next)| Answer::Lanes { lanes, next }),
        (vec((bytes(), sealed_outcomes()), 0..2), number())
            .prop_map(|(batches, reached)| Answer::Kept { batches, reached }),
    ]
}

pub(crate) fn message() -> impl Strategy<Value = Message> {
    let history = |batch: Batch| {
        let applied = |(n, run): (usize, &Run)| AppliedRun {
            placement: placement_of(&batch, n),
            start: (n % 2 == 1).then_some(ResumePoint {
                life: None,
                floor: run.first,
                is_chosen: n == 1,
            }),
            run: run.to_bytes(),
        };
        Message::History(batch.runs().iter().enumerate().map(applied).collect())
    };
    prop_oneof![
        vec(batch().prop_map(|batch| batch.bytes().clone()), 0..3).prop_map(Message::Deltas),
        batch().prop_map(history),
        items().prop_map(Message::Carried),
        answer().prop_map(|answer| Message::Answer(encode(&answer)))
    ]
}

pub(crate) fn outcomes() -> impl Strategy<Value = Outcomes> {
    let parts = (0..25, any::<u64>(), number(), any::<bool>(), expiry(), apply(), ".{0,8}");
    let outcome = parts.prop_map(|(kind, incarnation, version, closed, expiry, apply, reason)| {
        let tail = Tail { incarnation: Incarnation(incarnation), version, closed };
        let content_type = ContentType::json();
        Outcome::Rejected(match kind {
            0 => return Outcome::Committed(tail),
            1 => return Outcome::Duplicate(tail),
            2 => Rejection::NotGranted,
            3 => Rejection::TooLarge { bytes: incarnation, limit: version },
            4 => Rejection::Malformed,
            5 => Rejection::NoStream,
            6 => Rejection::Replaced,
            7 => Rejection::Exists(Life {
                incarnation: tail.incarnation,
                content_type,
                closed,
                expiry,
                apply: Some(apply),
            }),
            8 => Rejection::WrongType { content_type },
            9 => Rejection::Closed(tail),
            10 => Rejection::KeyReused,
            11 => Rejection::Dropped,
            12 => return Outcome::Resent { tail, last_seq: version },
            13 => Rejection::NotAtTail(closed.then_some(tail)),
            14 => Rejection::SequenceNotLater,
            15 => Rejection::StaleEpoch { epoch: version },
            16 => Rejection::EpochNotFromZero,
            17 => Rejection::ProducerGap { expected: version },
            18 => Rejection::Declined(reason),
            19 => Rejection::ApplyFailed,
            20 => Rejection::NoApply(apply),
            21 => Rejection::Broken,
            22 => Rejection::Overtaken,
            23 => Rejection::Damaged,
            _ => Rejection::TooManyStreams { limit: version },
        })
    });
    let run = (stream(), number(), vec(outcome, 1..4))
        .prop_map(|(stream, index, outcomes)| RunOutcomes { stream, index, outcomes });
    (any::<[u64; 2]>(), [number(), number()], hash(), vec(run, 1..3)).prop_map(
        |([lane, time], [first, lamport], digest, runs)| Outcomes {
            lane: LaneId(lane),
            first,
            time: Timestamp(time),
            lamport,
            digest,
            runs,
        },
    )
}

fn branch_position() -> impl Strategy<Value = BranchPosition> {
    (number(), any::<u64>())
        .prop_map(|(position, branch)| BranchPosition { position: Position(position), branch })
}

fn cursor() -> impl Strategy<Value = Option<Cursor>> {
    option::of(
        (hash(), branch_position())
            .prop_map(|(patterns_hash, committed)| Cursor { patterns_hash, committed }),
    )
}

fn proofs() -> impl Strategy<Value = Vec<CommitProof>> {
    let notices = vec(
        (stream(), mark())
            .prop_map(|(stream, mark)| Statement::skip(&stream, Place::default(), &mark, 0)),
        1..5,
    );
    (server(), notices).prop_map(|(host, notices)| CommitProof::seal(&host, &host_key(), &notices))
}

pub(crate) fn lineage() -> Lineage {
    origin_key().rotated(&"south".parse().unwrap(), [9; 32]).lineage().clone()
}

fn route() -> impl Strategy<Value = Route> {
    let kind = prop_oneof![
        Just(EnvelopeKind::Deltas),
        Just(EnvelopeKind::Outcomes),
        Just(EnvelopeKind::Answer)
    ];
    (server(), server(), kind, number()).prop_map(|(from, to, kind, series)| Route {
        from,
        to,
        kind,
        series: Serial(series),
    })
}

/// Encoded items, which are the units of data that relays and bundle files carry.
pub(crate) fn items() -> impl Strategy<Value = Vec<Bytes>> {
    let envelope = (route(), [number(), number(), number()], bytes(), proofs()).prop_map(
        |(route, [floor, start, end], body, mut words)| {
            let header = EnvelopeHeader { route, era: Era(floor), floor, start, end };
            Item::Envelope(Envelope { header, body, proof: words.remove(0) }.into())
        },
    );
    let run = (batch(), proofs()).prop_map(|(batch, mut words)| {
        let host = batch.header().host.clone();
        let placement = placement_of(&batch, 0);
        let run = batch.runs()[0].to_bytes();
        let skip =
            words.get(1).map(|word| Skip { from: Place::default(), floor: 1, proof: word.clone() });
        Item::Run(
            CarriedRun {
                host,
                era: Era(1),
                placement,
                run,
                life: None,
                notice: words.remove(0),
                skip,
            }
            .into(),
        )
    });
    vec(prop_oneof![envelope, run].prop_map(|item| encode(&item)), 0..3)
}

/// Gossip, in which servers tell each other what they need and what they have, so that relays know
/// what to pass on.
pub(crate) fn gossip() -> impl Strategy<Value = Gossip> {
    let body = prop_oneof![
        (server(), patterns()).prop_map(|(relay, read)| AnnouncementBody::RouteCard(RouteCard {
            relays: [(relay, read)].into(),
            ..RouteCard::default()
        })),
        (server(), stream(), mark()).prop_map(|(host, name, mark)| AnnouncementBody::Page(
            host,
            0,
            [(StreamId::of(&name), CopyMark { mark, is_broken: false })].into()
        )),
        (server(), erasures()).prop_map(|(origin, list)| AnnouncementBody::Erase(origin, list)),
        (server(), any::<bool>()).prop_map(|(host, is_on)| AnnouncementBody::FromNow(host, is_on)),
        (server(), number(), stream(), mark()).prop_map(|(follower, era, name, mark)| {
            let through = StreamId::of(&name);
            let places = [(through, mark.place)].into();
            AnnouncementBody::Starts(follower, CopyStarts { era: Era(era), places, through })
        }),
        number().prop_map(|clock_ms| AnnouncementBody::Heartbeat(Heartbeat {
            instance: Serial(1),
            clock_ms
        })),
    ];
    let announcement = (server(), body)
        .prop_map(|(author, body)| Announcement::sign(&author, Serial(1), &body, &origin_key()));
    let holding = (route(), mark(), mark()).prop_map(|(route, from, to)| {
        (
            Subject::Envelopes(route),
            Holding { ranges: vec![(from.place, to.place)].into(), copied: to.place },
        )
    });
    let summary = option::of(number().prop_map(|messages_received| GossipSummary {
        messages_received,
        ..GossipSummary::default()
    }));
    (vec((announcement, option::of(number())), 0..3), vec(holding, 0..3), summary)
        .prop_map(|(announcements, holdings, summary)| Gossip { announcements, holdings, summary })
}

fn erasures() -> impl Strategy<Value = Vec<Erasure>> {
    let erasure = (stream(), any::<u64>(), number())
        .prop_map(|(stream, lane, number)| Erasure { stream, through: LaneId(lane).delta(number) });
    vec(erasure, 0..3)
}

/// An invite to become a peer, or to replace one.
pub(crate) fn invite() -> impl Strategy<Value = Invite> {
    let key = || any::<[u8; 32]>().prop_map(|seed| SecretKey::from_seed(seed).public());
    let terms = (patterns(), patterns(), patterns(), patterns(), any::<bool>()).prop_map(
        |(read, append, write, follow, follows_from_now)| Terms {
            grants: Grants { read, append, write },
            follow,
            follows_from_now,
        },
    );
    let replacement = (vec(key(), 0..3), vec(server(), 0..3), terms)
        .prop_map(|(former_keys, others, terms)| Replacement { former_keys, others, terms });
    let replacement = proptest::option::of(replacement);
    (server(), key(), "[a-z.:0-9]{0,20}", server(), any::<[u8; 16]>(), replacement).prop_map(
        |(inviter, key, address, guest, secret, replacement)| {
            let mut invite = Invite::new(inviter, key, address, guest, secret);
            invite.replacement = replacement;
            invite
        },
    )
}

fn hello() -> impl Strategy<Value = Hello> {
    let lane = (any::<u64>(), number(), number()).prop_map(|(lane, a, b)| LaneOffer {
        lane: LaneId(lane),
        floor: a.min(b),
        acked: a,
        length: a.max(b),
    });
    let partial =
        option::of((number(), hash()).prop_map(|(length, hash)| PartialMessage { length, hash }));
    let lists = [patterns(), patterns(), patterns(), patterns()];
    (
        [server(), server()],
        any::<[u64; 2]>(),
        lists,
        (cursor(), branch_position(), any::<bool>()),
        vec(lane, 0..3),
        partial,
    )
        .prop_map(
            |(
                [from, to],
                [dead_after_ms, max_delta],
                [read, append, write, follow],
                (cursor, host_committed, follows_from_now),
                lanes,
                partial,
            )| Hello {
                from,
                to,
                former_keys: vec![host_key().public()],
                dead_after_ms,
                grants: Grants { read, append, write },
                max_delta,
                follow,
                follows_from_now,
                cursor,
                epoch: max_delta / 2,
                has_carried_history: cursor.is_none(),
                host_committed,
                lanes,
                partial,
            },
        )
}

pub(crate) fn frame() -> impl Strategy<Value = Frame> {
    let goodbye = prop_oneof![
        Just(Goodbye::Leaving),
        ".*".prop_map(Goodbye::Refused),
        ".*".prop_map(Goodbye::Fault)
    ];
    let ack = (any::<[u64; 5]>(), option::of(number().prop_map(Position))).prop_map(
        |([received, credit, committed, settled, clock_us], announced)| Ack {
            received,
            credit,
            committed,
            settled,
            announced,
            clock_us,
        },
    );
    let instance =
        || (number(), number()).prop_map(|(id, time)| Instance { id, started_at: Timestamp(time) });
    let introduction =
        (any::<[u64; 3]>(), instance()).prop_map(|([bits, epoch, redial_max_ms], instance)| {
            Introduction {
                capabilities: Capabilities::from_bits_retain(bits),
                instance,
                epoch,
                redial_max_ms,
            }
        });
    let twin = || (instance(), ".*").prop_map(|(instance, address)| Twin { instance, address });
    let twins = (twin(), twin(), number()).prop_map(|(linked, refused, valid_for_ms)| Twins {
        linked,
        refused,
        valid_for_ms,
    });
    prop_oneof![
        introduction.prop_map(Frame::Introduction),
        number().prop_map(Frame::Flush),
        number().prop_map(Frame::Flushed),
        (number(), option::of(number()), vec(stream(), 0..4)).prop_map(
            |(number, delete_room, streams)| Frame::Full { number, delete_room, streams }
        ),
        number().prop_map(|offset| Frame::Freeing { offset }),
        (number(), erasures()).prop_map(|(number, list)| Frame::Erase(number, list)),
        erasures().prop_map(Frame::Erased),
        vec((any::<u8>(), any::<[u8; 8]>().prop_map(DepositTag)), 0..4)
            .prop_map(Frame::DepositsHeld),
        (number(), any::<u8>(), option::of(bytes().prop_map(Deposit)))
            .prop_map(|(number, page, deposit)| Frame::DepositRequest { number, page, deposit }),
        (number(), bytes().prop_map(Deposit))
            .prop_map(|(number, deposit)| Frame::DepositReply { number, deposit }),
        vec(stream(), 0..4).prop_map(Frame::BrokenCopies),
        number().prop_map(Frame::Probe),
        number().prop_map(Frame::ProbeReply),
        twins.prop_map(|twins| Frame::Twins(twins.into())),
        hello().prop_map(|hello| Frame::Hello(Box::new(hello))),
        vec(number(), 0..4).prop_map(|admitted| Frame::Welcome { admitted }),
        goodbye.prop_map(Frame::Goodbye),
        (number(), any::<bool>(), bytes()).prop_map(|(offset, ends_message, bytes)| Frame::Data {
            offset,
            ends_message,
            bytes
        }),
        ack.prop_map(Frame::Ack),
        (number(), proofs(), cursor(), branch_position()).prop_map(
            |(message, words, cursor, reach)| Frame::Notices {
                message,
                proofs: words,
                cursor,
                host_committed: reach
            }
        ),
        (number(), vec(sealed_outcomes(), 0..3))
            .prop_map(|(number, batches)| Frame::Outcomes { number, batches }),
        number().prop_map(|page| Frame::AskMarks { page }),
        (number(), vec(stream_mark(), 0..3), any::<bool>())
            .prop_map(|(page, marks, more)| Frame::Marks { page, marks, more }),
        stream().prop_map(Frame::Diverged),
        stream().prop_map(Frame::Agreed),
        (number(), any::<u64>(), number()).prop_map(|(number, lane, last)| Frame::OutcomesLost {
            number,
            through: LaneId(lane).delta(last)
        }),
        (number(), question()).prop_map(|(number, question)| Frame::Question(number, question)),
        Just(Frame::Replayed),
        Just(Frame::Lineage(lineage())),
        (number(), gossip()).prop_map(|(number, gossip)| Frame::Gossip(number, gossip.into())),
        number().prop_map(Frame::GossipAck),
        vec(stream(), 0..3).prop_map(Frame::Renew),
        number().prop_map(|offset| Frame::Resume { offset }),
    ]
}
