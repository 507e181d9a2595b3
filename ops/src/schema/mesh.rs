//! Invites, rotations and bundles.

use serde::{Deserialize, Serialize};
use tidepost_wire::{Pattern, ServerName};
use utoipa::ToSchema;

/// Who may join, and with which grants here.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Invitation {
    #[schema(value_type = String)]
    pub(crate) name: ServerName,
    /// Where it can dial this server.
    pub(crate) address: String,
    #[schema(value_type = Option<Vec<String>>)]
    pub(crate) read: Option<Vec<Pattern>>,
    #[schema(value_type = Option<Vec<String>>)]
    pub(crate) append: Option<Vec<Pattern>>,
    #[schema(value_type = Option<Vec<String>>)]
    pub(crate) write: Option<Vec<Pattern>>,
    /// `24h` by default.
    pub(crate) expires: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct Invited {
    #[schema(value_type = String)]
    pub(crate) name: ServerName,
    /// A secret.
    pub(crate) invite: String,
    pub(crate) expires_in_s: f64,
}

/// An invite, and the inviter's grants here.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct JoinRequest {
    pub(crate) invite: String,
    #[schema(value_type = Option<Vec<String>>)]
    pub(crate) read: Option<Vec<Pattern>>,
    #[schema(value_type = Option<Vec<String>>)]
    pub(crate) append: Option<Vec<Pattern>>,
    #[schema(value_type = Option<Vec<String>>)]
    pub(crate) write: Option<Vec<Pattern>>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Rotated {
    pub(crate) key: String,
    /// Null if it was lost, so that each peer must be told the new one.
    pub(crate) former_key: Option<String>,
}

/// What a bundle holds. Counts are of deltas.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Exported {
    pub(crate) deltas: u64,
    pub(crate) outcomes: u64,
    pub(crate) history: u64,
    pub(crate) bytes: u64,
    /// Whether the size limit left something out.
    pub(crate) partial: bool,
    /// Whether damage did.
    #[serde(default)]
    pub(crate) damaged: bool,
}

impl From<tidepost_replicator::Exported> for Exported {
    fn from(exported: tidepost_replicator::Exported) -> Self {
        let tidepost_replicator::Exported { deltas, outcomes, history, bytes, is_partial, met_damage, .. } = exported;
        Self { deltas, outcomes, history, bytes, partial: is_partial, damaged: met_damage }
    }
}

/// How an export ended. It follows the bundle, since that is not known before.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ExportReport {
    Exported(Exported),
    Error(String),
}

impl ExportReport {
    /// Its JSON is padded with spaces to this length.
    pub(crate) const BYTES: usize = 4096;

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
    /// Null if the bundle did not get as far as proving who wrote it.
    #[schema(value_type = Option<String>)]
    pub(crate) from: Option<ServerName>,
    /// New for the streams hosted here.
    pub(crate) deltas: u64,
    /// Newly settled, of those that were submitted here.
    pub(crate) outcomes: u64,
    /// New in the copies here.
    pub(crate) history: u64,
    /// Kept for other servers.
    pub(crate) carried: u64,
    /// Kept until a gap is filled, or until they can be taken.
    pub(crate) waiting: u64,
    /// Here already, or no longer needed.
    pub(crate) known: u64,
    /// Not taken for want of room.
    pub(crate) left: u64,
    /// Sent before their host lost data. They come again.
    pub(crate) stale: u64,
    pub(crate) refused: u64,
    /// Why the last of those was refused.
    pub(crate) reason: Option<String>,
    /// Whether it answered a question of a recovery.
    pub(crate) answered: bool,
    /// Whether it is no newer than one that was imported before.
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
