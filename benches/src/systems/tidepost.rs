//! Tidepost, with its default settings, through its HTTP API. North is the host.

use std::path::Path;
use std::time::{Duration, Instant};

use bytes::Bytes;
use data_encoding::BASE64;
use futures_util::future::join_all;
use http_body_util::BodyExt;
use hyper::Method;
use hyper::body::Incoming;
use tidepost_tests::process::Server;
use tidepost_tests::proxy::Proxy;

use super::http::{self, Poster};
use super::{Cluster, Load, Pair, in_time, runtime};
use crate::records::{Audit, Format, Records};

const STREAM: &str = "bench@north";
/// The requests that a writer of batches has in flight. Its producer numbers keep them in order.
pub(super) const PIPELINE: usize = 16;
/// So that a slow disk makes a slow round, and no 202.
const SETTINGS: [&str; 1] = ["api.wait=60s"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    HostToFollower,
    /// Appended at the remote, and read there once it is committed.
    ThereAndBack,
    /// Appended at a remote that keeps no copy, and read at the host.
    RemoteToHost,
    /// Appended and read at the host. The remote keeps no copy.
    AtHost,
}

pub(crate) struct Tidepost {
    pub(crate) north: Server,
    pub(crate) south: Server,
    route: Route,
    format: Format,
    proxy: Option<Proxy>,
    is_second_away: bool,
    /// The rest of the host, if that is a cluster.
    cluster: Option<Cluster>,
}

impl Tidepost {
    /// With `counts_link`, the link goes through a proxy, which slows it.
    pub(crate) fn start(program: &Path, route: Route, format: Format, counts_link: bool) -> Self {
        Self::start_as(program, route, format, counts_link, None)
    }

    /// With a `lease`, north is the coordinator of a cluster.
    pub(crate) fn start_as(
        program: &Path,
        route: Route,
        format: Format,
        counts_link: bool,
        lease: Option<Duration>,
    ) -> Self {
        let (north, south) = (Server::init(program, "north", &[]), Server::init(program, "south", &[]));
        let mut pair = Self { north, south, route, format, proxy: None, is_second_away: false, cluster: None };
        // The host dials, so that it finds its remote as soon as it has restarted.
        pair.south.start(&SETTINGS);
        pair.proxy = counts_link.then(|| pair.south.proxy());
        let address = pair.proxy.as_ref().map_or(pair.south.address("link").to_string(), Proxy::address);
        let reads = if matches!(route, Route::RemoteToHost | Route::AtHost) { &[][..] } else { &["--read", "*"] };
        pair.south.add_peer(&pair.north, &[]);
        pair.north.add_peer(&pair.south, &[&["--address", &address, "--append", "*"], reads].concat());
        match lease {
            Some(lease) => pair.cluster = Some(Cluster::around(&mut pair.north, program, lease, &SETTINGS)),
            None => pair.north.start(&SETTINGS),
        }
        pair.south.wait_for_peer("link", "up");
        pair.south.ok(&["create", STREAM, "--content-type", pair.content_type()]);
        pair
    }

    /// Both ways, with TLS.
    pub(crate) fn link_bytes(&self) -> u64 {
        self.proxy.as_ref().expect("it was started to count its link").bytes().iter().sum()
    }

    /// Ends the remote by `end`, and starts it again at the address that the host knows. Gives the
    /// time from the start of its process until it has accepted an append.
    pub(crate) fn restart_remote(&mut self, end: fn(&mut Server)) -> Duration {
        let listen = format!("link.listen={}", self.south.address("link"));
        end(&mut self.south);
        crate::disk::settle();
        let began = Instant::now();
        self.south.launch(&[SETTINGS[0], &listen]);
        assert_eq!(self.south.post_bytes("probe@north", b"probe".into(), false), 202);
        began.elapsed()
    }

