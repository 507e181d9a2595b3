//! Golden samples of the formats by which two servers replicate with no direct connection, through
//! a relay server or a file called a *bundle*. An *item* is one unit of the data that is carried,
//! an *announcement* is a server's signed statement about itself, and *gossip* passes on
//! announcements and says which items a server has.
//!
//! Each value here must encode to the bytes that `samples.txt` has recorded for it, and decode from
//! them, so that servers of different releases understand each other. Recorded signatures must
//! still verify.

use bytes::Bytes;
use tidepost_wire::*;

use crate::samples::Samples;
use crate::values::*;

pub(crate) fn check(samples: &mut Samples) {
    let north = || of::<ServerName>("north");
    let notes = StreamId::of(&of("notes"));
    samples.value("StreamId", notes);
    samples.variants([EnvelopeKind::Deltas, EnvelopeKind::Outcomes, EnvelopeKind::Answer]);
    samples.variants([Subject::Envelopes(route()), Subject::History(north(), notes)]);
    samples.value(
        "EnvelopeOutcomes",
        EnvelopeOutcomes { last: LANE.delta(7), batches: vec![sealed_outcomes()] },
    );
    samples.variants(bodies());
    samples.variants(bodies().iter().map(AnnouncementBody::topic));
    let announcement = samples.value(
        "Announcement",
        Announcement::sign_speaking(1, &of("south"), Serial(70), &bodies()[0], &south_key()),
    );
    assert_eq!(
        (announcement.verify(&south_key().public()), announcement.body()),
        (Ok(()), Ok(bodies().remove(0)))
    );
    assert!(!announcement.knows_erasing());
    let present = Announcement::sign(&of("south"), Serial(70), &bodies()[0], &south_key());
    assert!(samples.value("Announcement/2", present).knows_erasing());
    samples.variants_as(items(), |item| encode(item).into(), checked_item);
    bundles(samples);
}

fn bodies() -> Vec<AnnouncementBody> {
    let north = || of::<ServerName>("north");
    let notes = StreamId::of(&of("notes"));
    let relays = [(of("east"), vec![of("*")]), (of("west"), Vec::new())].into();
    let terms = PairSettings {
        read: vec![of("*")],
        follow: vec![of("notes")],
        max_delta: 72,
        expire_after_ms: 73,
        former_keys: vec![SecretKey::from_seed([4; 32]).public()],
        pages: [0, 200].into(),
    };
    let standing = PairStatus {
        series: Serial(74),
        settled: 75,
        last_settled: Some(LANE.delta(76)),
        admitted: [
            (Serial(77), SeriesProgress::TOMBSTONE),
            (Serial(78), SeriesProgress { through: 79, last: Some(LANE.delta(80)) }),
        ]
        .into(),
        question: Some((Serial(81), Question::Marks { after: None })),
        diverged: [(notes, mark())].into(),
    };
    vec![
        AnnouncementBody::RouteCard(RouteCard {
            era: Era(71),
            relays,
            endpoints: [north()].into(),
        }),
        AnnouncementBody::Page(
            north(),
            notes.page(),
            [(notes, CopyMark { mark: mark(), is_broken: true })].into(),
        ),
        AnnouncementBody::PairSettings(north(), terms),
        AnnouncementBody::PairStatus(north(), standing.into()),
        AnnouncementBody::Reads(north(), [notes].into()),
        AnnouncementBody::Heartbeat(Heartbeat { instance: Serial(82), clock_ms: 83 }),
        AnnouncementBody::Erase(north(), erasures()),
        AnnouncementBody::Erased(north(), erasures()),
        AnnouncementBody::FromNow(north(), true),
        AnnouncementBody::Starts(
            north(),
            CopyStarts { era: Era(84), places: [(notes, Place::after(85))].into(), through: notes },
        ),
    ]
}

/// Decodes an item, and asserts that its signatures verify.
fn checked_item(bytes: &[u8]) -> Item {
    let item = decode(bytes).unwrap();
    match &item {
        Item::Envelope(envelope) => {
            let statement = Statement::envelope(&envelope.header, &envelope.body);
            ProofVerifier::new(of("south"), &[south_key().public()])
                .check(statement, &envelope.proof)
                .unwrap();
        }
        Item::Run(carried) => {
            let applied = AppliedRun {
                placement: carried.placement.clone(),
                start: None,
                run: carried.run.clone(),
            };
            assert_north_said(notice(&applied), &carried.notice);
            let Skip { from, floor, proof } = carried.skip.as_ref().unwrap();
            assert_north_said(
                Statement::skip(&of("notes"), *from, &state_after(&applied).mark, *floor),
                proof,
            );
        }
    }
    item
}

fn bundles(samples: &mut Samples) {
    let head = BundleHead {
        id: BundleId { from: of("south"), to: of("north"), serial: Serial(84) },
        lineages: vec![lineage()],
    };
    let write = |parts: &[BundlePart]| {
        let sealed =
            (1..).zip(parts).map(|(number, part)| head.id.seal(number, part.clone(), &south_key()));
        [head.seal(&south_key())].into_iter().chain(sealed).collect::<Vec<_>>().concat()
    };
    let read = |file: Bytes| {
        let mut splitter = BundleSplitter::default();
        splitter.push(&file);
        let parts: Vec<_> = std::iter::from_fn(|| splitter.next_part().unwrap()).collect();
        splitter.finish().unwrap();
        assert!(parts.iter().all(|part| part.is_signed(&head.id, &south_key().public())));
        assert_eq!(parts[0].head().unwrap(), head);
        parts[1..].iter().map(|part| part.open().unwrap()).collect::<Vec<_>>()
    };
    // A part with no items is never compressed, so these bytes do not depend on zstd.
    let plain = [BundlePart::Gossip(gossip()), BundlePart::Items(Vec::new()), BundlePart::End];
    // This pattern stops compiling for a new kind of part, which then needs a sample of a bundle
    // that has one.
    plain.iter().for_each(|(BundlePart::Gossip(_) | BundlePart::Items(_) | BundlePart::End)| ());
    assert_eq!(read(samples.bytes("bundle/plain", write(&plain))), plain);
    let packed =
        [BundlePart::Items(items().iter().chain(&items()).map(encode).collect()), BundlePart::End];
    assert_eq!(read(samples.packed("bundle/packed", write(&packed))), packed);
}
