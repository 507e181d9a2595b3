//! Runs arbitrary bytes through the decoders and checks that a server applies to what its peers
//! send. No input may cause a panic, and whatever decodes must survive a round trip. The property
//! tests and the fuzz targets both call this code.
//!
//! A *frame* is the unit on a connection. A *delta* is one write, a *batch* is consecutive deltas
//! under one signature, and a *run* is those of a batch that are for one stream. A *message*
//! carries batches or runs over a connection, and a *bundle* is a file that carries them in place
//! of one.

use bytes::{Bytes, BytesMut};
use tidepost_wire::{
    Answer, Batch, BundleSplitter, Frame, Item, MemberFrame, Message, Outcomes, Run, SecretKey,
    StreamState, decode, encode,
};

/// Decodes the bytes as frames, and asserts that each reads the same when it is encoded again.
pub(crate) fn frames(bytes: &[u8]) {
    if let Ok(Some(frame)) =
        MemberFrame::read_from(&mut BytesMut::from(bytes), MemberFrame::JOIN_BYTES)
    {
        assert_eq!(decode(&encode(&frame)), Ok(frame));
    }
    let mut buffer = BytesMut::from(bytes);
    while let Ok(Some(frame)) = Frame::read_from(&mut buffer) {
        let mut again = Vec::new();
        frame.write_to(&mut again);
        assert_eq!(Frame::read_from(&mut BytesMut::from(&again[..])), Ok(Some(frame.clone())));
        if let Frame::Gossip(_, gossip) = &frame {
            for body in
                gossip.announcements.iter().filter_map(|(announcement, _)| announcement.body().ok())
            {
                assert_eq!(decode(&encode(&body)), Ok(body));
            }
        }
        if let Frame::Outcomes { batches, .. } = frame {
            for outcomes in
                batches.iter().filter_map(|sealed| decode::<Outcomes>(&sealed.encoded).ok())
            {
                assert!(outcomes.iter().map(|(number, ..)| number).is_sorted());
                assert_eq!(decode(&encode(&outcomes)), Ok(outcomes));
            }
        }
    }
}

/// Takes the bytes as a batch, as a message, and as a bundle. Bytes that do not decode are no
/// failure.
pub(crate) fn deltas(bytes: &[u8]) {
    let bytes = Bytes::copy_from_slice(bytes);
    batch(bytes.clone());
    let mut splitter = BundleSplitter::default();
    splitter.push(&bytes);
    while let Ok(Some(part)) = splitter.next_part() {
        assert!(part.offset < bytes.len() as u64);
        drop((part.head(), part.open()));
    }
    match Message::from_bytes(&bytes) {
        Ok(Message::Deltas(batches)) => batches.into_iter().for_each(batch),
        Ok(Message::History(runs)) => {
            for (placement, run) in runs.iter().filter_map(|applied| {
                Some((&applied.placement, Run::from_bytes(&applied.run).ok()?))
            }) {
                let after =
                    placement.state_after(StreamState { mark: placement.before, life: None }, &run);
                assert_eq!(after.mark.hash, placement.hash_after(&run));
                records(&run);
            }
        }
        Ok(Message::Answer(bytes)) => {
            if let Ok(answer) = decode::<Answer>(&bytes) {
                assert_eq!(decode(&encode(&answer)), Ok(answer));
            }
        }
        Ok(Message::Carried(items)) => {
            for item in items.iter().filter_map(|bytes| decode::<Item>(bytes).ok()) {
                assert_eq!(decode(&encode(&item)), Ok(item));
            }
        }
        Err(_) => {}
    }
}

/// Decodes the bytes as a batch, and asserts that its accessors agree and that an unrelated key
/// does not verify it.
fn batch(bytes: Bytes) {
    let Ok(batch) = Batch::from_bytes(bytes) else { return };
    static STRANGER: std::sync::LazyLock<SecretKey> =
        std::sync::LazyLock::new(|| SecretKey::from_seed([9; 32]));
    assert!(batch.verify(&STRANGER.public()).is_err());
    assert_eq!(
        batch.delta_count(),
        batch.runs().iter().map(|run| run.slots.len() as u64).sum::<u64>()
    );
    assert_eq!(batch.authorships().len(), batch.runs().len());
    for (n, run) in batch.runs().iter().enumerate() {
        assert_eq!(
            Run::from_bytes(&batch.bytes().slice(batch.range_of(n))).unwrap().to_bytes(),
            run.to_bytes()
        );
        records(run);
    }
}

/// Asserts that records which pass their check have the count and the length that it reports.
fn records(run: &Run) {
    for (_, delta) in run.deltas() {
        let mut count = 0;
        let mut bytes = 0;
        let divided = delta.records().for_each(|record| {
            count += 1;
            bytes += record.len();
        });
        if let Ok(checked) = delta.check() {
            assert_eq!((divided, count, bytes), (Ok(()), delta.records().count(), checked));
        }
    }
}
