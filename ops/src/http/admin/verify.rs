//! `GET /v1/admin/verify`: checks every checksum, hash and signature that is stored, and changes
//! nothing.
//!
//! A check may take hours, so each request does one short step and returns a cursor, and the server
//! keeps no state in between. The history of each stream is checked first, in the order of their
//! names, and then the queues and the receipts (the stored outcomes of writes), which the
//! replicator calls a scrub. The server goes on working meanwhile, so a stream may grow or be
//! replaced between two steps.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use data_encoding::BASE64URL_NOPAD;
use serde::{Deserialize, Serialize};
use tidepost_replicator::{Error, Head, ScrubCursor, StoreError, Verified};
use tidepost_wire::{Place, StreamRef};
use utoipa::IntoParams;

use super::streams::head_of;
use crate::http::request::parts::Params;
use crate::http::response::json::Answer;
use crate::http::response::problem::Problem;
use crate::http::state::server::Server;
use crate::schema::{Damage, Gap, VerifyEntry, VerifyPage};

/// The length of the checksum at the start of a cursor.
const CHECKSUM_BYTES: usize = 8;
/// A step begins no further stream after this long.
const STEP_TIME: Duration = Duration::from_millis(250);
/// A step begins no further stream once it has found this many damaged parts.
const STEP_DAMAGE: usize = 1024;

/// The query of one step.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct VerifyParams {
    /// The `next` of the step before.
    after: Option<String>,
    /// Check only the history of this stream.
    stream: Option<String>,
}

/// Where the next step begins. The client carries it, as base64 of its JSON.
#[derive(Serialize, Deserialize)]
enum Cursor {
    /// Among the streams: the last one that is done, and how far the check of the next has come.
    History(Option<StreamRef>, Option<Box<Partial>>),
    /// Among the queues and receipts, after all streams.
    Rest(ScrubCursor),
}

/// The check of a stream that did not end within one step.
#[derive(Serialize, Deserialize)]
struct Partial {
    stream: StreamRef,
    /// Where the stream stood in the last step.
    head: Place,
    /// What has been checked so far. Of its faults only the last is kept, which the next step may
    /// extend.
    verified: Verified,
    /// The first damage found in the stream, for its entry once the check ends.
    first_damage: Option<String>,
}

impl Cursor {
    /// Encodes the cursor with a checksum, since a mistyped position would be reported as damage.
    fn text(&self) -> String {
        let json = serde_json::to_vec(self).expect("a cursor is plain data");
        BASE64URL_NOPAD.encode(&[&blake3::hash(&json).as_bytes()[..CHECKSUM_BYTES], &json].concat())
    }

    fn parse(text: &str) -> Option<Self> {
        let bytes = BASE64URL_NOPAD.decode(text.as_bytes()).ok()?;
        let (sum, json) = bytes.split_at_checked(CHECKSUM_BYTES)?;
        serde_json::from_slice(json).ok().filter(|_| blake3::hash(json).as_bytes().starts_with(sum))
    }
}

/// Check every checksum, hash and signature: the history first, and then the queues and receipts.
#[utoipa::path(
    get, path = "/v1/admin/verify", operation_id = "verifyStreams",
    params(VerifyParams),
    responses((status = 200, description = "What one step of the check found", body = VerifyPage)),
)]
pub(crate) async fn get(
    State(server): State<Arc<Server>>,
    Params(VerifyParams { after, stream }): Params<VerifyParams>,
) -> Answer<VerifyPage> {
    let bad =
        || Problem::bad_request("after: send the `next` of the step before, or nothing to begin");
    let cursor = after
        .map_or(Some(Cursor::History(None, None)), |after| Cursor::parse(&after))
        .ok_or_else(bad)?;
    let mut step = Step { server: &server, began: Instant::now(), page: VerifyPage::default() };
    let next = match (cursor, stream) {
        (Cursor::History(_, partial), Some(stream)) => {
            let partial = step.check(&head_of(&server, &stream).await?, partial, None).await?;
            partial.map(|partial| Cursor::History(None, Some(partial)))
        }
        (Cursor::History(done, partial), None) => Some(step.check_streams(done, partial).await?),
        (Cursor::Rest(from), _) => step.check_rest(from).await?.map(Cursor::Rest),
    };
    Ok(Json(VerifyPage { next: next.as_ref().map(Cursor::text), ..step.page }))
}

/// The work of one request.
struct Step<'a> {
    server: &'a Server,
    began: Instant,
    /// What the step has found so far.
    page: VerifyPage,
}

