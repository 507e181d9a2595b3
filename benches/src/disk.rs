//! The disk that every server writes to, which is the one that holds `TMPDIR`.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use rustix::fs::{major, minor};

use crate::records::Records;

/// Writes out what earlier work has left in the page cache, so that the next does not pay for it.
pub(crate) fn settle() {
    rustix::fs::sync();
}

/// All the bytes that the device has been given, by anyone. Only Linux tells, and only of a block device.
pub(crate) fn written_bytes() -> Option<u64> {
    let device = fs::metadata(std::env::temp_dir()).ok()?.dev();
    let counters = fs::read_to_string(format!("/sys/dev/block/{}:{}/stat", major(device), minor(device))).ok()?;
    Some(counters.split_whitespace().nth(6)?.parse::<u64>().ok()? * 512)
}

fn write_and_sync(file: &mut File, bytes: &[u8]) {
    file.write_all(bytes).and_then(|()| file.sync_data()).unwrap();
}

/// The time for two threads each to append all the records to a file, and sync after every `at_once` of them.
pub(crate) fn plain_copies(records: &Records, at_once: usize) -> Duration {
    let (mut files, began) = ([(); 2].map(|()| tempfile::tempfile().unwrap()), Instant::now());
    std::thread::scope(|scope| {
        for file in &mut files {
            scope.spawn(|| records.chunks(at_once).for_each(|bytes| write_and_sync(file, &bytes)));
        }
    });
    began.elapsed()
}

/// The times to append and sync each record to one file and then another.
pub(crate) fn plain_latencies(records: &Records) -> Vec<Duration> {
    let mut files = [(); 2].map(|()| tempfile::tempfile().unwrap());
    let times = records.iter().map(|record| {
        let began = Instant::now();
        files.iter_mut().for_each(|file| write_and_sync(file, &record));
        began.elapsed()
    });
    times.collect()
}
