//! Checks the Debian package's control file, the Dockerfile and the systemd unit, as text. They
//! must bring all that the program and its service need on a minimal system.

use std::process::Command;

use crate::alone;

const CONTROL: &str = include_str!("../../../../../ops/debian/control");
const DOCKERFILE: &str = include_str!("../../../../../ops/docker/Dockerfile");
const SERVICE: &str = include_str!("../../../../../ops/systemd/tidepost.service");

#[test]
fn the_package_and_the_image_bring_the_certificate_authorities() {
    assert!(
        CONTROL
            .lines()
            .any(|line| line.starts_with("Depends:") && line.contains("ca-certificates"))
    );
    let (_, last_stage) = DOCKERFILE.rsplit_once("\nFROM ").unwrap();
    assert!(
        last_stage
            .lines()
            .any(|line| line.contains("apt-get install") && line.contains("ca-certificates"))
    );
}

#[test]
fn the_service_reloads_with_no_program_but_the_shell() {
    let reload =
        SERVICE.lines().filter_map(|line| line.strip_prefix("ExecReload=")).next_back().unwrap();
    let script =
        reload.strip_prefix("/bin/sh -c '").and_then(|rest| rest.strip_suffix('\'')).unwrap();
    let north = alone();
    // systemd reads `$$` as `$`.
    let mut shell = Command::new("/bin/sh");
    shell
        .args(["-c", &script.replace("$$", "$")])
        .env("PATH", "/nonexistent")
        .env("MAINPID", north.pid().to_string());
    assert!(shell.status().unwrap().success());
    north.wait_for_log("reloaded the configuration");
}
