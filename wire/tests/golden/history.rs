//! Golden samples of the formats that make up a stream's history. A *delta* is one write, a *batch*
//! is consecutive deltas under their origin's signature, and a *run* is those of a batch for one
//! stream. The stream's host, here north, chains the runs in a *history hash*. It signs a *commit
//! notice* for each run, and an *outcome* for each delta, which says whether it committed.
//!
//! Each value here must encode to the bytes that `samples.txt` has recorded for it, and decode from
//! them, so that servers of different releases understand each other. Recorded signatures must
//! still verify.

use tidepost_wire::*;

use crate::samples::Samples;
use crate::values::*;

pub(crate) fn check(samples: &mut Samples) {
    let content_type = ContentType::json;
    samples.variants([
        Change::Create {
            content_type: content_type(),
            close: true,
            expiry: life().expiry,
            apply: life().apply,
        },
        Change::Append { content_type: content_type(), create: true, close: false },
        Change::Close,
        Change::Delete,
    ]);
    samples.variants(conditions());
    samples.variants([Expiry::Idle { seconds: 3600 }, Expiry::At(TIME)]);
    samples.variants([Framing::Whole, Framing::JsonArray, Framing::Lines]);
    batches(samples);
    runs(samples);
    outcomes_and_rejections(samples);
}

fn batches(samples: &mut Samples) {
    let read = Batch::from_bytes(samples.bytes("Batch/sealed", batch().bytes())).unwrap();
    read.verify(&south_key().public()).unwrap();
    assert_eq!(read.header(), batch().header());
    assert_eq!(
        Batch::seal(read.header().clone(), read.runs().to_vec(), &south_key()).bytes(),
        read.bytes()
    );
    samples.bytes("hash/batch", read.digest().as_bytes());
    let records =
        |delta: &Delta| (delta.check().unwrap(), delta.records().split().unwrap().concat());
    let written = batch();
    for ((number, read), (_, written)) in
        read.runs().iter().flat_map(Run::deltas).zip(written.runs().iter().flat_map(Run::deltas))
    {
        assert_eq!((read.change(), read.conditions()), (written.change(), written.conditions()));
        assert_eq!(records(read), records(written));
        samples.bytes(&format!("hash/delta-{number}"), read.hash().as_bytes());
    }

    let (_, conditional) = read.runs()[0].deltas().last().unwrap();
    samples.bytes("hash/content", conditional.content_hash().as_bytes());
    samples.bytes("hash/terms", conditional.conditions_hash().as_bytes());
    samples.bytes("hash/record-key", IdempotencyKey::for_record(b"order 17", 18).as_bytes());
    let produced = Delta::new(Change::Close, conditions()[3..4].to_vec(), Records::none());
    samples.bytes("hash/producer-key", produced.repeat_key().unwrap().as_bytes());

    let erased = batch().erased(|_, _| true).unwrap();
    let erased = Batch::from_bytes(samples.bytes("Batch/erased", erased.bytes())).unwrap();
    erased.verify(&south_key().public()).unwrap();
    assert!(erased.runs().iter().any(Run::has_erased) && erased.digest() == read.digest());

    let header = BatchHeader { origin: of("north"), follows: None, ..read.header().clone() };
    let own = Batch::seal(header.clone(), read.runs()[1..2].to_vec(), &north_key());
    let own = Batch::from_bytes(samples.bytes("Batch/own", own.bytes())).unwrap();
    assert_eq!((own.header(), own.authorships()), (&header, vec![None]));
    let first = Batch::seal(
        BatchHeader { origin: of("south"), ..header },
        read.runs()[..1].to_vec(),
        &south_key(),
    );
    Batch::from_bytes(samples.bytes("Batch/first", first.bytes()))
        .unwrap()
        .verify(&south_key().public())
        .unwrap();
}

fn runs(samples: &mut Samples) {
    let mut kinds = [false; 3];
    for (n, (applied, word)) in applied_runs().into_iter().zip(proofs()).enumerate() {
        let applied = samples.value(&format!("AppliedRun/{n}"), applied);
        let run = Run::from_bytes(&applied.run).unwrap();
        assert_eq!(run.to_bytes(), applied.run);
        applied.placement.verify_author(&south_key().public(), &of("north"), &run).unwrap();
        samples.value(&format!("StreamState/{n}"), state_after(&applied));
        assert_north_said(notice(&applied), &samples.value(&format!("CommitProof/{n}"), word));
        for slot in run.slots {
            // This match stops compiling for a new kind of slot, which then needs a sample of a run
            // that has one.
            kinds[match slot {
                Slot::Delta(_) => 0,
                Slot::Withheld(_) => 1,
                Slot::Dropped => 2,
            }] = true;
        }
    }
    assert_eq!(kinds, [true; 3]);
}

fn outcomes_and_rejections(samples: &mut Samples) {
    let sealed = samples.value("SealedOutcomes", sealed_outcomes());
    assert_north_said(Statement::outcomes(&of("south"), &sealed.encoded), &sealed.proof);
    assert_eq!(decode(&sealed.encoded), Ok(outcomes()));
    samples.variants([
        Outcome::Committed(TAIL),
        Outcome::Duplicate(TAIL),
        Outcome::Rejected(Rejection::NoStream),
        Outcome::Resent { tail: TAIL, last_seq: 6 },
    ]);
    samples.variants([
        Rejection::NotGranted,
        Rejection::TooLarge { bytes: 2000, limit: 1000 },
        Rejection::Malformed,
        Rejection::NoStream,
        Rejection::Replaced,
        Rejection::Exists(life()),
        Rejection::WrongType { content_type: ContentType::binary() },
        Rejection::Closed(TAIL),
        Rejection::KeyReused,
        Rejection::TooManyStreams { limit: 10_000 },
        Rejection::Dropped,
        Rejection::NotAtTail(Some(TAIL)),
        Rejection::SequenceNotLater,
        Rejection::StaleEpoch { epoch: 5 },
        Rejection::EpochNotFromZero,
        Rejection::ProducerGap { expected: 7 },
        Rejection::Declined("overdrawn".into()),
        Rejection::ApplyFailed,
        Rejection::NoApply(of("ledger")),
        Rejection::Broken,
        Rejection::Overtaken,
        Rejection::Damaged,
    ]);
}
