//! What this server knows as part of the mesh, and the calculation of which data each destination
//! still lacks.
//!
//! The mesh replicates through relays (servers that store and forward) and bundles (files). Its
//! data is divided into subjects. A subject is one ordered sequence: a stream's history, or the
//! writes or replies from one server to another.
//!
//! - `mesh_state` has [`MeshState`], which owns the parts that `routing`, `storage` and `endpoint`
//!   define, and carries a change in one part to the others.
//! - `needs` computes each [`Need`]: a destination, and the place after which it lacks a subject.
//! - `dirty` has [`DirtySubjects`], the work list of subjects whose stored data or needs have
//!   changed.
//!
//! This state outlives every connection. The state of one connection is in `channel`, which learns
//! of changes here through [`ChannelUpdates`]. The folder writes the store's open transaction and
//! the queues of paired peers, and sends nothing. Another server's need must come only from what it
//! and the data's source have signed, so that no relay can make data be dropped early. Of the mesh,
//! the folder imports `routing`, `storage` and `endpoint`.

mod dirty;
mod mesh_state;
mod needs;

pub(crate) use self::dirty::DirtySubjects;
pub(crate) use self::mesh_state::{ChannelUpdates, MeshState};
pub(crate) use self::needs::Need;
