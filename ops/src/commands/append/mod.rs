//! `tidepost append`. Every request carries an idempotency key, so any of them can be sent again.

mod source;
mod split;

use std::time::Duration;

use anyhow::{Context, Result};
use axum::http::{Method, Response, StatusCode};
use bytes::Bytes;
use data_encoding::HEXLOWER;
use tidepost_replicator::Mode;
use tidepost_wire::ContentType;
use tokio::task::block_in_place;

use self::source::{Next, Source};
use self::split::Format;
use super::change::{queued_advice, receipt_of, stream_call};
use crate::api::shapes::Appended;
use crate::api::{CONTENT_TYPE_HEADER, KEYED_RECORDS, MAX_DELTA_HEADER};
use crate::cli::Append;
use crate::client::{Call, Client, escaped, parsed, succeeded};
use crate::failure::WrongUsage;
use crate::output::{self, count, tell};
use crate::progress::Progress;
use crate::random::random_bytes;

const BATCH_BYTES: usize = 512 * 1024;
const BATCH_RECORDS: usize = 10_000;
/// A stopped server's data is let go when the input has been silent for this long.
const IDLE: Duration = Duration::from_millis(200);

struct Appender<'a> {
    client: &'a mut Client,
    options: &'a Append,
    content_type: ContentType,
    format: Format,
    /// Begins the key of each batch, when the input has no id.
    run_id: String,
    total: Appended,
    /// Once one batch has gone without an outcome, the next ones do not wait for theirs.
    host_is_slow: bool,
    /// The answer to the last batch, if the total lacks its receipt.
    last_answer: Option<Response<Bytes>>,
    starts_with_array: bool,
}

pub(super) async fn run(client: &mut Client, mut options: Append, json: bool) -> Result<()> {
    let source = Source::open(std::mem::take(&mut options.records), options.file.take())?;
    client.open_for(Mode::Offline).await?;
    let head = client.send(stream_call(Method::HEAD, &options.stream)).await?;
    let known = header(&head, if head.status().is_success() { "content-type" } else { CONTENT_TYPE_HEADER });
    let content_type = options.content_type.clone().or(known).unwrap_or_else(ContentType::json);
    let format = match (content_type.is_json(), options.split_array) {
        (true, split_array) => Format::Json { split_array },
        (false, true) => {
            return Err(WrongUsage(format!("--split-array is for JSON, and this is {content_type}")).into());
        }
        (false, false) if content_type.is_text() => Format::Text,
        (false, false) => Format::Binary,
    };
    let checked = block_in_place(|| source.check(format)).context("nothing was appended")?;
    let is_typed = matches!(source, Source::Arguments(_));

    let (run_id, total) = (HEXLOWER.encode(&random_bytes::<16>()?), Appended::default());
    let mut appender = Appender {
        client,
        options: &options,
        content_type,
        format,
        run_id,
        total,
        host_is_slow: false,
        last_answer: None,
        starts_with_array: false,
    };
    let batch_bytes = header(&head, MAX_DELTA_HEADER).map_or(BATCH_BYTES, |limit: usize| limit.min(BATCH_BYTES));
    let result = appender.send_all(source, checked, batch_bytes).await;
    match appender.sent() {
        0 => result?,
        sent => result.with_context(|| format!("stopped after the first {}", count(sent, "record")))?,
    }
    if appender.sent() == 0 && options.create {
        return super::change::create(appender.client, &options.stream, &appender.content_type, json).await;
    }
    if appender.sent() == 1
        && appender.starts_with_array
        && format == (Format::Json { split_array: false })
        && !is_typed
    {
        tell!(
            "note: the input is one JSON array, which was appended as one record; --split-array makes a record of each element"
        );
    }
    if let Some(answer) = &appender.last_answer {
        appender.total.last = Some(receipt_of(appender.client, answer).await.context("all was appended")?);
    }
    if json { output::json(&appender.total) } else { appender.tell_result() }
}

