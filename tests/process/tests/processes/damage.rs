//! Tests that flip bits in, zero or cut each kind of file of a real server; `repair.rs` covers the
//! mending of damaged records. A damaged server must either give all its data or report the damage.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use tidepost_tests::process::Server;

use crate::{alone, init, numbers};

const SECTOR: usize = 512;
const PAGE: usize = 4096;

type Files = BTreeMap<PathBuf, Vec<u8>>;

fn files_of(server: &Server) -> Files {
    let read = |path: PathBuf| (path.clone(), fs::read(path).unwrap());
    server.files("").into_iter().map(read).collect()
}

/// A server that was killed, with records in a segment and in its log. The rows of the last records
/// are only in the log.
struct Victim {
    server: Server,
    records: String,
    files: Files,
}

impl Victim {
    fn new() -> Self {
        let (mut server, mut records) = (alone(), String::new());
        let mut append = |server: &Server, length| {
            let record = format!("\"{}{}\"", records.len(), "x".repeat(length));
            server.ok(&["append", "notes", "--create", &record]);
            records += &(record + "\n");
        };
        (0..4).for_each(|_| append(&server, 30_000));
        server.ok(&["retire"]);
        (0..6).for_each(|_| append(&server, 1000));
        server.kill();
        let files = files_of(&server);
        Self { server, records, files }
    }

    /// The log file that holds the record with this number from the end, and the start of its page.
    fn page_of(&self, from_end: usize) -> (PathBuf, usize) {
        let record = self.records.lines().nth_back(from_end).unwrap();
        let (log, place) = self.server.find_in_files(record).pop().unwrap();
        (log, place.start / PAGE * PAGE)
    }

    fn path(&self, file: &str) -> PathBuf {
        self.server.dir().join("data").join(file)
    }

    /// Puts every file back, and then changes one.
    fn damage(&self, path: &Path, change: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
        fs::remove_dir_all(self.path("")).unwrap();
        for (path, bytes) in &self.files {
            fs::create_dir_all(path.parent().unwrap())
                .and_then(|()| fs::write(path, bytes))
                .unwrap();
        }
        let mut bytes = self.files[path].clone();
        change(&mut bytes);
        fs::write(path, &bytes).unwrap();
        bytes
    }
}

