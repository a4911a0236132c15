//! The real binaries between hosts. It is one program, so that the machines boot once.

mod delivery;
mod deployment;
mod faults;
mod insight;
mod messaging;
mod security;
mod unicast;
