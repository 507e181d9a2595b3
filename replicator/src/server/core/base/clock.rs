//! The steady clock, on which every stored age and every time to live is measured. Unlike the
//! monotonic clock it goes on across restarts, and unlike the wall clock it is never stepped.
//!
//! While the server runs, it follows the monotonic clock. Time for which the server was stopped or
//! suspended counts only as far as the machine's uptime confirms it, since the wall clock alone
//! cannot tell that from a step. So time for which the machine was switched off does not count, and
//! an age may end late, but never early.
//!
//! The clock never goes back. The server's state machine gives it the machine's clocks with every
//! input, and stores its reading with every commit. It also converts between steady times and wall
//! times.

use std::time::Duration;

use tidepost_queues::{ClockReading, Result, SteadyTime, Store};
use tidepost_wire::Timestamp;

use super::io::Now;

/// A move of the wall clock against the steady clock by this many milliseconds counts as a step.
const STEP_MS: u128 = 1000;
/// The most by which [`Now::uptime`] may be out of date.
pub const UPTIME_AGE: Duration = Duration::from_secs(1);
/// The monotonic clock has stood still, as in a suspend, if it has lost more than this against the
/// other two.
const SUSPEND: Duration = Duration::from_secs(5);
/// An idle server first saves its clock this long after its start. Each later wait is as long as
/// the server has run, so a power cut loses at most half of that time.
const FIRST_SAVE: Duration = Duration::from_secs(60);
/// The longest wait between two saves of the clock.
const LONGEST_UNSAVED: Duration = Duration::from_secs(15 * 60);
/// The start of 2020, when Tidepost did not exist. An earlier time comes from a clock that had not
/// been set.
const EARLIEST_TRUE_TIME: SteadyTime = SteadyTime(1_577_836_800_000);

/// The steady clock of one server, from its start.
pub(crate) struct SteadyClock {
    /// All clocks at the last input.
    reading: ClockReading,
    /// The steady time at the start, or at the end of the last suspend.
    base: SteadyTime,
    /// The monotonic clock at that same moment.
    base_elapsed: Duration,
    /// The wall clock minus the steady clock, in milliseconds. It changes only at a step, so that
    /// converted times do not jitter.
    lead: i128,
    /// When `lead` last changed. A start counts as a change.
    stepped_at: SteadyTime,
    /// What `lead` was before that.
    former_lead: i128,
    /// How often `lead` has changed since the start.
    steps: u64,
    started_at: SteadyTime,
    /// When the reading was last given to a commit.
    saved_at: SteadyTime,
}

fn lead_of(reading: &ClockReading) -> i128 {
    i128::from(reading.wall.0) - i128::from(reading.steady.0)
}

fn clamped(millis: i128) -> u64 {
    millis.clamp(0, u64::MAX.into()) as u64
}

/// The time since `then` on which the wall clock and the uptime agree.
fn confirmed_since(then: &ClockReading, now: Now) -> Duration {
    let Some((before, after)) =
        then.uptime.zip(now.uptime).filter(|(before, after)| before.boot == after.boot)
    else {
        return Duration::ZERO;
    };
    let by_uptime = Duration::from_millis(after.millis.saturating_sub(before.millis));
    let by_wall = now.wall.since(then.wall);
    // Either uptime may be stale, so the wall clock is believed within that margin. Beyond it, the
    // wall clock was stepped, and the least that the uptime proves is used.
    if by_wall <= by_uptime + 2 * UPTIME_AGE {
        by_wall
    } else {
        by_uptime.saturating_sub(UPTIME_AGE)
    }
}

/// Where the clock starts in a store that has no reading. Rows of disk format 1 hold wall times, so
/// it takes the wall clock's time, unless the newest history shows that the wall clock is wrong
/// now, or was wrong then.
fn first_time(store: &Store, wall: Timestamp) -> Result<SteadyTime> {
    let wall = SteadyTime(wall.0);
    Ok(match store.summary_at(store.position())? {
        Some(run) if run.time > wall || run.time < EARLIEST_TRUE_TIME => run.time,
        _ => wall,
    })
}

impl SteadyClock {
    /// Starts the clock from the reading in the store's last commit.
    pub(crate) fn load(store: &Store, now: Now) -> Result<Self> {
        let saved = match store.clock_reading()? {
            Some(saved) => saved,
            None => {
                ClockReading { steady: first_time(store, now.wall)?, wall: now.wall, uptime: None }
            }
        };
        Ok(Self::resume(&saved, now))
    }

    fn resume(saved: &ClockReading, now: Now) -> Self {
        let steady = saved.steady.after(confirmed_since(saved, now));
        let reading = ClockReading { steady, wall: now.wall, uptime: now.uptime };
        Self {
            reading,
            base: steady,
            base_elapsed: now.elapsed,
            lead: lead_of(&reading),
            stepped_at: steady,
            former_lead: lead_of(saved),
            steps: 0,
            started_at: steady,
            saved_at: steady,
        }
    }

