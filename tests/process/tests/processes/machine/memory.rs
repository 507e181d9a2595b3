//! A test that a real server gives its memory back to the system after a burst of large writes.

use tidepost_tests::process::{random_bytes, wait_for_ok};

use crate::alone;

#[test]
fn the_memory_of_a_burst_of_large_writes_is_given_back() {
    let north = alone();
    let (before, body) = (north.usage().resident_bytes, random_bytes(1, 15 << 20));
    std::thread::scope(|scope| {
        for _ in 0..16 {
            scope
                .spawn(|| assert!([202, 204].contains(&north.post_bytes("a", body.clone(), true))));
        }
    });
    let allowed = before + (48 << 20);
    assert!(north.peak_memory() > allowed, "the burst was too small to show anything");
    wait_for_ok(|| match north.usage().resident_bytes {
        resident if resident < allowed => Ok(()),
        resident => Err(format!(
            "{} MiB are resident, and {} MiB were before",
            resident >> 20,
            before >> 20
        )),
    });
}
