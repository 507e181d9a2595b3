//! How a machine becomes a member: it shows the coordinator an invite, and is given the keys and put in the roster.

use std::io;
use std::time::{Duration, Instant};

use tidepost_queues::{ServerFiles, StandbyStore};
use tidepost_wire::{Hash, MEMBER_PROTOCOLS, MemberFrame, MemberInvite, MemberName, RosterEntry, SecretKey};
use tokio::io::AsyncWriteExt;

use super::{Cluster, Hub, lock, random};
use crate::Error;
use crate::cluster::core::Request;
use crate::server::runtime::blocking;
use crate::transport::{Stream, Tls, hear, quoted, say, within};

const VALID_FOR: Duration = Duration::from_secs(3600);
/// The invites that may be open at once.
const INVITES: usize = 64;
/// For the connection, and then for each frame.
const PATIENCE: Duration = Duration::from_secs(15);

/// What a new member is given.
#[non_exhaustive]
pub struct Welcome {
    /// The cluster's.
    pub key: SecretKey,
    pub files: ServerFiles,
}

impl Cluster {
    /// Lets one machine join as `member`, within an hour and while this process is the coordinator. If there is a
    /// member of that name, which must not be running, the new one takes its place.
    pub fn invite(&self, member: MemberName) -> Result<MemberInvite, Error> {
        let (hub, secret, now) = (self.hub(), random()?, Instant::now());
        hub.life()?.look(|own| own.may_admit(&member)).map_err(Error::Declined)?;
        let mut invites = lock(&hub.invites);
        invites.retain(|_, (name, until)| *until > now && *name != member);
        if invites.len() >= INVITES {
            return Err(Error::Declined(format!(
                "{INVITES} invites are open; use one, or wait an hour for them to expire"
            )));
        }
        invites.insert(Hash::of(&secret), (member.clone(), now + VALID_FOR));
        Ok(MemberInvite { address: lock(&hub.settings).entry.address.clone(), key: hub.key.public(), member, secret })
    }
}

impl Hub {
    pub(super) async fn receive_joiner(&self, mut stream: Stream) -> io::Result<()> {
        let first = within(PATIENCE, hear(&mut stream, MemberFrame::JOIN_BYTES)).await?;
        if let MemberFrame::Join { member, secret, entry } = first {
            let answer = self.admit(member, Hash::of(&secret), entry).await;
            let answer = answer.unwrap_or_else(|error| MemberFrame::Refused(error.to_string()));
            within(PATIENCE, say(&mut stream, &answer)).await?;
        }
        within(PATIENCE, stream.shutdown()).await
    }

    async fn admit(&self, member: MemberName, id: Hash, entry: RosterEntry) -> Result<MemberFrame, Error> {
        let invite = lock(&self.invites).remove(&id).filter(|(name, until)| *name == member && *until > Instant::now());
        let void =
            "the invite has been used, has expired, or is from before a restart; run `tidepost cluster invite` again";
        let invite = invite.ok_or_else(|| Error::Declined(void.into()))?;
        let admit = async {
            if [&entry.address, &entry.api].iter().any(|text| text.chars().any(char::is_control)) {
                return Err(Error::Declined("an address has a control character".into()));
            }
            let life = self.life()?;
            let disk = life.disk()?;
            let files = blocking(move || StandbyStore(&*disk).files()).await?.ok_or(Error::Stopped)?;
            life.ask(Request::Admit(member, entry)).await?;
            Ok(MemberFrame::Welcome { key: self.key.to_pem(), files: files.into() })
        };
        admit.await.inspect_err(|_| drop(lock(&self.invites).insert(id, invite)))
    }
}

/// Presents an invite, and enters the roster with `entry`, whose seat must be random. [`Error::Declined`] is the
/// coordinator's refusal. The invite's secret goes only to the cluster's key.
pub async fn join_cluster(invite: &MemberInvite, entry: RosterEntry) -> io::Result<Result<Welcome, Error>> {
    let own = SecretKey::from_seed(random().map_err(io::Error::other)?);
    let tls = Tls::new(&own, MEMBER_PROTOCOLS).map_err(io::Error::other)?;
    let (mut stream, theirs) = within(PATIENCE, tls.dial(&invite.address, MEMBER_PROTOCOLS)).await?;
    if theirs != invite.key {
        return Err(io::Error::other("what listens there is not the cluster that made the invite; ask for a new one"));
    }
    let request = MemberFrame::Join { member: invite.member.clone(), secret: invite.secret, entry };
    within(PATIENCE, say(&mut stream, &request)).await?;
    match within(PATIENCE, hear(&mut stream, MemberFrame::BYTES)).await? {
        MemberFrame::Welcome { key, files } => {
            Ok(Ok(Welcome { key: SecretKey::from_pem(&key).map_err(io::Error::other)?, files: files.into() }))
        }
        MemberFrame::Refused(why) => Ok(Err(Error::Declined(quoted(&why)))),
        _ => Err(io::Error::other("the coordinator's answer cannot be understood")),
    }
}
