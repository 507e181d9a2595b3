//! Measurements of the disk that holds `TMPDIR`, where every server under test keeps its data.
//!
//! The `plain_` functions write the same bytes to two temporary files with fsync and no server.
//! They give the limit that the disk sets for a system that stores two copies.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use rustix::fs::{major, minor};

use crate::base::records::Records;

/// Writes the dirty pages of every file system to disk, as `sync` does, so that a measurement does
/// not pay for the writes of an earlier one.
pub(crate) fn settle() {
    rustix::fs::sync();
}

/// The bytes that all processes have written to the device. Known only for a block device on Linux.
pub(crate) fn written_bytes() -> Option<u64> {
    let device = fs::metadata(std::env::temp_dir()).ok()?.dev();
    let counters =
        fs::read_to_string(format!("/sys/dev/block/{}:{}/stat", major(device), minor(device)))
            .ok()?;
    // The seventh field counts the sectors written, which Linux always takes as 512 bytes.
    Some(counters.split_whitespace().nth(6)?.parse::<u64>().ok()? * 512)
}

fn write_and_sync(file: &mut File, bytes: &[u8]) {
    file.write_all(bytes).and_then(|()| file.sync_data()).unwrap();
}

/// The time for two threads each to append all the records to a file, with an fsync after every
/// `at_once` records.
pub(crate) fn plain_copies(records: &Records, at_once: usize) -> Duration {
    let mut files = [(); 2].map(|()| tempfile::tempfile().unwrap());
    let began = Instant::now();
    std::thread::scope(|scope| {
        for file in &mut files {
            scope.spawn(|| {
                for bytes in records.chunks(at_once) {
                    write_and_sync(file, &bytes);
                }
            });
        }
    });
    began.elapsed()
}

/// For each record, the time to append and fsync it to one file and then to another.
pub(crate) fn plain_latencies(records: &Records) -> Vec<Duration> {
    let mut files = [(); 2].map(|()| tempfile::tempfile().unwrap());
    let mut times = Vec::new();
    for record in records.iter() {
        let began = Instant::now();
        for file in &mut files {
            write_and_sync(file, &record);
        }
        times.push(began.elapsed());
    }
    times
}
