//! Runs commands, and captures what they print and how they end. [`Ran`] is a command that has
//! ended, and [`Running`] one that a test reads from while it goes on. A `Running` command is
//! killed when it is dropped, and a wait on it panics if it takes too long.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use super::wait::{PATIENCE, wait_for, wait_until};

/// The result of a command that has ended.
#[derive(Debug)]
pub struct Ran {
    /// The exit status, or `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Ran {
    /// Waits for the child to end.
    pub fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        Self {
            code: output.status.code(),
            stdout: output.stdout,
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        }
    }

    /// Asserts the exit status, and that standard error holds these words.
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

    /// Standard output, which must be UTF-8.
    pub fn text(self) -> String {
        String::from_utf8(self.stdout).unwrap()
    }
}

/// A command that goes on while a test reads its output. It is killed if it is dropped.
pub struct Running {
    child: Child,
    /// The lines of standard output that have not been read.
    lines: Receiver<String>,
    /// All of standard error so far.
    messages: Arc<Mutex<String>>,
    /// The thread that fills `messages`, until [`Running::finish`] joins it.
    stderr_reader: Option<JoinHandle<()>>,
}

impl Running {
    pub fn start(mut command: Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (sender, lines) = channel();
        let messages = Arc::<Mutex<String>>::default();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        let stderr = BufReader::new(child.stderr.take().unwrap());
        thread::spawn(move || {
            for line in stdout.lines().map_while(Result::ok) {
                if sender.send(line).is_err() {
                    break;
                }
            }
        });
        let collected = messages.clone();
        let stderr_reader = thread::spawn(move || {
            for line in stderr.lines().map_while(Result::ok) {
                *collected.lock().unwrap() += &(line + "\n");
            }
        });
        Self { child, lines, messages, stderr_reader: Some(stderr_reader) }
    }

    /// Waits for the next line of standard output.
    #[track_caller]
    pub fn line(&self) -> String {
        let line = self.lines.recv_timeout(PATIENCE);
        line.unwrap_or_else(|_| panic!("no line came: {}", self.messages.lock().unwrap()))
    }

    /// Waits until standard error holds these words.
    pub fn wait_for_message(&self, words: &str) {
        wait_until(words, || self.messages.lock().unwrap().contains(words));
    }

    pub fn signal(&self, signal: Signal) {
        send_signal(&self.child, signal);
    }

    /// Waits for the command to end. The result has only the output that was not read.
    pub fn finish(mut self) -> Ran {
        let status = wait_for("the command to end", || self.child.try_wait().unwrap());
        self.stderr_reader.take().unwrap().join().unwrap();
        let stdout = self.lines.iter().flat_map(|line| (line + "\n").into_bytes()).collect();
        Ran { code: status.code(), stdout, stderr: self.messages.lock().unwrap().clone() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// Signals a child. After SIGSTOP it waits until the process has stopped, because on a busy machine
/// its threads run on until one of them has taken the signal.
pub(super) fn send_signal(process: &Child, signal: Signal) {
    let id = Pid::from_child(process);
    kill_process(id, signal).unwrap();
    if signal == Signal::STOP {
        waitid(
            WaitId::Pid(id),
            WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT,
        )
        .unwrap();
    }
}
