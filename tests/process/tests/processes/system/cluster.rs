//! A real cluster on small file systems. The journal, the replicated log that is kept for a member
//! which is away, must give way before it stops any write.

use tidepost_tests::process::random_bytes;

use super::{Volume, init_on};
use crate::clusters::{Cluster, LONG, Witness, view};

#[test]
#[ignore = "needs root"]
fn the_journal_for_a_member_that_is_away_gives_way_before_the_disk_is_full() {
    let volumes = [Volume::tmpfs(), Volume::tmpfs()];
    let witness = Witness::start();
    let first = init_on(&volumes[0], "north");
    first.edit_config(|text| text + "\n[limits]\nmin_free_disk = '40 MiB'\n");
    let mut cluster = Cluster::from(first, 1, &witness.roles, LONG);
    cluster.add_in(Some(&volumes[1].path()));
    cluster.add_in(None);
    cluster.wait_for_in_sync(&["a", "b", "c"]);
    cluster[2].kill();
    cluster.wait_for_in_sync(&["a", "b"]);

    // The records are larger than a disk, and take little room once the journal lets them be
    // compressed. Nothing is deleted, since an erasure ends the journal too.
    for number in 0..240 {
        let record = random_bytes(number, 64).repeat(8 << 10);
        assert_eq!(cluster[0].post_bytes("bulk", record, true), 204, "for record {number}");
    }
    assert_eq!(view(&cluster[0])["in_sync"], serde_json::json!(["a", "b"]));
    cluster[2].start(&[]);
    cluster.wait_for_in_sync(&["a", "b", "c"]);
}
