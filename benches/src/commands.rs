//! The `commands` benchmark: the rate of each command and each kind of read, at two sizes.
//!
//! A round fills a new server with JSON records of 90 B, once over HTTP and once with
//! `append --file`, and then reads, checks and copies them in every way. A command writes its
//! output to a file, and is timed from the start of its process to the end. The first rows are also
//! given as a share of the rate at which HTTP does the same work.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;
use tidepost_tests::process::Server;

use crate::base::records::{Audit, Format, Records};
use crate::base::report::{median, rounded, table, verdict};
use crate::embedded;
use crate::systems::{Connection, Events, SETTINGS, Target, in_time, in_turn, runtime};

const RECORD_BYTES: usize = 90;
const ROUNDS: usize = 3;
const POST: &str = "`POST` in batches of 1,000";
const GET: &str = "`GET`";

/// The rows that have a target: each with the row that it is compared with, and the least ratio.
const TARGETS: [(&str, &str, f64); 3] =
    [("`append --file`", POST, 0.6), ("`read`", GET, 0.5), ("`feed`", GET, 0.25)];

/// The size of one round.
#[derive(Clone, Copy)]
struct Size {
    records: usize,
    streams: usize,
    live_readers: usize,
}

/// The rates that one round has measured, in the order of the table.
#[derive(Default)]
struct Rates(Vec<(&'static str, f64)>);

impl Rates {
    fn add(&mut self, name: &'static str, count: usize, took: Duration) {
        self.0.push((name, count as f64 / took.as_secs_f64()));
    }
}

/// Runs the rounds at both sizes, and prints the table.
pub(crate) fn run(program: &Path, is_tiny: bool) {
    let size = |records, streams, live_readers| Size { records, streams, live_readers };
    let (sizes, rounds) = if is_tiny {
        ([size(100, 2, 2), size(3_000, 20, 10)], 1)
    } else {
        ([size(30_000, 300, 30), size(1_000_000, 10_000, 1_000)], ROUNDS)
    };
    let rounds: Vec<_> = (0..rounds).map(|_| sizes.map(|size| round(program, size))).collect();
    let rate = |name: &str, size: usize| {
        let all = rounds.iter().flat_map(|round| &round[size].0);
        median(all.filter(|(each, _)| *each == name).map(|(_, rate)| *rate).collect())
    };
    let rows = rounds[0][0].0.iter().map(|(name, _)| {
        let mut row = vec![name.to_string(), rounded(rate(name, 0)), rounded(rate(name, 1))];
        match TARGETS.iter().find(|(each, ..)| each == name) {
            Some((_, beside, least)) => {
                let share = rate(name, 1) / rate(beside, 1);
                row.extend([rounded(share), format!("at least {least}")]);
                row.push(verdict(share >= *least).into());
            }
            None => row.resize(6, String::new()),
        }
        row
    });
    let titles = ["Records a second", "Small", "Large", "Share of HTTP", "Target", ""];
    println!("{}", table(titles, rows));
}

fn round(program: &Path, size: Size) -> Rates {
    let records = Records::new(Format::Json, RECORD_BYTES, size.records);
    let mut rates = Rates::default();
    over_http(program, &records, &mut rates);
    by_command(program, &records, &mut rates);
    embedded::measure(&records, |name, count, took| rates.add(name, count, took));
    listing(program, size.streams, &mut rates);
    live_reads(program, size.live_readers, &mut rates);
    rates
}

fn start(program: &Path) -> Server {
    let mut server = Server::init(program, "north", &[]);
    server.start(&SETTINGS);
    server
}

/// Writes and reads the records over HTTP. The batches are one producer's, so they keep their order
/// as a command's do.
fn over_http(program: &Path, records: &Records, rates: &mut Rates) {
    let server = start(program);
    let target = Target::of(&server);
    let bodies: Vec<_> = records.chunks(1000).map(|chunk| Format::Json.body(chunk)).collect();
    let post = async |connection: &mut Connection, number: usize| {
        let producer = format!("producer-id: a\r\nproducer-epoch: 0\r\nproducer-seq: {number}\r\n");
        connection.send("POST", "/v1/stream/log", &producer, &bodies[number]).await;
    };
    server.ok(&["create", "log"]);
    runtime().block_on(async {
        rates.add(POST, records.count(), in_turn(&target, 16, bodies.len(), post).await);
        let mut answers = Vec::new();
        let began = Instant::now();
        target.read_stream("/v1/stream/log", |body: Bytes| answers.push(body)).await;
        rates.add(GET, records.count(), began.elapsed());
        let mut audit = Audit::new(records, 1);
        answers.iter().for_each(|answer| audit.take_array(answer));
        assert!(audit.is_whole(), "records are missing");
    });
}

/// Writes the records with `append`, and gives them to each command that reads or copies history.
fn by_command(program: &Path, records: &Records, rates: &mut Rates) {
    let count = records.count();
    let lines = records.as_lines();
    let server = start(program);
    let follower = Server::init(program, "south", &[]);
    let mut time = |name, server: &Server, arguments: &[&str]| {
        let (took, output) = timed(server, arguments);
        rates.add(name, count, took);
        output
    };
    let file = server.file("lines", &lines);
    time("`append --file`", &server, &["append", "log", "--create", "--file", &file]);
    assert!(time("`read`", &server, &["read", "log"]) == lines, "the records came back changed");
    for (name, arguments) in [
        ("`read --meta`", &["read", "log", "--meta"][..]),
        ("`feed`", &["feed"]),
        ("`feed --order lamport`", &["feed", "--order", "lamport"]),
    ] {
        assert_eq!(line_count(&time(name, &server, arguments)), count, "{name}");
    }
    time("`verify`", &server, &["verify"]);

    let backup = server.file("backup", "");
    fs::remove_file(&backup).unwrap();
    time("`backup`", &server, &["backup", &backup]);
    let restored = Server::vacant(None, program, "north");
    time("`restore`", &restored, &["restore", &backup]);
    assert!(timed(&restored, &["read", "log"]).1 == lines, "the restored records differ");

    server.add_peer(&follower, &["--read", "*"]);
    follower.add_peer(&server, &[]);
    follower.carry_to(&server);
    let bundle = server.file("bundle", "");
    time("`bundle export`", &server, &["bundle", "export", "--for", "south", &bundle]);
    time("`bundle import`", &follower, &["bundle", "import", &bundle]);
    assert!(timed(&follower, &["read", "log@north"]).1 == lines, "the carried records differ");
}

/// Times the commands whose work grows with the number of streams, which have one record each.
fn listing(program: &Path, streams: usize, rates: &mut Rates) {
    let server = start(program);
    let create = async |connection: &mut Connection, stream: usize| {
        connection.send("PUT", &format!("/v1/stream/device{stream}"), "", b"[1]").await;
    };
    runtime().block_on(in_turn(&Target::of(&server), 64, streams, create));
    for (name, arguments) in [
        ("`streams`, a record in each", &["streams"][..]),
        ("`feed` of those", &["feed"]),
        ("`feed --order lamport` of those", &["feed", "--order", "lamport"]),
    ] {
        let (took, output) = timed(&server, arguments);
        assert!(line_count(&output) >= streams, "{name} left streams out");
        rates.add(name, streams, took);
    }
    rates.add("`verify` of those", streams, timed(&server, &["verify"]).0);
}

/// Times how fast live readers of one stream are given records. Each record is written once every
/// reader has the one before.
fn live_reads(program: &Path, readers: usize, rates: &mut Rates) {
    let records = Records::new(Format::Json, RECORD_BYTES, 50);
    let server = start(program);
    let target = Target::of(&server);
    server.ok(&["create", "live"]);
    runtime().block_on(async {
        let mut all = Vec::new();
        for _ in 0..readers {
            all.push(Events::open(&target, "/v1/stream/live?offset=-1&live=sse").await);
        }
        let mut writer = target.connect("content-type: application/json\r\n").await;
        let began = Instant::now();
        for body in records.chunks(1).map(|chunk| Format::Json.body(chunk)) {
            writer.send("POST", "/v1/stream/live", "", &body).await;
            let read = join_all(all.iter_mut().map(Events::next_data));
            for data in in_time("a record", read).await {
                assert!(data == body, "a record is lost, repeated or changed");
            }
        }
        rates.add(
            "Live reads, to all readers together",
            readers * records.count(),
            began.elapsed(),
        );
    });
}

/// Runs a command, which must succeed. Returns its time and its output.
fn timed(server: &Server, arguments: &[&str]) -> (Duration, Vec<u8>) {
    let output = tempfile::NamedTempFile::new().unwrap();
    let mut command = server.command(arguments);
    command.stdout(File::create(&output).unwrap());
    let began = Instant::now();
    let ran = command.output().unwrap();
    let took = began.elapsed();
    assert!(ran.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&ran.stderr));
    (took, fs::read(output).unwrap())
}

fn line_count(text: &[u8]) -> usize {
    text.iter().filter(|byte| **byte == b'\n').count()
}
