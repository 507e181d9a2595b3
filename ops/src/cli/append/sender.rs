//! Sends the batches of `tidepost append` to the server, one request at a time and in order, and
//! counts what has become of their records. A record is *committed* once the stream's host, the
//! server that orders it, has accepted it for good. Until then it is *queued* on the disk of the
//! server that took the request.
//!
//! Every request can be sent again without appending anything twice. Without `--id` each has an
//! idempotency key of its own. With `--id` the server derives a key for each record from the id and
//! the record's number in the input, so that a whole command can be repeated too.

use std::time::Duration;

use anyhow::{Result, ensure};
use axum::http::{Method, Response, StatusCode};
use bytes::Bytes;
use data_encoding::HEXLOWER;
use tidepost_wire::ContentType;
use tokio::task::block_in_place;

use super::batcher::{Batcher, Next};
use super::item::tell_left_out;
use super::source::Source;
use super::split::Format;
use super::{AppendArgs, parse_header};
use crate::base::output::{self, tell};
use crate::base::progress::Progress;
use crate::base::random::random_bytes;
use crate::base::url::escaped;
use crate::base::wording::count;
use crate::cli::common::writes::{queued_advice, receipt_of};
use crate::client::{
    Call, Client, NoAnswer, RetryPolicy, check_success, foreign_answer, parse_json,
};
use crate::schema::contract::{KEYED_RECORDS, RECEIPT_HEADER};
use crate::schema::{Appended, ReceiptBody};

/// The most record bytes in one request, unless a single record is larger.
const MAX_BATCH_BYTES: usize = 512 * 1024;
/// The most records in one request.
const MAX_BATCH_RECORDS: usize = 10_000;
/// If the command has opened a stopped server's data, it closes that once the input has been silent
/// for this long, so that the server can start.
const IDLE_AFTER: Duration = Duration::from_millis(200);

/// The state of one `tidepost append`, from its first request to its report.
pub(super) struct Sender<'a> {
    client: &'a mut Client,
    args: &'a AppendArgs,
    content_type: ContentType,
    format: Format,
    /// Whether the input can be read only once, so that giving up would lose the rest of it.
    is_pipe: bool,
    /// The most record bytes in the next batch. It shrinks if the host refuses one as too large.
    batch_bytes: usize,
    /// A random prefix. With the number of a request, it is that request's idempotency key.
    key_prefix: String,
    /// The number of the latest request. A resend keeps its number.
    requests: u64,
    /// The counts of all requests so far, and the receipt of the last.
    total: Appended,
    /// The records of a pipe that were left out as too large for the host. They keep their numbers
    /// in the input.
    too_large: u64,
    /// Whether the last batch was answered as only queued. The next ones then do not wait for the
    /// host's decision either.
    host_is_slow: bool,
    /// The answer to the last batch, if `total` lacks its receipt.
    last_answer: Option<Response<Bytes>>,
    /// What to tell the user if the first record proves to be the only one.
    pub(super) note_if_alone: Option<&'static str>,
}

impl<'a> Sender<'a> {
    /// `max_delta` is the most record bytes that the stream's host takes at once, if that is known.
    pub(super) fn new(
        client: &'a mut Client,
        args: &'a AppendArgs,
        content_type: ContentType,
        format: Format,
        max_delta: Option<usize>,
        is_pipe: bool,
    ) -> Result<Self> {
        Ok(Self {
            client,
            args,
            content_type,
            format,
            is_pipe,
            batch_bytes: max_delta.map_or(MAX_BATCH_BYTES, |limit| limit.min(MAX_BATCH_BYTES)),
            key_prefix: HEXLOWER.encode(&random_bytes::<16>()?),
            requests: 0,
            total: Appended::default(),
            too_large: 0,
            host_is_slow: false,
            last_answer: None,
            note_if_alone: None,
        })
    }

    /// The records that the server has acknowledged so far.
    pub(super) fn sent(&self) -> u64 {
        self.total.committed + self.total.duplicate + self.total.queued
    }

