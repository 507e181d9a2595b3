//! Waits for a condition by polling, which tests use in place of a fixed sleep. A wait that lasts
//! longer than [`PATIENCE`] panics, and says what it waited for.

use std::time::{Duration, Instant};

/// The longest that any wait or request lasts. Only a failing test waits this long.
pub(super) const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `probe` returns a value.
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Polls until `holds` is true.
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Polls, less often, until `probe` succeeds. If it never does, the test fails with the last reason
/// that it gave.
pub fn wait_for_ok<T>(mut probe: impl FnMut() -> Result<T, String>) -> T {
    let began = Instant::now();
    loop {
        match probe() {
            Ok(found) => return found,
            Err(why) => assert!(began.elapsed() < PATIENCE, "waited in vain: {why}"),
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}