#[test]
fn a_flipped_bit_or_a_zeroed_sector_in_any_file_is_harmless_or_reported() {
    let (victim, mut rng, mut reported) = (Victim::new(), fastrand::Rng::with_seed(1), 0);
    let rounds =
        std::env::var("TIDEPOST_DAMAGE_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap());
    for kind in ["log", "segments", "checkpoint", "tables"] {
        assert!(victim.files.keys().any(|path| path.parent().unwrap().ends_with(kind)), "{kind}");
    }
    for (path, sound) in &victim.files {
        let Some(last_used) = sound.iter().rposition(|byte| *byte != 0) else { continue };
        let holds_records =
            ["log", "segments"].iter().any(|kind| path.starts_with(victim.path(kind)));
        for flips in [true, false].repeat(rounds) {
            let at = rng.usize(..=last_used);
            let damaged = victim.damage(path, |bytes| match flips {
                true => bytes[at] ^= 1 << rng.u8(..8),
                false => bytes.chunks_mut(SECTOR).nth(at / SECTOR).unwrap().fill(0),
            });
            let ran = victim.server.run(&["read", "notes"]);
            let case = format!("{} at {at} (flipped: {flips}): {ran:?}", path.display());
            assert!(
                victim.records.as_bytes().starts_with(&ran.stdout)
                    && !ran.stderr.contains("panicked"),
                "{case}"
            );
            if ran.code == Some(0) {
                assert_eq!(ran.stdout.len(), victim.records.len(), "{case}");
                continue;
            }
            reported += 1;
            // All else is mended from another file.
            assert!(holds_records || path.ends_with("format"), "{case}");
            let is_named =
                ran.stderr.contains("is damaged") || ran.stderr.contains("newer release");
            let name = path.file_name().unwrap().to_str().unwrap();
            assert!(ran.code == Some(1) && is_named && ran.stderr.contains(name), "{case}");
            assert!(fs::read(path).is_ok_and(|bytes| bytes == damaged), "{case}");
        }
    }
    assert!(reported >= 4, "only {reported} were reported");
}

#[test]
fn a_file_that_is_zeroed_whole_is_named_and_kept_with_the_ways_back() {
    let mut victim = Victim::new();
    victim.server.add_peer(&init("south"), &[]);
    for path in [victim.path("format"), victim.server.last_log()] {
        for length in [0, victim.files[&path].len()] {
            let damaged = victim.damage(&path, |bytes| *bytes = vec![0; length]);
            let ran = victim
                .server
                .run(&["serve"])
                .expect(1, path.file_name().unwrap().to_str().unwrap())
                .expect(1, "tidepost restore")
                .expect(1, "aside");
            assert!(
                fs::read(&path).unwrap() == damaged && !victim.path("damaged").exists(),
                "{ran:?}"
            );
        }
    }
    fs::write(victim.path("accept-loss"), "").unwrap();
    victim.server.start(&[]);
    let left = victim.server.ok(&["read", "notes"]);
    assert!(left.lines().count() >= 4 && victim.records.starts_with(&left));
}

#[test]
fn a_cut_tail_that_nobody_was_told_of_just_starts() {
    let mut victim = Victim::new();
    let (log, page) = victim.page_of(0);
    let last = victim.records.lines().last().unwrap().as_bytes();
    let cut = |bytes: &mut Vec<u8>| {
        let at = bytes.windows(last.len()).position(|part| part == last).unwrap();
        bytes.truncate(at.saturating_sub(300).max(page));
    };
    victim.damage(&log, cut);
    victim.server.run(&["serve"]).expect(1, log.to_str().unwrap());

    // As if the power had failed during that write, before anything could tell of it.
    fs::write(victim.path("high-water"), "").unwrap();
    victim.server.start(&[]);
    let left = victim.server.ok(&["read", "notes"]);
    assert!(left.len() < victim.records.len() && victim.records.starts_with(&left));
    assert!(left.lines().count() >= 8 && !victim.path("damaged").exists());
}

#[test]
fn a_hole_stops_a_lone_server_and_one_with_a_peer_starts_and_keeps_the_evidence() {
    let mut victim = Victim::new();
    let (log, page) = victim.page_of(2);
    let damaged = victim.damage(&log, |bytes| bytes[page..][..PAGE].fill(0));
    // An opening may write to the index, which holds nothing of its own.
    let all_but_the_index = |victim: &Victim| {
        let mut files = files_of(&victim.server);
        files.retain(|path, _| !path.starts_with(victim.path("index")));
        files
    };
    let before = all_but_the_index(&victim);
    victim.server.run(&["serve"]).expect(1, log.to_str().unwrap()).expect(1, "accept-loss");
    let key = init("south").key();
    victim.server.edit_config(|text| format!("{text}\n[peers.south]\nkey = \"{key}\"\n"));
    victim.server.run(&["verify"]).expect(1, "start `tidepost serve`, which");
    assert!(all_but_the_index(&victim) == before);

    victim.server.start(&[]);
    assert!(fs::read(victim.path("damaged/1").join(log.file_name().unwrap())).unwrap() == damaged);
    let left = victim.server.ok(&["read", "notes"]);
    assert!(left.len() < victim.records.len() && victim.records.starts_with(&left));
}

#[test]
fn a_flipped_bit_in_the_index_stops_no_write_and_no_backup_and_is_mended_and_named() {
    let mut victim = Victim::new();
    let is_table = |path: &&PathBuf| path.parent().unwrap().ends_with("1/tables");
    let table = victim.files.keys().filter(is_table).max_by_key(|path| victim.files[*path].len());
    victim.damage(table.unwrap(), |bytes| bytes[50] ^= 1);
    let server = &mut victim.server;
    server.start(&[]);
    (0..3300).step_by(100).for_each(|from| {
        server
            .pipe(&["append", "other", "--create"], numbers(from..from + 100).as_bytes())
            .expect(0, "");
    });
    server.wait_for_finding("warning", &["index", "was rebuilt"]);
    assert_eq!(server.metric("tidepost_damage_mended_total"), Some(1.0));
    server.ok(&["backup", &server.file("backup", "")]);
    server.ok(&["verify"]);
    assert!(server.ok(&["read", "notes"]) == victim.records);
    assert!(server.ok(&["read", "other"]) == numbers(0..3300));
}
