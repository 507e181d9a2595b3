//! The JSON of the admin routes for invites, key rotation and bundles. A peer is another server
//! that this one replicates with.
//!
//! An invite is a single-use secret with which another server makes itself a peer. A rotation
//! replaces this server's key. A bundle is a file that carries replication traffic between two
//! peers; its contents are counted in deltas, each one atomic write, which travels from its origin
//! (the server where it was submitted) to its host (the server that orders its stream). The types
//! that hold an invite have no `Debug`, so that none can reach a log.

use serde::{Deserialize, Serialize};
use tidepost_wire::{Pattern, ServerName};
use utoipa::ToSchema;

/// A request for an invite: who may join, and what that peer may do to the streams hosted here.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Invitation {
    /// The server that may use the invite.
    #[schema(value_type = String)]
    pub(crate) name: ServerName,
    /// Where the invited server can dial this one. It is required, unless `replace` is set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) address: Option<String>,
    /// Whether the server takes the place of the peer of that name, whose grants then stay.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) replace: bool,
    #[schema(value_type = Option<Vec<String>>)]
    pub(crate) read: Option<Vec<Pattern>>,
    #[schema(value_type = Option<Vec<String>>)]
    pub(crate) append: Option<Vec<Pattern>>,
    #[schema(value_type = Option<Vec<String>>)]
    pub(crate) write: Option<Vec<Pattern>>,
    /// How long the invite is valid. The default is `24h`.
    pub(crate) expires: Option<String>,
}

/// An invite that has been made.
#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct Invited {
    /// The server that may use the invite.
    #[schema(value_type = String)]
    pub(crate) name: ServerName,
    /// The secret to give to that server's operator.
    pub(crate) invite: String,
    pub(crate) expires_in_s: f64,
}

/// A request to use an invite, with what the inviter may do to the streams hosted here.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct JoinRequest {
    pub(crate) invite: String,
    /// For an invite to replace a server: do not dial the inviter, whose operator must then set
    /// this server's key.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) no_dial: bool,
    #[schema(value_type = Option<Vec<String>>)]
    pub(crate) read: Option<Vec<Pattern>>,
    #[schema(value_type = Option<Vec<String>>)]
    pub(crate) append: Option<Vec<Pattern>>,
    #[schema(value_type = Option<Vec<String>>)]
    pub(crate) write: Option<Vec<Pattern>>,
}

/// The result of replacing this server's key.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Rotated {
    /// The new public key.
    pub(crate) key: String,
    /// The public key before. Null if that key was lost, so that each peer must be told the new
    /// one.
    pub(crate) former_key: Option<String>,
}

/// What a bundle holds. Counts are of deltas.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Exported {
    /// Deltas on their way to their host.
    pub(crate) deltas: u64,
    /// Deltas whose outcome is on its way back to their origin.
    pub(crate) outcomes: u64,
    /// Committed deltas, for the peer's copies.
    pub(crate) history: u64,
    /// The size of the file.
    pub(crate) bytes: u64,
    /// Whether the size limit left something out.
    pub(crate) partial: bool,
    /// Whether something was left out because it is damaged.
    #[serde(default)]
    pub(crate) damaged: bool,
}

impl From<tidepost_replicator::Exported> for Exported {
    fn from(exported: tidepost_replicator::Exported) -> Self {
        let tidepost_replicator::Exported {
            deltas,
            outcomes,
            history,
            bytes,
            is_partial,
            met_damage,
            ..
        } = exported;
        Self { deltas, outcomes, history, bytes, partial: is_partial, damaged: met_damage }
    }
}

/// How an export ended. The report follows the bundle in the answer, because the HTTP status has
/// been sent by the time that the result is known.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ExportReport {
    Exported(Exported),
    Error(String),
}

impl ExportReport {
    /// The length to which the report is padded with spaces, so that a client can cut it off the
    /// end.
    pub(crate) const BYTES: usize = 4096;

    /// A report of an error, whose text is shortened to fit in [`Self::BYTES`].
    pub(crate) fn failure(cause: &impl ToString) -> Self {
        // JSON takes at most six bytes for a character.
        Self::Error(cause.to_string().chars().take(Self::BYTES / 8).collect())
    }

    pub(crate) fn padded(&self) -> Vec<u8> {
        let mut bytes = serde_json::to_vec(self).expect("it is numbers and text");
        bytes.resize(Self::BYTES, b' ');
        bytes
    }
}

/// What an import did. Counts are of deltas.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Imported {
    /// The peer that wrote the bundle. Null if the import ended before that was proved.
    #[schema(value_type = Option<String>)]
    pub(crate) from: Option<ServerName>,
    /// New deltas for the streams hosted here.
    pub(crate) deltas: u64,
    /// Deltas that were submitted here and now have their outcome.
    pub(crate) outcomes: u64,
    /// New deltas in the copies here.
    pub(crate) history: u64,
    /// Deltas that are stored to be passed on to other servers.
    pub(crate) carried: u64,
    /// Deltas that are stored until those before them arrive, or until they can be taken.
    pub(crate) waiting: u64,
    /// Deltas that were here already, or are no longer needed.
    pub(crate) known: u64,
    /// Deltas for which there was no room. They need another import.
    pub(crate) left: u64,
    /// Deltas that were sent before their host lost data. Their sender will send them again.
    pub(crate) stale: u64,
    /// Deltas that failed a check.
    pub(crate) refused: u64,
    /// Why the last refused delta failed.
    pub(crate) reason: Option<String>,
    /// Whether the bundle answered a question that a recovery here had asked.
    pub(crate) answered: bool,
    /// Whether the bundle is no newer than one that was imported before.
    pub(crate) old: bool,
}

impl From<tidepost_replicator::Imported> for Imported {
    fn from(imported: tidepost_replicator::Imported) -> Self {
        let tidepost_replicator::Imported {
            from,
            deltas,
            outcomes,
            history,
            carried,
            waiting,
            known,
            left,
            stale,
            refused,
            reason,
            has_answer,
            is_old,
            ..
        } = imported;
        Self {
            from,
            deltas,
            outcomes,
            history,
            carried,
            waiting,
            known,
            left,
            stale,
            refused,
            reason,
            answered: has_answer,
            old: is_old,
        }
    }
}
