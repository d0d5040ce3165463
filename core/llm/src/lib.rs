//! Adapters for model providers: a [`Prompt`] goes in, text streams out, and a whole [`Turn`] comes back.
//!
//! - A turn keeps the provider's own JSON beside the common form, so reasoning and signatures are sent back unchanged.
//! - A stream that is cut off gives an [`Error`], never a shorter turn. The error says whether and when to retry.
//! - If a provider refuses a request because of one tool or one part of the transcript, the request is
//!   [repaired](Repair) and sent again.
//! - A turn always has token counts. Counts that the provider does not give are estimated, and marked as estimates.
//! - Keys come only from the caller, never from the environment.

mod adapter;
mod anthropic;
mod cache;
mod error;
mod mask;
mod memory;
mod meter;
mod openai_chat;
mod openai_responses;
mod output_format;
pub mod params;
mod prompt;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod properties;
mod provider;
mod repair;
mod schema;
mod text_mode;
mod transcript;

pub use error::{Cause, Error};
pub use memory::MAX_TURN_BYTES;
pub use meter::TokenMeter;
pub use prompt::Prompt;
pub use provider::{Delta, Kind, MAX_CALLS_PER_TURN, Provider};
pub use repair::Repair;
pub use text_mode::TextMode;
pub use transcript::{Message, Part, Reasoning, Stop, Tool, ToolCall, ToolResult, Turn, Usage};
