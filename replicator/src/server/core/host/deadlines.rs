//! Recording each use of a stream that expires, which moves its deadline.

use std::collections::BTreeMap;
use std::time::Duration;

use tidepost_queues::{HostTables, Result, SteadyTime, Store};
use tidepost_wire::{Expiry, Life, Pattern, ServerName, StreamName};

use crate::server::core::base::Env;

/// When a stream expires if it is not used after this moment, and the wall clock is not stepped.
pub(crate) fn deadline_from_now(env: &Env, expiry: Expiry) -> SteadyTime {
    env.steady().after(match expiry {
        Expiry::Idle { seconds } => Duration::from_secs(seconds),
        Expiry::At(time) => time.since(env.now.wall),
    })
}

/// Takes note that `user` writes or reads a stream hosted here now. No verdict depends on it, so it may use the clock.
pub(crate) fn note_use(
    tables: &mut HostTables,
    env: &Env,
    stream: &StreamName,
    life: &Life,
    user: &ServerName,
) -> Result<()> {
    let Some(expiry) = life.expiry else { return Ok(()) };
    if matches!(expiry, Expiry::Idle { .. }) {
        note_user(tables, env, stream, user)?;
    }
    tables.extend_deadline(stream, deadline_from_now(env, expiry))
}

/// Takes note of a read.
pub(crate) fn note_read(tables: &mut HostTables, env: &Env, stream: &StreamName, reader: &ServerName) -> Result<()> {
    let life = tables.stream_state(&stream.at(env.name()))?.life;
    life.map_or(Ok(()), |life| note_use(tables, env, stream, &life, reader))
}

/// The users of a stream that has a deadline. 0.1.0 recorded none, so any peer with a grant may have used its streams.
pub(crate) fn users_of(store: &Store, env: &Env, stream: &StreamName) -> Result<BTreeMap<ServerName, SteadyTime>> {
    if let Some(recorded) = store.stream_users(stream)? {
        return Ok(recorded);
    }
    let mut users = BTreeMap::new();
    for (name, peer) in &env.settings.peers {
        let granted = [&peer.grants.read, &peer.grants.append, &peer.grants.write];
        if granted.into_iter().any(|patterns| Pattern::any_matches(patterns, stream)) {
            users.insert(name.clone(), SteadyTime::default());
        }
    }
    Ok(users)
}

/// Records a use of a stream that expires when idle. To be called before its deadline is set.
fn note_user(tables: &mut HostTables, env: &Env, stream: &StreamName, user: &ServerName) -> Result<()> {
    let is_new = tables.deadline(stream)?.is_none();
    let is_remote = user != env.name();
    if !is_new && !is_remote {
        return Ok(());
    }
    // A new stream gets a record even with no user in it, which tells it from a stream of 0.1.0.
    let mut users = if is_new { BTreeMap::new() } else { users_of(tables, env, stream)? };
    if is_remote {
        users.insert(user.clone(), env.steady());
    }
    tables.set_stream_users(stream, &users);
    Ok(())
}
