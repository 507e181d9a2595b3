//! What an operator, or a reader of streams, asks of a server.
//!
//! | Files | Job |
//! |---|---|
//! | `status`, `peer_status`, `depth`, `heads`, `listing`, `locate` | Reports, which only read |
//! | `amend`, `drop`, `requeue`, `former` | Removing deltas from the queues, or retrying them |
//! | `trim`, `repair`, `recovery` | Changing history, and recovering it after a loss |
//! | `trust`, `invites`, `reconfigure` | Deciding who the peers are, and by which keys |
//!
//! The core calls these with just the parts that each one uses. Only `trust` has state of its own.
//! Reports include writes that are not on disk yet, so the driver waits for a sync before it shows
//! one.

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
pub(crate) use self::reconfigure::{Reconfiguration, known_lineages, reconfigure_peers, send_new_lineages};
pub(crate) use self::recovery::{
    end_recovery_if_complete, mark_all_as_sent, recover_if_data_was_lost, resume_after_recovery,
    stop_awaiting_absent_peers,
};
pub(crate) use self::repair::{RepairRequest, cancel_repair, reset_links_after_repair, start_repair};
pub(crate) use self::status::StatusSources;
pub(crate) use self::trim::{TrimRequest, trim_on_request};
pub(crate) use self::trust::Trust;
