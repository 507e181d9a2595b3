//! Runs the command blocks of a page of the manual in one `sh`, in a scratch directory and with no
//! pause between them, and returns the output of each.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use tempfile::TempDir;
use tidepost_tests::process::wait_for;

/// The line that the shell prints after each block.
const END: &str = "--- end of a block ---";

/// The running shell. It leads a process group, all of which is killed if it is dropped unfinished.
pub(super) struct Shell {
    process: Child,
    output: PathBuf,
    blocks_read: usize,
    is_finished: bool,
    _scratch: TempDir,
}

impl Shell {
    /// `program` is on the path as `tidepost`. The first command that fails ends the shell.
    pub(super) fn start<'a>(program: &Path, blocks: impl Iterator<Item = &'a str>) -> Self {
        let scratch = TempDir::new().unwrap();
        let [bin, home, script, output] =
            ["bin", "home", "script", "output"].map(|name| scratch.path().join(name));
        [&bin, &home].into_iter().for_each(|dir| fs::create_dir(dir).unwrap());
        symlink(program, bin.join("tidepost")).unwrap();
        let path = std::env::var_os("PATH").unwrap_or_default();
        let path =
            std::env::join_paths([bin].into_iter().chain(std::env::split_paths(&path))).unwrap();
        // Like a terminal's shell it outlives Ctrl-C, which still reaches its commands.
        let blocks: String = blocks.map(|block| format!("{block}echo '{END}'\n")).collect();
        fs::write(&script, format!("trap : INT\n{blocks}")).unwrap();

        let (mut sh, both) = (Command::new("sh"), File::create(&output).unwrap());
        // The environment is cleared, so that no proxy, token or `.curlrc` of the user's takes
        // effect.
        sh.env_clear().env("PATH", path).env("HOME", &home).env("TMPDIR", scratch.path());
        sh.arg("-e").arg(script).current_dir(&home).process_group(0);
        let process =
            sh.stdin(Stdio::null()).stdout(both.try_clone().unwrap()).stderr(both).spawn().unwrap();
        Self { process, output, blocks_read: 0, is_finished: false, _scratch: scratch }
    }

    /// Waits for the next block, which is `commands`, and gives its output and messages together.
    /// It presses Ctrl-C where a line tells the reader to.
    pub(super) fn next_output(&mut self, commands: &str) -> String {
        let (end, mut has_pressed) = (format!("{END}\n"), false);
        let output = wait_for(commands, || {
            let exit = self.process.try_wait().unwrap();
            let all = String::from_utf8_lossy(&fs::read(&self.output).unwrap()).into_owned();
            let output = all.split_inclusive(&end).nth(self.blocks_read).unwrap_or_default();
            if let Some(whole) = output.strip_suffix(&end) {
                return Some(whole.to_owned());
            }
            if let Some(exit) = exit {
                panic!(
                    "a command of this block failed, with {exit}:\n{commands}\nThe block printed:\n{output}"
                );
            }
            if output.contains("\nCtrl-C ") && !std::mem::replace(&mut has_pressed, true) {
                kill_process_group(self.group(), Signal::INT).unwrap();
            }
            None
        });
        self.blocks_read += 1;
        output
    }

    /// Ends the shell, and requires that the page has stopped all that it started.
    pub(super) fn finish(mut self) {
        assert!(wait_for("the shell to end", || self.process.try_wait().unwrap()).success());
        self.is_finished = test_kill_process_group(self.group()).is_err();
        assert!(self.is_finished, "the page leaves a process running");
    }

    fn group(&self) -> Pid {
        Pid::from_child(&self.process)
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        if !self.is_finished {
            let _ = kill_process_group(self.group(), Signal::KILL);
            let _ = self.process.wait();
        }
    }
}
