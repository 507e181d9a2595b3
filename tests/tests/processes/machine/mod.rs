//! What the machine around a server does to it: users and modes, files that vanish, crowds of clients, and full pipes.

mod connections;
mod memory;
mod outputs;
mod packages;
