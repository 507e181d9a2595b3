//! How far a long command has come: a bar on a terminal, and plain lines elsewhere.

use std::collections::VecDeque;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::output::{age, count, plain, tell};

/// The rate is that of this long a time, and is not given until this much has passed.
const MEMORY: Duration = Duration::from_secs(10);
const LEAST_TIME: Duration = Duration::from_millis(500);
/// The time between plain lines, and between those that would give the same count.
const LINE_EVERY: Duration = Duration::from_secs(2);
const REPEAT_EVERY: Duration = Duration::from_secs(30);

pub(crate) struct Progress {
    /// What is being done, and what is counted.
    doing: &'static str,
    noun: &'static str,
    bar: Option<ProgressBar>,
    /// Recent counts of what was left, oldest first.
    counts: VecDeque<(Instant, u64)>,
    most: u64,
    /// When the last line was written, and its count.
    told: (Instant, Option<u64>),
}

impl Progress {
    pub(crate) fn new(doing: &'static str, noun: &'static str) -> Self {
        let bar =
            std::io::stderr().is_terminal().then(|| ProgressBar::new(0)).filter(|bar| !bar.is_hidden()).map(|bar| {
                let style = ProgressStyle::with_template("[{bar:24}] {percent:>3}% {prefix}\n{wide_msg}");
                let style = style.expect("the template is valid").progress_chars("=> ");
                bar.with_style(style).with_finish(ProgressFinish::AndClear)
            });
        Self { doing, noun, bar, counts: VecDeque::new(), most: 0, told: (Instant::now(), None) }
    }

    /// Takes the bar away while `print` writes.
    pub(crate) fn make_room(&self, print: impl FnOnce()) {
        match &self.bar {
            Some(bar) if self.counts.back().is_some() => bar.suspend(print),
            _ => print(),
        }
    }

    /// `detail` says what is left, or why.
    pub(crate) fn show(&mut self, left: u64, detail: &str) {
        let now = Instant::now();
        while self.counts.pop_front_if(|(at, _)| now - *at > MEMORY).is_some() {}
        // The time before anything moved says nothing of the rate.
        if self.counts.iter().all(|(_, count)| *count == left) {
            self.counts.clear();
        }
        self.counts.push_back((now, left));
        self.most = self.most.max(left);
        let (then, before) = self.counts[0];
        let summary = summary(self.noun, left, before, now - then);
        let wait = if self.told.1 == Some(left) { REPEAT_EVERY } else { LINE_EVERY };
        if let Some(bar) = &self.bar {
            bar.set_length(self.most.max(1));
            bar.set_position(self.most - left);
            bar.set_prefix(summary);
            bar.set_message(plain(detail).into_owned());
        } else if now - self.told.0 >= wait {
            self.told = (now, Some(left));
            tell!("{}: {summary}; {detail}", self.doing);
        }
    }
}

/// There were `before` a `time` ago.
fn summary(noun: &str, left: u64, before: u64, time: Duration) -> String {
    let (things, per_s) = (count(left, noun), left.abs_diff(before) as f64 / time.as_secs_f64());
    let rate = format!("{per_s:.*} a second", usize::from(per_s < 10.0));
    if time < LEAST_TIME || left == before {
        format!("{things} left")
    } else if left > before {
        format!("{things} left, growing by {rate}")
    } else {
        format!("{things} left, {rate}, about {} to go", age(Duration::from_secs((left as f64 / per_s).ceil() as u64)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_is_given_only_while_the_queue_shrinks() {
        let (time, moment) = (Duration::from_secs(10), Duration::ZERO);
        assert_eq!(summary("delta", 9000, 10_000, time), "9000 deltas left, 100 a second, about 1m 30s to go");
        assert_eq!(summary("delta", 15, 10, time), "15 deltas left, growing by 0.5 a second");
        assert_eq!([summary("delta", 1, 1, time), summary("delta", 1, 9, moment)], ["1 delta left"; 2]);
    }
}
