//! Tests that flip bits in, zero or cut the database files of a real server; `repair.rs` covers its
//! segments, the append-only files of large payloads. A damaged server must either start with all
//! its data or report the damage.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use tidepost_tests::process::{Server, wait_until};

use crate::{alone, init};

const SECTOR: usize = 512;

type Files = BTreeMap<PathBuf, Vec<u8>>;

fn files_in(dir: &Path) -> Files {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let of = |path: PathBuf| {
        if path.is_dir() {
            files_in(&path)
        } else {
            [(path.clone(), fs::read(path).unwrap())].into()
        }
    };
    paths.flat_map(of).collect()
}

/// A server that was killed, with records in its tables, its journal and its front log.
struct Victim {
    server: Server,
    records: String,
    files: Files,
}

impl Victim {
    fn new(ends_in_front: bool) -> Self {
        let (mut server, mut records) = (alone(), String::new());
        let mut append = |server: &Server, length| {
            let record = format!("\"{}{}\"", records.len(), "x".repeat(length));
            server.ok(&["append", "notes", "--create", &record]);
            records += &(record + "\n");
        };
        wait_until("a stop to empty the journal", || {
            (0..4).for_each(|_| append(&server, 30_000));
            server.stop();
            let is_emptied = fs::metadata(server.dir().join("data/rows/0.jnl")).unwrap().len() == 0;
            server.start(&[]);
            is_emptied
        });
        (0..4).for_each(|_| append(&server, 30_000));
        (0..if ends_in_front { 6 } else { 0 }).for_each(|_| append(&server, 1000));
        server.kill();
        // fjall clears away the files that it had finished with.
        server.ok(&["verify"]);
        let files = files_in(&server.dir().join("data"));
        Self { server, records, files }
    }

    fn path(&self, file: &str) -> PathBuf {
        self.server.dir().join("data").join(file)
    }

    /// Puts every file back, and then changes one.
    fn damage(&self, path: &Path, change: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
        fs::remove_dir_all(self.path("")).unwrap();
        fs::create_dir_all(self.path("segments")).unwrap();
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
    let (victim, mut rng, mut reported) = (Victim::new(true), fastrand::Rng::with_seed(1), 0);
    let rounds =
        std::env::var("TIDEPOST_DAMAGE_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap());
    assert!(victim.files.keys().any(|path| path.parent().unwrap().ends_with("1/tables")));
    for (path, sound) in victim.files.iter().filter(|(_, bytes)| !bytes.is_empty()) {
        let used = if path.ends_with("front") { 8000 } else { sound.len() };
        for flips in [true, false].repeat(rounds) {
            let at = rng.usize(..used);
            let damaged = victim.damage(path, |bytes| match flips {
                true => bytes[at] ^= 1 << rng.u8(..8),
                false => bytes.chunks_mut(SECTOR).nth(at / SECTOR).unwrap().fill(0),
            });
            let ran = victim.server.run(&["read", "notes"]);
            let case = format!(
                "{} at {at} (flipped: {flips}): {:?} {}",
                path.display(),
                ran.code,
                ran.stderr
            );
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
            let is_named =
                ran.stderr.contains("is damaged") || ran.stderr.contains("newer release");
            assert!(ran.code == Some(1) && is_named && ran.stderr.contains("data"), "{case}");
            assert!(fs::read(path).is_ok_and(|bytes| bytes == damaged), "{case}");
        }
    }
    assert!(reported >= 20, "only {reported} were reported");
}

#[test]
fn a_file_that_is_zeroed_whole_is_named_and_kept_with_the_ways_back() {
    let mut victim = Victim::new(true);
    victim.server.add_peer(&init("south"), &[]);
    for file in ["format", "rows/version", "rows/keyspaces/1/current", "front", "rows/0.jnl"] {
        for length in [0, victim.files[&victim.path(file)].len()] {
            let damaged = victim.damage(&victim.path(file), |bytes| *bytes = vec![0; length]);
            let ran = victim
                .server
                .run(&["serve"])
                .expect(1, file)
                .expect(1, "tidepost restore")
                .expect(1, "aside");
            assert!(
                fs::read(victim.path(file)).unwrap() == damaged && !victim.path("damaged").exists(),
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
    let mut victim = Victim::new(false);
    let (journal, last) =
        (victim.path("rows/0.jnl"), victim.records.lines().last().unwrap().as_bytes());
    victim.damage(&journal, |bytes| {
        bytes.truncate(bytes.windows(20).position(|part| part == &last[..20]).unwrap())
    });
    victim.server.run(&["serve"]).expect(1, "0.jnl");

    // As if the power had failed during that write, before anything could tell of it.
    let mut front = fs::read(victim.path("front")).unwrap();
    front[..100_000].fill(0);
    fs::write(victim.path("front"), front)
        .and_then(|()| fs::write(victim.path("high-water"), ""))
        .unwrap();
    victim.server.start(&[]);
    let left = victim.server.ok(&["read", "notes"]);
    assert!(
        left.lines().count() + 1 == victim.records.lines().count()
            && victim.records.starts_with(&left)
    );
    assert!(!victim.path("damaged").exists());
}

#[test]
fn a_hole_stops_a_lone_server_and_one_with_a_peer_starts_and_keeps_the_evidence() {
    let mut victim = Victim::new(true);
    let journal = victim.path("rows/0.jnl");
    let damaged = victim.damage(&journal, |bytes| bytes[70_000..][..SECTOR].fill(0));
    let before = files_in(&victim.path(""));
    victim.server.run(&["serve"]).expect(1, "0.jnl").expect(1, "accept-loss");
    let key = init("south").key();
    victim.server.edit_config(|text| format!("{text}\n[peers.south]\nkey = \"{key}\"\n"));
    victim.server.run(&["verify"]).expect(1, "start `tidepost serve`, which");
    assert!(files_in(&victim.path("")) == before);

    victim.server.start(&[]);
    assert!(fs::read(victim.path("damaged/1/0.jnl")).unwrap() == damaged);
    let left = victim.server.ok(&["read", "notes"]);
    assert!(left.len() < victim.records.len() && victim.records.starts_with(&left));
}
