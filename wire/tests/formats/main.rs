//! Property tests of every wire format: what is encoded decodes to the same value, signatures cover
//! all that they should, limits hold, and no bytes cause a panic. `values` generates the inputs.
//!
//! The tests call the wire crate directly, with a fixed seed. In their names, a *delta* is one
//! write, a *batch* is consecutive deltas that their *origin* has signed, and its *seal* is that
//! signature. A *run* is consecutive deltas of a batch for one stream. A *notice* is the signed
//! statement of the stream's host, the server that orders it, that a run is committed.

mod exercise;
mod values;

use bytes::{Bytes, BytesMut};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};
use tidepost_wire::*;

use self::values::*;

fn frame_bytes(frame: &Frame) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame.write_to(&mut bytes);
    bytes
}

/// A copy of `bytes` with one bit inverted.
fn flipped(bytes: &[u8], at: Index, bit: u8) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    let at = at.index(bytes.len());
    bytes[at] ^= 1 << bit;
    bytes
}

/// Everything in a batch that its signature must cover.
fn meaning(batch: &Batch) -> impl PartialEq + std::fmt::Debug + use<> {
    let deltas = batch.runs().iter().flat_map(|run| {
        run.deltas().map(|(number, delta)| (run.stream.clone(), number, delta.hash()))
    });
    (batch.header().clone(), deltas.collect::<Vec<_>>())
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn frames_read_back_however_the_bytes_are_divided(frames in vec(frame(), 1..5), step in 1..200usize) {
        let bytes = frames.iter().flat_map(frame_bytes).collect::<Vec<_>>();
        let mut buffer = BytesMut::new();
        let mut read = Vec::new();
        for part in bytes.chunks(step) {
            buffer.extend_from_slice(part);
            read.extend(std::iter::from_fn(|| Frame::read_from(&mut buffer).unwrap()));
        }
        prop_assert_eq!(read, frames);
        prop_assert!(buffer.is_empty());
    }

    #[test]
    fn a_message_reads_back_plain_or_compressed(message in message()) {
        let plain = message.to_bytes();
        for bytes in Message::compress(&plain).into_iter().chain([plain]) {
            prop_assert_eq!(&Message::from_bytes(&bytes).unwrap(), &message);
            prop_assert!(Message::from_bytes(&bytes.slice(..bytes.len() - 1)).is_err());
            prop_assert!(Message::from_bytes(&[&bytes[..], &[0]].concat().into()).is_err());
        }
    }

    #[test]
    fn a_batch_reads_back_and_verifies_under_its_origins_key_alone(batch in batch()) {
        let read = Batch::from_bytes(batch.bytes().clone()).unwrap();
        prop_assert_eq!(meaning(&read), meaning(&batch));
        prop_assert!(read.verify(&origin_key().public()).is_ok());
        prop_assert!(read.verify(&host_key().public()).is_err());
    }

    #[test]
    fn no_flipped_bit_changes_what_a_seal_stands_for(batch in batch(), at: Index, bit in 0..8u8) {
        if let Ok(read) = Batch::from_bytes(flipped(batch.bytes(), at, bit).into()) {
            prop_assert!(read.verify(&origin_key().public()).is_err() || meaning(&read) == meaning(&batch));
        }
    }

    #[test]
    fn only_the_origin_can_drop_a_delta(batch in batch(), which: Index, slot: Index) {
        let n = which.index(batch.runs().len());
        let key = origin_key().public();
        let mut run = batch.runs()[n].clone();
        let at = slot.index(run.slots.len());
        prop_assume!(std::mem::replace(&mut run.slots[at], tidepost_wire::Slot::Dropped).delta().is_some());
        prop_assert!(placement_of(&batch, n).verify_author(&key, &batch.header().host, &run).is_err());
    }

    #[test]
    fn a_run_proves_its_author_alone_and_with_deltas_withheld(batch in batch(), which: Index, withheld: Index) {
        let n = which.index(batch.runs().len());
        let header = batch.header();
        let key = origin_key().public();
        let mut run = Run::from_bytes(&batch.bytes().slice(batch.range_of(n))).unwrap();
        run.withhold(&[run.first + withheld.index(run.slots.len()) as u64]);
        let mut run = Run::from_bytes(&run.to_bytes()).unwrap();
        let placement = placement_of(&batch, n);
        prop_assert!(placement.verify_author(&key, &header.host, &run).is_ok());
        prop_assert!(placement.verify_author(&key, &"elsewhere".parse().unwrap(), &run).is_err());
        run.first += 1;
        prop_assert!(placement.verify_author(&key, &header.host, &run).is_err());
    }

    #[test]
    fn erasing_removes_the_chosen_records_and_changes_no_hash(batch in batch(), chosen: u64) {
        let is_chosen = |number: u64| chosen >> (number % 64) & 1 == 1;
        let erased = batch.clone().erased(|_, number| is_chosen(number)).unwrap_or(batch.clone());
        let read = Batch::from_bytes(erased.bytes().clone()).unwrap();
        prop_assert_eq!(meaning(&read), meaning(&batch));
        prop_assert!(read.verify(&origin_key().public()).is_ok());
        let whole = batch.runs().iter().flat_map(Run::deltas);
        for ((number, delta), (_, whole)) in read.runs().iter().flat_map(Run::deltas).zip(whole) {
            let records = delta.records();
            prop_assert_eq!(records.is_erased(), is_chosen(number) && whole.records().count() > 0);
            prop_assert_eq!(records.body(), if records.is_erased() { &[][..] } else { &whole.records().body()[..] });
            prop_assert!(!records.is_erased() || delta.check().is_err());
        }
    }

    #[test]
    fn a_run_without_its_erased_front_leads_to_the_same_state(batch in batch(), through: Index) {
        let mut run = batch.runs()[0].clone();
        let mut placement = placement_of(&batch, 0);
        let mut state = StreamState { mark: placement.before, life: None };
        let after = placement.state_after(state.clone(), &run);
        let last = run.first + through.index(run.slots.len()) as u64;
        run.erase(|number| number <= last);
        placement.pass_erased(&mut state, &mut run);
        prop_assert!(!run.has_erased());
        prop_assert_eq!(placement.before, state.mark);
        prop_assert_eq!(placement.state_after(state, &run), after);
        prop_assert!(placement.verify_author(&origin_key().public(), &batch.header().host, &run).is_ok());
    }

    #[test]
    fn the_history_hash_covers_the_time_the_stamp_and_the_lane(batch in batch()) {
        prop_assume!(batch.runs()[0].deltas().next().is_some());
        let run = &batch.runs()[0];
        let placement = placement_of(&batch, 0);
        let start = StreamState { mark: placement.before, life: None };
        prop_assert_eq!(placement.state_after(start, run).mark.hash, placement.hash_after(run));
        for other in [
            Placement { time: Timestamp(placement.time.0 + 1), ..placement.clone() },
            Placement { lamport: placement.lamport + 1, ..placement.clone() },
            Placement { lane: LaneId(!placement.lane.0), ..placement.clone() },
        ] {
            prop_assert_ne!(other.hash_after(run), placement.hash_after(run));
        }
    }

    #[test]
    fn a_commit_proof_holds_for_its_statement_only(notices in vec((stream(), mark()), 1..9), outcomes in outcomes()) {
        let host = "north".parse().unwrap();
        let origin = "south".parse().unwrap();
        let encoded = encode(&outcomes);
        prop_assert_eq!(decode::<Outcomes>(&encoded).unwrap(), outcomes);
        let statements = notices.iter().map(|(stream, mark)| Statement::skip(stream, Place::default(), mark, 0));
        let statements: Vec<_> = statements.chain([Statement::outcomes(&origin, &encoded)]).collect();
        let words = CommitProof::seal(&host, &host_key(), &statements);
        let key = host_key().public();
        let mut checker = ProofVerifier::new(host.clone(), &[origin_key().public(), key]);
        for (statement, word) in statements.iter().zip(&words) {
            prop_assert!(checker.check(*statement, &decode(&encode(word)).unwrap()).is_ok());
            prop_assert!(checker.check(Statement::outcomes(&host, &encoded), word).is_err());
        }
        prop_assert!(ProofVerifier::new(origin, &[key]).check(statements[0], &words[0]).is_err());
    }

    #[test]
    fn a_notice_covers_all_of_its_run_and_the_seal_of_its_origin(batch in batch(), at: Index, bit in 0..8u8) {
        let placement = placement_of(&batch, 0);
        let run = &batch.runs()[0];
        let after = placement.state_after(StreamState { mark: placement.before, life: None }, run);
        let word = CommitProof::seal(&placement.origin, &host_key(), &[Statement::notice(&placement, run, &after)]).remove(0);
        let mut checker = ProofVerifier::new(placement.origin.clone(), &[host_key().public()]);
        if let Ok(altered) = decode::<Placement>(&flipped(&encode(&placement), at, bit)) {
            prop_assert_eq!(checker.check(Statement::notice(&altered, run, &after), &word).is_ok(), altered == placement);
        }
        let padded = Run { slots: [&run.slots[..], &[Slot::Dropped]].concat(), ..run.clone() };
        prop_assert!(checker.check(Statement::notice(&placement, &padded, &after), &word).is_err());
    }

    #[test]
    fn a_bundle_reads_back_however_the_bytes_are_divided(gossip in gossip(), items in items(), step in 1..200usize) {
        let label = BundleId { from: "south".parse().unwrap(), to: "north".parse().unwrap(), serial: Serial(7) };
        let head = BundleHead { id: label.clone(), lineages: vec![lineage()] };
        let parts = [BundlePart::Gossip(gossip), BundlePart::Items(items), BundlePart::End];
        let sealed = (1..).zip(&parts).map(|(number, part)| label.seal(number, part.clone(), &origin_key()));
        let file = [head.seal(&origin_key())].into_iter().chain(sealed).collect::<Vec<_>>().concat();
        let mut splitter = BundleSplitter::default();
        let mut read = Vec::new();
        for piece in file.chunks(step) {
            prop_assert!(splitter.finish().is_err());
            splitter.push(piece);
            read.extend(std::iter::from_fn(|| splitter.next_part().unwrap()));
        }
        prop_assert!(splitter.finish().is_ok() && read.iter().all(|part| part.is_signed(&label, &origin_key().public())));
        prop_assert_eq!(read[0].head().unwrap(), head);
        prop_assert_eq!(read[1..].iter().map(|part| part.open().unwrap()).collect::<Vec<_>>(), parts);
        read[2].number = 1;
        prop_assert!(!read[2].is_signed(&label, &origin_key().public()));
    }

    #[test]
    fn json_records_keep_their_text(texts in vec(json_text(), 0..8)) {
        let records = Records::json(format!(" [ {} ]\n", texts.join(" ,\n")).into()).unwrap();
        let mut read = Vec::new();
        records.for_each(|record| read.push(String::from_utf8(record.to_vec()).unwrap())).unwrap();
        prop_assert_eq!(records.check(), Ok(texts.concat().len()));
        prop_assert_eq!(read, texts);
    }

    #[test]
    fn names_ids_and_keys_read_back_from_their_text(name in stream(), host in server(), lane: u64, number: u64, seed: [u8; 32]) {
        let stream = name.at(&host);
        let id = LaneId(lane).delta(number);
        let key = SecretKey::from_seed(seed);
        prop_assert_eq!(stream.to_string().parse(), Ok(stream));
        prop_assert_eq!(id.to_string().parse(), Ok(id));
        prop_assert_eq!(key.public().to_string().parse(), Ok(key.public()));
        prop_assert_eq!(PublicKey::from_spki(&key.public().to_spki()), Ok(key.public()));
        prop_assert_eq!(SecretKey::from_pem(&key.to_pem()).unwrap().public(), key.public());
    }

    #[test]
    fn an_invite_reads_back_whole_or_not_at_all(invite in invite(), end: Index) {
        let text = invite.to_string();
        prop_assert_eq!(text.starts_with("tpi1"), invite.replacement.is_none());
        prop_assert_eq!(text.parse(), Ok(invite));
        prop_assert!(text[..end.index(text.len())].parse::<Invite>().is_err());
    }

    #[test]
    fn a_name_with_any_part_starred_out_matches_it(name in stream(), from: Index, to: Index) {
        let characters: Vec<_> = name.as_str().chars().collect();
        let [from, to] = [from, to].map(|at| at.index(characters.len() + 1));
        let pattern: String = characters[..from.min(to)].iter().chain(&['*']).chain(&characters[from.max(to)..]).collect();
        prop_assert!(pattern.parse::<Pattern>().unwrap().matches(&name));
    }

    #[test]
    fn any_text_is_a_name_or_an_error(text in "(tp1)?[\\PC@/;.é-]{0,60}") {
        let shown = text.parse::<StreamRef>().map(|stream| stream.to_string());
        prop_assert!(shown.map_or(true, |shown| shown.eq_ignore_ascii_case(&text)));
        prop_assert!(text.parse::<ContentType>().map_or(true, |kind| kind.as_str().is_ascii()));
        prop_assert!(text.parse::<PublicKey>().is_err() && text.parse::<DeltaId>().is_err());
    }

    #[test]
    fn damaged_bytes_are_an_error_or_a_value(frame in frame(), message in message(), batch in batch(), at: Index, bit in 0..8u8) {
        exercise::frames(&flipped(&frame_bytes(&frame), at, bit));
        exercise::deltas(&flipped(&message.to_bytes(), at, bit));
        exercise::deltas(&flipped(batch.bytes(), at, bit));
    }
}

