//! Toolsets: servers that are made of other servers' tools.
//!
//! A toolset has no session and no cached list. Its list is put together from its sources' lists (`listing`), so it
//! follows them. A call of one of its tools is a call of the source's tool, with a `Permit` that names the way there
//! (`resolve`). On that way, each toolset changes the tool's definition (`definition`) and the arguments (`arguments`).

mod arguments;
mod check;
mod declared;
mod definition;
mod listing;
mod resolve;

pub(super) use self::resolve::Choices;
pub(crate) use self::{
    arguments::{fix_arguments, is_hidden_argument, without_hidden_arguments},
    declared::DeclaredArguments,
    definition::{ensure_toolsets_pins_allow, offered_definition},
    listing::Deadlines,
};
