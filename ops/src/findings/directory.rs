//! Raises the findings (problems to show in the status) about files in a server's directory, which
//! the replicator knows nothing of. They concern copies of damaged files, and the key, token and
//! configuration that all members of a cluster share, which the leader, called the coordinator,
//! sends to each.
//!
//! Callers look at the directory and pass in what they saw, so nothing here does I/O. None of these
//! findings keeps a queue from draining.

use super::phrases::first_few;
use crate::base::wording::listed;
use crate::schema::{Finding, Level};

/// The files that a member of a cluster has kept for an operator, as paths within its directory.
pub(crate) struct KeptAside {
    /// Copies of shared files that were edited here, and were then overwritten with the cluster's
    /// version.
    pub(crate) edited: Vec<String>,
    /// Backups of what the member held when its history had diverged from the cluster's.
    pub(crate) diverged: Vec<String>,
    /// The first streams of which those backups may have records that the cluster lacks.
    pub(crate) lost_streams: Vec<String>,
}

fn finding(level: Level, what: String, next: &str) -> Finding {
    Finding { level, peer: None, what, next: next.into(), blocks: false }
}

/// Reports the directories in which earlier starts have kept damaged files, if there are any.
pub(super) fn of_evidence(evidence: &[String]) -> Option<Finding> {
    if evidence.is_empty() {
        return None;
    }
    let what = format!(
        "a start found a damaged log and went on without part of it; the files are kept in {}",
        first_few(evidence)
    );
    let next =
        "check the disk, and run `tidepost verify`; delete those copies once nothing is missed";
    Some(finding(Level::Warning, what, next))
}

/// Reports that the cluster's shared files could not be written to this member's directory.
pub(super) fn of_unwritten_files(error: &str) -> Finding {
    let what = format!(
        "this member cannot take the cluster's configuration, so it cannot take over: {error}"
    );
    let next = "mend that, or upgrade this member if the coordinator runs a newer release; it \
                keeps trying";
    finding(Level::Error, what, next)
}

/// The findings that a command adds when it reports on a stopped member's copy of the data.
pub(crate) fn of_stopped_member(kept: KeptAside) -> impl Iterator<Item = Finding> {
    let what =
        "this is a stopped member of a cluster, and its copy may be behind the coordinator's";
    let stopped =
        finding(Level::Note, what.into(), "`tidepost cluster status` names the coordinator");
    [stopped].into_iter().chain(of_kept_aside(kept))
}

/// Reports the files that a member has kept for an operator, if there are any.
pub(super) fn of_kept_aside(kept: KeptAside) -> Vec<Finding> {
    let mut found = Vec::new();
    if !kept.edited.is_empty() {
        let what = format!(
            "changes that were made here, and not through the coordinator, are not in force; they \
             are kept in {}",
            listed(&kept.edited)
        );
        let next = "make them on the coordinator and reload there, then delete the copies";
        found.push(finding(Level::Warning, what, next));
    }
    if !kept.diverged.is_empty() {
        let mut what = format!(
            "this member had diverged from the cluster, and what it held is kept in {}",
            listed(&kept.diverged)
        );
        if !kept.lost_streams.is_empty() {
            what += &format!(
                ", with records of {} that the cluster lacked then",
                first_few(&kept.lost_streams)
            );
        }
        let next = "`tidepost restore FILE --dir ELSEWHERE` makes a directory to read it in, which \
                    must never be served; then delete the file";
        found.push(finding(Level::Warning, what, next));
    }
    found
}
