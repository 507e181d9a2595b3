//! Tells systemd, through `NOTIFY_SOCKET`, when `tidepost serve` is ready, reloading or stopping.
//! Without that variable nothing is sent. No message ever holds up the server, and a failure to
//! send one is only logged.

use std::io;

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use tracing::warn;

use crate::base::spool::Spool;

/// The queue of messages for systemd. A thread of its own sends them, since a write to the socket
/// blocks while its reader is behind. Dropping this flushes the queue.
pub(super) struct Systemd(Spool);

impl Systemd {
    pub(super) fn start() -> Result<Self> {
        let report_dropped = |messages| warn!("{messages} messages did not reach NOTIFY_SOCKET");
        Spool::start("systemd", deliver, report_dropped)
            .map(Self)
            .context("could not start a thread")
    }

    pub(super) fn notify(&self, states: &[NotifyState]) {
        let lines: Vec<_> = states.iter().map(ToString::to_string).collect();
        self.0.send(lines.join("\n"));
    }
}

impl Drop for Systemd {
    fn drop(&mut self) {
        self.0.flush();
    }
}

fn deliver(message: &str) -> io::Result<()> {
    let sent = sd_notify::notify(&[NotifyState::Custom(message)]);
    if let Err(why) = &sent {
        warn!("could not write to NOTIFY_SOCKET: {why}");
    }
    sent
}
