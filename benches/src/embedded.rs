//! Times a `Node` that runs in this process, as an application that embeds Tidepost would use it.
//! The `commands` benchmark shows the rates beside those of HTTP and the command line.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;
use tidepost_replicator::wire::{self, ContentType, SecretKey, StreamRef};
use tidepost_replicator::{Enough, Node, Options, Settings, Submission};

use crate::base::records::{Audit, Format, Records};

const PAGE: Enough = Enough { records: 100_000, bytes: 4 << 20 };
/// The calls with one record each write this share of the records.
const SINGLES_DIVISOR: usize = 10;

/// Writes and reads the records, and gives `add` each row's name, count and time.
pub(crate) fn measure(records: &Records, mut add: impl FnMut(&'static str, usize, Duration)) {
    let dir = tempfile::tempdir().unwrap();
    let settings = Settings::new("north".parse().unwrap());
    let options = Options::new(dir.path().join("data"), SecretKey::from_seed([7; 32]), settings);
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let node = Node::open(options).await.unwrap();
        let batches: Vec<_> = records.chunks(1000).map(|it| Format::Json.body(it)).collect();
        let took = submit(&node, "batches@north", &batches, 1).await;
        add("`Node::submit` in batches of 1,000", records.count(), took);
        add("`Node::read`", records.count(), read(&node, "batches@north", records).await);

        let singles = records.chunks(1).take(records.count() / SINGLES_DIVISOR);
        let singles: Vec<_> = singles.map(|it| Format::Json.body(it)).collect();
        let took = submit(&node, "singles@north", &singles, 256).await;
        add("`Node::submit` of one record, from 256 tasks", singles.len(), took);
        node.stop().await.unwrap();
    });
}

/// Creates a stream, and times how long `writers` tasks take until all the bodies have committed.
async fn submit(node: &Node, stream: &str, bodies: &[Bytes], writers: usize) -> Duration {
    let stream: StreamRef = stream.parse().unwrap();
    let commit = async |submission: Submission| {
        let receipt = node.submit(submission.waiting(Duration::from_secs(60))).await;
        receipt.unwrap().unwrap().unless_rejected().unwrap();
    };
    commit(Submission::create(stream.clone(), ContentType::json(), None)).await;
    let write = async |writer: usize| {
        for body in bodies.iter().skip(writer).step_by(writers) {
            let records = wire::Records::json(body.clone()).unwrap();
            commit(Submission::append(stream.clone(), ContentType::json(), records)).await;
        }
    };
    let began = Instant::now();
    join_all((0..writers).map(write)).await;
    began.elapsed()
}

/// Times the reading of a whole stream, and then checks that it has `records`.
async fn read(node: &Node, stream: &str, records: &Records) -> Duration {
    let began = Instant::now();
    let head = node.head(stream.parse().unwrap(), false).await.unwrap();
    let mut deltas = Vec::new();
    let mut version = 0;
    while version < records.count() as u64 {
        deltas.extend(node.read(&head, version, PAGE).await.unwrap());
        version = deltas.last().unwrap().last_version();
    }
    let took = began.elapsed();
    let mut audit = Audit::new(records, 1);
    deltas.iter().for_each(|delta| audit.take_array(delta.records.body()));
    assert!(audit.is_whole(), "records are missing");
    took
}
