//! The workloads in which one Tidepost server, with no peer, runs beside Electric's Durable Streams
//! server. Both speak one protocol, so they get the same requests from the same client.
//!
//! Streams are created and connections are opened before the timing starts. Every record is then
//! checked: a write's after the timing, and a read's as it comes.

use std::time::Duration;

use bytes::Bytes;

use crate::base::records::{Audit, Format, Records};
use crate::systems::{Connection, Target, in_turn, runtime};

const RECORD_BYTES: usize = 256;
/// The records in each stream that is read.
const READ_RECORDS: usize = 5;
/// The connections that create streams.
const CREATORS: usize = 64;

/// One workload, which is one row of the table.
pub(super) struct Work {
    /// The name that `--only` takes.
    pub(super) id: &'static str,
    pub(super) name: &'static str,
    kind: Kind,
    /// The concurrent clients, each with a connection of its own.
    clients: usize,
    /// The streams, which get the requests in turn.
    streams: usize,
    requests: usize,
    /// The least ratio of Tidepost's rate to Electric's.
    pub(super) target: f64,
}

/// What each request does.
#[derive(Clone, Copy)]
enum Kind {
    /// It appends this many JSON records. The rate is in records.
    Append(usize),
    /// It reads a whole stream of [`READ_RECORDS`]. The rate is in requests.
    Read,
}

const ONE_WRITER: Work = Work {
    id: "alone-one",
    name: "One writer, one record a request",
    kind: Kind::Append(1),
    clients: 1,
    streams: 1,
    requests: 8_000,
    target: 0.9,
};

/// Every workload, in the order of the table.
pub(super) const WORKS: [Work; 5] = [
    ONE_WRITER,
    Work {
        id: "alone-writers",
        name: "256 writers, one stream",
        clients: 256,
        requests: 150_000,
        target: 1.2,
        ..ONE_WRITER
    },
    Work {
        id: "alone-streams",
        name: "256 writers over 1,000 streams",
        clients: 256,
        streams: 1000,
        requests: 150_000,
        target: 1.0,
        ..ONE_WRITER
    },
    Work {
        id: "alone-batches",
        name: "Batches of 1,000",
        kind: Kind::Append(1000),
        clients: 16,
        requests: 2_000,
        target: 3.0,
        ..ONE_WRITER
    },
    Work {
        id: "alone-reads",
        name: "64 readers of 1,000 streams of five records",
        kind: Kind::Read,
        clients: 64,
        streams: 1000,
        requests: 200_000,
        target: 1.0,
    },
];

impl Work {
    /// Runs one round on a server that has no streams, and returns the rate.
    pub(super) fn run(&self, target: &Target, is_tiny: bool) -> f64 {
        let requests = if is_tiny { self.requests.div_ceil(100) } else { self.requests };
        let streams = if is_tiny { self.streams.div_ceil(100) } else { self.streams };
        let paths: Vec<_> = (0..streams).map(|n| format!("/v1/stream/device{n}")).collect();
        runtime().block_on(async {
            let create = async |connection: &mut Connection, stream: usize| {
                connection.send("PUT", &paths[stream], "", &[]).await;
            };
            in_turn(target, CREATORS, streams, create).await;
            match self.kind {
                Kind::Append(per_request) => {
                    let took = append(target, self.clients, &paths, requests, per_request).await;
                    (requests * per_request) as f64 / took.as_secs_f64()
                }
                Kind::Read => {
                    requests as f64 / self.read(target, &paths, requests).await.as_secs_f64()
                }
            }
        })
    }

    /// Fills each stream a record at a time, and then times reads of whole streams.
    async fn read(&self, target: &Target, paths: &[String], requests: usize) -> Duration {
        let records = Records::new(Format::Json, RECORD_BYTES, paths.len() * READ_RECORDS);
        let fill = async |connection: &mut Connection, stream: usize| {
            for number in stream * READ_RECORDS..(stream + 1) * READ_RECORDS {
                connection.send("POST", &paths[stream], "", &records.get(number)).await;
            }
        };
        in_turn(target, self.clients, paths.len(), fill).await;
        let paths: Vec<_> = paths.iter().map(|path| format!("{path}?offset=-1")).collect();
        let wholes: Vec<_> = records.chunks(READ_RECORDS).map(|it| Format::Json.body(it)).collect();
        let read = async |connection: &mut Connection, request: usize| {
            let stream = request % paths.len();
            let body = connection.send("GET", &paths[stream], "", &[]).await;
            assert!(body == wholes[stream], "a stream came back changed");
        };
        in_turn(target, self.clients, requests, read).await
    }
}

/// Times `requests` appends, which go to the streams at `paths` in turn, and then checks them.
async fn append(
    target: &Target,
    clients: usize,
    paths: &[String],
    requests: usize,
    per_request: usize,
) -> Duration {
    let records = Records::new(Format::Json, RECORD_BYTES, requests * per_request);
    let bodies: Vec<_> = records.chunks(per_request).map(|it| Format::Json.body(it)).collect();
    let post = async |connection: &mut Connection, request: usize| {
        connection.send("POST", &paths[request % paths.len()], "", &bodies[request]).await;
    };
    let took = in_turn(target, clients, requests, post).await;

    let mut audit = Audit::unordered(&records);
    for path in paths {
        target.read_stream(path, |body: Bytes| audit.take_array(&body)).await;
    }
    assert!(audit.is_whole(), "records are missing");
    took
}
