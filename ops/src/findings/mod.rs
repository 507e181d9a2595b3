//! Puts findings into words. A finding is one diagnosed problem of a server: its cause, and the
//! remedies that an operator can try. `tidepost status`, `queue drain` and the status page show
//! them.
//!
//! The replicator decides which findings there are and which remedies they advise, as typed values.
//! This folder only words them, does no I/O, and gives advice only where a remedy backs it.
//!
//! - `causes` and `remedies` word a server's findings, and `cluster` those of a cluster.
//! - `phrases` joins the words of several remedies into one sentence.
//! - [`directory`] is the exception: it raises findings of its own, about files in the server's
//!   directory that the replicator knows nothing of.

mod causes;
mod cluster;
mod directory;
mod phrases;
mod remedies;

use tidepost_replicator::findings::{self, Cause, Severity};
use tidepost_replicator::{ClusterStatus, Settings, Status};
use tidepost_wire::ServerName;

pub(crate) use self::causes::cause_of;
pub(crate) use self::directory::{KeptAside, of_stopped_member};
use crate::schema::{Finding, Level};

/// The findings about a server, worst first.
///
/// `is_running` is false for a stopped server whose data a command has opened. `evidence` names the
/// directories in which earlier starts have kept damaged files.
pub(crate) fn of(
    status: &Status,
    settings: &Settings,
    is_running: bool,
    evidence: &[String],
) -> Vec<Finding> {
    let mut found: Vec<_> =
        findings::of_server(status, settings, is_running).iter().map(worded).collect();
    found.extend(directory::of_evidence(evidence));
    found.sort_by_key(|finding| finding.level);
    found
}

/// The findings about a cluster, as one member sees it, worst first.
///
/// `files_error` is why the cluster's shared files could not be written to this member's directory.
pub(crate) fn of_cluster(
    status: &ClusterStatus,
    is_running: bool,
    files_error: Option<String>,
    kept: KeptAside,
) -> Vec<Finding> {
    let worded = |finding: findings::ClusterFinding| Finding {
        level: level_of(finding.severity),
        peer: None,
        what: cluster::describe(&finding.cause),
        next: cluster::advise(&finding.remedies, &finding.cause),
        blocks: finding.blocks,
    };
    let mut found: Vec<_> =
        findings::of_cluster(status, is_running).into_iter().map(worded).collect();
    found.extend(files_error.as_deref().map(directory::of_unwritten_files));
    found.extend(directory::of_kept_aside(kept));
    found.sort_by_key(|finding| finding.level);
    found
}

/// A one-line warning for each `via` in the settings that names no relay. A peer's `via` lists the
/// servers that are to forward its traffic, and each must be a peer with `relay = true`. With
/// `involving`, only those in which that server is the peer or the relay.
pub(crate) fn unused_relay_warnings(
    settings: &Settings,
    involving: Option<&ServerName>,
) -> Vec<String> {
    let is_wanted = |finding: &&findings::Finding| match (&finding.cause, involving) {
        (Cause::UnusedRelay { peer, relay, .. }, Some(name)) => peer == name || relay == name,
        _ => true,
    };
    let unused = findings::unused_relays(settings);
    let wanted = unused.iter().filter(is_wanted).map(worded);
    wanted.map(|finding| format!("{}; {}", finding.what, finding.next)).collect()
}

/// Turns one of the replicator's typed findings into the text that the API gives.
fn worded(finding: &findings::Finding) -> Finding {
    Finding {
        level: level_of(finding.severity),
        peer: finding.peer.clone(),
        what: causes::describe(&finding.cause),
        next: remedies::advise(&finding.remedies, &finding.cause),
        blocks: finding.blocks,
    }
}

fn level_of(severity: Severity) -> Level {
    match severity {
        Severity::Error => Level::Error,
        Severity::Warning => Level::Warning,
        Severity::Note => Level::Note,
    }
}
