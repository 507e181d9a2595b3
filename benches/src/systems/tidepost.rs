//! Tidepost as a [`Pair`]: two real servers on loopback, driven through their HTTP API. They have
//! the default settings, but for a longer wait for each write's commit.
//!
//! The server `north` hosts the stream, which means that it orders the writes. `south` is its peer,
//! called the remote, which forwards its writes to north and may keep a copy of the stream. The
//! [`Route`] says which of them takes the writes and which is read. A request that fails, or a
//! record that comes back changed, causes a panic.

use std::path::Path;
use std::time::{Duration, Instant};

use bytes::Bytes;
use data_encoding::BASE64;
use futures_util::future::join_all;
use tidepost_tests::process::Server;
use tidepost_tests::proxy::Proxy;

use super::events::Events;
use super::http::{Poster, Target};
use super::{Cluster, Load, Pair, in_time, runtime};
use crate::base::records::{Audit, Format, Records};

const STREAM: &str = "bench@north";
/// The requests that a writer of batches has in flight. Each has a producer's sequence number, by
/// which the server keeps them in order.
pub(super) const PIPELINE: usize = 16;
/// A write waits this long for its commit, so that a slow disk makes a slow round and not the
/// answer 202, which says only that the write is queued.
pub(crate) const SETTINGS: [&str; 1] = ["api.wait=60s"];

/// Where records are appended, and where they are read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    /// Appended at the host, and read at the remote, which keeps a copy.
    HostToFollower,
    /// Appended at the remote, and read there once it is committed.
    ThereAndBack,
    /// Appended at a remote that keeps no copy, and read at the host.
    RemoteToHost,
    /// Appended and read at the host. The remote keeps no copy.
    AtHost,
}

/// How the two servers are connected.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Link {
    /// One server dials the other with nothing between them.
    Direct,
    /// The link goes through a proxy, which counts its bytes and slows it.
    Counted,
}

/// The two running servers.
pub(crate) struct Tidepost {
    pub(crate) north: Server,
    pub(crate) south: Server,
    route: Route,
    format: Format,
    /// The proxy of a [`Link::Counted`].
    proxy: Option<Proxy>,
    /// Whether the server that is read is stopped. Writes then do not wait for their commit.
    is_second_away: bool,
    /// The other members, if the host is a cluster.
    cluster: Option<Cluster>,
}

impl Tidepost {
    /// Starts both servers, and creates the stream once their link is up.
    pub(crate) fn start(program: &Path, route: Route, format: Format, link: Link) -> Self {
        Self::start_as(program, route, format, link, None)
    }

    /// Like [`Tidepost::start`]. With a `lease`, north is the coordinator (the leader) of a cluster
    /// of three.
    pub(crate) fn start_as(
        program: &Path,
        route: Route,
        format: Format,
        link: Link,
        lease: Option<Duration>,
    ) -> Self {
        let north = Server::init(program, "north", &[]);
        let south = Server::init(program, "south", &[]);
        let mut pair =
            Self { north, south, route, format, proxy: None, is_second_away: false, cluster: None };
        // The host dials, so that it finds its remote as soon as it has restarted.
        pair.south.start(&SETTINGS);
        if link == Link::Counted {
            pair.proxy = Some(pair.south.proxy());
        }
        let address =
            pair.proxy.as_ref().map_or(pair.south.address("link").to_string(), Proxy::address);
        // A peer copies every stream that it may read, so a remote that is to keep no copy gets no
        // `--read`.
        let reads = if matches!(route, Route::RemoteToHost | Route::AtHost) {
            &[][..]
        } else {
            &["--read", "*"]
        };
        pair.south.add_peer(&pair.north, &[]);
        pair.north
            .add_peer(&pair.south, &[&["--address", &address, "--append", "*"], reads].concat());
        match lease {
            Some(lease) => {
                pair.cluster = Some(Cluster::around(&mut pair.north, program, lease, &SETTINGS))
            }
            None => pair.north.start(&SETTINGS),
        }
        pair.south.wait_for_peer("link", "up");
        pair.south.ok(&["create", STREAM, "--content-type", format.content_type()]);
        pair
    }

    /// The bytes that have crossed a [`Link::Counted`] in both directions, with TLS overhead.
    pub(crate) fn link_bytes(&self) -> u64 {
        self.proxy.as_ref().expect("it was started to count its link").bytes().iter().sum()
    }

