//! Puts the findings about a cluster into words. A finding is one problem that the replicator has
//! diagnosed: its cause becomes the text `what`, and each remedy one clause of the text `next`. The
//! cause only chooses among a remedy's phrasings, and nothing here does I/O.
//!
//! A cluster is one server on several machines, called *members*. The *coordinator* is the member
//! that leads, and the *role log* is the external store that records which one that is. Only a
//! member that is *in sync*, and so has every acknowledged write, can take over. A *twin* is a
//! second running copy of one member's directory.

use tidepost_replicator::MemberLink;
use tidepost_replicator::findings::{ClusterCause, ClusterRemedy};
use tidepost_wire::MemberName;

use super::phrases::{Clause, or, sentence, step};
use crate::base::wording::{age, listed};

/// Says what is wrong.
pub(super) fn describe(cause: &ClusterCause) -> String {
    match cause {
        ClusterCause::WritesWaitForRoleLog { members } => {
            writes_wait(members, "the role log is out of reach")
        }
        ClusterCause::WritesWaitForCopies { members } => {
            writes_wait(members, "cluster.min_in_sync lets no more go")
        }
        ClusterCause::DisplacedByTwin { member, address } => format!(
            "another copy of {member}'s directory runs at {address} and has its seat, so this twin \
             is sent nothing"
        ),
        ClusterCause::TwinSeen { member, address } => format!(
            "another copy of {member}'s directory was started at {address}; this one has kept the \
             seat from that twin"
        ),
        ClusterCause::DiskFailed { error } => format!("this member's disk has failed: {error}"),
        ClusterCause::Removed { member } => format!(
            "{member} has been removed from the cluster, or another directory has joined under \
             that name"
        ),
        ClusterCause::RoleLogLost => "the role log is empty, or older than what this member has \
                                      seen, so nobody can take the role"
            .into(),
        ClusterCause::ForeignRoleLog => "the role log is another cluster's".into(),
        ClusterCause::RoleLogUnreachable { error } => {
            format!("the role log is out of reach, so nothing can fail over: {error}")
        }
        ClusterCause::CannotTakeOver { in_sync } => format!(
            "this member hears no coordinator, and is not in sync, so it cannot take over; in \
             sync: {}",
            if in_sync.is_empty() { "none".into() } else { listed(in_sync) }
        ),
        ClusterCause::NoCoordinator { .. } => "this member hears no coordinator".into(),
        ClusterCause::Rebuilding => "this member has no whole copy of the data yet".into(),
        ClusterCause::MemberOutOfSync { member, link, error } => {
            let why = match link {
                MemberLink::Up => "it is catching up",
                MemberLink::Rebuilding => "it is being sent a whole copy",
                MemberLink::Stalled => "it is connected, and syncs nothing",
                _ => error.as_deref().unwrap_or("it has not been reached yet"),
            };
            format!("the member {member} is not in sync: {why}")
        }
        ClusterCause::MemberDiverged { member } => format!(
            "the member {member} held acknowledged writes that the cluster lacks, as after a \
             restore of the role log, and has kept them aside"
        ),
        ClusterCause::Damaged { payloads } => format!(
            "this member's copy is damaged in {payloads} of its stored batches, and no other \
             member has replaced those yet"
        ),
        ClusterCause::KeyUnchanged { members } => format!(
            "a removed member still holds the cluster's key, since the new one has not reached {}",
            listed(members)
        ),
        ClusterCause::SingleCopy => "there is only one copy of what is acknowledged, so the \
                                     cluster does not survive the loss of this machine"
            .into(),
    }
}

fn writes_wait(members: &[MemberName], why: &str) -> String {
    format!("writes wait for {}, which cannot leave the in-sync set, since {why}", listed(members))
}

/// Says what to do about `cause`.
pub(super) fn advise(remedies: &[ClusterRemedy], cause: &ClusterCause) -> String {
    sentence(remedies.iter().map(|remedy| clause(remedy, cause)))
}