#[test]
fn a_frame_is_refused_on_its_length_alone() {
    let mut buffer = BytesMut::from(&(limits::FRAME_BYTES as u32 + 1).to_be_bytes()[..]);
    assert!(Frame::read_from(&mut buffer).unwrap_err().to_string().contains("2 MiB"));
}

#[test]
fn a_list_is_refused_at_its_limit() {
    let read = |lanes| {
        Frame::read_from(&mut BytesMut::from(
            &frame_bytes(&Frame::Welcome { admitted: vec![0; lanes] })[..],
        ))
    };
    assert!(read(limits::HELLO_LANES).is_ok());
    assert!(read(limits::HELLO_LANES + 1).is_err());
    let holding = |count| {
        let ranges: Vec<_> =
            (0..count as u64).map(|n| (Place::after(2 * n), Place::after(2 * n + 1))).collect();
        decode::<Holding>(&encode(&Holding { ranges: ranges.into(), copied: Place::END }))
    };
    assert!(holding(limits::RANGES).is_ok() && holding(limits::RANGES + 1).is_err());
}

#[test]
fn a_message_cannot_decompress_past_its_limit_or_its_stated_length() {
    let of_zeros = |length| {
        Message::compress(&Message::Deltas(vec![vec![0; length].into()]).to_bytes()).unwrap()
    };
    assert!(Message::from_bytes(&of_zeros(limits::BATCH_BYTES)).is_ok());
    assert!(
        Message::from_bytes(&of_zeros(limits::MESSAGE_BYTES))
            .unwrap_err()
            .to_string()
            .contains("18 MiB")
    );
    let mut understated = of_zeros(1000).to_vec();
    understated[2] -= 1;
    assert!(
        Message::from_bytes(&Bytes::from(understated))
            .unwrap_err()
            .to_string()
            .contains("length that it states")
    );
}

/// Writes a seed corpus for the fuzzers, since they would seldom come upon a valid batch by chance.
#[test]
#[ignore = "run by fuzz/run"]
fn write_fuzz_corpus() {
    use proptest::strategy::ValueTree;
    let mut runner = proptest::test_runner::TestRunner::deterministic();
    let deltas = prop_oneof![
        batch().prop_map(|batch| batch.bytes().to_vec()),
        message().prop_map(|message| message.to_bytes().to_vec()),
        message().prop_filter_map("it compresses", |message| Some(
            Message::compress(&message.to_bytes())?.to_vec()
        )),
    ];
    for (target, inputs) in [
        ("frames", frame().prop_map(|frame| frame_bytes(&frame)).boxed()),
        ("deltas", deltas.boxed()),
    ] {
        let dir = format!("{}/../fuzz/corpus/{target}", env!("CARGO_MANIFEST_DIR"));
        std::fs::create_dir_all(&dir).unwrap();
        for n in 0..200 {
            std::fs::write(
                format!("{dir}/start-{n}"),
                inputs.new_tree(&mut runner).unwrap().current(),
            )
            .unwrap();
        }
    }
}
