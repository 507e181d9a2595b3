//! A finding: one thing about a server that an operator should know, with its severity, its cause
//! and the remedies for it.
//!
//! The rules in this folder build findings from a status snapshot, and never change anything. The
//! `tidepost` program prints them. Every finding has at least one remedy, which its constructors
//! assert.

use tidepost_wire::ServerName;

use super::cause::Cause;
use super::remedy::Remedy;

/// How urgent a finding is. The order is worst first, which is how findings are sorted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// Something has stopped working.
    Error,
    /// Something is slow, near a limit, or waits for an operator.
    Warning,
    /// The state is expected, and is reported only to explain a wait.
    Note,
}

/// One problem of a server, and what to do about it.
#[derive(Debug, Clone)]
pub struct Finding {
    pub severity: Severity,
    /// The server whose queues or streams are affected. `None` means this server as a whole.
    pub peer: Option<ServerName>,
    /// Whether this is a reason why a queue does not drain.
    pub blocks: bool,
    pub cause: Cause,
    /// The steps and alternatives, in the order in which an operator should consider them. There
    /// is always at least one, if only [`Remedy::Wait`].
    pub remedies: Vec<Remedy>,
}

impl Finding {
    /// A finding about the whole server that keeps a queue from draining.
    pub(super) fn blocking(severity: Severity, cause: Cause, remedies: Vec<Remedy>) -> Self {
        Self { blocks: true, ..Self::advisory(severity, cause, remedies) }
    }

    /// A finding about the whole server that does not keep a queue from draining.
    pub(super) fn advisory(severity: Severity, cause: Cause, remedies: Vec<Remedy>) -> Self {
        assert!(!remedies.is_empty(), "every finding says what to do");
        Self { severity, peer: None, blocks: false, cause, remedies }
    }

    /// Narrows the finding to one server.
    pub(super) fn about(self, peer: &ServerName) -> Self {
        Self { peer: Some(peer.clone()), ..self }
    }
}