    /// Ends the remote by `end`, and starts it again at the address that the host knows. Gives the
    /// time from the start of its process until it has accepted an append.
    pub(crate) fn restart_remote(&mut self, end: fn(&mut Server)) -> Duration {
        let listen = format!("link.listen={}", self.south.address("link"));
        end(&mut self.south);
        crate::base::disk::settle();
        let began = Instant::now();
        self.south.launch(&[SETTINGS[0], &listen]);
        let waits_for_commit = false;
        assert_eq!(self.south.post_bytes("probe@north", b"probe".into(), waits_for_commit), 202);
        began.elapsed()
    }

    /// The server at which records are written.
    fn first(&self) -> &Server {
        if matches!(self.route, Route::HostToFollower | Route::AtHost) {
            &self.north
        } else {
            &self.south
        }
    }

    /// The server at which records are read.
    fn second(&self) -> &Server {
        if matches!(self.route, Route::RemoteToHost | Route::AtHost) {
            &self.north
        } else {
            &self.south
        }
    }

    /// Opens a connection for appends to the stream. While the host is stopped, its requests ask to
    /// be answered once they are queued.
    async fn appender(&self) -> Poster {
        let query = if self.format == Format::Binary { "?split=lines" } else { "" };
        let prefer = if self.is_second_away { "prefer: respond-async\r\n" } else { "" };
        let headers = format!("content-type: {}\r\n{prefer}", self.format.content_type());
        Poster::to(self.first(), &format!("/v1/stream/{STREAM}{query}"), &headers).await
    }
}

impl Pair for Tidepost {
    fn write(&self, records: &Records, load: Load) {
        let (per_request, connections) = match load {
            Load::Batches { per_request } => (per_request, PIPELINE),
            Load::Singles { writers } => (1, writers),
        };
        let chunks: Vec<_> = records.chunks(per_request).collect();
        let chunks = &chunks;
        // The batches are one writer's, spread over several connections, so they need sequence
        // numbers to stay in order.
        let is_numbered = matches!(load, Load::Batches { .. });
        runtime().block_on(async {
            let writers = (0..connections).map(|first| async move {
                let mut appender = self.appender().await;
                for number in (first..chunks.len()).step_by(connections) {
                    let producer = || {
                        format!(
                            "producer-id: bench\r\nproducer-epoch: 0\r\nproducer-seq: {number}\r\n"
                        )
                    };
                    let headers = if is_numbered { producer() } else { String::new() };
                    appender.post(&headers, &self.format.body(chunks[number].clone())).await;
                }
            });
            join_all(writers).await;
        });
    }

    fn readable(&self) -> usize {
        // A stream's version is the number of its last record, counted from 1.
        self.second().version(STREAM) as usize
    }

    fn read(&self, audit: &mut Audit<'_>) {
        let path = format!("/v1/stream/{STREAM}");
        let each = |body: Bytes| match self.format {
            Format::Json => audit.take_array(&body),
            Format::Binary => audit.take_lines(&body),
        };
        runtime().block_on(Target::of(self.second()).read_stream(&path, each));
        assert!(audit.is_whole(), "records are missing");
    }

    fn one_at_a_time(&self, records: &Records) -> Vec<Duration> {
        runtime().block_on(async {
            let path = format!("/v1/stream/{STREAM}?offset=-1&live=sse");
            let mut events = Events::open(&Target::of(self.second()), &path).await;
            let mut appender = self.appender().await;
            let mut times = Vec::new();
            for line in records.chunks(1) {
                let began = Instant::now();
                let read =
                    async { (in_time("a record", events.next_data()).await, began.elapsed()) };
                let ((), (data, took)) = tokio::join!(appender.post("", &line), read);
                assert!(
                    BASE64.decode(&data).unwrap() == line,
                    "a record is lost, repeated or changed"
                );
                times.push(took);
            }
            times
        })
    }

    fn stop_second(&mut self) {
        // Only on this route is north the second server while another takes the writes.
        assert_eq!(self.route, Route::RemoteToHost);
        self.north.stop();
        self.is_second_away = true;
    }

    fn start_second(&mut self) {
        self.north.launch(&SETTINGS);
        self.is_second_away = false;
    }

    fn syncs(&self) -> Option<f64> {
        [&self.north, &self.south].iter().map(|server| server.metric("tidepost_syncs_total")).sum()
    }
}
