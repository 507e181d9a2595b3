//! The log lines and the gauges of a member of a cluster.
//!
//! A cluster is one logical server on several machines. The member that holds the role, a lease in
//! an external role log, is the coordinator; the in-sync members have all that it has acknowledged.
//! The roster is the role log's list of members. A gauge that this member cannot know is left out,
//! and only the coordinator reports on the other members.

use tidepost_replicator::{ClusterEvent, ClusterStatus};
use tracing::{error, info, warn};

use super::gauges::{scrape_of, set};
use crate::base::wording::listed;
use crate::schema::holds_role;

/// Logs a cluster's event. `admits` is asked before each kind of line that a flapping link or disk
/// can repeat, and says whether to write it.
pub(super) fn log(event: &ClusterEvent, admits: impl Fn(&'static str) -> bool) {
    match event {
        ClusterEvent::Claimed { epoch } => {
            info!(epoch, "this member has claimed the role, in epoch {epoch}")
        }
        ClusterEvent::SteppedDown(cause) => {
            warn!("this member is no longer the coordinator: {cause}")
        }
        ClusterEvent::Following { coordinator, epoch } if admits("following") => {
            info!(%coordinator, epoch, "following {coordinator}, the coordinator in epoch {epoch}");
        }
        ClusterEvent::InSync(members) => {
            info!(in_sync = members.len(), "in sync: {}", listed(members))
        }
        ClusterEvent::Rebuilding if admits("rebuilding") => {
            info!("taking a whole copy of the coordinator's data")
        }
        ClusterEvent::KeptAside(path) => {
            warn!(
                "this member has diverged from the cluster, and what it held is kept as {}",
                path.display()
            );
        }
        ClusterEvent::Diverged(member) if admits("diverged") => {
            error!(%member, "{member} keeps aside acknowledged writes that the cluster lacks");
        }
        ClusterEvent::Damaged(payload) if admits("member damaged") => {
            warn!("{payload} is damaged at this member, which asks the others for it");
        }
        ClusterEvent::Mended(payload) if admits("member mended") => {
            info!("{payload} has been mended from another member");
        }
        ClusterEvent::ScrubFailed(cause) if admits("member scrub") => {
            warn!("this member could not check or mend its data, and will try again: {cause}");
        }
        ClusterEvent::KeyChanged => info!("the cluster's key has changed"),
        ClusterEvent::KeyNotSaved(cause) if admits("key not saved") => {
            error!("the cluster's key cannot change: {cause}");
        }
        ClusterEvent::Rebuilt if admits("rebuilt") => {
            info!("this member has a whole copy of the data")
        }
        ClusterEvent::RoleLog(Some(cause)) if admits("role log down") => {
            warn!("the role log is out of reach, so nothing can fail over: {cause}");
        }
        ClusterEvent::RoleLog(None) if admits("role log up") => info!("the role log answers again"),
        ClusterEvent::RoleLogLost if admits("role log lost") => {
            warn!(
                "the role log has lost what it had confirmed; it is written again once every in-sync member answers"
            );
        }
        ClusterEvent::Twin(twin) if admits("twin") => {
            let keeper = if twin.has_the_seat { "that" } else { "this" };
            warn!(
                "a twin of this member runs at {}, from a copy of its directory; {keeper} one keeps the seat",
                twin.address
            );
        }
        ClusterEvent::Failed(cause) if admits("member failed") => {
            error!("this member's disk has failed, and is opened again: {cause}");
        }
        _ => {}
    }
}

/// The gauges in Prometheus's text format.
pub(super) fn render(status: &ClusterStatus) -> String {
    scrape_of(|| {
        let set_plain = |name, help, value| set(name, help, &[], value);
        let leads = holds_role(status);
        // The roster is empty until the role log has been read.
        let is_read = !status.members.is_empty();
        set_plain(
            "tidepost_cluster_coordinator",
            "1 on the member that holds the role.",
            leads.into(),
        );
        set_plain(
            "tidepost_cluster_hears_coordinator",
            "1 on that member, and on a standby that has heard it lately.",
            (leads || status.hears_coordinator).into(),
        );
        set_plain(
            "tidepost_cluster_journal_bytes",
            "Bytes in this member's journal.",
            status.journal_bytes as f64,
        );
        set_plain(
            "tidepost_cluster_min_in_sync",
            "The setting cluster.min_in_sync.",
            status.min_in_sync as f64,
        );
        if is_read || status.role_log_error.is_some() {
            set_plain(
                "tidepost_cluster_role_log_up",
                "1 while the role log answers.",
                status.role_log_error.is_none().into(),
            );
        }
        if is_read {
            set_plain("tidepost_cluster_epoch", "The coordinator's epoch.", status.epoch as f64);
            set_plain(
                "tidepost_cluster_members",
                "Members in the roster.",
                status.members.len() as f64,
            );
            let in_sync = status.in_sync().count() as f64;
            set_plain(
                "tidepost_cluster_in_sync",
                "Members that hold all that was acknowledged, with the coordinator.",
                in_sync,
            );
        }
        if leads {
            set_plain(
                "tidepost_cluster_waits_for",
                "Failed members that writes wait for.",
                status.waits_for.len() as f64,
            );
        }
        for member in status.members.iter().filter(|_| leads) {
            let labels = [("member", member.name.to_string())];
            set(
                "tidepost_cluster_member_in_sync",
                "1 while the member is in sync.",
                &labels,
                member.in_sync.into(),
            );
            if let Some(lag) = member.lag {
                set(
                    "tidepost_cluster_member_lag",
                    "Journal entries that the member has not synced.",
                    &labels,
                    lag as f64,
                );
            }
        }
    })
}