fn clause(remedy: &ClusterRemedy, cause: &ClusterCause) -> Clause {
    match remedy {
        ClusterRemedy::Wait => match cause {
            ClusterCause::NoCoordinator { lease } => {
                step(format!("a member takes over once the lease of {} has run out", age(*lease)))
            }
            ClusterCause::Damaged { .. } => {
                step("see that all members run, since it mends itself from any that has them")
            }
            ClusterCause::Rebuilding => step(
                "nothing while it runs: the coordinator sends one, and it then enters the in-sync \
                 set",
            ),
            _ => step("nothing, since it enters the in-sync set by itself"),
        },
        ClusterRemedy::RestoreRoleLog => match cause {
            ClusterCause::RoleLogUnreachable { .. } => step(
                "bring it back; until then the coordinator carries on for as long as every in-sync \
                 member answers",
            ),
            _ => step("bring back the role log"),
        },
        ClusterRemedy::CheckRoleLogSetting => match cause {
            ClusterCause::ForeignRoleLog => {
                step("correct cluster.roles, and start this member again")
            }
            _ => step("check cluster.roles"),
        },
        ClusterRemedy::CheckDisk => step(
            "look at the kernel's log and the free space; it keeps trying, and realigns once \
             writes work",
        ),
        ClusterRemedy::Repair => step("if none has, `tidepost verify` says what to repair"),
        ClusterRemedy::StartMembers { members } => start_members(members, cause),
        ClusterRemedy::RemoveMember { member } => {
            let command = format!("`tidepost cluster remove {member}`");
            step(match cause {
                ClusterCause::WritesWaitForCopies { .. } => {
                    format!("for one that is gone, {command} goes on with fewer copies")
                }
                _ => format!("if it is gone for good, {command}"),
            })
        }
        ClusterRemedy::InviteMember => step(match cause {
            ClusterCause::TwinSeen { .. } => {
                "add members with `tidepost cluster invite`, never by copying"
            }
            ClusterCause::Removed { .. } => {
                "to come back, it needs a new `tidepost cluster invite`"
            }
            _ => "add a member with `tidepost cluster invite MEMBER`",
        }),
        ClusterRemedy::AskMembers => match cause {
            ClusterCause::MemberDiverged { member } => step(format!(
                "`tidepost cluster status` on {member} names the streams and the file; this stays \
                 until the next `tidepost cluster handover`"
            )),
            _ => step("if this lasts, run `tidepost cluster status` on the others"),
        },
        ClusterRemedy::RecoverByForce => step(match cause {
            ClusterCause::RoleLogLost => {
                "a running coordinator writes the log again by itself, and if there is none, run \
                 `tidepost cluster recover --force` on the last one"
            }
            _ => {
                "if none of those will come back, `tidepost cluster recover --force` on the member \
                 that is furthest on goes on without them"
            }
        }),
        ClusterRemedy::DiscardThisMember => step(match cause {
            ClusterCause::DisplacedByTwin { .. } => "stop this one and delete its directory",
            _ => "stop it and delete its directory, which holds the server's key",
        }),
        ClusterRemedy::StopTwin => step(match cause {
            ClusterCause::DisplacedByTwin { .. } => {
                "to keep this one instead, stop the other and then restart this one"
            }
            _ => "stop the twin and delete its directory",
        }),
    }
}

/// Words the advice to start these members.
fn start_members(members: &[MemberName], cause: &ClusterCause) -> Clause {
    match cause {
        // This continues "bring back the role log".
        ClusterCause::WritesWaitForRoleLog { .. } => or(listed(members)),
        ClusterCause::CannotTakeOver { .. } => {
            step("start a member that is in sync, and check that it can reach this one")
        }
        ClusterCause::MemberOutOfSync { .. } => {
            step("check that it runs, and can be reached where it says")
        }
        ClusterCause::KeyUnchanged { .. } => step(format!("start {}", listed(members))),
        ClusterCause::SingleCopy => step("start the other members, and let them catch up"),
        _ => step(format!("start {}, or any member that can catch up", listed(members))),
    }
}
