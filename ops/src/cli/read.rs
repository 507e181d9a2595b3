//! `tidepost read`.

use anyhow::{Result, bail, ensure};
use axum::http::StatusCode;
use data_encoding::BASE64;
use serde::Deserialize;
use serde_json::value::RawValue;
use tidepost_wire::ContentType;

use super::common::follow::Pages;
use crate::base::output;
use crate::base::url::escaped;
use crate::client::{Client, parsed};
use crate::schema::RecordsPage;

pub(super) const PAGE: u64 = 20_000;

#[derive(Deserialize)]
struct Record<'a> {
    /// Not an `Option` to serde, which would take the record `null` for a missing one.
    #[serde(borrow, default, deserialize_with = "present")]
    data: Option<&'a RawValue>,
    data_base64: Option<&'a str>,
}

fn present<'de, D: serde::Deserializer<'de>>(value: D) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(value).map(Some)
}

/// Prints through the version that the stream had when the command began, or if it follows, to the stream's close.
pub(super) async fn run(
    client: &mut Client,
    stream: &str,
    mut from: Option<u64>,
    meta: bool,
    follows: bool,
) -> Result<()> {
    let (mut pages, mut first) = (Pages::new(follows), None::<(u64, String)>);
    // Unlike a version, an offset does not go on in another history after a restore.
    let mut offset = None::<String>;
    loop {
        let limit = first.as_ref().filter(|_| !follows).map_or(PAGE, |(end, _)| PAGE.min(end - from.unwrap_or(0)));
        pages.may_be_missing = first.is_none();
        let after = match (&offset, from) {
            (Some(offset), _) => format!("&offset={}", escaped(offset)),
            (None, Some(after)) => format!("&after={after}"),
            (None, None) => String::new(),
        };
        let response = pages.next(client, &format!("/v1/records/{}?limit={limit}{after}", escaped(stream))).await?;
        let is_gone = response.status() == StatusCode::NOT_FOUND;
        ensure!(first.is_none() || !is_gone, "{stream}, or its copy here, was deleted during the read");
        let page: RecordsPage<&RawValue> = parsed(&response)?;
        let (end, incarnation) = first.get_or_insert_with(|| (page.version, page.incarnation.clone()));
        ensure!(*incarnation == page.incarnation, "{stream} was deleted and made again during the read; read it anew");
        let mut text = Vec::with_capacity(response.body().len());
        for record in &page.records {
            if meta { write_json(&mut text, record) } else { write_data(&mut text, record, &page.content_type)? }
        }
        let printed = output::records(&text);
        if !page.records.is_empty() {
            offset = page.offset;
        }
        let after = *from.insert(from.unwrap_or(page.floor) + page.records.len() as u64);
        pages.is_up_to_date = after >= if follows { page.version } else { *end } || page.records.is_empty();
        // A reader that has had enough must also learn that what it has read may not stand.
        if let Some(reason) = page.broken.filter(|_| pages.is_up_to_date || printed.is_err()) {
            output::even_if_unread(printed)?;
            bail!(
                "{stream} is broken, so nothing more will come, and a repair may replace these records: {reason}; \
                 `tidepost status` says what to do"
            );
        }
        printed?;
        if pages.is_up_to_date && (!follows || page.closed) {
            ensure!(after >= *end, "{stream} has lost records during the read, as by a restore; read it anew");
            return Ok(());
        }
    }
}

/// A line break can only stand between tokens, so dropping it changes no value.
pub(super) fn write_json(text: &mut Vec<u8>, json: &RawValue) {
    json.get().split(['\n', '\r']).for_each(|part| text.extend_from_slice(part.as_bytes()));
    text.push(b'\n');
}

pub(super) fn write_data(text: &mut Vec<u8>, record: &RawValue, content_type: &ContentType) -> Result<()> {
    let Record { data, data_base64 } = serde_json::from_str(record.get())?;
    let bytes = match data {
        Some(json) if content_type.is_json() => {
            write_json(text, json);
            return Ok(());
        }
        Some(string) => serde_json::from_str::<String>(string.get())?.into_bytes(),
        None => BASE64.decode(data_base64.unwrap_or_default().as_bytes())?,
    };
    text.extend_from_slice(&bytes);
    if content_type.has_line_records() && !bytes.ends_with(b"\n") {
        text.push(b'\n');
    }
    Ok(())
}
