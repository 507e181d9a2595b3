//! Editing traces as test data: the keystroke history of a document, one transaction to a record.
//! Replaying the records gives the final document only if none is lost, repeated or reordered.
//!
//! The real traces are Joseph Gentle's, from <https://github.com/josephg/editing-traces> (CC BY
//! 4.0). They are read from the folder in `TIDEPOST_TRACES`, or else from `../shared/traces` beside
//! the checkout. If the file is missing, a seeded trace is generated in its place.

use std::fs::File;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// One trace, in the JSON format of the published files.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Trace {
    start_content: String,
    /// The document after every transaction.
    pub end_content: String,
    txns: Vec<Box<RawValue>>,
}

/// The edits of one record.
#[derive(Serialize, Deserialize)]
struct Transaction {
    /// Each patch is a position and a count to delete, both in code points, and the text to insert.
    patches: Vec<(usize, usize, String)>,
}

impl Trace {
    /// Reads `NAME.json.gz`, or generates a trace and says so on standard error.
    pub fn load(name: &str) -> Self {
        let beside = || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../../shared/traces");
        let path = std::env::var_os("TIDEPOST_TRACES")
            .map_or_else(beside, PathBuf::from)
            .join(format!("{name}.json.gz"));
        let Ok(file) = File::open(&path) else {
            // Written directly, because the test runner hides what `eprintln!` prints in a passing
            // test.
            let notice = format!(
                "note: there is no {}, so a generated trace stands in for it\n",
                path.display()
            );
            std::io::Write::write_all(&mut std::io::stderr(), notice.as_bytes()).unwrap();
            return Self::generated(1);
        };
        serde_json::from_str(&std::io::read_to_string(flate2::read::GzDecoder::new(file)).unwrap())
            .unwrap()
    }

    /// Generates 36,000 small edits, of which one inserts enough text to be stored in a segment
    /// file.
    fn generated(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut document = Vec::new();
        let mut txns = Vec::new();
        for n in 0..36_000 {
            let position = rng.usize(..=document.len());
            let deleted = rng.usize(..=(document.len() - position).min(2));
            let length = if n == 20_000 { 70_000 } else { rng.usize(..4) };
            let inserted: String = (0..length)
                .map(|_| rng.choice(['a', 'b', ' ', '\n', '"', 'é', '🌊']).unwrap())
                .collect();
            document.splice(position..position + deleted, inserted.chars());
            txns.push(
                serde_json::value::to_raw_value(&Transaction {
                    patches: vec![(position, deleted, inserted)],
                })
                .unwrap(),
            );
        }
        Self { start_content: String::new(), end_content: document.into_iter().collect(), txns }
    }

    /// Each transaction as one line of JSON.
    pub fn records(&self) -> Vec<String> {
        self.txns.iter().map(|txn| txn.get().replace(['\r', '\n'], "")).collect()
    }

    /// Replays these records, and returns the document.
    pub fn rebuild<'a>(&self, records: impl IntoIterator<Item = &'a str>) -> String {
        let mut document: Vec<char> = self.start_content.chars().collect();
        for record in records {
            for (position, deleted, inserted) in
                serde_json::from_str::<Transaction>(record).unwrap().patches
            {
                document.splice(position..position + deleted, inserted.chars());
            }
        }
        document.into_iter().collect()
    }
}
