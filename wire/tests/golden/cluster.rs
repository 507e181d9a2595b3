//! Golden samples of the formats of a cluster, which is one server on several machines, called
//! members. They are the frames between members, and the JSON pages of the role log, the external
//! store that lists the members and says which one leads.
//!
//! Each value here must encode to the bytes that `samples.txt` has recorded for it, and decode from
//! them, so that members of different releases understand each other.

use bytes::BytesMut;
use tidepost_wire::*;

use crate::samples::Samples;
use crate::values::*;

const TENURE: Tenure = Tenure { epoch: 90, run: u64::MAX - 1 };
const STAMP: LogId = LogId { tenure: Tenure { epoch: 89, run: 91 }, number: 92 };
const DISK: DiskId = DiskId(u64::MAX - 2);

pub(crate) fn check(samples: &mut Samples) {
    let write = |frame: &MemberFrame| {
        let mut bytes = Vec::new();
        frame.write_to(&mut bytes);
        bytes
    };
    let read = |bytes: &[u8]| {
        MemberFrame::read_from(&mut BytesMut::from(bytes), MemberFrame::BYTES).unwrap().unwrap()
    };
    samples.variants_as(frames(), write, read);

    let charter = ClusterState {
        key: north_key().public().to_string(),
        in_sync: [(of("a"), DISK), (of("b"), DiskId(104))].into(),
        successor: Some(of("b")),
        forced_at: 105,
        has_untold_loss: true,
        landmarks: Vec::new(),
        needs_new_key: false,
        former_keys: Vec::new(),
    };
    let changes = [
        RoleChange::Member { name: of("b"), entry: Some(entry()) },
        RoleChange::Lease(Some(Lease { holder: of("a"), tenure: TENURE, millis: 10_000 })),
        RoleChange::Charter(charter),
    ];
    let tombstones = [RoleChange::Member { name: of("c"), entry: None }, RoleChange::Lease(None)];
    let records = (100..).zip(changes.iter().cloned().chain(tombstones));
    let records = records
        .map(|(position, change)| RoleRecord { role: of("north"), position, change })
        .collect();
    let page = RolePage { position: 106, records };
    let released = samples.bytes("RolePage", serde_json::to_vec(&page).unwrap());
    assert_eq!(serde_json::from_slice::<RolePage>(&released).unwrap(), page);
    samples.variants_as(
        changes,
        |change| serde_json::to_vec(change).unwrap(),
        |json| serde_json::from_slice(json).unwrap(),
    );
}

fn entry() -> RosterEntry {
    RosterEntry { seat: 93, address: "b.example:7402".into(), api: "https://b.example:7401".into() }
}

fn frames() -> Vec<MemberFrame> {
    let mut epochs = EpochIndex::after(STAMP);
    epochs.extend(LogId { tenure: TENURE, number: 94 });
    vec![
        MemberFrame::Lead { from: of("a"), tenure: TENURE, to: of("b"), seat: 93 },
        MemberFrame::Follow(MemberDisk { disk: DISK, epochs, committed: Some(STAMP) }),
        MemberFrame::Outranked(TENURE),
        MemberFrame::Refused("who?".into()),
        MemberFrame::Entries(Entries {
            after: STAMP,
            tenure: TENURE,
            bodies: vec!["".into(), "an entry".into()],
        }),
        MemberFrame::Heartbeat { clock_us: 95, committed: 96, discardable: 97 },
        MemberFrame::Ack { synced: 98, chunks: 99, clock_us: Some(95) },
        MemberFrame::Rebuild { has_diverged: true },
        MemberFrame::Chunk("a part".into()),
        MemberFrame::Rebuilt(STAMP),
        MemberFrame::Join { member: of("b"), secret: [6; 16], entry: entry() },
        MemberFrame::Welcome {
            key: north_key().to_pem(),
            config: "config".into(),
            server_key: "key".into(),
            admin_token: "token".into(),
        },
        MemberFrame::SnapshotAt { id: tidepost_wire::SnapshotId(107), chunks: 99 },
        MemberFrame::WantPayload { extent: "where".into() },
        MemberFrame::Payload { extent: "where".into(), bytes: Some("what".into()) },
        MemberFrame::NextKey("secret".into()),
        MemberFrame::HasKey("public".into()),
    ]
}