    /// Sends the whole input, and gives the number of lines that were left out. `checked` is how
    /// many records the input had when it was checked, if it could be.
    pub(super) async fn send_all(&mut self, source: Source, checked: Option<u64>) -> Result<u64> {
        let mut batcher = Batcher::start(source, self.format, self.args.encoding);
        let mut progress = Progress::new("appending", "record");
        let left_out = loop {
            let sent = self.sent();
            match block_in_place(|| {
                batcher.next(self.batch_records(), self.batch_bytes, IDLE_AFTER)
            })? {
                Next::Batch(batch) => {
                    if let Some(all) = checked
                        && all > batch.len() as u64
                    {
                        progress.show(
                            all.saturating_sub(sent),
                            &format!("{sent} of {all} are on disk"),
                        );
                    }
                    if sent == 0 {
                        self.note_if_alone = why_it_may_be_several(&batch[0], self.format);
                    }
                    self.send_batch(&batch).await?;
                }
                Next::Idle => {
                    self.host_is_slow = false;
                    self.client.release().await?;
                }
                Next::End { left_out } => break left_out,
            }
        };
        let is_as_checked = checked.is_none_or(|all| all == self.sent());
        ensure!(is_as_checked, "the file was cut or rewritten while it was read");
        Ok(left_out + self.too_large)
    }

    /// The most records in the next batch.
    fn batch_records(&self) -> usize {
        // A binary body has no separators, so a request can hold only one record.
        if self.format == Format::Binary {
            1
        } else if self.args.id.is_none() {
            MAX_BATCH_RECORDS
        } else if self.sent() == 0 {
            // The first record goes alone, so that different input under an id that has been used
            // is rejected before any of it commits.
            1
        } else {
            KEYED_RECORDS
        }
    }

