//! Deciding how an arriving run, which is consecutive deltas (writes) to one stream, relates to the
//! history that this server has of that stream.
//!
//! The comparison uses marks. A mark is a position in the history with the hash of everything
//! before it, so equal marks mean equal histories. Runs from connections, relays, bundle files and
//! recoveries all go through [`classify`], which only reads and checks no signature.
//!
//! What to do about the answer is the caller's policy. A fork on a direct connection stops the
//! stream, for example, while a fork from a relay is only refused, because a relay may be replaying
//! a branch that has been given up.

use tidepost_queues::{Result, Rows, StoreError, StoredRun};
use tidepost_wire::{Mark, Placement, Run, StreamRef};

/// How a run relates to the local history of its stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fit {
    /// The run begins exactly where the local history ends.
    Next,
    /// The run begins beyond the end, and its sender allows going on without what lies between.
    AfterGap,
    /// The run begins beyond the end, and the runs before it have yet to come.
    Early,
    /// The same run is here already.
    Repeat,
    /// The run lies in a part of the history that is trimmed or unreadable here, so there is
    /// nothing to compare it with. A fork would show at the next run that is here.
    Unverifiable,
    /// The local history has something else at the run's place.
    Fork,
}

/// A run that has arrived, with as much as is needed to classify it.
pub(crate) struct Arriving<'a> {
    pub(crate) stream: &'a StreamRef,
    pub(crate) placement: &'a Placement,
    /// Whether the stream may go on with this run even if history is missing before it.
    pub(crate) may_skip: bool,
    pub(crate) identity: Identity<'a>,
}

/// What tells an arriving run from another at the same place.
pub(crate) enum Identity<'a> {
    /// The mark after the run, which its commit notice has proved.
    End(&'a Mark),
    /// The deltas of a run whose notice is still to come, so that only its hash can be worked out.
    /// `queued` is the run at that place in the follower's FIFO, if there is one.
    Deltas { run: &'a Run, queued: Option<&'a StoredRun> },
}

/// Classifies `run` against a history that ends at `head`, which may lie in the follower's FIFO.
pub(crate) fn classify(rows: &Rows, head: &Mark, run: &Arriving<'_>) -> Result<Fit> {
    let before = run.placement.before;
    if before == *head {
        return Ok(Fit::Next);
    }
    // The places alone may not show this, since each branch has incarnations of its own.
    if before.place.index == head.place.index {
        return Ok(Fit::Fork);
    }
    let skips_deltas = before.place.index > head.place.index;
    if skips_deltas && before.place > head.place && run.may_skip {
        return Ok(Fit::AfterGap);
    }
    let is_here = match run.identity {
        Identity::End(after) => rows.passes_through(run.stream, after)?,
        Identity::Deltas { .. } if skips_deltas => Some(false),
        Identity::Deltas { run: deltas, queued } => has_same_run(rows, run, deltas, queued)?,
    };
    Ok(match is_here {
        Some(true) => Fit::Repeat,
        None => Fit::Unverifiable,
        Some(false) if skips_deltas && !run.may_skip => Fit::Early,
        Some(false) => Fit::Fork,
    })
}

/// Whether the local run that begins where `run` does has the same hash. The answer is `None` if
/// that part of the history is gone or cannot be read.
fn has_same_run(
    rows: &Rows,
    run: &Arriving<'_>,
    deltas: &Run,
    queued: Option<&StoredRun>,
) -> Result<Option<bool>> {
    let before = run.placement.before;
    // The two may begin at different deltas, if one was sent without the erased ones at its front.
    let is_same = |ours: &StoredRun| ours.after.hash == run.placement.hash_after(deltas);
    if let Some(queued) = queued {
        return Ok(Some(is_same(queued)));
    }
    match rows.run_after(run.stream, before.place) {
        Ok(Some(ours)) if is_same(&ours.run) => Ok(Some(true)),
        Ok(_) if rows.missing(run.stream)?.skip(before.place) > before.place => Ok(None),
        Ok(_) => Ok(Some(false)),
        Err(StoreError::Damaged(_)) => Ok(None),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::core::base::testing::Fixture;
    use crate::server::core::history::testing::{TestRun, chain, commit};

    /// The verdicts on a run with its notice and without, which must agree.
    fn fit(server: &Fixture, sample: &TestRun, may_skip: bool) -> Fit {
        let head = server.store.stream_state(&sample.stream).unwrap().mark;
        let verdict = |identity| {
            let arriving = Arriving {
                stream: &sample.stream,
                placement: &sample.placement,
                may_skip,
                identity,
            };
            classify(&server.store, &head, &arriving).unwrap()
        };
        let signed = verdict(Identity::End(&sample.after.mark));
        assert_eq!(signed, verdict(Identity::Deltas { run: &sample.run, queued: None }));
        signed
    }

    #[test]
    fn a_run_is_next_a_repeat_early_or_after_a_gap_by_where_the_history_ends() {
        let mut server = Fixture::new("south");
        let runs = chain(&["a", "b", "c", "d"]);
        assert_eq!(fit(&server, &runs[0], false), Fit::Next);
        commit(&mut server, &runs[..2]);
        assert_eq!(fit(&server, &runs[0], false), Fit::Repeat);
        assert_eq!(fit(&server, &runs[1], true), Fit::Repeat);
        assert_eq!(fit(&server, &runs[2], true), Fit::Next);
        assert_eq!(fit(&server, &runs[3], false), Fit::Early);
        assert_eq!(fit(&server, &runs[3], true), Fit::AfterGap);
    }

    #[test]
    fn a_run_of_another_branch_is_a_fork_within_the_history_and_at_its_end() {
        let mut server = Fixture::new("south");
        commit(&mut server, &chain(&["a", "b", "c"]));
        let other = chain(&["a", "x", "c", "d"]);
        assert_eq!(fit(&server, &other[0], false), Fit::Repeat);
        for sample in &other[1..] {
            assert_eq!(fit(&server, sample, true), Fit::Fork);
        }
    }

    #[test]
    fn a_run_in_a_part_that_never_came_cannot_be_verified() {
        let mut server = Fixture::new("south");
        let runs = chain(&["a", "b", "c", "d"]);
        commit(&mut server, &runs[3..]);
        assert_eq!(fit(&server, &runs[1], false), Fit::Unverifiable);
    }
}
