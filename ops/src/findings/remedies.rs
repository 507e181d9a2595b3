//! Puts the remedies of a finding into words. A finding is one problem that the replicator has
//! diagnosed in a server's status, and this text is its `next`, which tells the operator what to
//! do. Nothing here chooses a remedy or carries one out. The glossary in `docs/concepts.md` defines
//! the terms in the text.
//!
//! Each [`Remedy`] becomes one clause, and the command in that clause is made from the remedy's own
//! arguments. The finding's cause only chooses among phrasings. Commands stand in backticks.
//!
//! A peer may have chosen a stream's name, so that name never appears in a command, which might be
//! pasted into a shell. The command says `STREAM` instead.

use std::time::Duration;

use tidepost_replicator::FullStreams;
use tidepost_replicator::findings::{
    Cause, IndirectBacklog, IndirectPath, RelayPath, Remedy, Route,
};
use tidepost_wire::ServerName;

use super::phrases::{Clause, after, and, first_few, or, sentence, step};
use crate::base::wording::{age, listed};

/// Says what to do about `cause`.
pub(super) fn advise(remedies: &[Remedy], cause: &Cause) -> String {
    sentence(remedies.iter().map(|remedy| clause(remedy, cause)))
}

fn clause(remedy: &Remedy, cause: &Cause) -> Clause {
    match remedy {
        Remedy::Wait => wait(cause),

        Remedy::FreeDisk => match cause {
            Cause::DiskFull { .. } => {
                step("free some space, and it goes on by itself; delete nothing under data/")
            }
            _ => step("free some space"),
        },
        Remedy::CheckDisk if matches!(cause, Cause::DamageMended { .. }) => step(
            "nothing is lost, but the disk may be failing: look at the kernel's log; a restart \
             clears this finding",
        ),
        Remedy::CheckDisk => step(
            "look at the kernel's log; the server goes on by itself once writes work, or once \
             files that were moved are back",
        ),
        Remedy::RestoreBackup => step("if they are gone for good, stop it and restore a backup"),
        Remedy::BackUpHost { host } => or(format!("back up {host} at least that often")),
        Remedy::StartServer => match cause {
            Cause::Recovering { .. } => step("start it, and it ends once those links are up"),
            _ => step("start it"),
        },
        Remedy::StopTwin { .. } => step(
            "stop the copy that should not run, and keep its directory until you have seen what \
             only it holds; a second site needs a name and a key of its own, from `tidepost init`",
        ),
        Remedy::FinishRecovery => finish_recovery(cause),

        Remedy::Resume => step("`tidepost queue resume` starts it again"),
        Remedy::Drain => match cause {
            Cause::Stopped { .. } => or("run `tidepost queue drain`"),
            _ => step("`tidepost queue drain` waits for it"),
        },
        Remedy::ShowQueueShape { host: None } => {
            step("`tidepost queue shape --by-stream` shows what fills it")
        }
        Remedy::ShowQueueShape { host: Some(host) } => {
            or(format!("see `tidepost queue shape --peer {host} --by-stream` for what to drop"))
        }
        Remedy::ListDeadLetters => step("see `tidepost queue list --dead`"),
        Remedy::ShowDelta { id } => after(" or ", format!("`tidepost queue show {id}`")),
        Remedy::RequeueDeadLetters { host } => after(
            ", ",
            format!("mend the cause, then run `tidepost queue requeue --all --peer {host}`"),
        ),
        Remedy::DropDamagedDelta => step(
            "if it is the outbound queue, `tidepost queue drop ID` gives up the damaged delta and \
             lets the rest go",
        ),
        Remedy::RaiseOutboundLimit => after(", ", "raise limits.outbound_bytes"),
        Remedy::RaiseUntrimmedLimit => step("a higher limits.untrimmed_bytes buys time"),
        Remedy::RaiseRelayLimit => or("raise limits.relay_bytes"),

        Remedy::AddPeer { .. } => step("add it again"),
        Remedy::RemovePeer { peer } => or(format!("run `tidepost peer remove {peer} --force`")),
        Remedy::ReleasePeer { peer } => step(format!("`tidepost peer release {peer}` opens it")),
        Remedy::RetryPeer { peer } => retry_peer(peer, cause),
        Remedy::CheckPeer { peer } => step(format!("check that {peer} runs and can be reached")),
        Remedy::LetPeerDial { .. } => step("it has no address here, so it must dial in"),
        Remedy::RestoreLinks { .. } => match cause {
            Cause::Recovering { .. } => {
                step("it ends by itself over those links, so bring up any that is down")
            }
            _ => step("bring up the links to the servers that it is kept for"),
        },
        Remedy::AskPeer { peer } => ask_peer(peer, cause),
        Remedy::SendKey { peer, own_name } => step(format!(
            "send what `tidepost id` prints to the operator of {peer}, who must add it \
                          as {own_name}"
        )),
        Remedy::SetKeyAt { peers, own_name, key } => step(format!(
            "run `tidepost peer set {own_name} --key {key}` at {}, unless that has been done",
            first_few(peers)
        )),
        Remedy::SetKeyIfConfirmed { peer, key } => step(format!(
            "anyone can say that, so ask the operator of {peer} what `tidepost id` prints; only if \
             it is this key, run `tidepost peer set {peer} --key {key}`"
        )),
        Remedy::JoinAsReplacement { inviters, own_name } => step(format!(
            "run `tidepost invite {own_name} --replace` at {}, and here `tidepost join` what that \
             prints; that gives a server its old grants, so skip any server that you had removed",
            first_few(inviters)
        )),
        Remedy::AddFormerKeys { keys } => {
            let quoted: Vec<_> = keys.iter().map(|key| format!("\"{key}\"")).collect();
            or(format!(
                "if it was this server's, put former_keys = [{}] at the top of \
                 tidepost.toml and reload",
                quoted.join(", ")
            ))
        }
        Remedy::ExpectOffline { .. } => step("if such waits are normal, give it --expect-offline"),

        Remedy::AskRelays { relays } => step(format!(
            "if that has happened, run `tidepost status` at {}, which needs both ends as peers",
            listed(relays)
        )),
        Remedy::SetVia { peer } => set_via(peer, cause),
        Remedy::MakeRelay { relay } => step(format!("run `tidepost peer set {relay} --relay`")),
        Remedy::AddRelay { relay } => {
            step(format!("run `tidepost peer add {relay} --key KEY --relay`"))
        }
        Remedy::GrantRead { relay, stream } => step(format!(
            "let a relay read {stream} and the like, with \
                          `tidepost peer set {relay} --read PATTERN`"
        )),
        Remedy::GrantReadLike { .. } => step(
            "its answers hold history, so if this stays, give the relays --read for all that it \
             copies",
        ),
        Remedy::NarrowRead { peer } => or(format!("narrow the --read of {peer}")),
        Remedy::ExchangeBundles { peer } => exchange_bundles(peer, cause),

        Remedy::Verify => match cause {
            Cause::BrokenStream { .. } => step(
                "`tidepost verify` says why; if it is a server's key, `tidepost peer set NAME \
                 --key KEY` is all that it takes",
            ),
            Cause::Damage { .. } => step("`tidepost verify` names the damage"),
            _ => step("run `tidepost verify`"),
        },
        Remedy::RepairDamage => match cause {
            Cause::Damage { .. } => and("`tidepost repair` mends a stream"),
            _ => and("`tidepost repair` what it names"),
        },
        Remedy::RepairFromFollower { .. } => step(
            "`tidepost repair STREAM --from PEER` takes that follower's history and keeps what \
             differs here as dead letters",
        ),
        Remedy::AcceptLoss { .. } => {
            and("`tidepost repair STREAM --accept-loss` goes on with the history here")
        }
        Remedy::RepairFromHost { stream } => step(format!(
            "`tidepost repair STREAM --from {}` here takes the host's, and keeps what differs as \
             dead letters",
            stream.host
        )),
        Remedy::RepairHostFrom { stream, follower } => step(format!(
            "to keep this copy's history, run `tidepost repair STREAM --from {follower}` \
             at {} first",
            stream.host
        )),
        Remedy::ListStreams => step("`tidepost streams` lists them"),
        Remedy::ListGaps => step("`tidepost streams --json` gives the versions"),
        Remedy::TrimPastGaps { .. } => {
            step("a gap cannot be filled, and a trim past it here ends this finding")
        }
        Remedy::ForceTrim { .. } => step(
            "`tidepost trim STREAM --before VERSION --force` trims now, and leaves a gap there",
        ),
    }
}

