//! Reads one release's folder in `tests/fixtures`: the archived directories of its servers, and the
//! answers that the release gave to commands on them. Tests work on unpacked copies, and never
//! change the folder.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use flate2::read::GzDecoder;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tidepost_tests::process::Server;

use crate::program;

pub(super) const SERVERS: &str = "servers.tar.gz";
pub(super) const REPORTS: &str = "reports.json";

pub(super) fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures")
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Reports {
    /// The records that were accepted for each stream, delivered or not.
    pub(super) sent: BTreeMap<String, u64>,
    /// An application's token at south.
    pub(super) token: String,
    /// The release's answers, in the order in which the commands were run.
    pub(super) answers: Vec<Report>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Report {
    pub(super) server: String,
    pub(super) command: String,
    pub(super) answer: Value,
}

/// A command's exit status, and the JSON values that it prints.
pub(super) fn ask(server: &Server, command: &str) -> Value {
    let ran = server.run(&command.split(' ').chain(["--json"]).collect::<Vec<_>>());
    let values: Vec<Value> =
        serde_json::Deserializer::from_slice(&ran.stdout).into_iter().map(Result::unwrap).collect();
    json!({ "exit": ran.code, "values": values })
}

/// The servers of a fixture, each named as its directory is in the archive. a and b are the members
/// of west.
pub(super) struct Federation {
    pub(super) north: Server,
    pub(super) south: Server,
    pub(super) ship: Server,
    pub(super) a: Server,
    pub(super) b: Server,
}

impl Federation {
    pub(super) fn vacant() -> Self {
        let [north, south, ship, a, b] =
            ["north", "south", "ship", "a", "b"].map(|name| Server::vacant(None, &program(), name));
        Self { north, south, ship, a, b }
    }

    pub(super) fn all(&self) -> [&Server; 5] {
        [&self.north, &self.south, &self.ship, &self.a, &self.b]
    }

    pub(super) fn named(&self, name: &str) -> &Server {
        self.all().into_iter().find(|server| server.name == name).unwrap()
    }
}

pub(super) struct Fixture {
    pub(super) folder: PathBuf,
    pub(super) reports: Reports,
}

impl Fixture {
    pub(super) fn all() -> Vec<Self> {
        let load = |folder: PathBuf| Self {
            reports: serde_json::from_slice(&fs::read(folder.join(REPORTS)).unwrap()).unwrap(),
            folder,
        };
        let folders = fs::read_dir(root()).unwrap().map(|entry| entry.unwrap().path());
        let all: Vec<_> = folders.filter(|path| path.is_dir()).map(load).collect();
        assert!(
            all.iter().any(|fixture| fixture.folder.ends_with("0.1.0")),
            "the first release's fixtures are gone"
        );
        all
    }

    pub(super) fn file(&self, name: &str) -> String {
        self.folder.join(name).to_str().unwrap().into()
    }

    pub(super) fn sent(&self, stream: &str) -> u64 {
        self.reports.sent[stream]
    }

    pub(super) fn token(&self) -> &str {
        &self.reports.token
    }

    /// Fresh copies of the directories, whose servers are stopped.
    pub(super) fn unpack(&self) -> Federation {
        let federation = Federation::vacant();
        let mut archive =
            tar::Archive::new(GzDecoder::new(File::open(self.folder.join(SERVERS)).unwrap()));
        for mut entry in archive.entries().unwrap().map(Result::unwrap) {
            let name = entry.path().unwrap().iter().next().unwrap().to_str().unwrap().to_owned();
            assert!(entry.unpack_in(federation.named(&name).dir().parent().unwrap()).unwrap());
        }
        federation
    }
}