fn header<T: std::str::FromStr>(response: &Response<Bytes>, name: &str) -> Option<T> {
    response.headers().get(name)?.to_str().ok()?.parse().ok()
}

impl Appender<'_> {
    fn sent(&self) -> u64 {
        self.total.committed + self.total.duplicate + self.total.queued
    }

    async fn send_all(&mut self, source: Source, records: Option<u64>, batch_bytes: usize) -> Result<()> {
        let (mut batcher, mut progress) = (source.start(self.format), Progress::new("appending", "record"));
        let batch_records = match self.format {
            Format::Binary => 1,
            _ if self.options.id.is_some() => KEYED_RECORDS,
            _ => BATCH_RECORDS,
        };
        loop {
            // The first goes alone, so that other input under a used id is rejected before any of it commits.
            let batch_records = if self.options.id.is_some() && self.sent() == 0 { 1 } else { batch_records };
            match block_in_place(|| batcher.next(batch_records, batch_bytes, IDLE))? {
                Next::Batch(batch) => {
                    if let Some(records) = records.filter(|records| *records > batch.len() as u64) {
                        progress.show(
                            records.saturating_sub(self.sent()),
                            &format!("{} of {records} are on disk", self.sent()),
                        );
                    }
                    self.starts_with_array |= self.sent() == 0 && batch[0].starts_with(b"[");
                    self.send(batch).await?;
                }
                Next::Idle => {
                    self.host_is_slow = false;
                    self.client.rest().await?;
                }
                Next::End => return Ok(()),
            }
        }
    }

    async fn send(&mut self, records: Vec<Vec<u8>>) -> Result<()> {
        let (body, split) = match self.format {
            Format::Json { .. } => ([b"[", &records.join(&b',')[..], b"]"].concat(), ""),
            Format::Text => ([&records.join(&b'\n')[..], b"\n"].concat(), "&split=lines"),
            Format::Binary => (records.concat(), ""),
        };
        let (sent, target) =
            (self.sent(), format!("{}?create={}{split}", escaped(&self.options.stream), self.options.create));
        let mut call = match &self.options.id {
            Some(id) => Call::new(Method::POST, format!("/v1/records/{target}&id={}&skip={sent}", escaped(id))),
            None => Call::new(Method::POST, format!("/v1/stream/{target}"))
                .header("idempotency-key", format!("{}-{sent}", self.run_id)),
        };
        if self.options.no_wait || self.host_is_slow {
            call = call.header("prefer", "respond-async");
        }
        let response = self.client.send_patiently(call.body(&self.content_type, body)).await?;
        succeeded(&response)?;
        self.host_is_slow = response.status() == StatusCode::ACCEPTED;
        let batch = if self.options.id.is_some() {
            parsed(&response)?
        } else {
            // A duplicate here is our own retry, so it counts as committed.
            let records = records.len() as u64;
            self.last_answer = Some(response);
            let queued = if self.host_is_slow { records } else { 0 };
            Appended { committed: records - queued, duplicate: 0, queued, last: None }
        };
        self.total.committed += batch.committed;
        self.total.duplicate += batch.duplicate;
        self.total.queued += batch.queued;
        self.total.last = batch.last;
        Ok(())
    }

    fn tell_result(&self) -> Result<()> {
        let Appended { committed, duplicate, queued, last } = &self.total;
        let Some(last) = last else {
            tell!("the input holds no records, so nothing was appended");
            return Ok(());
        };
        if committed + duplicate > 0 {
            let version = last.version.map_or(String::new(), |version| format!(", through version {version}"));
            let before = if *duplicate > 0 { format!(" ({duplicate} were there already)") } else { String::new() };
            tell!("committed {} to {}{version}{before}", count(committed + duplicate, "record"), last.stream);
        }
        if *queued > 0 {
            tell!("queued {} for {}: {}", count(*queued, "record"), last.stream, queued_advice(self.client, last));
        }
        Ok(())
    }
}