/// Says what there is to wait for.
fn wait(cause: &Cause) -> Clause {
    match cause {
        Cause::Recovering { .. } => {
            step("it ends by itself while the server runs and is not paused")
        }
        Cause::LinkDown(outage) => {
            step(format!("nothing yet, since it may be away for {}", age(outage.expect_offline)))
        }
        Cause::BrokenStream { .. } => step("its repair is under way"),
        Cause::RepairsAwaitPeer { .. } => step(
            "it goes on by itself; if it stays, check that the stream's host lets each relay \
             --read the stream",
        ),
        Cause::NoProgress { .. } => step("on a thin line a large delta takes time"),
        Cause::QueueFull { .. } | Cause::QueueNearlyFull { .. } => step("let it drain"),
        Cause::DirectLinkDown { .. } => step("nothing, unless that link should be up"),
        Cause::IndirectBacklog(IndirectBacklog {
            peer,
            path: IndirectPath::Relay { via, state },
            ..
        }) => match state {
            RelayPath::Open => step("it is on its way"),
            RelayPath::NoOnwardPath => step(format!("it goes on once {peer} meets its relay")),
            _ => step(format!(
                "it goes on with the next link to {}, or the next bundle",
                listed(via)
            )),
        },
        Cause::TrimBlockedByFollower { follower, .. }
        | Cause::StreamsFull(FullStreams { follower: Some(follower), .. }) => {
            step(format!("let {follower} catch up"))
        }
        _ => step("look again in a moment"),
    }
}