    /// Sends a batch in one request, or in smaller ones if the host refuses it as too large.
    async fn send_batch(&mut self, mut records: &[Vec<u8>]) -> Result<()> {
        let mut max_records = records.len();
        while !records.is_empty() {
            let (part, rest) = records.split_at(max_records.min(records.len()));
            let response = self.post(part).await?;
            match check_success(&response) {
                Ok(()) => self.add_to_total(part.len() as u64, response)?,
                Err(why) if response.status() != StatusCode::PAYLOAD_TOO_LARGE => return Err(why),
                Err(_) if part.len() > 1 => {
                    max_records = part.len() / 2;
                    let part_bytes: usize = part.iter().map(Vec::len).sum();
                    self.batch_bytes = self.batch_bytes.min(part_bytes / 2);
                    continue;
                }
                // One record alone is too large. The rest of a pipe could not be read again, so
                // only that line is left out.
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

    /// Sends one request, again and again if need be, and gives its answer.
    async fn post(&mut self, records: &[Vec<u8>]) -> Result<Response<Bytes>> {
        let (body, split) = match self.format {
            Format::Json { .. } => ([b"[", &records.join(&b',')[..], b"]"].concat(), ""),
            Format::Lines => (joined_lines(records), "&split=lines"),
            Format::Binary => (records.concat(), ""),
        };
        let target = format!("{}?create={}{split}", escaped(&self.args.stream), self.args.create);
        let earlier = self.sent() + self.too_large;
        self.requests += 1;
        let mut call = match &self.args.id {
            Some(id) => Call::new(
                Method::POST,
                format!("/v1/records/{target}&id={}&skip={earlier}", escaped(id)),
            ),
            None => Call::new(Method::POST, format!("/v1/stream/{target}"))
                .header("idempotency-key", format!("{}-{}", self.key_prefix, self.requests)),
        };
        if self.args.no_wait || self.host_is_slow {
            call = call.header("prefer", "respond-async");
        }
        // Giving up would lose the rest of a pipe, and would leave half of a file in the stream.
        let policy =
            if self.is_pipe || earlier > 0 { RetryPolicy::Endless } else { RetryPolicy::WhileAway };
        match self.client.send_with_policy(call.body(&self.content_type, body), policy).await {
            Err(error) if error.is::<NoAnswer>() => {
                let records = count(records.len() as u64, "record");
                Err(error.context(format!("{records} may or may not have been appended")))
            }
            answer => answer,
        }
    }

    /// Counts the records of a request that has succeeded.
    fn add_to_total(&mut self, records: u64, response: Response<Bytes>) -> Result<()> {
        self.host_is_slow = response.status() == StatusCode::ACCEPTED;
        let batch = if self.args.id.is_some() {
            parse_json(&response)?
        } else {
            // A proxy's login page may answer `200` too, but only the server sends a receipt.
            ensure!(response.headers().contains_key(RECEIPT_HEADER), foreign_answer(&response));
            self.last_answer = Some(response);
            // A duplicate here can only be this command's own resend, so it counts as committed.
            let queued = if self.host_is_slow { records } else { 0 };
            Appended { committed: records - queued, duplicate: 0, queued, last: None }
        };
        self.total.committed += batch.committed;
        self.total.duplicate += batch.duplicate;
        self.total.queued += batch.queued;
        self.total.last = batch.last;
        Ok(())
    }

    /// Tells the user how many records were committed and how many are queued.
    pub(super) async fn report(mut self, json: bool) -> Result<()> {
        self.fetch_last_receipt().await;
        if json {
            return output::json(&self.total);
        }
        let Appended { committed, duplicate, queued, last } = &self.total;
        let Some(last) = last else {
            tell!("the input holds no records, so nothing was appended");
            return Ok(());
        };
        if committed + duplicate > 0 {
            let version = last
                .version
                .map_or(String::new(), |version| format!(", through version {version}"));
            let before = if *duplicate > 0 {
                format!(" ({duplicate} were there already)")
            } else {
                String::new()
            };
            tell!(
                "committed {} to {}{version}{before}",
                count(committed + duplicate, "record"),
                last.stream
            );
        }
        if *queued > 0 {
            tell!(
                "queued {} for {}: {}",
                count(*queued, "record"),
                last.stream,
                queued_advice(self.client, last)
            );
        }
        Ok(())
    }

    /// Adds the last batch's receipt, which is the server's report on that write, to the total, or
    /// one with no version if it cannot be fetched. A failure to fetch it is no error, since all
    /// has been appended, and a script that saw an error would append it all again.
    async fn fetch_last_receipt(&mut self) {
        let Some(answer) = &self.last_answer else { return };
        let receipt = receipt_of(self.client, answer).await.unwrap_or_else(|_| ReceiptBody {
            id: parse_header(answer, RECEIPT_HEADER).unwrap_or_default(),
            stream: self.args.stream.clone(),
            state: if self.host_is_slow { "queued" } else { "committed" }.into(),
            version: None,
            reason: None,
        });
        self.total.last = Some(receipt);
    }
}

/// A hint for an input that has given this one record, if its author may have meant several.
fn why_it_may_be_several(record: &[u8], format: Format) -> Option<&'static str> {
    match format {
        Format::Json { split_array: false } if record.starts_with(b"[") => Some(
            "the input is one JSON array, which was appended as one record; --split-array makes a \
             record of each element",
        ),
        Format::Lines if record.contains(&b'\r') => Some(
            "a carriage return alone ends no line, so the input was appended as one record; \
             `tr '\\r' '\\n'` converts it",
        ),
        _ => None,
    }
}

/// A body that the API's `split=lines` divides into exactly these records. The API drops one
/// carriage return from the end of each line, so a record that ends in one is given another.
fn joined_lines(records: &[Vec<u8>]) -> Vec<u8> {
    let mut body = Vec::with_capacity(records.iter().map(|record| record.len() + 1).sum());
    for record in records {
        body.extend_from_slice(record);
        body.extend_from_slice(if record.ends_with(b"\r") { b"\r\n" } else { b"\n" });
    }
    body
}
