//! Shows on standard error how far a long command has come, such as a drain or a large append.
//!
//! The command reports how much is left, and this module works out the rate and the time to go. A
//! terminal gets a bar. A pipe or a file gets a plain line every few seconds, so that a log of the
//! command stays short.

use std::collections::VecDeque;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::output::{plain, tell};
use super::wording::{age, count};

/// The rate is measured over this much of the recent past.
const RATE_WINDOW: Duration = Duration::from_secs(10);
/// No rate is shown until it has been measured for this long.
const LEAST_TIME: Duration = Duration::from_millis(500);
/// The time between plain lines.
const LINE_EVERY: Duration = Duration::from_secs(2);
/// The time between plain lines while the count stays the same.
const REPEAT_EVERY: Duration = Duration::from_secs(30);

/// The progress display of one command. The bar is cleared when this is dropped.
pub(crate) struct Progress {
    /// What the command is doing, which begins each plain line.
    doing: &'static str,
    /// What is counted, in the singular.
    noun: &'static str,
    /// `None` unless standard error is a terminal that can show a bar.
    bar: Option<ProgressBar>,
    /// Recent counts of what was left, oldest first.
    counts: VecDeque<(Instant, u64)>,
    /// The highest count so far, which is the full length of the bar.
    most: u64,
    /// When the last plain line was written, or else when the command began.
    last_line_at: Instant,
    /// The count in the last plain line.
    last_line_count: Option<u64>,
}

impl Progress {
    pub(crate) fn new(doing: &'static str, noun: &'static str) -> Self {
        Self {
            doing,
            noun,
            bar: terminal_bar(),
            counts: VecDeque::new(),
            most: 0,
            last_line_at: Instant::now(),
            last_line_count: None,
        }
    }

    /// Takes the bar away while `print` writes.
    pub(crate) fn make_room(&self, print: impl FnOnce()) {
        match &self.bar {
            Some(bar) if self.counts.back().is_some() => bar.suspend(print),
            _ => print(),
        }
    }

    /// Reports that `left` things are left. `detail` says which, or why.
    pub(crate) fn show(&mut self, left: u64, detail: &str) {
        let now = Instant::now();
        while self.counts.pop_front_if(|(at, _)| now - *at > RATE_WINDOW).is_some() {}
        // The time before anything moved says nothing of the rate.
        if self.counts.iter().all(|(_, count)| *count == left) {
            self.counts.clear();
        }
        self.counts.push_back((now, left));
        self.most = self.most.max(left);
        let (then, before) = self.counts[0];
        let summary = summary(self.noun, left, before, now - then);
        let wait = if self.last_line_count == Some(left) { REPEAT_EVERY } else { LINE_EVERY };
        if let Some(bar) = &self.bar {
            bar.set_length(self.most.max(1));
            bar.set_position(self.most - left);
            bar.set_prefix(summary);
            bar.set_message(plain(detail).into_owned());
        } else if now - self.last_line_at >= wait {
            self.last_line_at = now;
            self.last_line_count = Some(left);
            tell!("{}: {summary}; {detail}", self.doing);
        }
    }
}

/// A bar, if standard error is a terminal that can show one.
fn terminal_bar() -> Option<ProgressBar> {
    if !std::io::stderr().is_terminal() {
        return None;
    }
    let bar = ProgressBar::new(0);
    if bar.is_hidden() {
        return None;
    }
    let style = ProgressStyle::with_template("[{bar:24}] {percent:>3}% {prefix}\n{wide_msg}");
    let style = style.expect("the template is valid").progress_chars("=> ");
    Some(bar.with_style(style).with_finish(ProgressFinish::AndClear))
}

/// Words the count and its rate, given that the count went from `before` to `left` within `time`.
fn summary(noun: &str, left: u64, before: u64, time: Duration) -> String {
    let things = count(left, noun);
    let per_s = left.abs_diff(before) as f64 / time.as_secs_f64();
    let rate = format!("{per_s:.*} a second", usize::from(per_s < 10.0));
    if time < LEAST_TIME || left == before {
        format!("{things} left")
    } else if left > before {
        format!("{things} left, growing by {rate}")
    } else {
        format!(
            "{things} left, {rate}, about {} to go",
            age(Duration::from_secs((left as f64 / per_s).ceil() as u64))
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_is_given_only_while_the_queue_shrinks() {
        let time = Duration::from_secs(10);
        let moment = Duration::ZERO;
        assert_eq!(
            summary("delta", 9000, 10_000, time),
            "9000 deltas left, 100 a second, about 1m 30s to go"
        );
        assert_eq!(summary("delta", 15, 10, time), "15 deltas left, growing by 0.5 a second");
        assert_eq!(
            [summary("delta", 1, 1, time), summary("delta", 1, 9, moment)],
            ["1 delta left"; 2]
        );
    }
}
