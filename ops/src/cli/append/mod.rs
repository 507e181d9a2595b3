//! `tidepost append`. Every request carries an idempotency key, so any of them can be sent again.

mod item;
mod json;
mod source;
mod split;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::http::{Method, Response, StatusCode};
use bytes::Bytes;
use data_encoding::HEXLOWER;
use tidepost_replicator::Mode;
use tidepost_wire::ContentType;
use tokio::task::block_in_place;

use self::item::tell_left_out;
use self::source::{Next, Source};
use self::split::Format;
use crate::base::failure::{NotDone, WrongUsage};
use crate::base::output::{self, count, tell};
use crate::base::progress::Progress;
use crate::base::random::random_bytes;
use crate::base::url::escaped;
use crate::cli::args::Append;
use crate::cli::stream::{queued_advice, receipt_of, stream_call};
use crate::client::{Call, Client, NoAnswer, Patience, foreign, parsed, succeeded};
use crate::schema::contract::{CONTENT_TYPE_HEADER, KEYED_RECORDS, MAX_DELTA_HEADER, RECEIPT_HEADER};
use crate::schema::{Appended, ReceiptBody};

const BATCH_BYTES: usize = 512 * 1024;
const BATCH_RECORDS: usize = 10_000;
/// A stopped server's data is let go when the input has been silent for this long.
const IDLE: Duration = Duration::from_millis(200);

struct Appender<'a> {
    client: &'a mut Client,
    options: &'a Append,
    content_type: ContentType,
    format: Format,
    is_pipe: bool,
    /// The size of a batch, which shrinks if the host admits less.
    batch_bytes: usize,
    /// With the number of a request, this is its key when the input has no id.
    run_id: String,
    requests: u64,
    total: Appended,
    /// A pipe's records that were too large for the host. They keep their numbers in the input.
    too_large: u64,
    /// Once one batch has gone without an outcome, the next ones do not wait for theirs.
    host_is_slow: bool,
    /// The answer to the last batch, if the total lacks its receipt.
    last_answer: Option<Response<Bytes>>,
    /// What to say if the first record proves to be the only one.
    note_if_alone: Option<&'static str>,
}

fn format_of(content_type: &ContentType, options: &Append) -> Result<Format> {
    if content_type.is_json() {
        return Ok(Format::Json { split_array: options.split_array });
    }
    ensure!(!options.split_array, WrongUsage(format!("--split-array is for JSON, and this is {content_type}")));
    if content_type.has_line_records() {
        return Ok(Format::Lines);
    }
    ensure!(options.encoding.is_none(), WrongUsage(format!("--encoding is for text, and this is {content_type}")));
    Ok(Format::Binary)
}

pub(super) async fn run(client: &mut Client, mut options: Append, json: bool) -> Result<()> {
    let source = Source::open(std::mem::take(&mut options.records), options.file.take())?;
    client.open_for(Mode::Offline).await?;
    let head = head_of(client, &options.stream, source.is_pipe()).await?;
    let known = header(&head, if head.status().is_success() { "content-type" } else { CONTENT_TYPE_HEADER });
    let content_type = options.content_type.clone().or(known).unwrap_or_else(ContentType::json);
    let format = format_of(&content_type, &options)?;
    let checked = block_in_place(|| source.check(format, options.encoding)).context("nothing was appended")?;
    let is_typed = matches!(source, Source::Arguments(_));

    let mut appender = Appender {
        client,
        options: &options,
        content_type,
        format,
        is_pipe: source.is_pipe(),
        batch_bytes: header(&head, MAX_DELTA_HEADER).map_or(BATCH_BYTES, |limit: usize| limit.min(BATCH_BYTES)),
        run_id: HEXLOWER.encode(&random_bytes::<16>()?),
        requests: 0,
        total: Appended::default(),
        too_large: 0,
        host_is_slow: false,
        last_answer: None,
        note_if_alone: None,
    };
    let result = appender.send_all(source, checked).await;
    let left_out = match appender.sent() {
        0 => result?,
        sent => result.with_context(|| format!("stopped after the first {}", count(sent, "record")))?,
    };
    if let Some(note) = appender.note_if_alone.filter(|_| appender.sent() == 1 && !is_typed) {
        tell!("note: {note}");
    }
    if appender.sent() == 0 && options.create {
        crate::cli::stream::create(appender.client, &options.stream, &appender.content_type, json).await?;
    } else {
        appender.fetch_last_receipt().await;
        if json { output::json(&appender.total)? } else { appender.tell_result() }
    }
    ensure!(left_out == 0, NotDone(format!("all was appended but {} shown above", count(left_out, "line"))));
    Ok(())
}

