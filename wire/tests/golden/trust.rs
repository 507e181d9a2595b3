//! Golden samples of the formats by which servers come to trust each other: keys, key files, the
//! signed record of a key's rotations, the ALPN names of the TLS protocols, and invites, which are
//! single-use codes for becoming a peer or a member of a cluster.
//!
//! Each value here must encode to the bytes that `samples.txt` has recorded for it, and decode from
//! them, so that servers of different releases understand each other. A sample named `word/…` is
//! text that people copy, and must still parse.

use tidepost_wire::*;

use crate::samples::Samples;
use crate::values::*;

pub(crate) fn check(samples: &mut Samples) {
    samples.bytes("alpn", [PROTOCOLS[1], JOIN_PROTOCOL].join(&b','));
    samples.bytes("alpn/2", PROTOCOLS[0]);
    samples.bytes("alpn/member-2", MEMBER_PROTOCOLS[0]);
    samples.text("word/south", south_key().public());
    samples.text("word/north", north_key().public());
    samples.text("word/invite", invite());
    let mut replacing = invite();
    let grants = Grants { read: vec![Pattern::all()], ..Grants::default() };
    replacing.replacement = Some(Replacement {
        former_keys: vec![south_key().public()],
        others: vec![of("east")],
        terms: Terms { grants, follow: vec![of("prices/*")], follows_from_now: true },
    });
    samples.text("word/invite-to-replace", replacing);
    let address = "a.example:7402".into();
    let key = north_key().public();
    samples.text(
        "word/member-invite",
        MemberInvite { address, key, member: of("b"), secret: [6; 16] },
    );
    samples.text("word/receipt", LANE.delta(7));
    samples.bytes("hash/invite", invite().request().id().as_bytes());
    samples.bytes("hash/fingerprint", key.fingerprint().to_be_bytes());
    assert_eq!(PublicKey::from_spki(&samples.bytes("spki/north", key.to_spki())), Ok(key));

    let rotated = south_key().rotated(&of("south"), [3; 32]);
    for (name, key) in [("key-file/plain", &south_key()), ("key-file/rotated", &rotated)] {
        let read = SecretKey::from_pem(str::from_utf8(&samples.bytes(name, key.to_pem())).unwrap())
            .unwrap();
        assert_eq!((read.public(), read.lineage()), (key.public(), key.lineage()));
    }
    let lineage = samples.value("Lineage", lineage());
    assert_eq!(lineage.key_history(&of("south"), south_key().public()).present, rotated.public());
    assert_eq!(lineage.key_history(&of("south"), rotated.public()).proof, lineage);

    let refused = Joining::Refused("no".into());
    samples.variants([
        Joining::Welcome,
        Joining::Again,
        Joining::Used,
        Joining::Expired,
        Joining::Unknown,
        refused,
    ]);
}
