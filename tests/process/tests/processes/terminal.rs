//! Tests of real commands that run on a pseudo-terminal: the questions that they ask before a risky
//! step, the progress bar, and data that must not be able to send the terminal escape codes.

use std::fs::{File, OpenOptions};
use std::io::{Read, Write};
use std::process::Child;

use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use tidepost_tests::backlog::Backlog;
use tidepost_tests::process::{Server, wait_until};

use crate::{pair, stopped_pair};

/// A command that runs on a terminal of its own.
struct Terminal {
    child: Child,
    screen: File,
    shown: Vec<u8>,
}

impl Terminal {
    fn run(server: &Server, arguments: &[&str]) -> Self {
        let screen =
            openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        grantpt(&screen).and_then(|()| unlockpt(&screen)).unwrap();
        tcsetwinsize(&screen, Winsize { ws_row: 24, ws_col: 120, ws_xpixel: 0, ws_ypixel: 0 })
            .unwrap();
        let path = ptsname(&screen, Vec::new()).unwrap().into_string().unwrap();
        let end = || OpenOptions::new().read(true).write(true).open(&path).unwrap();
        let child = server
            .command(arguments)
            .env("TERM", "xterm")
            .stdin(end())
            .stdout(end())
            .stderr(end())
            .spawn()
            .unwrap();
        Self { child, screen: screen.into(), shown: Vec::new() }
    }

    /// Reads until `text` shows, and gives all that has been shown.
    #[track_caller]
    fn expect(&mut self, text: &str) -> String {
        loop {
            let (shown, mut more) = (String::from_utf8_lossy(&self.shown).into_owned(), [0; 4096]);
            if shown.contains(text) {
                return shown;
            }
            let length = self.screen.read(&mut more).unwrap_or(0);
            assert!(length > 0, "it ended without {text:?}: {shown}");
            self.shown.extend(&more[..length]);
        }
    }

    fn answer(&mut self, line: &str) {
        writeln!(self.screen, "{line}").unwrap();
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[test]
fn a_backup_is_neither_shown_nor_typed() {
    let north = crate::init("north");
    Terminal::run(&north, &["backup", "-"]).expect("does not go to a terminal");
    Terminal::run(&north, &["restore", "-", "--check"]).expect("cannot be typed");
}

#[test]
fn finishing_a_recovery_asks_first_and_leaves_no_word_of_a_crash() {
    let (north, _south, _proxy) = pair();
    let (backup, restored) =
        (north.file("backup", ""), Server::vacant(None, &crate::program(), "north"));
    north.ok(&["backup", &backup]);
    restored.ok(&["restore", &backup]);
    let mut refused = Terminal::run(&restored, &["restore", "--finish"]);
    refused.expect("go on without what south may hold?");
    refused.answer("");
    refused.expect("nothing was changed");
    Terminal::run(&restored, &["restore", "--finish", "--yes"]).expect("has ended without south");
    assert!(restored.json(&["status"])["last_exit"].is_null());
}

#[test]
fn drop_asks_first_and_takes_no_more_than_it_asked_about() {
    let (_north, south, _proxy) = pair();
    south.ok(&["append", "missing@north", "--no-wait", "0"]);
    wait_until("a dead letter", || south.status()["dead_letters"] == 1);
    south.ok(&["peer", "hold", "north"]);
    south.ok(&["append", "missing@north", "--id", "a", "1", "2"]);
    let mut refused = Terminal::run(&south, &["queue", "drop", "--all"]);
    refused.expect("drop 1 dead letter and 2 unsent deltas for good?");
    refused.answer("");
    refused.expect("nothing was changed");

    let mut dead = Terminal::run(&south, &["queue", "drop", "--all", "--dead"]);
    dead.expect("drop 1 dead letter for good?");
    south.ok(&["peer", "release", "north"]);
    wait_until("more dead letters", || south.status()["dead_letters"] == 3);
    dead.answer("y");
    dead.expect("dropped 1 dead letter");

    south.ok(&["peer", "hold", "north"]);
    let mut all = Terminal::run(&south, &["queue", "drop", "--all"]);
    all.expect("drop 2 dead letters for good?");
    south.ok(&["append", "missing@north", "3"]);
    all.answer("y");
    all.expect("dropped 2 dead letters\r");
    assert_eq!(south.status()["peers"][0]["outbound"], 1);
}

#[test]
fn a_drain_shows_a_bar_with_the_rate_and_the_time_left() {
    let (mut north, mut south, _proxy) = stopped_pair();
    Backlog { deltas: 50_000, ..Backlog::default() }.queue(&south, "north");
    south.start(&["peers.north.rate=400 kB/s", "link.compress=false"]);
    let mut drain = Terminal::run(&south, &["queue", "drain"]);
    drain.expect("0% 50000 deltas left");
    north.start(&[]);
    let shown = drain.expect("drained 50000 deltas");
    assert!(
        shown.contains("[====")
            && shown.contains(" a second, about ")
            && !shown.contains("waiting:"),
        "{shown}"
    );
}

#[test]
fn records_cannot_steer_a_terminal() {
    let (_north, south, _proxy) = stopped_pair();
    let text = "\u{1b}]0;title\u{7}\u{9b}2J\u{202e}end";
    let id = south.json(&["append", "a@north", "--content-type", "text/plain", text])["id"].clone();
    south.ok(&["append", "own", "--create", "--content-type", "text/plain", text]);
    let show = ["queue", "show", id.as_str().unwrap(), "--payload"];
    for arguments in [&show[..], &[&show[..], &["--json"]].concat(), &["read", "own"]] {
        let shown = Terminal::run(&south, arguments).expect("\\u{202e}end");
        assert!(!shown.contains(['\u{1b}', '\u{7}', '\u{9b}']), "{shown:?}");
    }
    assert_eq!(south.ok(&show), format!("{text}\n"));
}

#[test]
fn a_long_append_shows_how_far_it_has_come() {
    let (_north, south, _proxy) = stopped_pair();
    let file = south.file("long.jsonl", crate::numbers(0..400_000));
    let shown = Terminal::run(&south, &["append", "a@north", "--file", &file])
        .expect("queued 400000 records");
    assert!(
        shown.contains("is checked before") && shown.contains("400000 records left"),
        "{shown}"
    );
}
