//! `tidepost append`, which appends records from its arguments, a file or a pipe to one stream.
//!
//! [`source`] opens the input, [`split`] and [`json`] divide it into records, [`batcher`] gathers
//! those into batches, and [`sender`] sends them in order. `item` has the records and flawed lines
//! that pass between those steps, and `read_ahead` the records that wait for a batch. A file or
//! arguments are checked whole first, so that a bad line appends nothing. A pipe cannot be read
//! twice, so there a bad line is shown and left out, the rest goes on, and the command exits 3 at
//! the end.

mod batcher;
mod item;
mod json;
mod read_ahead;
mod sender;
mod source;
mod split;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use axum::http::{Method, Response};
use bytes::Bytes;
use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use encoding_rs::Encoding;
use tidepost_replicator::Mode;
use tidepost_wire::ContentType;
use tokio::task::block_in_place;

use self::sender::Sender;
use self::source::Source;
use self::split::Format;
use crate::base::failure::{NotDone, WrongUsage};
use crate::base::output::tell;
use crate::base::wording::count;
use crate::cli::common::flags::parse_stream;
use crate::cli::common::writes::{StreamChange, change_stream, stream_call};
use crate::client::{Client, RetryPolicy};
use crate::schema::contract::{CONTENT_TYPE_HEADER, MAX_DELTA_HEADER};

/// The arguments of `tidepost append`.
#[derive(Debug, Args)]
pub(super) struct AppendArgs {
    /// NAME@HOST, or NAME for a stream at the default host
    #[arg(value_parser = parse_stream)]
    stream: String,
    /// JSON values, or lines for a text stream
    #[arg(value_name = "RECORD", allow_negative_numbers = true)]
    records: Vec<String>,
    /// Read the records from this file, or from standard input for -
    #[arg(long, value_name = "FILE|-", conflicts_with = "records")]
    file: Option<PathBuf>,
    /// Take each element of a top-level JSON array as a record
    #[arg(long)]
    split_array: bool,
    /// The encoding of a file or a pipe that has no byte-order mark, such as latin1, utf-16le or
    /// shift_jis
    #[arg(long, value_name = "NAME", value_parser = parse_encoding, conflicts_with = "records")]
    encoding: Option<&'static Encoding>,
    /// Return once the records are on this server's disk
    #[arg(long)]
    no_wait: bool,
    /// Name this input, so that running the command again appends only what is missing
    #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    id: Option<String>,
    /// Create the stream if it is missing
    #[arg(long)]
    create: bool,
    /// [default: the stream's, or application/json if it is not known here]
    #[arg(long, value_name = "TYPE")]
    content_type: Option<ContentType>,
}

fn parse_encoding(name: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(name.as_bytes()).ok_or(
        "write a name from the WHATWG Encoding Standard, such as latin1, windows-1250, utf-16le or \
         shift_jis",
    )
}

pub(super) async fn run(client: &mut Client, mut args: AppendArgs, json: bool) -> Result<()> {
    let source = Source::open(std::mem::take(&mut args.records), args.file.take())?;
    client.open_for(Mode::Offline).await?;
    let head = fetch_head(client, &args.stream, &source).await?;
    // A token that may append and not read is refused the `HEAD`, but the refusal still gives the
    // stream's type, in a header of its own.
    let type_header = if head.status().is_success() { "content-type" } else { CONTENT_TYPE_HEADER };
    let known_type = parse_header(&head, type_header);
    let content_type = args.content_type.clone().or(known_type).unwrap_or_else(ContentType::json);
    let format = format_of(&content_type, &args)?;
    let checked =
        block_in_place(|| source.check(format, args.encoding)).context("nothing was appended")?;
    let is_from_arguments = matches!(source, Source::Arguments(_));

    let max_delta = parse_header(&head, MAX_DELTA_HEADER);
    let mut sender =
        Sender::new(client, &args, content_type.clone(), format, max_delta, source.is_pipe())?;
    let result = sender.send_all(source, checked).await;
    let sent = sender.sent();
    let left_out = match sent {
        0 => result?,
        _ => {
            result.with_context(|| format!("stopped after the first {}", count(sent, "record")))?
        }
    };
    if sent == 1
        && !is_from_arguments
        && let Some(note) = sender.note_if_alone
    {
        tell!("note: {note}");
    }
    if sent == 0 && args.create {
        // No request has been made that could have created the stream.
        change_stream(client, &args.stream, StreamChange::Create(&content_type), json).await?;
    } else {
        sender.report(json).await?;
    }
    ensure!(
        left_out == 0,
        NotDone(format!("all was appended but {} shown above", count(left_out, "line")))
    );
    Ok(())
}

/// Asks for the stream's content type and size limit. A temporary failure is retried, since it must
/// not be mistaken for a stream that this server does not know, whose type would default to JSON.
async fn fetch_head(client: &mut Client, stream: &str, source: &Source) -> Result<Response<Bytes>> {
    let call = || stream_call(Method::HEAD, stream);
    if source.is_pipe() {
        return client.send_with_policy(call(), RetryPolicy::Endless).await;
    }
    let head = client.send(call()).await?;
    if head.status().is_server_error() { client.send_retrying(call()).await } else { Ok(head) }
}

/// How the input is divided for a stream of this type. It fails for flags that do not fit the type.
fn format_of(content_type: &ContentType, args: &AppendArgs) -> Result<Format> {
    if content_type.is_json() {
        return Ok(Format::Json { split_array: args.split_array });
    }
    ensure!(
        !args.split_array,
        WrongUsage(format!("--split-array is for JSON, and this is {content_type}"))
    );
    if content_type.has_line_records() {
        return Ok(Format::Lines);
    }
    ensure!(
        args.encoding.is_none(),
        WrongUsage(format!("--encoding is for text, and this is {content_type}"))
    );
    Ok(Format::Binary)
}

fn parse_header<T: std::str::FromStr>(response: &Response<Bytes>, name: &str) -> Option<T> {
    response.headers().get(name)?.to_str().ok()?.parse().ok()
}
