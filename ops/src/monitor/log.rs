//! The server's log. No payload and no secret reaches it, and a line that keeps coming is thinned out.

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

/// Of each kind of line about each peer, this many are written in each period.
const BURST: u64 = 5;
const PERIOD: Duration = Duration::from_secs(30);

static IS_JSON: AtomicBool = AtomicBool::new(false);

pub(crate) fn set_log_format(format: LogFormat) {
    IS_JSON.store(format == LogFormat::Json, Ordering::Relaxed);
}

/// Logs to standard error, at the level in `TIDEPOST_LOG`. fjall reports its workers' failures only here.
pub(crate) fn start_logging(format: LogFormat) {
    set_log_format(format);
    let layer = || fmt::layer().with_target(false).with_writer(|| LogWriter).log_internal_errors(false);
    // Each message says in words what its other fields do.
    let message = debug_fn(|writer, field, value| match field.name() {
        "message" => writer.write_str(&plain_line(&format!("{value:?}"))),
        _ => Ok(()),
    });
    let text = layer().with_ansi(std::io::stderr().is_terminal()).fmt_fields(message);
    let json = layer().json().flatten_event(true);
    let is_in_force = |is_json| dynamic_filter_fn(move |_, _| IS_JSON.load(Ordering::Relaxed) == is_json);
    let formats = text.with_filter(is_in_force(false)).and_then(json.with_filter(is_in_force(true)));
    let level = EnvFilter::try_from_env("TIDEPOST_LOG").unwrap_or_else(|_| "warn,tidepost=info".into());
    tracing_subscriber::registry().with(formats).with(level).init();
}

#[derive(Default)]
pub(super) struct Log {
    /// When each period began, and the lines in it.
    periods: Mutex<HashMap<Kind, (Instant, u64)>>,
}

type Kind = (&'static str, Option<ServerName>);

impl Log {
    pub(super) fn write(&self, event: &Event) {
        match event {
            Event::LinkUp { peer } if self.admits("link up", Some(peer)) => info!(%peer, "the link to {peer} is up"),
            Event::LinkDown { peer, cause } if self.admits("link down", Some(peer)) => {
                warn!(%peer, "the link to {peer} is down: {cause}");
            }
            Event::Refused { peer, reason, detail } if self.admits(reason, peer.as_ref()) => match peer {
                Some(peer) => warn!(%peer, reason, "refused from {peer} ({reason}): {detail}"),
                None => warn!(reason, "refused {detail} ({reason})"),
            },
            Event::Joined { peer } if self.admits("join", Some(peer)) => info!(%peer, "{peer} has joined by an invite"),
            Event::KeyChanged { peer, key } if self.admits("rotation", Some(peer)) => {
                info!(%peer, "{peer} has rotated its key to {key}");
            }
            Event::DeadLetter { id, stream, reason } if self.admits("dead letter", Some(&stream.host)) => {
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
                warn!("the disk is down to limits.min_free_disk, so new data is refused until there is space");
            }
            Event::DiskFull(false) if self.admits("disk space", None) => info!("the disk has space again"),
            Event::Failed { cause } if self.admits("failure", None) => {
                error!("nothing is acknowledged until the data has been opened again: {cause}");
            }
            Event::Recovered if self.admits("recovery", None) => info!("the data is open again, and takes writes"),
            Event::Recovering(Some(loss)) if self.admits("loss", None) => {
                warn!(
                    "recovering, because {}; writes to the streams hosted here are only queued until every peer has been met",
                    cause_of(*loss)
                );
            }
            Event::Recovering(None) if self.admits("end of recovery", None) => info!("the recovery has ended"),
            Event::Gap { stream, after, through } if self.admits("gap in a stream", Some(&stream.host)) => {
                warn!(peer = %stream.host, %stream, "{stream} goes on with a gap here, after version {after} and through {through}");
            }
            Event::Mended { stream } if self.admits("mended", Some(&stream.host)) => {
                info!(peer = %stream.host, %stream, "{stream} is no longer broken");
            }
            Event::TailCut { segment, bytes } if self.admits("cut tail", None) => {
                info!("cut {bytes} bytes that a crash had left at the end of {segment}; nobody had been told of them");
            }
            Event::Cluster(event) => super::cluster::log(event, |kind| self.admits(kind, None)),
            _ => {}
        }
    }

    fn admits(&self, kind: &'static str, peer: Option<&ServerName>) -> bool {
        let mut periods = self.periods.lock().unwrap_or_else(PoisonError::into_inner);
        let (began, lines) = periods.entry((kind, peer.cloned())).or_insert((Instant::now(), 0));
        if began.elapsed() >= PERIOD {
            if *lines > BURST {
                info!("{} more lines of the kind \"{kind}\" were left out", *lines - BURST);
            }
            (*began, *lines) = (Instant::now(), 0);
        }
        *lines += 1;
        *lines <= BURST
    }
}
