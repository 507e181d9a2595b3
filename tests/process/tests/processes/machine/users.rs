//! Tests in which root and other users run commands on the directory of a service's user. Every
//! file must keep the right owner, and a refusal must be named as one. These tests need root.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use tidepost_tests::process::{Ran, Running, Server};

use super::{set_mode, tree};
use crate::{init, program};

const SERVICE: u32 = 61_001;
const STRANGER: u32 = 61_002;
const ANY_PORT: &str = "127.0.0.1:0";
const INIT: &[&str] =
    &["init", "--name", "north", "--listen", ANY_PORT, "--api", ANY_PORT, "--metrics", ANY_PORT];

/// A server with an empty directory that belongs to the service's user. Only root may write beside
/// it, where a copy of the program is.
fn vacant() -> Server {
    let server = Server::vacant(None, &program(), "north");
    fs::create_dir(server.dir()).unwrap();
    chown(server.dir(), Some(SERVICE), Some(SERVICE)).unwrap();
    set_mode(server.dir().parent().unwrap(), 0o755);
    // `cp` makes the copy. If this process did, another test's child could inherit the open file
    // and make it busy.
    assert!(
        Command::new("cp")
            .arg(program())
            .arg(server.dir().with_file_name("tidepost"))
            .status()
            .unwrap()
            .success()
    );
    server
}

