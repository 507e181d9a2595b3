//! Checks a stream's stored history from its first byte: checksums, hashes and signatures.

use tidepost_wire::{Mark, Statement, StreamRef, StreamState, WordChecker};

use crate::{HistoryEntry, KnownKeys, Result, Rows, StoreError};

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
    /// notice, and under its origin's seal, as far as `keys` knows those servers.
    pub fn verify_stream(&self, stream: &StreamRef, head: &StreamState, keys: &KnownKeys) -> Result<Verified> {
        let mut notices: Vec<_> =
            keys.of(&stream.host).iter().map(|key| WordChecker::new(stream.host.clone(), *key)).collect();
        let mut verified = Verified { signed: !notices.is_empty(), ..Verified::default() };
        let mut state = StreamState::start(stream);
        while state.mark.place < head.mark.place {
            let positions = self.history_after(stream, state.mark.place, PAGE)?;
            if positions.is_empty() {
                return Err(fault(stream, &state.mark, "a run is missing"));
            }
            for position in positions {
                if state.mark.place < head.mark.place {
                    let entry = self.history_at(position)?;
                    state = self.verify_run(state, &entry, &mut notices, keys, &mut verified)?;
                }
            }
        }
        if state == *head { Ok(verified) } else { Err(fault(stream, &state.mark, "it does not lead to the head")) }
    }

    fn verify_run(
        &self,
        before: StreamState,
        entry: &HistoryEntry,
        notices: &mut [WordChecker],
        keys: &KnownKeys,
        verified: &mut Verified,
    ) -> Result<StreamState> {
        let (stream, placement, mark) = (&entry.run.stream, &entry.run.placement, before.mark);
        let ensure = |holds: bool, otherwise| holds.then_some(()).ok_or_else(|| fault(stream, &mark, otherwise));
        ensure(placement.before == mark, "a run is missing or out of place")?;
        let run = self.read_run(&entry.run)?;
        let after = placement.state_after(before, &run);
        ensure(run.stream == stream.name && after.mark == entry.run.after, "a run does not match its hash")?;
        let notice = Statement::notice(&stream.name, &after.mark);
        let is_signed = notices.is_empty() || notices.iter_mut().any(|host| host.check(notice, &entry.notice).is_ok());
        ensure(is_signed, "no key known for its host made the signature")?;
        ensure(keys.allow_author(placement, &stream.host, &run), "no key known for its origin made the seal")?;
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