impl Step<'_> {
    /// Checks the streams after `done`, beginning with the one that is under way, until the step is
    /// over.
    async fn check_streams(
        &mut self,
        mut done: Option<StreamRef>,
        mut partial: Option<Box<Partial>>,
    ) -> Result<Cursor, Problem> {
        let heads = self.server.node.streams(done.clone()).await?;
        if heads.is_empty() {
            return Ok(Cursor::Rest(ScrubCursor::default()));
        }
        // A stream that was created meanwhile, and sorts earlier, must not displace the one under
        // way.
        let first = partial
            .as_ref()
            .and_then(|partial| heads.iter().position(|head| head.stream == partial.stream));
        let heads = &heads[first.unwrap_or(0)..];
        let mut sound = Vec::new().into_iter();
        for (n, head) in heads.iter().enumerate() {
            if partial.is_none() && sound.len() == 0 {
                sound = self.server.node.verify_while_sound(&heads[n..]).await?.into_iter();
            }
            partial = self.check(head, partial, sound.next()).await?;
            if partial.is_some() {
                break;
            }
            done = Some(head.stream.clone());
            let is_over = self.began.elapsed() > STEP_TIME || self.page.damage.len() >= STEP_DAMAGE;
            if is_over && sound.len() == 0 {
                break;
            }
        }
        Ok(Cursor::History(done, partial))
    }

    /// Checks a bounded part of one stream. It goes on from `partial` unless the stream has been
    /// replaced or cut back since. Returns how far it has come, or `None` if the stream is done or
    /// gone. `first_step` is the result of the stream's first step, if that has been taken already.
    async fn check(
        &mut self,
        head: &Head,
        partial: Option<Box<Partial>>,
        first_step: Option<Verified>,
    ) -> Result<Option<Box<Partial>>, Problem> {
        let stream = &head.stream;
        let place = head.committed.mark.place;
        // `since` changes with each create or delete of the stream, and `index` falls only if its
        // history was cut back.
        let goes_on = |old: &Partial| {
            old.stream == *stream && old.head.since == place.since && old.head.index <= place.index
        };
        let (so_far, first_damage) = partial
            .filter(|old| goes_on(old))
            .map(|old| (old.verified, old.first_damage))
            .unwrap_or_default();
        let step = match first_step {
            Some(verified) => Ok(verified),
            None => self.server.node.verify_some(head, so_far.clone()).await,
        };
        let (mut verified, unreadable) = match step {
            Ok(verified) => (verified, None),
            Err(Error::Store(error)) => {
                (so_far.clone(), Some(Damage::of_error(Some(stream), &error.to_string())))
            }
            Err(Error::Forgotten(_)) => return Ok(None),
            Err(error) => return Err(error.into()),
        };
        let is_done = verified.is_done || unreadable.is_some();
        // The last fault is reported only at the end, since the next step may extend it.
        let settled = verified.faults.len().saturating_sub(usize::from(!is_done));
        let faults = verified.faults.drain(..settled).map(|fault| Damage::of_fault(stream, &fault));
        let damage: Vec<_> = faults.chain(unreadable).collect();
        let first_damage =
            first_damage.or_else(|| damage.first().map(|damage| damage.what.clone()));
        self.page.damage.extend(damage);
        self.page.records += verified.records - so_far.records;
        if !is_done {
            self.page.at = Some(stream.to_string());
            return Ok(Some(Box::new(Partial {
                stream: stream.clone(),
                head: place,
                verified,
                first_damage,
            })));
        }
        let error = first_damage
            .or_else(|| head.broken.as_ref().map(|reason| format!("it is broken: {reason}")));
        self.page.items.push(VerifyEntry {
            stream: stream.to_string(),
            ok: error.is_none(),
            version: place.version,
            hash: head.committed.mark.hash.to_string(),
            records: verified.records,
            signed: verified.signed,
            error,
            broken: head.broken.clone(),
            gaps: Gap::all_of(head),
        });
        Ok(None)
    }

    /// Checks a bounded part of the queues and receipts. Returns where to go on, if anything is
    /// left.
    async fn check_rest(&mut self, from: ScrubCursor) -> Result<Option<ScrubCursor>, Problem> {
        let (damage, next) = match self.server.node.scrub(from).await {
            Ok((flaws, next)) => (flaws.iter().map(Damage::from).collect(), next),
            Err(Error::Store(error @ StoreError::Damaged(_))) => {
                (vec![Damage::of_error(None, &error.to_string())], None)
            }
            Err(error) => return Err(error.into()),
        };
        self.page.damage = damage;
        Ok(next)
    }
}
