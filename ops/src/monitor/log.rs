//! The server's log: its format, and the line for each `Event` that the replicator reports, such as
//! a link to a peer going down.
//!
//! No payload and no secret reaches the log, and text from a peer is escaped. A line that keeps
//! coming is rate-limited, so that a flapping link or a hostile client cannot fill a disk. Lines go
//! to standard error through `base::stderr`, which drops lines rather than wait for a slow reader.

use std::collections::HashMap;
use std::io::IsTerminal;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use tidepost_replicator::Event;
use tidepost_wire::ServerName;
use tracing::{error, info, warn};
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::fmt::format::debug_fn;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt};

use crate::base::output::plain_line;
use crate::base::stderr::LogWriter;
use crate::config::LogFormat;
use crate::findings::cause_of;

/// The most lines of one [`Kind`] that are written in one [`PERIOD`].
const BURST: u64 = 5;
/// The time over which [`BURST`] applies.
const PERIOD: Duration = Duration::from_secs(30);

/// Whether lines are written as JSON. The subscriber cannot be replaced, so a reload switches this.
static IS_JSON: AtomicBool = AtomicBool::new(false);

/// Switches between text and JSON, from the next line on.
pub(crate) fn set_log_format(format: LogFormat) {
    IS_JSON.store(format == LogFormat::Json, Ordering::Relaxed);
}

/// Starts the log, at the level in `TIDEPOST_LOG`. Call this once. The log is also the only place
/// where fjall, the storage engine, reports the failures of its workers.
pub(crate) fn start_logging(format: LogFormat) {
    set_log_format(format);
    let layer =
        || fmt::layer().with_target(false).with_writer(|| LogWriter).log_internal_errors(false);
    // The text format shows only the message, which says in words what the other fields hold.
    let message = debug_fn(|writer, field, value| match field.name() {
        "message" => writer.write_str(&plain_line(&format!("{value:?}"))),
        _ => Ok(()),
    });
    let text = layer().with_ansi(std::io::stderr().is_terminal()).fmt_fields(message);
    let json = layer().json().flatten_event(true);
    let is_in_force =
        |is_json| dynamic_filter_fn(move |_, _| IS_JSON.load(Ordering::Relaxed) == is_json);
    let formats =
        text.with_filter(is_in_force(false)).and_then(json.with_filter(is_in_force(true)));
    let level =
        EnvFilter::try_from_env("TIDEPOST_LOG").unwrap_or_else(|_| "warn,tidepost=info".into());
    tracing_subscriber::registry().with(formats).with(level).init();
}

/// Writes the lines for events, and limits their rate.
#[derive(Default)]
pub(super) struct Log {
    periods: Mutex<HashMap<Kind, Period>>,
}

/// The lines that share one rate limit: those with the same name, about the same peer.
type Kind = (&'static str, Option<ServerName>);

/// The present period of one [`Kind`].
struct Period {
    began: Instant,
    /// The number of lines in this period, including those that were left out.
    lines: u64,
}

impl Period {
    fn new() -> Self {
        Self { began: Instant::now(), lines: 0 }
    }
}

impl Log {
    /// Logs an event, unless it is of a kind that gets no line or is over its rate limit.
    pub(super) fn write(&self, event: &Event) {
        match event {
            Event::LinkUp { peer } if self.admits("link up", Some(peer)) => {
                info!(%peer, "the link to {peer} is up")
            }
            Event::LinkDown { peer, cause } if self.admits("link down", Some(peer)) => {
                warn!(%peer, "the link to {peer} is down: {cause}");
            }
            Event::Refused { peer, reason, detail } if self.admits(reason, peer.as_ref()) => {
                match peer {
                    Some(peer) => warn!(%peer, reason, "refused from {peer} ({reason}): {detail}"),
                    None => warn!(reason, "refused {detail} ({reason})"),
                }
            }
            Event::Revoked { description } => {
                warn!("{description} before this server lost data, and that holds again")
            }
            Event::Joined { peer } if self.admits("join", Some(peer)) => {
                info!(%peer, "{peer} has joined by an invite")
            }
            Event::KeyChanged { peer, key } if self.admits("rotation", Some(peer)) => {
                info!(%peer, "{peer} has rotated its key to {key}");
            }
            Event::DeadLetter { id, stream, reason }
                if self.admits("dead letter", Some(&stream.host)) =>
            {
                warn!(peer = %stream.host, %stream, %id, "{id} for {stream} was rejected, and is kept as a dead letter: {reason}");
            }
            Event::Broken { stream, reason } if self.admits("broken", Some(&stream.host)) => {
                error!(peer = %stream.host, %stream, "{stream} is broken, and takes nothing more here: {reason}");
            }
            Event::LaneGap { origin, through } if self.admits("gap", Some(origin)) => {
                warn!(peer = %origin, "deltas from {origin} through {through} are missing and will not come: it gave them up when it removed \
                     this server as a peer, or else this server has lost its data");
            }
            Event::Unsendable { peer, detail } if self.admits("damage", Some(peer)) => {
                error!(%peer, "held back from {peer}: {detail}")
            }
            Event::DiskFull(true) if self.admits("disk full", None) => {
                warn!(
                    "the disk is down to limits.min_free_disk, so new data is refused until there is space"
                );
            }
            Event::DiskFull(false) if self.admits("disk space", None) => {
                info!("the disk has space again")
            }
            Event::Failed { cause } if self.admits("failure", None) => {
                error!("nothing is acknowledged until the data has been opened again: {cause}");
            }
            Event::Recovered if self.admits("recovery", None) => {
                info!("the data is open again, and takes writes")
            }
            Event::Recovering(Some(loss)) if self.admits("loss", None) => {
                warn!(
                    "recovering, because {}; writes to the streams hosted here are only queued until every peer has been met",
                    cause_of(*loss)
                );
            }
            Event::Recovering(None) if self.admits("end of recovery", None) => {
                info!("the recovery has ended")
            }
            Event::Gap { stream, after, through }
                if self.admits("gap in a stream", Some(&stream.host)) =>
            {
                warn!(peer = %stream.host, %stream, "{stream} goes on with a gap here, after version {after} and through {through}");
            }
            Event::Mended { stream } if self.admits("mended", Some(&stream.host)) => {
                info!(peer = %stream.host, %stream, "{stream} is no longer broken");
            }
            Event::TailCut { segment, bytes } if self.admits("cut tail", None) => {
                info!(
                    "cut {bytes} bytes that a crash had left at the end of {segment}; nobody had been told of them"
                );
            }
            Event::Cluster(event) => super::cluster::log(event, |kind| self.admits(kind, None)),
            _ => {}
        }
    }

    /// Counts a line, and returns whether to write it. The first line of a new period is preceded
    /// by the number that were left out in the last.
    fn admits(&self, kind: &'static str, peer: Option<&ServerName>) -> bool {
        let mut periods = self.periods.lock().unwrap_or_else(PoisonError::into_inner);
        let period = periods.entry((kind, peer.cloned())).or_insert_with(Period::new);
        if period.began.elapsed() >= PERIOD {
            if period.lines > BURST {
                info!("{} more lines of the kind \"{kind}\" were left out", period.lines - BURST);
            }
            *period = Period::new();
        }
        period.lines += 1;
        period.lines <= BURST
    }
}