    /// Moves the clock to `now`, and notices a suspend or a step of the wall clock.
    pub(crate) fn advance(&mut self, now: Now) {
        let last = self.reading;
        let mut steady = self.base.after(now.elapsed.saturating_sub(self.base_elapsed));
        let confirmed = last.steady.after(confirmed_since(&last, now));
        if confirmed.since(steady) > SUSPEND {
            steady = confirmed;
            self.base = confirmed;
            self.base_elapsed = now.elapsed;
        }
        // Two threads read the monotonic clock, and may get here in either order.
        self.reading =
            ClockReading { steady: steady.max(last.steady), wall: now.wall, uptime: now.uptime };
        if lead_of(&self.reading).abs_diff(self.lead) >= STEP_MS {
            self.former_lead = self.lead;
            self.lead = lead_of(&self.reading);
            self.stepped_at = last.steady;
            self.steps += 1;
        }
    }

    pub(crate) fn now(&self) -> SteadyTime {
        self.reading.steady
    }

    pub(crate) fn started_at(&self) -> SteadyTime {
        self.started_at
    }

    /// How often the wall clock has been stepped since the start.
    pub(crate) fn steps(&self) -> u64 {
        self.steps
    }

    /// What the wall clock, as it is set now, gives for this time.
    pub(crate) fn wall_time_of(&self, time: SteadyTime) -> Timestamp {
        Timestamp(clamped(i128::from(time.0) + self.lead))
    }

    /// How long ago the wall clock showed this time, which may have been before its last step.
    pub(crate) fn since_wall_time(&self, time: Timestamp) -> Duration {
        let with_lead = |lead: i128| SteadyTime(clamped(i128::from(time.0) - lead));
        let unstepped = with_lead(lead_of(&self.reading));
        let is_after_step = (self.stepped_at..=self.now()).contains(&unstepped);
        // A time that the clock has shown under neither setting is simply in the future.
        let is_future = unstepped > self.now() && with_lead(self.former_lead) > self.now();
        if is_after_step || is_future {
            return self.now().since(unstepped);
        }
        self.now().since(with_lead(self.former_lead).min(self.stepped_at))
    }

    /// How long until a commit must be made just to save the clock.
    pub(crate) fn until_save(&self) -> Duration {
        let wait = self.saved_at.since(self.started_at).clamp(FIRST_SAVE, LONGEST_UNSAVED);
        self.saved_at.after(wait).since(self.now())
    }

    /// The reading for a commit that is being made now.
    pub(crate) fn save(&mut self) -> ClockReading {
        self.saved_at = self.now();
        self.reading
    }
}

#[cfg(test)]
mod tests {
    use tidepost_queues::Uptime;

    use super::*;

    const HOUR: u64 = 3_600_000;
    const DECADE: u64 = 87_600 * HOUR;
    const WALL: u64 = 5 * DECADE;
    const SAVED: ClockReading = ClockReading {
        steady: SteadyTime(0),
        wall: Timestamp(WALL),
        uptime: Some(Uptime { boot: 1, millis: 0 }),
    };

    fn now(elapsed: u64, wall: u64, boot: u64, millis: u64) -> Now {
        Now {
            elapsed: Duration::from_millis(elapsed),
            wall: Timestamp(wall),
            uptime: Some(Uptime { boot, millis }),
        }
    }

    #[test]
    fn time_stopped_counts_only_as_far_as_the_uptime_confirms_it() {
        let resumed = |wall, boot| SteadyClock::resume(&SAVED, now(0, wall, boot, HOUR)).now().0;
        assert_eq!(resumed(WALL + HOUR, 1), HOUR);
        assert_eq!(resumed(WALL + DECADE, 1), HOUR - 1000);
        assert_eq!([resumed(0, 1), resumed(WALL + HOUR, 2)], [0, 0]);
    }

    #[test]
    fn a_suspend_counts_and_a_step_does_not() {
        let mut clock = SteadyClock::resume(&SAVED, now(0, WALL, 1, 0));
        clock.advance(now(5, WALL + HOUR, 1, HOUR));
        assert_eq!((clock.now().0, clock.steps()), (HOUR, 0));
        clock.advance(now(6, WALL + DECADE, 1, HOUR + 1));
        clock.advance(now(7, 0, 1, HOUR + 2));
        assert_eq!((clock.now().0, clock.steps()), (HOUR + 2, 2));
    }

    #[test]
    fn a_wall_time_from_before_a_step_or_a_reboot_keeps_its_place() {
        for stepped in [0, WALL + DECADE] {
            let mut clock = SteadyClock::resume(&SAVED, now(0, WALL, 1, 0));
            clock.advance(now(10, WALL + 10, 1, 10));
            clock.advance(now(30, stepped + 30, 1, 30));
            assert_eq!(clock.since_wall_time(Timestamp(WALL + 10)).as_millis(), 20);
            assert_eq!(clock.since_wall_time(Timestamp(stepped + 25)).as_millis(), 5);
        }
        let rebooted = SteadyClock::resume(&SAVED, now(0, WALL + HOUR, 2, 0));
        assert_eq!(rebooted.since_wall_time(Timestamp(WALL + HOUR - 5000)), Duration::ZERO);
    }
}
