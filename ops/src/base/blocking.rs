//! Blocking reads and writes on standard input, output and error, whatever mode they came in.
//!
//! A pipe may be inherited in non-blocking mode, where a pause at its other end would be an error.
//! The mode is shared with other processes, so it is never changed: [`Blocking`] polls instead.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

/// Reads and writes a descriptor with no buffer, and waits whenever it is not ready.
pub(crate) struct Blocking<F>(pub(crate) F);

impl<F: AsFd> Blocking<F> {
    /// Repeats `attempt` until it neither would block nor is interrupted, and waits for `event` in
    /// between.
    fn when_ready(
        &self,
        event: PollFlags,
        mut attempt: impl FnMut() -> Result<usize, Errno>,
    ) -> io::Result<usize> {
        loop {
            match attempt() {
                Err(Errno::AGAIN) => match poll(&mut [PollFd::new(&self.0, event)], None) {
                    Ok(_) | Err(Errno::INTR) => {}
                    Err(error) => return Err(error.into()),
                },
                Err(Errno::INTR) => {}
                result => return Ok(result?),
            }
        }
    }
}

impl<F: AsFd> Read for Blocking<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::IN, || rustix::io::read(&self.0, &mut *buffer))
    }
}

impl<F: AsFd> Write for Blocking<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::OUT, || rustix::io::write(&self.0, bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
