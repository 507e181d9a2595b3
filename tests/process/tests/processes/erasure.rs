//! Tests that erased records leave every file of real servers, and are in no new backup.
//!
//! The records are random bytes, and the large ones span whole blocks of the storage, so
//! compression cannot hide them from a search. To show that, each test first finds them, and at its
//! end still finds records of the same kind and age that were not erased.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use reqwest::Method;
use tidepost_tests::process::{Server, random_bytes, wait_for_ok};
use tidepost_tests::proxy::Proxy;

use crate::{DRAIN, init, relays};

const GONE: &str = "gone@c";
const STAYS: &str = "stays@c";
/// The sizes of the records that each origin writes to each stream.
const SIZES: [usize; 2] = [200, 300 << 10];
/// A search looks at a file's bytes at this interval, so it finds any 72 bytes of a record.
const STRIDE: usize = 64;

/// Every sequence of eight bytes in some records.
#[derive(Default)]
struct Traces(HashSet<u64>);

impl Traces {
    fn add(&mut self, record: &[u8]) {
        self.0.extend(record.windows(8).map(word));
    }

    /// The files at or under the path that have a part of the records.
    fn files_under(&self, path: &Path) -> Vec<PathBuf> {
        if let Ok(entries) = fs::read_dir(path) {
            return entries.flat_map(|entry| self.files_under(&entry.unwrap().path())).collect();
        }
        // A running server may have deleted the file since it was listed.
        let bytes = fs::read(path).unwrap_or_default();
        let is_found = bytes.chunks_exact(STRIDE).any(|chunk| self.0.contains(&word(&chunk[..8])));
        is_found.then(|| path.into()).into_iter().collect()
    }

    fn are_in_files_of(&self, server: &Server) -> bool {
        !self.files_under(server.dir()).is_empty()
    }

    fn are_in_new_backup_of(&self, server: &Server) -> bool {
        let backup = server.file("backup", "");
        server.ok(&["backup", &backup]);
        !self.files_under(backup.as_ref()).is_empty()
    }

    fn wait_until_gone_from(&self, server: &Server) {
        // The second search finds records that were moved between files during the first.
        wait_for_ok(|| match [(); 2].map(|()| self.files_under(server.dir())).concat() {
            files if files.is_empty() => Ok(()),
            files => Err(format!("{} still has the records in {files:?}", server.name)),
        });
        assert!(!self.are_in_new_backup_of(server), "a backup of {} has them", server.name);
    }
}

fn word(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(bytes.try_into().unwrap())
}

/// Five running servers, of which all but the relay have written to both streams.
struct Five {
    host: Server,
    follower: Server,
    /// It follows no stream.
    origin: Server,
    /// It follows no stream.
    relay: Server,
    behind_relay: Server,
    gone: Traces,
    stays: Traces,
    _proxies: [Proxy; 2],
}

impl Five {
    fn start() -> Self {
        let ([mut behind_relay, mut relay, mut host], to_relay) = relays::line();
        let (mut follower, mut origin, to_host) = (init("follower"), init("origin"), host.proxy());
        for remote in [&follower, &origin] {
            host.add_peer(remote, &["--read", "*", "--write", "*"]);
            remote.add_peer(&host, &["--address", &to_host.address()]);
        }
        for server in [&origin, &relay] {
            server.ok(&["peer", "set", "c", "--clear", "follow"]);
        }
        for server in [&mut relay, &mut host, &mut follower, &mut origin, &mut behind_relay] {
            server.start(&[]);
        }

        let (mut gone, mut stays, mut seeds) = (Traces::default(), Traces::default(), 1..);
        for writer in [&host, &follower, &origin, &behind_relay] {
            for (stream, traces) in [(GONE, &mut gone), (STAYS, &mut stays)] {
                for (size, seed) in SIZES.into_iter().zip(&mut seeds) {
                    let record = random_bytes(seed, size);
                    traces.add(&record);
                    assert!(writer.post_bytes(stream, record, false) < 300);
                }
            }
        }
        for server in [&behind_relay, &origin, &follower, &host] {
            server.ok(DRAIN);
        }
        for server in [&host, &follower, &behind_relay] {
            wait_for_ok(|| match [GONE, STAYS].map(|stream| server.version(stream)) {
                [8, 8] => Ok(()),
                versions => Err(format!("{} is at {versions:?}", server.name)),
            });
        }
        for server in [&host, &follower, &origin, &behind_relay] {
            assert!(gone.are_in_files_of(server) && gone.are_in_new_backup_of(server));
        }
        let _proxies = [to_relay, to_host];
        Self { host, follower, origin, relay, behind_relay, gone, stays, _proxies }
    }

    /// Requires that the servers lose the records of one stream, and keep those of the other.
    fn assert_erased_at(&self, servers: &[&Server]) {
        for server in servers {
            self.gone.wait_until_gone_from(server);
            assert!(self.stays.are_in_files_of(server) && self.stays.are_in_new_backup_of(server));
            server.ok(&["verify"]);
        }
        self.gone.wait_until_gone_from(&self.relay);
    }
}

#[test]
fn a_delete_leaves_no_record_in_any_file_or_new_backup() {
    let mut five = Five::start();
    // The relay has to store this record, and the delete, until the server behind it is back.
    five.behind_relay.stop();
    let (record, mut stored) = (random_bytes(0, SIZES[1]), Traces::default());
    stored.add(&record);
    five.gone.add(&record);
    assert!(five.host.post_bytes(GONE, record, true) < 300);
    wait_for_ok(|| stored.are_in_files_of(&five.relay).then_some(()).ok_or("not relayed".into()));

    let delete = five.host.request(Method::DELETE, &format!("/v1/stream/{GONE}"));
    assert_eq!(delete.send().unwrap().status(), 204);
    five.assert_erased_at(&[&five.host, &five.follower, &five.origin]);
    five.behind_relay.start(&[]);
    five.assert_erased_at(&[&five.behind_relay]);
}

#[test]
fn a_trim_of_all_records_leaves_none_at_the_host_its_origins_or_a_follower_that_trims_too() {
    let five = Five::start();
    five.host.ok(&["trim", GONE, "--before", "9"]);
    five.follower.ok(&["trim", GONE, "--before", "9"]);
    five.assert_erased_at(&[&five.host, &five.follower, &five.origin]);
    assert!(five.gone.are_in_files_of(&five.behind_relay), "a follower's copy is its own");
}
