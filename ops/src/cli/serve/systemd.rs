//! Tells systemd the server's state, if systemd started it.

use std::io;

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use tracing::warn;

use crate::base::spool::Spool;

/// A write to `NOTIFY_SOCKET` blocks while its reader is behind, so the messages go through a spool.
pub(super) struct Systemd(Spool);

impl Systemd {
    pub(super) fn start() -> Result<Self> {
        let report_dropped = |messages| warn!("{messages} messages did not reach NOTIFY_SOCKET");
        Spool::start("systemd", deliver, report_dropped).map(Self).context("could not start a thread")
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
    sd_notify::notify(&[NotifyState::Custom(message)])
        .inspect_err(|why| warn!("could not write to NOTIFY_SOCKET: {why}"))
}