    fn content_type(&self) -> &'static str {
        if self.format == Format::Json { "application/json" } else { "application/octet-stream" }
    }

    fn first(&self) -> &Server {
        if matches!(self.route, Route::HostToFollower | Route::AtHost) { &self.north } else { &self.south }
    }

    fn second(&self) -> &Server {
        if matches!(self.route, Route::RemoteToHost | Route::AtHost) { &self.north } else { &self.south }
    }

    async fn appender(&self) -> Poster {
        let query = if self.format == Format::Binary { "?split=lines" } else { "" };
        let prefer = if self.is_second_away { "prefer: respond-async\r\n" } else { "" };
        let headers = format!("content-type: {}\r\n{prefer}", self.content_type());
        Poster::to(self.first(), &format!("/v1/stream/{STREAM}{query}"), &headers).await
    }

    fn body(&self, chunk: Bytes) -> Bytes {
        match self.format {
            Format::Binary => chunk,
            Format::Json => [b"[", &chunk[..chunk.len() - 1], b"]"].concat().into(),
        }
    }
}

impl Pair for Tidepost {
    fn write(&self, records: &Records, load: Load) {
        let (per_request, connections) = match load {
            Load::Batches { per_request } => (per_request, PIPELINE),
            Load::Singles { writers } => (1, writers),
        };
        let chunks: Vec<_> = records.chunks(per_request).collect();
        let (chunks, is_numbered) = (&chunks, matches!(load, Load::Batches { .. }));
        runtime().block_on(async {
            let writers = (0..connections).map(|first| async move {
                let mut appender = self.appender().await;
                for number in (first..chunks.len()).step_by(connections) {
                    let producer = || format!("producer-id: bench\r\nproducer-epoch: 0\r\nproducer-seq: {number}\r\n");
                    let headers = if is_numbered { producer() } else { String::new() };
                    appender.post(&headers, &self.body(chunks[number].clone())).await;
                }
            });
            join_all(writers).await;
        });
    }

    fn readable(&self) -> usize {
        self.second().version(STREAM) as usize
    }

    fn read(&self, audit: &mut Audit<'_>) {
        let mut offset = "-1".to_owned();
        while !audit.is_whole() {
            let path = format!("/v1/stream/{STREAM}?offset={offset}");
            let response = self.second().request(Method::GET, &path).send().unwrap();
            offset = response.headers()["stream-next-offset"].to_str().unwrap().into();
            let (body, before) = (response.bytes().unwrap(), audit.seen());
            if self.format == Format::Json {
                let records: Vec<&serde_json::value::RawValue> = serde_json::from_slice(&body).unwrap();
                records.iter().for_each(|record| audit.take(record.get().as_bytes()));
            } else {
                body.split_inclusive(|byte| *byte == b'\n').for_each(|line| audit.take(&line[..line.len() - 1]));
            }
            assert!(audit.seen() > before, "records are missing");
        }
    }

    fn one_at_a_time(&self, records: &Records) -> Vec<Duration> {
        runtime().block_on(async {
            let body = http::get(self.second(), &format!("/v1/stream/{STREAM}?offset=-1&live=sse")).await;
            let (mut appender, mut events) = (self.appender().await, Events { body, text: Vec::new() });
            let mut times = Vec::new();
            for line in records.chunks(1) {
                let began = Instant::now();
                let read = async { (in_time("a record", events.next_data()).await, began.elapsed()) };
                let ((), (data, took)) = tokio::join!(appender.post("", &line), read);
                assert!(BASE64.decode(&data).unwrap() == line, "a record is lost, repeated or changed");
                times.push(took);
            }
            times
        })
    }

    fn stop_second(&mut self) {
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

/// Server-sent events of a binary stream, whose data is one line.
struct Events {
    body: Incoming,
    text: Vec<u8>,
}

impl Events {
    async fn next_data(&mut self) -> Vec<u8> {
        loop {
            while let Some(end) = self.text.windows(2).position(|pair| pair == b"\n\n") {
                let event: Vec<_> = self.text.drain(..end + 2).collect();
                if let Some(data) = event[..end].strip_prefix(b"event: data\ndata:") {
                    // The event's id follows on a line of its own.
                    return data.iter().copied().take_while(|byte| *byte != b'\n').collect();
                }
            }
            let frame = self.body.frame().await.expect("the events ended").unwrap();
            self.text.extend_from_slice(&frame.into_data().unwrap_or_default());
        }
    }
}
