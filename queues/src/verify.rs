//! Checks a stream's stored history from its first byte: checksums, hashes and signatures.

use tidepost_wire::{Mark, PublicKey, ServerName, Statement, StreamRef, StreamState, WordChecker};

use crate::{HistoryEntry, Result, Rows, StoreError};

const PAGE: usize = 256;

/// What was checked.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Verified {
    pub deltas: u64,
    pub records: u64,
    /// False if the host's key is not known, so that only checksums and hashes could be checked.
    pub signed: bool,
}

impl Rows {
    /// Checks that the stored runs of `stream` lead from nothing to `head`, each under its host's
    /// notice, and under its origin's seal where `key_of` knows that server.
    pub fn verify_stream(
        &self,
        stream: &StreamRef,
        head: &StreamState,
        key_of: impl Fn(&ServerName) -> Option<PublicKey>,
    ) -> Result<Verified> {
        let mut notices = key_of(&stream.host).map(|key| WordChecker::new(stream.host.clone(), key));
        let mut verified = Verified { signed: notices.is_some(), ..Verified::default() };
        let mut state = StreamState::start(stream);
        while state.mark.place < head.mark.place {
            let positions = self.history_after(stream, state.mark.place, PAGE)?;
            if positions.is_empty() {
                return Err(fault(stream, &state.mark, "a run is missing"));
            }
            for position in positions {
                if state.mark.place < head.mark.place {
                    let entry = self.history_at(position)?;
                    state = self.verify_run(state, &entry, notices.as_mut(), &key_of, &mut verified)?;
                }
            }
        }
        if state == *head { Ok(verified) } else { Err(fault(stream, &state.mark, "it does not lead to the head")) }
    }

    fn verify_run(
        &self,
        before: StreamState,
        entry: &HistoryEntry,
        notices: Option<&mut WordChecker>,
        key_of: impl Fn(&ServerName) -> Option<PublicKey>,
        verified: &mut Verified,
    ) -> Result<StreamState> {
        let (stream, placement, mark) = (&entry.run.stream, &entry.run.placement, before.mark);
        let ensure = |holds: bool, otherwise| holds.then_some(()).ok_or_else(|| fault(stream, &mark, otherwise));
        ensure(placement.before == mark, "a run is missing or out of place")?;
        let run = self.read_run(&entry.run)?;
        let after = placement.state_after(before, &run);
        ensure(run.stream == stream.name && after.mark == entry.run.after, "a run does not match its hash")?;
        let notice = Statement::notice(&stream.name, &after.mark);
        ensure(notices.is_none_or(|host| host.check(notice, &entry.notice).is_ok()), "the host's signature is false")?;
        let author = key_of(&placement.origin).map(|key| placement.verify_author(&key, &stream.host, &run));
        ensure(author.is_none_or(|seal| seal.is_ok()), "the origin's signature is false")?;
        for (_, delta) in run.deltas() {
            ensure(delta.check().is_ok(), "a delta's records are not what it says")?;
            verified.deltas += 1;
            verified.records += u64::from(delta.records().count());
        }
        Ok(after)
    }
}

fn fault(stream: &StreamRef, reached: &Mark, what: &str) -> StoreError {
    StoreError::damaged(format_args!("the history of {stream} after version {} ({what})", reached.place.version))
}
