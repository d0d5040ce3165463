//! Adapters for model providers: a [`Prompt`] goes in, text streams out, and a whole [`Turn`] comes back.
//!
//! - A turn keeps the provider's own form beside the common one, so reasoning and signatures go back unchanged.
//! - A turn that is cut off is an [`Error`], never a shorter turn. An error says whether to try again, and when.
//! - A request that is refused over one tool or one part of the transcript is [repaired](Repair) and sent again.
//! - A turn always has a count of its tokens. What the provider has not counted is estimated, and marked so.
//! - Keys come only from the caller, never from the environment.

mod adapter;
mod anthropic;
mod error;
mod gauge;
mod mask;
mod meter;
mod openai_chat;
mod openai_responses;
mod prompt;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod properties;
mod provider;
mod repair;
mod schema;
mod text_mode;
mod transcript;

pub use error::Error;
pub use meter::Meter;
pub use prompt::Prompt;
pub use provider::{Delta, Kind, Provider};
pub use repair::Repair;
pub use text_mode::TextMode;
pub use transcript::{Message, Part, Stop, Tool, ToolCall, ToolResult, Turn, Usage};
