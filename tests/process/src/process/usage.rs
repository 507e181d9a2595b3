//! Reads the memory, processor time and other resources of a running server from `/proc`, so it
//! works only on Linux. The benchmarks report these, and the tests of limits and leaks check them.

use std::fs;
use std::time::Duration;

use super::Server;

/// What a server's process uses now, or has used since its start.
pub struct Usage {
    pub resident_bytes: u64,
    /// User and system time together.
    pub processor: Duration,
    /// The bytes written to files, counted as pages become dirty.
    pub written_bytes: u64,
    /// The open file descriptors, sockets included.
    pub open_files: u64,
    pub threads: u64,
}

impl Server {
    /// The number after `label` in one of the process's files under `/proc`.
    fn proc_number(&self, file: &str, label: &str) -> u64 {
        let text = fs::read_to_string(format!("/proc/{}/{file}", self.pid())).unwrap();
        text.lines()
            .find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok())
            .unwrap()
    }

    /// The most resident memory that the process has had, in bytes.
    pub fn peak_memory(&self) -> u64 {
        self.proc_number("status", "VmHWM:") << 10
    }

    pub fn usage(&self) -> Usage {
        // The fields after the name start with the third. The 14th and 15th are user and system
        // time.
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.pid())).unwrap();
        let times = stat.rsplit_once(')').unwrap().1.split_whitespace().skip(11).take(2);
        let ticks: u32 = times.map(|ticks| ticks.parse::<u32>().unwrap()).sum();
        Usage {
            resident_bytes: self.proc_number("status", "VmRSS:") << 10,
            processor: Duration::from_secs(1) * ticks
                / rustix::param::clock_ticks_per_second() as u32,
            written_bytes: self.proc_number("io", "write_bytes:"),
            open_files: fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count() as u64,
            threads: self.proc_number("status", "Threads:"),
        }
    }
}
