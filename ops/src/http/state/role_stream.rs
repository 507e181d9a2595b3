//! Stores a role, a named lock for an application's workers, in the stream `roles/ROLE` of this
//! server.
//!
//! Each record is a page: a snapshot of the role's holder and workers, so only the newest matters
//! and the older ones are trimmed. A page is appended only if the stream still ends where it was
//! read, which makes each append a compare-and-swap. `elections` decides what to write.

use std::time::Duration;

use tidepost_replicator::{Enough, Error, Node, Progress, Role, StoreError, Submission};
use tidepost_wire::{
    Change, Condition, ContentType, DeltaId, Outcome, Records, Rejection, RoleName, RolePage,
    StreamRef, Tail,
};

use super::page_log::trim_role_stream;
use super::server::Server;
use crate::http::response::json::json_bytes;
use crate::http::response::problem::Problem;

/// How long a page waits for its outcome.
const PATIENCE: Duration = Duration::from_secs(5);

/// The stream of one role. It need not exist yet.
pub(crate) struct RoleStream {
    pub(crate) role: RoleName,
    pub(crate) name: StreamRef,
    node: Node,
}

/// What became of a page.
pub(crate) enum Appended {
    Committed,
    /// Another writer changed the stream first, so the page was not appended.
    Overtaken,
    /// The write with this id had no outcome in time, and may still commit.
    Undecided(DeltaId),
}

impl RoleStream {
    pub(crate) fn new(server: &Server, role: RoleName) -> Result<Self, Problem> {
        let too_long = |_| {
            Problem::bad_request(
                "the role's name is too long for its stream; use at most 249 characters",
            )
        };
        let name =
            format!("roles/{role}@{}", server.config().node.name).parse().map_err(too_long)?;
        Ok(Self { role, name, node: server.node.clone() })
    }

    /// Where the stream ends, if it exists, and what its newest page says.
    pub(crate) async fn read(&self) -> Result<(Option<Tail>, Role), Problem> {
        let with_tentative = false;
        let head = self.node.head(self.name.clone(), with_tentative).await?;
        let tail = head.state.tail();
        let empty = Role::fold(self.role.clone(), []);
        let Some(Tail { version: version @ 1.., .. }) = tail else { return Ok((tail, empty)) };
        let deltas = match self.node.read(&head, version - 1, Enough { records: 1, bytes: 1 }).await
        {
            // A retention rule has trimmed every page of a role that nobody used. Its next epoch
            // must still be higher than all before.
            Err(Error::Store(StoreError::Gone { .. })) => {
                return Ok((tail, empty.advanced_to(version)));
            }
            deltas => deltas?,
        };
        let newest = deltas.last().and_then(|delta| delta.records.split().ok()?.pop());
        let page = newest.and_then(|record| serde_json::from_slice::<RolePage>(record).ok());
        let is_ours = |page: &RolePage| page.records.iter().all(|record| record.role == self.role);
        let page = page.filter(is_ours).ok_or_else(|| {
            let detail = format!(
                "{} holds something else than this role; delete it, or use another name",
                self.name
            );
            Problem::conflict(detail)
        })?;
        Ok((tail, Role::of_page(self.role.clone(), page)))
    }

    /// Appends the role's page if the stream still ends at `tail`. With no `tail`, this creates the
    /// stream.
    pub(crate) async fn append(
        &self,
        tail: Option<Tail>,
        role: &Role,
    ) -> Result<Appended, Problem> {
        let content_type = ContentType::json();
        let change = match tail {
            Some(_) => Change::Append { content_type, create: false, close: false },
            None => Change::Create { content_type, close: false, expiry: None, apply: None },
        };
        let records = Records::json(json_bytes(&[role.page()]).into())?;
        let mut submission = Submission::new(self.name.clone(), change, records).waiting(PATIENCE);
        let at_tail = tail
            .map(|Tail { incarnation, version, .. }| Condition::AtTail { incarnation, version });
        submission.conditions.extend(at_tail);
        submission.has_transient_receipt = true;
        let receipt = self.node.submit(submission).await??;
        match &receipt.progress {
            Progress::Settled(Outcome::Committed(tail)) => {
                trim_role_stream(&self.node, &self.name, tail.version);
                Ok(Appended::Committed)
            }
            Progress::Settled(
                Outcome::Duplicate(_)
                | Outcome::Rejected(
                    Rejection::NotAtTail(_) | Rejection::NoStream | Rejection::Replaced,
                ),
            ) => Ok(Appended::Overtaken),
            Progress::Settled(Outcome::Rejected(rejection)) => {
                Err(Problem::rejection(&receipt.stream, rejection))
            }
            _ => Ok(Appended::Undecided(receipt.id)),
        }
    }
}
