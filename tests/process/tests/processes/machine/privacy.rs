//! Tests that a real server's data and secrets are closed to the machine's other users whatever the
//! umask, and that web pages in its browsers get nothing.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::process::Command;

use reqwest::Method;
use tidepost_tests::process::{Server, random_bytes};

use super::{set_mode, tree};
use crate::clusters::{Cluster, LONG, Witness};
use crate::{alone, init, program};

const ANY_PORT: &str = "127.0.0.1:0";
const PORTS: [&str; 6] = ["--listen", ANY_PORT, "--api", ANY_PORT, "--metrics", ANY_PORT];

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().mode() & 0o777
}

/// Runs a command that makes a server, with no umask, in a directory that exists and is open to
/// all.
fn made_by(name: &str, arguments: &[&str]) -> Server {
    let server = Server::vacant(None, &program(), name);
    fs::create_dir(server.dir()).unwrap();
    set_mode(server.dir(), 0o755);
    let mut shell = Command::new("sh");
    shell
        .args(["-c", "umask 0; exec \"$@\"", "sh"])
        .arg(program())
        .arg("--dir")
        .arg(server.dir())
        .args(arguments);
    let ran = shell.output().unwrap();
    assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
    server
}

#[track_caller]
fn assert_private(server: &Server) {
    let is_open = |path: &Path| fs::metadata(path).is_ok_and(|found| found.mode() & 0o077 != 0);
    let open: Vec<_> = tree(server.dir()).into_iter().filter(|path| is_open(path)).collect();
    assert!(open.is_empty(), "other users may use {open:?}");
}

#[test]
fn all_that_init_and_restore_make_in_an_open_directory_is_private() {
    let mut north = made_by("north", &[&["init", "--name", "north"][..], &PORTS].concat());
    north.start_after("umask 0");
    assert_eq!(north.post_bytes("a", random_bytes(1, 100_000), true), 204);
    assert_private(&north);
    let backup = north.file("backup", "");
    north.ok(&["backup", &backup]);
    assert_private(&made_by("north", &["restore", &backup]));
}

#[test]
fn all_that_a_member_makes_in_an_open_directory_is_private() {
    let witness = Witness::start();
    let cluster = Cluster::of(1, &witness.roles, LONG);
    let invite = cluster[0].ok(&["cluster", "invite", "b"]);
    let mut b = made_by(
        "b",
        &[&["cluster", "join", invite.trim(), "--cluster-listen", ANY_PORT][..], &PORTS].concat(),
    );
    let token = fs::read_to_string(cluster[0].dir().join("roles.token")).unwrap();
    b.start_after(&format!("umask 0; export TIDEPOST_ROLES_TOKEN={}", token.trim()));
    cluster.wait_for_in_sync(&["a", "b"]);
    assert_private(&cluster[0]);
    assert_private(&b);
}

#[test]
fn each_start_closes_the_data_and_the_secrets_again() {
    let mut north = init("north");
    north.ok(&["append", "a", "--create", "1"]);
    let paths = ["data", "data/log", "data/high-water", "server.key", "admin.token"]
        .map(|name| north.dir().join(name));
    paths.iter().for_each(|path| set_mode(path, mode(path) | 0o044));
    north.start(&[]);
    assert_eq!(paths.map(|path| mode(&path)), [0o700, 0o700, 0o600, 0o600, 0o600]);
}

#[test]
fn an_edit_keeps_the_mode_of_the_configuration_and_a_link_to_it() {
    let north = init("north");
    let (link, real) = (north.dir().join("tidepost.toml"), north.dir().with_file_name("real.toml"));
    fs::rename(&link, &real).unwrap();
    symlink(&real, &link).unwrap();
    set_mode(&real, 0o640);
    north.ok(&["token", "add", "till", "--read", "a"]);
    assert!(link.is_symlink() && fs::read_to_string(&real).unwrap().contains("[tokens.till]"));
    assert_eq!(mode(&real), 0o640);
}

#[test]
fn the_metrics_port_on_loopback_refuses_a_foreign_host() {
    let status = |server: &Server, path, host| {
        server.anonymous(Method::GET, "metrics", path).header("host", host).send().unwrap().status()
    };
    let north = alone();
    for path in ["/status.json", "/metrics", "/", "/healthz", "/readyz"] {
        for host in ["page.example", "localhost.page.example:7402", "127.0.0.1.page.example"] {
            assert_eq!(status(&north, path, host), 403, "{path} at {host}");
        }
        for host in ["localhost:7402", "127.0.0.1", "[::1]:7402"] {
            assert_eq!(status(&north, path, host), 200, "{path} at {host}");
        }
    }
    assert_eq!(north.refusals("unauthorized"), 15);
}
