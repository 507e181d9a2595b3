//! Holds a server at the moment when it opens its data, so that a test can look at it while it is
//! starting. The first file that the server reads, `data/format`, is replaced by a named pipe, and
//! put back when the test opens the gate.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::PathBuf;

use rustix::fs::{CWD, FileType, Mode, mknodat};

use super::Server;

/// A named pipe in the place of the first file that a server reads of its data.
pub struct Gate {
    /// The path that the server reads, which is now the pipe.
    format: PathBuf,
    /// A hard link to the real file.
    real: PathBuf,
}

impl Gate {
    /// Waits until the server is at the gate, and lets it through once `meanwhile` has returned.
    pub fn open_after(self, meanwhile: impl FnOnce()) {
        let mut pipe = OpenOptions::new().write(true).open(&self.format).unwrap();
        meanwhile();
        fs::rename(&self.real, &self.format).unwrap();
        pipe.write_all(&fs::read(&self.format).unwrap()).unwrap();
    }
}

impl Server {
    /// Makes the server's next opening of its data wait until the test opens the gate.
    pub fn block_opening(&self) -> Gate {
        let format = self.dir.join("data/format");
        let real = self.dir.join("data/format.real");
        // A running server must never find the file missing.
        let pipe = self.dir.join("data/format.pipe");
        fs::hard_link(&format, &real).unwrap();
        mknodat(CWD, &pipe, FileType::Fifo, Mode::RWXU, 0).unwrap();
        fs::rename(&pipe, &format).unwrap();
        Gate { format, real }
    }
}