fn command_as(user: u32, server: &Server, arguments: &[&str]) -> Command {
    let mut command = Command::new(server.dir().with_file_name("tidepost"));
    command.uid(user).gid(user).arg("--dir").arg(server.dir()).args(arguments);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn run_as(user: u32, server: &Server, arguments: &[&str]) -> Ran {
    Ran::of(command_as(user, server, arguments).spawn().unwrap())
}

/// A file that only root may read.
fn roots_file(server: &Server, name: &str, content: impl AsRef<[u8]>) -> String {
    let path = server.file(name, content);
    set_mode(path.as_ref(), 0o600);
    path
}

#[track_caller]
fn assert_the_service_can_run(server: &mut Server) {
    let is_foreign = |path: &Path| {
        fs::metadata(path).is_ok_and(|found| (found.uid(), found.gid()) != (SERVICE, SERVICE))
    };
    let foreign: Vec<_> = tree(server.dir()).into_iter().filter(|path| is_foreign(path)).collect();
    assert!(foreign.is_empty(), "{foreign:?} do not belong to the service");
    server.start_as(command_as(SERVICE, server, &["serve"]));
    server.ok(&["append", "a", "--create", "0"]);
    server.ok(&["verify"]);
    server.stop();
}

#[test]
#[ignore = "needs root"]
fn what_root_does_on_a_stopped_server_leaves_only_the_owners_files() {
    let mut north = vacant();
    run_as(SERVICE, &north, INIT).expect(0, "");
    north.ok(&["status"]);
    assert_the_service_can_run(&mut north);
    let records = roots_file(&north, "records", format!("\"{}\"\n", "x".repeat(100_000)));
    north.ok(&["append", "a", "--file", &records]);
    north.ok(&["token", "add", "till", "--read", "a"]);
    north.ok(&["key", "rotate"]);
    assert_the_service_can_run(&mut north);
    north.start(&[]);
    north.ok(&["append", "a", "--file", &records]);
    north.stop();
    assert_the_service_can_run(&mut north);
}

#[test]
#[ignore = "needs root"]
fn root_makes_and_restores_a_server_for_its_owner_and_keeps_the_backup_to_itself() {
    let mut north = vacant();
    let key = roots_file(&north, "key", fs::read(init("other").dir().join("server.key")).unwrap());
    north.ok(&[INIT, &["--key-file", &key]].concat());
    assert_the_service_can_run(&mut north);
    let backup = north.dir().with_file_name("backup");
    north.ok(&["backup", backup.to_str().unwrap()]);
    let made = fs::metadata(&backup).unwrap();
    assert_eq!((made.uid(), made.mode() & 0o777), (0, 0o600));

    let before = tree(north.dir().parent().unwrap()).len();
    north.run(&["bundle", "export", "--for", "nobody", backup.to_str().unwrap()]).expect(1, "");
    assert_eq!(
        tree(north.dir().parent().unwrap()).len(),
        before,
        "an unfinished file was left behind"
    );

    let mut restored = vacant();
    restored.ok(&["restore", backup.to_str().unwrap()]);
    assert_the_service_can_run(&mut restored);
    assert_eq!(restored.ok(&["read", "a"]), "0\n0\n");
}

#[test]
#[ignore = "needs root"]
fn a_file_that_the_server_may_not_open_is_called_that() {
    let north = vacant();
    run_as(SERVICE, &north, INIT).expect(0, "");
    run_as(SERVICE, &north, &["append", "a", "--create", "1"]).expect(0, "");
    // An opening clears away the index's files that the last one had finished with.
    run_as(SERVICE, &north, &["read", "a"]).expect(0, "");
    let paths = tree(north.dir());
    let is_needed = |path: &&std::path::PathBuf| {
        !["data.made", "lock.waiting"].iter().any(|name| path.ends_with(name))
    };
    for path in paths.iter().filter(is_needed) {
        chown(path, Some(0), Some(0)).unwrap();
        set_mode(path, 0o700);
        let refusal = Running::start(command_as(SERVICE, &north, &["serve"])).finish();
        let refusal = refusal.expect(1, path.to_str().unwrap()).stderr.to_lowercase();
        assert!(refusal.contains("permission denied"), "{refusal}");
        assert!(!refusal.contains("damaged") && !refusal.contains("rotate"), "{refusal}");
        chown(path, Some(SERVICE), Some(SERVICE)).unwrap();
    }
    assert_eq!(north.ok(&["read", "a"]), "1\n");
}

#[test]
#[ignore = "needs root"]
fn another_user_is_told_of_permissions_and_leaves_nothing() {
    let mut north = vacant();
    set_mode(north.dir(), 0o777);
    run_as(SERVICE, &north, INIT).expect(0, "");
    run_as(STRANGER, &north, &["status"]).expect(1, "Permission denied");
    assert_the_service_can_run(&mut north);
    north.start_as(command_as(SERVICE, &north, &["serve"]));
    run_as(STRANGER, &north, &["health"]).expect(1, "Permission denied");
}

#[test]
#[ignore = "needs root"]
fn root_uses_a_configuration_that_is_kept_elsewhere_as_root() {
    let mut north = vacant();
    let closed = north.dir().with_file_name("closed");
    fs::create_dir(&closed).unwrap();
    set_mode(&closed, 0o700);
    let outside = closed.join("tidepost.toml");
    let with_config = |arguments: &[&str]| {
        north.ok(&[&["--config", outside.to_str().unwrap()], arguments].concat())
    };
    with_config(INIT);
    with_config(&["token", "add", "till", "--read", "a"]);
    with_config(&[INIT, &["--if-missing"]].concat());
    with_config(&["config", "check"]);
    assert_eq!(fs::metadata(&outside).unwrap().uid(), 0);
    let config = fs::read_to_string(&outside).unwrap();
    assert!(config.contains("[tokens.till]"));

    let is_free = |port: &u16| TcpListener::bind(("127.0.0.1", *port)).is_ok();
    let low = format!("127.0.0.1:{}", (600..1024).find(is_free).unwrap());
    let listen = format!("api.listen={low}");
    north.start_as(north.command(&[
        "--config",
        outside.to_str().unwrap(),
        "serve",
        "--set",
        &listen,
    ]));
    assert_eq!(north.address("api").to_string(), low);
}

#[test]
#[ignore = "needs root"]
fn a_configuration_keeps_its_owner_and_can_be_changed_in_a_directory_of_roots() {
    let north = init("north");
    let config = north.dir().join("tidepost.toml");
    chown(&config, Some(SERVICE), Some(STRANGER)).unwrap();
    north.ok(&["token", "add", "till", "--read", "a"]);
    let edited = fs::metadata(&config).unwrap();
    assert_eq!((edited.uid(), edited.gid()), (SERVICE, STRANGER));

    let south = vacant();
    run_as(SERVICE, &south, INIT).expect(0, "");
    let outside = south.dir().with_file_name("tidepost.toml");
    fs::rename(south.dir().join("tidepost.toml"), &outside).unwrap();
    let add = ["--config", outside.to_str().unwrap(), "token", "add", "till", "--read", "a"];
    run_as(SERVICE, &south, &add).expect(0, "");
    assert!(fs::read_to_string(&outside).unwrap().contains("[tokens.till]"));
}
