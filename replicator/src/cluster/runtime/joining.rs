//! How a machine becomes a member of a cluster, on both sides.
//!
//! The cluster's leader, the coordinator, makes an invite with a random secret. The new machine
//! dials the coordinator with a throwaway key and presents the secret. The coordinator writes the
//! machine into the roster, and only then sends it the key that all members share and the server's
//! files (its configuration, key and admin token). An invite admits one machine, and lives only in
//! memory. It is void once a member is removed, or the cluster's key changes.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use tidepost_queues::ServerFiles;
use tidepost_wire::{
    Hash, MEMBER_PROTOCOLS, MemberFrame, MemberInvite, MemberName, PublicKey, RosterEntry,
    SecretKey,
};
use tokio::io::AsyncWriteExt;

use super::Cluster;
use super::shared::{Shared, lock, random};
use crate::api::Error;
use crate::cluster::core::Request;
use crate::server::runtime::blocking;
use crate::transport::{Stream, Tls, printable, read_frame, within, write_frame};

/// How long an invite can be used.
const VALID_FOR: Duration = Duration::from_secs(3600);
/// The most invites that may be open at once.
const MAX_INVITES: usize = 64;
/// The time limit for the connection, and then for each frame.
const TIMEOUT: Duration = Duration::from_secs(15);

/// The open invites, by the hash of their secrets.
pub(super) type Invites = HashMap<Hash, OpenInvite>;

/// An invite that has not been used.
pub(super) struct OpenInvite {
    member: MemberName,
    expires_at: Instant,
    /// The cluster's key when the invite was made. The invite must not give out a later one.
    key: PublicKey,
}

impl OpenInvite {
    fn is_valid(&self, now: Instant, active_key: &PublicKey) -> bool {
        self.expires_at > now && self.key == *active_key
    }
}

/// What a new member is given.
#[non_exhaustive]
pub struct Welcome {
    /// The cluster's key, for [`ClusterOptions::key`](crate::ClusterOptions::key).
    pub key: SecretKey,
    /// The server's files, as they were last [shared](crate::Node::share).
    pub files: ServerFiles,
}

impl Cluster {
    /// Makes an invite with which one machine can join as `member`, within an hour and while this
    /// process is the coordinator. If there is a member of that name, it must not be running, and
    /// the new one replaces it. An earlier invite for the same name becomes void.
    pub fn invite(&self, member: MemberName) -> Result<MemberInvite, Error> {
        let shared = self.shared();
        let secret = random()?;
        let now = Instant::now();
        shared.instance()?.with_member(|own| own.may_admit(&member)).map_err(Error::Declined)?;
        let key = shared.keys.active().0.public();
        let mut invites = lock(&shared.invites);
        invites.retain(|_, invite| invite.is_valid(now, &key) && invite.member != member);
        if invites.len() >= MAX_INVITES {
            let why = format!(
                "{MAX_INVITES} invites are open; use one, or wait an hour for them to expire"
            );
            return Err(Error::Declined(why));
        }
        invites.insert(
            Hash::of(&secret),
            OpenInvite { member: member.clone(), expires_at: now + VALID_FOR, key },
        );
        let address = lock(&shared.settings).entry.address.clone();
        Ok(MemberInvite { address, key, member, secret })
    }
}

/// Answers a connection that has not shown the cluster's key. It may only present an invite.
pub(super) async fn serve_joiner(shared: &Shared, mut stream: Stream) -> io::Result<()> {
    let first = within(TIMEOUT, read_frame(&mut stream, MemberFrame::JOIN_BYTES)).await?;
    if let MemberFrame::Join { member, secret, entry } = first {
        let answer = redeem(shared, member, Hash::of(&secret), entry).await;
        let answer = answer.unwrap_or_else(|error| MemberFrame::Refused(error.to_string()));
        within(TIMEOUT, write_frame(&mut stream, &answer)).await?;
    }
    within(TIMEOUT, stream.shutdown()).await
}

/// Admits `member` by the invite `id`. The invite is taken out first, so that two machines cannot
/// use it at once, and is put back if the admission fails.
async fn redeem(
    shared: &Shared,
    member: MemberName,
    id: Hash,
    entry: RosterEntry,
) -> Result<MemberFrame, Error> {
    let invite = lock(&shared.invites).remove(&id);
    let key = shared.keys.active().0.public();
    let Some(invite) =
        invite.filter(|invite| invite.member == member && invite.is_valid(Instant::now(), &key))
    else {
        let why = "the invite has been used, has expired, or is from before a restart or a \
                   removal; run `tidepost cluster invite` again";
        return Err(Error::Declined(why.into()));
    };
    let welcome = admit(shared, member, entry).await;
    if welcome.is_err() {
        lock(&shared.invites).insert(id, invite);
    }
    welcome
}

/// Writes a member into the roster, and returns the frame that welcomes it.
async fn admit(
    shared: &Shared,
    member: MemberName,
    entry: RosterEntry,
) -> Result<MemberFrame, Error> {
    if [&entry.address, &entry.api].iter().any(|text| text.chars().any(char::is_control)) {
        return Err(Error::Declined("an address has a control character".into()));
    }
    let instance = shared.instance()?;
    let disk = instance.disk()?;
    let files = blocking(move || ServerFiles::shared_in(&*disk)).await?.ok_or(Error::Stopped)?;
    instance.request(Request::Admit(member, entry)).await?;
    Ok(MemberFrame::Welcome {
        key: shared.keys.active().0.to_pem(),
        config: files.config,
        server_key: files.key,
        admin_token: files.token,
    })
}

/// Presents an invite to the coordinator that made it, and enters the roster with `entry`. Its
/// `seat`, which identifies the new data directory, must be a random number.
///
/// The outer error is a failure of the connection. [`Error::Declined`] is the coordinator's
/// refusal. The invite's secret is sent only once the other end has proved that it holds the
/// cluster's key.
pub async fn join_cluster(
    invite: &MemberInvite,
    entry: RosterEntry,
) -> io::Result<Result<Welcome, Error>> {
    let throwaway_key = SecretKey::from_seed(random().map_err(io::Error::other)?);
    let tls = Tls::new(&throwaway_key, MEMBER_PROTOCOLS).map_err(io::Error::other)?;
    let (mut stream, their_key) =
        within(TIMEOUT, tls.dial(&invite.address, MEMBER_PROTOCOLS)).await?;
    if their_key != invite.key {
        return Err(io::Error::other(
            "what listens there is not the cluster that made the invite, or has removed a member \
             since; ask for a new one",
        ));
    }
    let request = MemberFrame::Join { member: invite.member.clone(), secret: invite.secret, entry };
    within(TIMEOUT, write_frame(&mut stream, &request)).await?;
    match within(TIMEOUT, read_frame(&mut stream, MemberFrame::BYTES)).await? {
        MemberFrame::Welcome { key, config, server_key, admin_token } => {
            let key = SecretKey::from_pem(&key).map_err(io::Error::other)?;
            let files = ServerFiles { config, key: server_key, token: admin_token };
            Ok(Ok(Welcome { key, files }))
        }
        MemberFrame::Refused(why) => Ok(Err(Error::Declined(printable(&why)))),
        _ => Err(io::Error::other("the coordinator's answer cannot be understood")),
    }
}
