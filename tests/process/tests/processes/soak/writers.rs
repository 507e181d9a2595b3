//! The writers of the soak test: applications that append at a steady pace. Each sends a batch
//! again, under the same idempotency key, until it is acknowledged, and remembers it for the audit.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use fastrand::Rng;
use reqwest::Method;
use tidepost_tests::process::{Api, wait_for_ok};

use super::audit::Ledger;
use super::federation::{Federation, STREAMS};

/// The longest pause between one writer's batches.
const PAUSE_MS: u64 = 400;
/// The timeout of a request, after which its outcome is unknown.
const TIMEOUT: Duration = Duration::from_secs(3);

/// Every record is padded with some stretch of this.
static TEXT: LazyLock<String> = LazyLock::new(|| {
    let mut rng = Rng::with_seed(0);
    (0..1 << 20).map(|_| rng.alphanumeric()).collect()
});

/// How the requests were answered.
#[derive(Default)]
struct Answers {
    committed: u64,
    queued: u64,
    /// The requests that got `503` or no answer, and so were sent again.
    unknown: u64,
}

struct Writer {
    /// The API of each process of the writer's server. The writer moves on to the next when one
    /// fails it.
    apis: Vec<Api>,
    rng: Rng,
    ledger: Ledger,
    answers: Answers,
}

impl Writer {
    /// The padding of each record of a batch. One in a hundred is over 64 KiB, and so goes to a
    /// segment.
    fn batch(&mut self) -> Vec<&'static str> {
        let (records, bytes) = match self.rng.u8(..100) {
            0 if self.rng.bool() => (1..=1, 70_000..200_000),
            0 => (70..=100, 1000..1500),
            1..10 => (1..=8, 500..4000),
            _ => (1..=5, 0..200),
        };
        let records = 0..self.rng.usize(records);
        let padding = |_| {
            let length = self.rng.usize(bytes.clone());
            &TEXT[self.rng.usize(..TEXT.len() - length)..][..length]
        };
        records.map(padding).collect()
    }

    fn append(&mut self) {
        let (batch, first) = (self.batch(), self.ledger.paddings.len());
        let records: Vec<_> =
            batch.iter().zip(first..).map(|(padding, n)| self.ledger.record(n, padding)).collect();
        let (body, key) =
            (format!("[{}]", records.join(",")), format!("{}-{first}", self.ledger.writer));
        let prefer = if self.rng.bool() { "respond-async" } else { "" };
        wait_for_ok(|| {
            self.post(&key, prefer, &body).map_err(|why| {
                self.apis.rotate_left(1);
                format!("{key} is not acknowledged: {why}")
            })
        });
        self.ledger.paddings.extend(batch);
    }

    fn post(&mut self, key: &str, prefer: &str, body: &str) -> Result<(), String> {
        let path = format!("/v1/stream/{}", self.ledger.stream);
        let request =
            self.apis[0].request(Method::POST, &path).ok_or("the server is down")?.timeout(TIMEOUT);
        let request =
            request.header("content-type", "application/json").header("idempotency-key", key);
        let answer = request.header("prefer", prefer).body(body.to_owned()).send();
        let answer =
            answer.map(|answer| (answer.status().as_u16(), answer.text().unwrap_or_default()));
        match answer {
            Ok((200 | 204, _)) => self.answers.committed += 1,
            Ok((202, _)) => self.answers.queued += 1,
            Ok((503, _)) | Err(_) => {
                self.answers.unknown += 1;
                return Err(format!("{answer:?}"));
            }
            Ok((status, problem)) => panic!("{key} for {path} got {status}: {problem}"),
        }
        Ok(())
    }
}

/// The running writers, one for each origin of each stream.
pub(super) struct Writers {
    threads: Vec<JoinHandle<Writer>>,
    is_done: Arc<AtomicBool>,
}

impl Writers {
    pub(super) fn start(federation: &Federation, rng: &mut Rng) -> Self {
        let (mut threads, is_done) = (Vec::new(), Arc::<AtomicBool>::default());
        for stream in STREAMS {
            for site in stream.origins {
                let name = format!("{}-{}", federation[site[0]].name, threads.len());
                let ledger = Ledger { writer: name, stream: stream.name, paddings: Vec::new() };
                let apis = site.iter().map(|process| federation[*process].api()).collect();
                let mut writer =
                    Writer { apis, rng: rng.fork(), ledger, answers: Answers::default() };
                let is_done = is_done.clone();
                threads.push(thread::spawn(move || {
                    loop {
                        writer.append();
                        if is_done.load(Ordering::Relaxed) {
                            return writer;
                        }
                        thread::sleep(Duration::from_millis(writer.rng.u64(..PAUSE_MS)));
                    }
                }));
            }
        }
        Self { threads, is_done }
    }

    pub(super) fn has_one_failed(&self) -> bool {
        self.threads.iter().any(JoinHandle::is_finished)
    }

    /// Lets each see its last batch through, so that all that was sent has been acknowledged, and
    /// prints their counts.
    pub(super) fn finish(mut self) -> Vec<Ledger> {
        self.is_done.store(true, Ordering::Relaxed);
        let writers: Vec<_> =
            self.threads.drain(..).map(|thread| thread.join().expect("a writer failed")).collect();
        let sum = |count: fn(&Writer) -> u64| writers.iter().map(count).sum::<u64>();
        println!(
            "{} writers had {} records of {} MB acknowledged; {} requests were committed, {} queued, and {} sent again",
            writers.len(),
            sum(|writer| writer.ledger.paddings.len() as u64),
            sum(|writer| writer.ledger.paddings.iter().map(|padding| padding.len() as u64).sum())
                / 1_000_000,
            sum(|writer| writer.answers.committed),
            sum(|writer| writer.answers.queued),
            sum(|writer| writer.answers.unknown),
        );
        writers.into_iter().map(|writer| writer.ledger).collect()
    }
}

/// Stops the writers, so that they also end when the test fails.
impl Drop for Writers {
    fn drop(&mut self) {
        self.is_done.store(true, Ordering::Relaxed);
    }
}
