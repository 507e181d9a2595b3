//! Tests of a real server's files under bind mounts and the rules of NFS, and with the stray files
//! that other systems' tools leave. The server must work, or name the file that is in its way.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::{alone, init};

/// One file mounted over another, as a container is given its configuration.
struct BindMount(PathBuf);

impl BindMount {
    fn new(source: &str, at: PathBuf) -> Self {
        assert!(
            Command::new("mount").args(["--bind", source]).arg(&at).status().unwrap().success()
        );
        Self(at)
    }
}

impl Drop for BindMount {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg(&self.0).status();
    }
}

#[test]
#[ignore = "needs root"]
fn a_configuration_and_a_key_that_are_bind_mounts_can_be_changed() {
    let mut north = init("north");
    let [(config, _first), (key, _second)] = ["tidepost.toml", "server.key"].map(|name| {
        let source = north.file(name, fs::read(north.dir().join(name)).unwrap());
        (source.clone(), BindMount::new(&source, north.dir().join(name)))
    });
    let [old_config, old_key] = [&config, &key].map(|path| fs::read_to_string(path).unwrap());
    north.start(&[]);
    north.ok(&["token", "add", "till", "--read", "a"]);
    assert!(fs::read_to_string(&config).unwrap().contains("[tokens.till]"));
    north.ok(&["token", "remove", "till"]);
    assert_eq!(fs::read_to_string(&config).unwrap(), old_config);
    let rotated = north.ok(&["key", "rotate"]);
    assert_eq!(north.key(), rotated.trim());
    assert_ne!(fs::read_to_string(&key).unwrap(), old_key);
}

#[test]
fn a_stray_file_anywhere_in_the_data_is_passed_over() {
    let north = init("north");
    north.ok(&["append", "a", "--create", "1"]);
    for dir in [
        "",
        "log",
        "segments",
        "checkpoint",
        "index",
        "index/rows",
        "index/rows/keyspaces",
        "index/rows/keyspaces/1/tables",
    ] {
        for name in [".nfs0001", "._0.jnl", ".DS_Store", "0 (copy).JNL", "1.seg", "1.log"] {
            let stray = north.dir().join("data").join(dir).join(name);
            fs::write(&stray, "stray").unwrap();
            assert_eq!(north.ok(&["read", "a"]), "1\n", "with {}", stray.display());
            // One that upsets the database goes with the index, which is rebuilt.
            let _ = fs::remove_file(&stray);
        }
    }
    assert_eq!(north.ok(&["read", "a"]), "1\n");
}

/// NFS refuses an exclusive lock on a file that is open only for reading.
#[test]
fn every_exclusive_lock_is_on_a_file_that_is_open_for_writing() {
    // The second start finds the files there.
    let mut north = alone();
    north.stop();
    north.start(&[]);
    let mut locks = 0;
    for entry in fs::read_dir(format!("/proc/{}/fdinfo", north.pid())).unwrap() {
        let about = fs::read_to_string(entry.unwrap().path()).unwrap_or_default();
        if about.lines().any(|line| line.starts_with("lock:") && line.contains("WRITE")) {
            let flags = about.lines().find_map(|line| line.strip_prefix("flags:")).unwrap();
            assert_ne!(u32::from_str_radix(flags.trim(), 8).unwrap() & 0o3, 0, "{about}");
            locks += 1;
        }
    }
    assert!(locks >= 2, "the directory's lock and listening.json are both locked");
}
