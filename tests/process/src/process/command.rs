//! What commands print, and how they end.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use rustix::process::Signal;

use super::{PATIENCE, wait_for, wait_until};

/// What a command did.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Ran {
    pub fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        Self {
            code: output.status.code(),
            stdout: output.stdout,
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        }
    }

    /// Asserts the exit status, and that the messages hold these words.
    #[track_caller]
    pub fn expect(self, code: i32, words: &str) -> Self {
        let stderr = &self.stderr;
        assert!(
            self.code == Some(code) && stderr.contains(words),
            "wanted {code} and {words:?}, got {:?}: {stderr}",
            self.code
        );
        self
    }

    pub fn text(self) -> String {
        String::from_utf8(self.stdout).unwrap()
    }
}

/// A command that goes on while a test reads its output. It is killed if it is dropped.
pub struct Running {
    child: Child,
    lines: Receiver<String>,
    messages: Arc<Mutex<String>>,
    listener: Option<JoinHandle<()>>,
}

impl Running {
    pub fn start(mut command: Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let ((sender, lines), messages) = (channel(), Arc::<Mutex<String>>::default());
        let (stdout, stderr, heard) = (child.stdout.take().unwrap(), child.stderr.take().unwrap(), messages.clone());
        thread::spawn(move || {
            BufReader::new(stdout).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        let listener = thread::spawn(move || {
            BufReader::new(stderr)
                .lines()
                .map_while(Result::ok)
                .for_each(|line| *heard.lock().unwrap() += &(line + "\n"));
        });
        Self { child, lines, messages, listener: Some(listener) }
    }

    #[track_caller]
    pub fn line(&self) -> String {
        let line = self.lines.recv_timeout(PATIENCE);
        line.unwrap_or_else(|_| panic!("no line came: {}", self.messages.lock().unwrap()))
    }

    pub fn wait_for_message(&self, words: &str) {
        wait_until(words, || self.messages.lock().unwrap().contains(words));
    }

    pub fn signal(&self, signal: Signal) {
        super::send(&self.child, signal);
    }

    /// Waits for its end. The output is what has not been read.
    pub fn finish(mut self) -> Ran {
        let status = wait_for("the command to end", || self.child.try_wait().unwrap());
        self.listener.take().unwrap().join().unwrap();
        let stdout = self.lines.iter().flat_map(|line| (line + "\n").into_bytes()).collect();
        Ran { code: status.code(), stdout, stderr: self.messages.lock().unwrap().clone() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