/// Asks for the stream's type and limit. A passing failure must not be taken for a stream that is not known here.
async fn head_of(client: &mut Client, stream: &str, is_pipe: bool) -> Result<Response<Bytes>> {
    let call = || stream_call(Method::HEAD, stream);
    if is_pipe {
        return client.send_insisting(call(), Patience::Endless).await;
    }
    let head = client.send(call()).await?;
    if head.status().is_server_error() { client.send_patiently(call()).await } else { Ok(head) }
}

/// For an input that has given one record, where its author may have meant several.
fn why_it_may_be_several(record: &[u8], format: Format) -> Option<&'static str> {
    match format {
        Format::Json { split_array: false } if record.starts_with(b"[") => Some(
            "the input is one JSON array, which was appended as one record; --split-array makes a record of each element",
        ),
        Format::Lines if record.contains(&b'\r') => Some(
            "a carriage return alone ends no line, so the input was appended as one record; `tr '\\r' '\\n'` converts it",
        ),
        _ => None,
    }
}

fn header<T: std::str::FromStr>(response: &Response<Bytes>, name: &str) -> Option<T> {
    response.headers().get(name)?.to_str().ok()?.parse().ok()
}

impl Appender<'_> {
    fn sent(&self) -> u64 {
        self.total.committed + self.total.duplicate + self.total.queued
    }

    /// Gives the number of lines that were left out. `records` is how many the input had when it was checked.
    async fn send_all(&mut self, source: Source, records: Option<u64>) -> Result<u64> {
        let mut batcher = source.start(self.format, self.options.encoding);
        let mut progress = Progress::new("appending", "record");
        let batch_records = match self.format {
            Format::Binary => 1,
            _ if self.options.id.is_some() => KEYED_RECORDS,
            _ => BATCH_RECORDS,
        };
        loop {
            // The first goes alone, so that other input under a used id is rejected before any of it commits.
            let batch_records = if self.options.id.is_some() && self.sent() == 0 { 1 } else { batch_records };
            match block_in_place(|| batcher.next(batch_records, self.batch_bytes, IDLE))? {
                Next::Batch(batch) => {
                    if let Some(records) = records.filter(|records| *records > batch.len() as u64) {
                        progress.show(
                            records.saturating_sub(self.sent()),
                            &format!("{} of {records} are on disk", self.sent()),
                        );
                    }
                    if self.sent() == 0 {
                        self.note_if_alone = why_it_may_be_several(&batch[0], self.format);
                    }
                    self.send_batch(&batch).await?;
                }
                Next::Idle => {
                    self.host_is_slow = false;
                    self.client.rest().await?;
                }
                Next::End => break,
            }
        }
        let is_as_checked = records.is_none_or(|records| records == self.sent());
        ensure!(is_as_checked, "the file was cut or rewritten while it was read");
        Ok(batcher.finish()? + self.too_large)
    }

    /// Sends a batch in one request, or in smaller ones if the host does not admit it whole.
    async fn send_batch(&mut self, mut records: &[Vec<u8>]) -> Result<()> {
        let mut most = records.len();
        while !records.is_empty() {
            let (part, rest) = records.split_at(most.min(records.len()));
            let response = self.post(part).await?;
            match succeeded(&response) {
                Ok(()) => self.count(part.len() as u64, response)?,
                Err(why) if response.status() != StatusCode::PAYLOAD_TOO_LARGE => return Err(why),
                Err(_) if part.len() > 1 => {
                    most = part.len() / 2;
                    self.batch_bytes = self.batch_bytes.min(part.iter().map(Vec::len).sum::<usize>() / 2);
                    continue;
                }
                Err(why) if self.is_pipe && self.format != Format::Binary => {
                    tell_left_out(why, &part[0]);
                    self.too_large += 1;
                }
                Err(why) => return Err(why),
            }
            records = rest;
        }
        Ok(())
    }

    async fn post(&mut self, records: &[Vec<u8>]) -> Result<Response<Bytes>> {
        let (body, split) = match self.format {
            Format::Json { .. } => ([b"[", &records.join(&b',')[..], b"]"].concat(), ""),
            Format::Lines => (joined_lines(records), "&split=lines"),
            Format::Binary => (records.concat(), ""),
        };
        let target = format!("{}?create={}{split}", escaped(&self.options.stream), self.options.create);
        let before = self.sent() + self.too_large;
        self.requests += 1;
        let mut call = match &self.options.id {
            Some(id) => Call::new(Method::POST, format!("/v1/records/{target}&id={}&skip={before}", escaped(id))),
            None => Call::new(Method::POST, format!("/v1/stream/{target}"))
                .header("idempotency-key", format!("{}-{}", self.run_id, self.requests)),
        };
        if self.options.no_wait || self.host_is_slow {
            call = call.header("prefer", "respond-async");
        }
        // Giving up would lose the rest of a pipe, and would leave half of a file in the stream.
        let patience = if self.is_pipe || before > 0 { Patience::Endless } else { Patience::WhileAway };
        let answer = self.client.send_insisting(call.body(&self.content_type, body), patience).await;
        answer.map_err(|error| match error.is::<NoAnswer>() {
            true => {
                error.context(format!("{} may or may not have been appended", count(records.len() as u64, "record")))
            }
            false => error,
        })
    }

    /// Adds a request that has succeeded to the total.
    fn count(&mut self, records: u64, response: Response<Bytes>) -> Result<()> {
        self.host_is_slow = response.status() == StatusCode::ACCEPTED;
        let batch = if self.options.id.is_some() {
            parsed(&response)?
        } else {
            // A login page in the server's place answers `200` too.
            ensure!(response.headers().contains_key(RECEIPT_HEADER), foreign(&response));
            // A duplicate here is our own retry, so it counts as committed.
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

    /// All has been appended by now, so a failure here costs only the version. A script that took it for a failure of
    /// the command would append everything again.
    async fn fetch_last_receipt(&mut self) {
        let Some(answer) = &self.last_answer else { return };
        let receipt = receipt_of(self.client, answer).await.unwrap_or_else(|_| ReceiptBody {
            id: header(answer, RECEIPT_HEADER).unwrap_or_default(),
            stream: self.options.stream.clone(),
            state: if self.host_is_slow { "queued" } else { "committed" }.into(),
            version: None,
            reason: None,
        });
        self.total.last = Some(receipt);
    }

    fn tell_result(&self) {
        let Appended { committed, duplicate, queued, last } = &self.total;
        let Some(last) = last else {
            tell!("the input holds no records, so nothing was appended");
            return;
        };
        if committed + duplicate > 0 {
            let version = last.version.map_or(String::new(), |version| format!(", through version {version}"));
            let before = if *duplicate > 0 { format!(" ({duplicate} were there already)") } else { String::new() };
            tell!("committed {} to {}{version}{before}", count(committed + duplicate, "record"), last.stream);
        }
        if *queued > 0 {
            tell!("queued {} for {}: {}", count(*queued, "record"), last.stream, queued_advice(self.client, last));
        }
    }
}

/// A body that `split=lines` divides into exactly these records. It drops one carriage return from each line, so a
/// record that ends in one is given another.
fn joined_lines(records: &[Vec<u8>]) -> Vec<u8> {
    let mut body = Vec::with_capacity(records.iter().map(|record| record.len() + 1).sum());
    for record in records {
        body.extend_from_slice(record);
        body.extend_from_slice(if record.ends_with(b"\r") { b"\r\n" } else { b"\n" });
    }
    body
}
