//! A *streak* of faults: attempts in a row to exchange data with one peer, each of which ended
//! because one end could not accept what the other sent.
//!
//! Each such attempt may carry megabytes before it fails, and the next usually fails alike. So the
//! pause between attempts grows with the age of the streak, beyond `link.redial_max`, and the
//! status reports the streak even while an attempt is under way. This file only computes times, all
//! on the monotonic clock, and nothing here is stored.

use std::time::Duration;

use crate::api::RepeatedFault;

/// A streak is reported, and slows the attempts down, from this many faults on.
const REPEATED: u32 = 3;
/// The pause is the age of the streak divided by this, which bounds how late a cure is noticed.
const PAUSE_DIVISOR: u32 = 4;
/// The longest pause between attempts.
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// An attempt ends the streak once it has lasted this long, plus twice as long as any that failed.
const PROOF_TIME: Duration = Duration::from_secs(10);

/// The faults with one peer since the last attempt that worked.
#[derive(Default)]
pub(crate) struct Faults {
    streak: Option<Streak>,
}

struct Streak {
    /// The cause of the last fault.
    cause: String,
    count: u32,
    first_at: Duration,
    last_at: Duration,
    /// The longest that an attempt has lasted before its fault.
    longest_attempt: Duration,
}

impl Faults {
    /// Counts the fault that has ended an attempt which `began` then.
    pub(crate) fn record(&mut self, now: Duration, began: Duration, cause: &str) {
        let streak = self.streak.get_or_insert_with(|| Streak {
            cause: String::new(),
            count: 0,
            first_at: now,
            last_at: now,
            longest_attempt: Duration::ZERO,
        });
        streak.cause = cause.into();
        streak.count = streak.count.saturating_add(1);
        streak.last_at = now;
        streak.longest_attempt = streak.longest_attempt.max(now - began);
    }

    /// Ends the streak if the attempt that `began` then, and still works, has outlived those that
    /// failed by far.
    pub(crate) fn note_working(&mut self, now: Duration, began: Duration) {
        self.streak.take_if(|streak| now - began >= PROOF_TIME + 2 * streak.longest_attempt);
    }

    /// Ends the streak, because an attempt has succeeded or its cause may have been mended.
    pub(crate) fn clear(&mut self) {
        self.streak = None;
    }

    /// The earliest time for the attempt after the last fault, if the streak calls for a pause.
    pub(crate) fn paused_until(&self) -> Option<Duration> {
        let Streak { first_at, last_at, .. } = *self.repeated()?;
        Some(last_at + LONGEST_PAUSE.min((last_at - first_at) / PAUSE_DIVISOR))
    }

    pub(crate) fn status(&self, now: Duration) -> Option<RepeatedFault> {
        let Streak { cause, count, first_at, .. } = self.repeated()?;
        Some(RepeatedFault { cause: cause.clone(), count: *count, duration: now - *first_at })
    }

    fn repeated(&self) -> Option<&Streak> {
        self.streak.as_ref().filter(|streak| streak.count >= REPEATED)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_day_of_faults_takes_few_attempts_and_no_pause_is_long_beside_the_streak() {
        let mut faults = Faults::default();
        let mut now = Duration::ZERO;
        while now < 86_400 * SECOND {
            let began = now;
            now += 3 * SECOND;
            faults.record(now, began, "a bad signature");
            let next = faults.paused_until().unwrap_or(now);
            assert!(next - now <= LONGEST_PAUSE.min(now / 4));
            now = next;
        }
        assert!((144..180).contains(&faults.status(now).unwrap().count));
    }

    #[test]
    fn a_streak_outlasts_an_attempt_that_is_only_as_old_as_those_that_failed() {
        let mut faults = Faults::default();
        for attempt in 0..REPEATED {
            assert!(faults.status(attempt * 100 * SECOND).is_none());
            faults.record((attempt + 1) * 100 * SECOND, attempt * 100 * SECOND, "slowly");
        }
        faults.note_working(450 * SECOND, 300 * SECOND);
        assert!(faults.status(450 * SECOND).is_some());
        faults.note_working(510 * SECOND, 300 * SECOND);
        assert!(faults.status(510 * SECOND).is_none() && faults.paused_until().is_none());
    }
}
