//! Tests that the manual is true: the commands of the README and the tutorial run as they are
//! printed, with the output that is shown, and every link leads somewhere.

mod links;
mod markdown;
mod ports;
mod printed;
mod shell;

use std::io::{self, Write};
use std::process::{Command, Stdio};

use self::markdown::Page;
use self::ports::Ports;
use self::printed::Transcript;
use self::shell::Shell;

/// A `sh` block, and the `text` block after it if the page shows what it prints.
struct Step {
    commands: String,
    shown: Option<String>,
}

#[test]
fn the_readme_runs_as_it_is_printed() {
    run_page("README.md", &["cargo test", "cargo install --locked --path ops"]);
}

#[test]
fn the_tutorial_runs_as_it_is_printed() {
    run_page("docs/tutorial.md", &[]);
}

/// Runs all blocks but the `skipped` in one shell. Every command must succeed, so a page that shows
/// a failure follows it with `|| echo "exit status $?"`. Only port numbers and `cargo run` are
/// rewritten.
fn run_page(path: &str, skipped: &[&str]) {
    let mut steps = steps_of(&Page::read(path));
    for block in skipped {
        let at = steps.iter().position(|step| step.commands.trim() == *block);
        steps.remove(at.unwrap_or_else(|| panic!("{path} no longer has the block `{block}`")));
    }
    if Command::new("curl").arg("--version").stdout(Stdio::null()).status().is_err() {
        for step in steps.extract_if(.., |step| step.commands.contains("curl ")) {
            // `eprintln` would be hidden when the test passes.
            let _ = writeln!(
                io::stderr(),
                "curl is missing, so this block of {path} is not run:\n{}",
                step.commands
            );
        }
    }
    assert!(steps.iter().any(|step| step.shown.is_some()), "{path} shows no output to check");

    let mut ports = Ports::default();
    for step in &mut steps {
        step.commands = ports.rewrite(&step.commands).replace("cargo run --release --", "tidepost");
        step.shown = step.shown.as_deref().map(|shown| ports.rewrite(shown));
        check_is_safe(&step.commands);
    }
    let mut shell =
        Shell::start(&crate::program(), steps.iter().map(|step| step.commands.as_str()));
    let (mut on_the_page, mut here) = (Transcript::default(), Transcript::default());
    for Step { commands, shown } in &steps {
        let output = shell.next_output(commands);
        if let Some(shown) = shown {
            let (wanted, got) = (on_the_page.steady(shown), here.steady(&output));
            assert!(
                wanted == got,
                "in {path},\n{commands}\nprinted:\n{output}\nwhich reads as:\n{got}\n\nbut the page reads as:\n{wanted}"
            );
        }
    }
    shell.finish();
}

fn steps_of(page: &Page) -> Vec<Step> {
    let mut steps = Vec::new();
    for block in &page.blocks {
        match (block.language.as_str(), steps.last_mut()) {
            ("sh", _) => steps.push(Step { commands: block.text.clone(), shown: None }),
            ("text", Some(Step { shown: shown @ None, .. })) => *shown = Some(block.text.clone()),
            _ => {
                panic!("this block is neither `sh` nor the `text` that one prints:\n{}", block.text)
            }
        }
    }
    steps
}

/// A test must start no build, and must keep off the default ports, where a real server may be.
fn check_is_safe(commands: &str) {
    assert!(!commands.contains("cargo"), "list this block as skipped:\n{commands}");
    for init in commands.lines().filter(|line| line.contains(" init ")) {
        for flag in ["--listen", "--api", "--metrics"] {
            let is_given = ["127.0.0.1:", "none"]
                .iter()
                .any(|address| init.contains(&format!("{flag} {address}")));
            assert!(
                is_given,
                "this needs {flag} with an address on loopback, or with none: {init}"
            );
        }
    }
}
