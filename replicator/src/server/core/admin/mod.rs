//! Carrying out operators' requests, and building the reports that operators and readers ask for.
//!
//! | Files | Job |
//! |---|---|
//! | `status`, `peer_status`, `depth` | Report the server's health and the sizes of its queues |
//! | `listing`, `locate`, `heads` | List or find queued writes, and tell where a stream ends |
//! | `amend`, `drop`, `requeue`, `former` | Remove writes from the queues, or retry them |
//! | `trim`, `repair`, `recovery` | Change history, and recover it after a loss |
//! | `trust`, `invites`, `reconfigure` | Decide who the peers are, and by which keys |
//!
//! The `Core` calls these with just the parts that each one uses, and no other folder imports this
//! one. Only `trust` has state of its own, and nothing here does I/O. The first two rows only read,
//! and the rest write to the store's open transaction, with replies that wait for its sync. A
//! report includes writes that are not on disk yet, so its caller must wait for a sync before it
//! shows one.

mod amend;
mod depth;
mod drop;
mod former;
mod heads;
mod invites;
mod listing;
mod locate;
mod peer_status;
mod reconfigure;
mod recovery;
mod repair;
mod replace;
mod requeue;
mod status;
mod trim;
mod trust;

pub(crate) use self::amend::{AmendRequest, amend_deltas};
pub(crate) use self::former::abandon_former_peer;
pub(crate) use self::heads::{committed_head, head_after_change, tentative_head};
pub(crate) use self::invites::{InviteRequest, JoinResult, admit_guest, create_invite};
pub use self::listing::QueueCursor;
pub(crate) use self::listing::list_queue_page;
pub(crate) use self::locate::open_delta;
pub(crate) use self::reconfigure::{
    Reconfiguration, known_lineages, reconfigure_peers, send_new_lineages,
};
pub(crate) use self::recovery::{
    end_recovery_if_complete, mark_all_as_sent, recover_if_data_was_lost, resume_after_recovery,
    stop_awaiting_absent_peers,
};
pub(crate) use self::repair::{
    RepairRequest, cancel_repair, reset_links_after_repair, start_repair,
};
pub(crate) use self::replace::{accept_replacement, describe_lost_peer};
pub(crate) use self::status::StatusSources;
pub(crate) use self::trim::{TrimRequest, trim_on_request};
pub(crate) use self::trust::Trust;
