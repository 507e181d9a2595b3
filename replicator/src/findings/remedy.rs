//! The actions that an operator can take on a finding (a diagnosed problem of a server), as plain
//! data with their arguments.
//!
//! The `tidepost` program renders the commands in its advice from these values, and the simulator's
//! tests carry the same values out. Each action is taken at the server that raised the finding,
//! unless its comment names another.
//!
//! A *delta* is one atomic write, and a *dead letter* is one that was accepted and did not commit.
//! A stream's *host* is the server that orders its writes, and a *follower* keeps a copy.

use tidepost_wire::{DeltaId, PublicKey, ServerName, StreamName, StreamRef};

/// One action of an operator.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Remedy {
    /// Do nothing, since the cause may pass by itself.
    Wait,

    /// Free some space on the data's disk.
    FreeDisk,
    /// Find out why the disk fails.
    CheckDisk,
    /// Stop the server and restore a backup.
    RestoreBackup,
    /// At `host`, take backups more often, so that a restore needs fewer deltas from here.
    BackUpHost { host: ServerName },
    /// Start the stopped server.
    StartServer,
    /// Stop one of the two running copies of `server`.
    StopTwin { server: ServerName },
    /// End a recovery without the peers that it still awaits.
    FinishRecovery,

    /// Start applying again after a pause.
    Resume,
    /// Wait for the queues to empty. On a stopped server this runs the links meanwhile.
    Drain,
    /// Count what is queued by stream, for one host or for all.
    ShowQueueShape { host: Option<ServerName> },
    /// List the dead letters.
    ListDeadLetters,
    /// Look at one queued delta.
    ShowDelta { id: DeltaId },
    /// Mend what made the dead letters for `host`, and submit them again.
    RequeueDeadLetters { host: ServerName },
    /// Drop a damaged outbound delta, so that those behind it can go.
    DropDamagedDelta,
    /// Raise `Settings::outbound_bytes`.
    RaiseOutboundLimit,
    /// Raise `Settings::relay_bytes`.
    RaiseRelayLimit,
    /// Raise `Settings::untrimmed_bytes`.
    RaiseUntrimmedLimit,

    /// Put a former peer back into the settings.
    AddPeer { peer: ServerName },
    /// Remove a peer by force, which turns what is queued for it into dead letters.
    RemovePeer { peer: ServerName },
    /// Let a link that an operator has kept closed open again.
    ReleasePeer { peer: ServerName },
    /// End the wait for the next dial or resend.
    RetryPeer { peer: ServerName },
    /// Check that the peer runs and can be reached.
    CheckPeer { peer: ServerName },
    /// Have a peer that has no address here dial this server.
    LetPeerDial { peer: ServerName },
    /// Bring up the links to these servers.
    RestoreLinks { peers: Vec<ServerName> },
    /// Look at the status at `peer`.
    AskPeer { peer: ServerName },
    /// Have the operator of `peer` add this server's key under `own_name`.
    SendKey { peer: ServerName, own_name: ServerName },
    /// At each of `peers`, set this key for the server `own_name`.
    SetKeyAt { peers: Vec<ServerName>, own_name: ServerName, key: Box<PublicKey> },
    /// Set this key for the peer, if the peer's operator confirms that it is theirs.
    SetKeyIfConfirmed { peer: ServerName, key: Box<PublicKey> },
    /// At each of `inviters`, make an invite to replace `own_name`, and join by it here.
    JoinAsReplacement { inviters: Vec<ServerName>, own_name: ServerName },
    /// Put these into `Settings::former_keys`, if they were this server's.
    AddFormerKeys { keys: Vec<PublicKey> },
    /// Say how long the peer may be away, so that such waits raise no warning.
    ExpectOffline { peer: ServerName },

    /// Look at the status at these relays.
    AskRelays { relays: Vec<ServerName> },
    /// Name the relay that is the first hop to `peer`.
    SetVia { peer: ServerName },
    /// Let a peer act as a relay.
    MakeRelay { relay: ServerName },
    /// Add a server as a peer that acts as a relay.
    AddRelay { relay: ServerName },
    /// Let a relay read `stream`, so that it can carry it.
    GrantRead { relay: ServerName, stream: StreamName },
    /// Let the relays read every stream that `follower` copies.
    GrantReadLike { relays: Vec<ServerName>, follower: ServerName },
    /// Take from `peer` the grant of the streams that no relay may carry.
    NarrowRead { peer: ServerName },
    /// Carry a bundle to the peer, and import the one that comes back.
    ExchangeBundles { peer: ServerName },

    /// Check all that is stored, which names any damage or fork.
    Verify,
    /// Repair the streams that [`Remedy::Verify`] names.
    RepairDamage,
    /// At the stream's host, take the history of a follower that the operator chooses.
    RepairFromFollower { stream: StreamRef },
    /// At the stream's host, go on with the history that is here.
    AcceptLoss { stream: StreamRef },
    /// At a follower, take the host's history.
    RepairFromHost { stream: StreamRef },
    /// Have the stream's host, which is another server, take the history of `follower`.
    RepairHostFrom { stream: StreamRef, follower: ServerName },
    /// List the streams with their states.
    ListStreams,
    /// List the versions that each stream lacks.
    ListGaps,
    /// Trim each stream here to beyond its last gap.
    TrimPastGaps { streams: Vec<StreamRef> },
    /// Trim the streams although a follower lacks the records, which leaves a gap there.
    ForceTrim { streams: Vec<StreamRef> },
}
