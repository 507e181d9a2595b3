//! Moves the deadline of a stream that expires, each time that the stream is written or read.
//!
//! This runs at the stream's *host*, the one server that orders its writes. The host also records
//! which peers have used a stream that expires when idle, so that it can ask them for unreported
//! reads and writes before it deletes the stream. The deleting itself is in `maintenance`. A
//! deadline only moves later. No write's outcome depends on anything written here, so this file may
//! use the clock although `applied`, which must be deterministic, calls it.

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

/// Takes note that the server `user` writes or reads a stream hosted here. `life` has the stream's
/// settings, and nothing is written unless it has an expiry.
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

/// Takes note that a client of the server `reader` has read a stream hosted here, if that exists.
pub(crate) fn note_read(
    tables: &mut HostTables,
    env: &Env,
    stream: &StreamName,
    reader: &ServerName,
) -> Result<()> {
    let Some(life) = tables.stream_state(&stream.at(env.name()))?.life else { return Ok(()) };
    note_use(tables, env, stream, &life, reader)
}

/// The peers that have used a stream which has a deadline, each with the time of its last use.
///
/// Version 0.1.0 recorded no users, so for its streams every peer with a grant counts as one.
pub(crate) fn users_of(
    store: &Store,
    env: &Env,
    stream: &StreamName,
) -> Result<BTreeMap<ServerName, SteadyTime>> {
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

/// Records a use of a stream that expires when idle. It must be called before the deadline is set,
/// because it knows a new stream by its having none.
fn note_user(
    tables: &mut HostTables,
    env: &Env,
    stream: &StreamName,
    user: &ServerName,
) -> Result<()> {
    let is_new = tables.deadline(stream)?.is_none();
    let is_remote = user != env.name();
    if !is_new && !is_remote {
        return Ok(());
    }
    // A new stream gets a row even with no user in it, which tells it from a stream of 0.1.0.
    let mut users = if is_new { BTreeMap::new() } else { users_of(tables, env, stream)? };
    if is_remote {
        users.insert(user.clone(), env.steady());
    }
    tables.set_stream_users(stream, &users);
    Ok(())
}