/// Words the advice to stop waiting for absent peers, for a server that is getting lost data back.
fn finish_recovery(cause: &Cause) -> Clause {
    let command = "`tidepost restore --finish`";
    step(match cause {
        Cause::Recovering { is_running: true, .. } => {
            format!("if a peer will not come, {command} goes on without what only that one holds")
        }
        Cause::RecoveryAwaitsDistantPeer { .. } => format!(
            "if it is a far relay that has never had one, it holds nothing to take back, so run \
             {command} once it alone is awaited"
        ),
        _ => format!("{command} goes on without what only those peers hold"),
    })
}

fn retry_peer(peer: &ServerName, cause: &Cause) -> Clause {
    let (verb, retry_in) = match cause {
        Cause::LinkStalled(outage) => ("resends", outage.retry_in),
        Cause::LinkDown(outage) => ("dials", outage.retry_in),
        Cause::RepeatedFault { retry_in: None, .. } => {
            return step(format!(
                "once the cause is mended, `tidepost peer retry {peer}` tries again now, or if \
                 {peer} dials, `peer retry` there"
            ));
        }
        Cause::RepeatedFault { retry_in, .. } => ("dials", *retry_in),
        _ => ("dials", None),
    };
    // Rounded up to a whole second, so that a try that is still to come is never "in 0s".
    let next_try = retry_in.map_or(String::new(), |wait| {
        format!(" (the next try is in {})", age(wait + Duration::from_millis(999)))
    });
    step(format!("`tidepost peer retry {peer}` {verb} now{next_try}"))
}

fn ask_peer(peer: &ServerName, cause: &Cause) -> Clause {
    let ask = format!("run `tidepost status` at {peer}");
    step(match cause {
        Cause::LinkStalled(_) => format!("{ask}, whose disk may hang"),
        Cause::NoProgress { .. } => format!("{ask}, which may be paused"),
        Cause::IndirectBacklog(_) => format!(
            "if it stays, {ask}, which must have this server as a peer, by its present key and \
             with --via"
        ),
        _ => ask,
    })
}

/// Words the advice to name a relay, a server that forwards traffic, on the way to `peer`.
fn set_via(peer: &ServerName, cause: &Cause) -> Clause {
    match cause {
        Cause::LinkDown(_) => or("be reached with --via"),
        Cause::UnusedRelay { .. } => or(format!("give {peer} another --via")),
        _ => step(format!(
            "name the first hop to it: `tidepost peer set {peer} --via RELAY`, and the same for \
             this server there"
        )),
    }
}

/// Words the advice to exchange bundles, the files that stand in for a connection, with `peer`.
fn exchange_bundles(peer: &ServerName, cause: &Cause) -> Clause {
    match cause {
        Cause::LinkDown(_) => after(" or ", "by bundle"),
        Cause::RecoveryAwaitsDistantPeer { route: Route::Bundle, .. } => step(
            "that takes three round trips or more, one for each question; go on until this note \
             has gone",
        ),
        Cause::RecoveryAwaitsDistantPeer { .. } => or("exchange bundles with it"),
        _ => step(format!(
            "carry `tidepost bundle export --for {peer} FILE` there, and import the bundle that \
             comes back"
        )),
    }
}

#[cfg(test)]
mod tests {
    use tidepost_wire::StreamRef;

    use super::*;

    #[test]
    fn commands_name_the_servers_of_their_remedies_and_never_a_stream() {
        let stream: StreamRef = "orders@north".parse().unwrap();
        let remedies = [
            Remedy::RepairHostFrom { stream: stream.clone(), follower: "south".parse().unwrap() },
            Remedy::RepairFromHost { stream: stream.clone() },
        ];
        let advice = advise(&remedies, &Cause::BrokenStream { stream });
        let commands: Vec<_> = advice.split('`').skip(1).step_by(2).collect();
        assert_eq!(
            commands,
            ["tidepost repair STREAM --from south", "tidepost repair STREAM --from north"]
        );
    }
}
