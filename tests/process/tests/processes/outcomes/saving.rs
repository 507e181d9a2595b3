//! Tests of `backup` and of bundles (files that carry traffic between servers) when a real server's
//! data is damaged or lost. A backup must never replace a better one, and an export or an import
//! must say what it has left out.

use std::fs;

use tidepost_tests::process::{Server, random_bytes, wait_until};

use crate::{alone, init, program, relays, stopped_pair};

fn marked_record() -> String {
    format!("\"<marked>{}\"", "x".repeat(100_000))
}

fn damage_marked_record(server: &Server) {
    server.flip_a_bit_in("<marked>");
}

#[test]
fn an_export_that_meets_damage_carries_the_rest_and_fails() {
    let (north, south, _proxy) = stopped_pair();
    south.queue("queued@north", &marked_record());
    damage_marked_record(&south);
    let file = south.file("bundle", "");
    south.run(&["bundle", "export", "--for", "north", &file]).expect(1, "damaged");
    north.ok(&["bundle", "import", &file]);

    north.ok(&["append", "sound", "--create", "1"]);
    north.pipe(&["append", "hosted", "--create"], marked_record().as_bytes()).expect(0, "");
    damage_marked_record(&north);
    north.run(&["bundle", "export", "--for", "south", &file]).expect(1, "damaged");
    south.ok(&["bundle", "import", &file]);
    assert_eq!(south.ok(&["read", "sound@north"]), "1\n");
}

#[test]
fn a_backup_of_damaged_history_fails_and_spares_the_sound_file() {
    let mut north = alone();
    north.post_json("a", &marked_record());
    north.stop();
    let file = north.file("backup", "");
    north.ok(&["backup", &file]);
    let sound = fs::read(&file).unwrap();
    damage_marked_record(&north);

    let damaged = format!("{file}.damaged");
    north.run(&["backup", &file]).expect(1, &damaged);
    north.start(&[]);
    north.run(&["backup", &file]).expect(1, "is kept as it was");
    assert!(fs::read(&file).unwrap() == sound);
    assert!(north.run(&["backup", "-"]).expect(1, "damaged").stdout.len() > 100_000);

    let restored = Server::vacant(None, &program(), "north");
    restored
        .run(&["restore", &damaged])
        .expect(1, "restored north")
        .expect(1, "the backup is intact");
    assert_eq!(restored.key(), north.key());
}

#[test]
fn a_backup_of_a_server_that_has_lost_its_data_spares_the_older_file() {
    let (north, _south, _proxy) = stopped_pair();
    north.ok(&["append", "a", "--create", "1"]);
    let file = north.file("backup", "");
    north.ok(&["backup", &file]);
    fs::remove_dir_all(north.dir().join("data")).unwrap();
    north.run(&["backup", &file]).expect(1, &format!("{file}.recovering"));
    north.run(&["restore", &file, "--check"]).expect(0, "1 record");
}

#[test]
fn a_backup_replaces_only_one_that_it_goes_on_from() {
    let north = init("north");
    let elsewhere = init("elsewhere");
    let (file, early) = (elsewhere.file("backup", ""), elsewhere.file("early", ""));
    north.ok(&["backup", &file]);
    north.ok(&["append", "a", "--create", "1"]);
    north.ok(&["backup", &early]);
    north.ok(&["append", "a", "2"]);
    north.ok(&["backup", &file]);
    north.ok(&["backup", &file]);

    let refuse = |mut server: Server| {
        server.start(&[]);
        wait_until("the end of the recovery", || server.run(&["health"]).code == Some(0));
        server.run(&["backup", &file]).expect(1, &format!("{file}.after-loss"));
        (0..3).for_each(|_| drop(server.ok(&["append", "a", "--create", "3"])));
        server.run(&["backup", &file]).expect(1, "has lost data");
        server.run(&["restore", &file, "--check"]).expect(0, "2 records");
    };
    fs::remove_dir_all(north.dir().join("data")).unwrap();
    refuse(north);
    let restored = Server::vacant(None, &program(), "north");
    restored.ok(&["restore", &early]);
    refuse(restored);
    elsewhere.ok(&["backup", &file]);
}

#[test]
fn an_import_that_leaves_deltas_for_want_of_room_exits_3() {
    let ([mut a, b, _c], _proxy) = relays::line();
    b.edit_config(|text| text + "\n[limits]\nrelay_bytes = '300 kB'\n");
    a.start(&[]);
    (0..20).for_each(|n| assert_eq!(a.post_bytes("doc@c", random_bytes(n, 200_000), false), 202));
    b.run(&["bundle", "import", &a.bundle_for(&b, "bundle")]).expect(3, "want of room");
}
