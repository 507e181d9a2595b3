//! The mesh's state apart from its channels, and the questions that are answered from all of it.
//!
//! This folder puts `routing`, `storage` and `endpoint` together, and works out who needs what.

mod dirty;
mod mesh_state;
mod needs;

pub(crate) use self::dirty::DirtySubjects;
pub(crate) use self::mesh_state::{ChannelUpdates, MeshState};
pub(crate) use self::needs::Need;
