//! `tidepost read`, which prints one stream's committed records, a page at a time. It changes
//! nothing.
//!
//! A version is the sequence number of a record. The command prints through the version that the
//! stream had when the command began, or with `--follow` until the stream is closed. All that it
//! prints comes from one history. If the stream is deleted, made again, restored from an older
//! backup or found *broken* (to have two conflicting histories) meanwhile, it fails and says so.

use anyhow::{Result, bail, ensure};
use axum::http::{Response, StatusCode};
use bytes::Bytes;
use clap::Args;
use serde_json::value::RawValue;

use super::common::flags::parse_stream;
use super::common::follow::{PAGE_RECORDS, Pager};
use super::common::records::{RecordData, write_data, write_json};
use crate::base::output;
use crate::base::url::escaped;
use crate::client::{Client, parse_json};
use crate::schema::RecordsPage;

/// The arguments of `tidepost read`.
#[derive(Debug, Args)]
pub(super) struct ReadArgs {
    #[arg(value_parser = parse_stream)]
    stream: String,
    /// Start after this version. The first record is version 1 [default: at the first record that
    /// is kept]
    #[arg(long, value_name = "VERSION")]
    after: Option<u64>,
    /// Wrap each record in JSON with its version, id, origin and time
    #[arg(long)]
    meta: bool,
    /// Keep printing records as they commit, until the stream is closed
    #[arg(long, short)]
    follow: bool,
}

/// The stream as the first page showed it.
struct Start {
    version: u64,
    /// This differs between streams that have had the same name.
    incarnation: String,
}

/// Where the next page begins.
struct Cursor {
    /// The version of the last record printed. Before the first page it is what `--after` gave.
    version: Option<u64>,
    /// The offset after the last record printed. Unlike a version, an offset includes part of a
    /// hash of the history before it, so the server refuses it if a restore has put another history
    /// in its place.
    offset: Option<String>,
}

impl Cursor {
    /// With `meta` false, each page after the first is asked to have only the records' data.
    fn query(&self, meta: bool) -> String {
        match (&self.offset, self.version) {
            (Some(offset), _) => format!("&offset={}&meta={meta}", escaped(offset)),
            (None, Some(version)) => format!("&after={version}"),
            (None, None) => String::new(),
        }
    }

    /// Moves past the records of `page`, and gives the version of the last record so far.
    fn advance(&mut self, page: &RecordsPage<()>) -> u64 {
        if !page.records.is_empty() {
            self.offset = page.offset.clone();
        }
        // With no `--after`, the read began after `floor`, the last version that has been trimmed
        // away.
        let version = self.version.unwrap_or(page.floor) + page.records.len() as u64;
        self.version = Some(version);
        version
    }
}

pub(super) async fn run(client: &mut Client, args: ReadArgs, json: bool) -> Result<()> {
    let ReadArgs { stream, after, meta, follow } = args;
    let meta = meta || json;
    let mut pager = Pager::new(follow);
    let mut cursor = Cursor { version: after, offset: None };
    let mut start: Option<Start> = None;
    loop {
        let limit = match &start {
            Some(start) if !follow => PAGE_RECORDS.min(start.version - cursor.version.unwrap_or(0)),
            _ => PAGE_RECORDS,
        };
        // A stream is waited for only before its first page. If it is missing later, it was
        // deleted.
        pager.may_be_missing = start.is_none();
        let path = format!("/v1/records/{}?limit={limit}{}", escaped(&stream), cursor.query(meta));
        let response = pager.next(client, &path).await?;
        if start.is_some() && response.status() == StatusCode::NOT_FOUND {
            bail!("{stream}, or its copy here, was deleted during the read");
        }
        let (page, text) = text_of(&response, meta)?;
        let start = start.get_or_insert_with(|| Start {
            version: page.version,
            incarnation: page.incarnation.clone(),
        });
        if start.incarnation != page.incarnation {
            bail!("{stream} was deleted and made again during the read; read it anew");
        }

        let printed = output::records(&text);
        let reached = cursor.advance(&page);
        let end = if follow { page.version } else { start.version };
        pager.is_up_to_date = reached >= end || page.records.is_empty();

        // A reader that closes the pipe early must also learn that what it has read may be replaced
        // by a repair.
        if let Some(reason) = &page.broken
            && (pager.is_up_to_date || printed.is_err())
        {
            output::even_if_unread(printed)?;
            bail!(
                "{stream} is broken, so nothing more will come, and a repair may replace these \
                 records: {reason}; `tidepost status` says what to do"
            );
        }
        printed?;
        if pager.is_up_to_date && (!follow || page.closed) {
            ensure!(
                reached >= start.version,
                "{stream} has lost records during the read, as by a restore; read it anew"
            );
            return Ok(());
        }
    }
}

/// Parses a page, and gives it with the text to print for its records.
fn text_of(response: &Response<Bytes>, meta: bool) -> Result<(RecordsPage<()>, Vec<u8>)> {
    let mut text = Vec::with_capacity(response.body().len());
    let page = if meta {
        let page: RecordsPage<&RawValue> = parse_json(response)?;
        page.records.iter().for_each(|record| write_json(&mut text, record));
        page.only_counted()
    } else {
        let page: RecordsPage<RecordData> = parse_json(response)?;
        for record in &page.records {
            write_data(&mut text, record, &page.content_type)?;
        }
        page.only_counted()
    };
    Ok((page, text))
}
