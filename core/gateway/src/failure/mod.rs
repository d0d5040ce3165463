//! The forms of an error besides the internal [`Error`](crate::base::Error).
//!
//! - [`CallError`] is the error of a tool call. It cannot be built without saying whether the call may have been sent.
//! - [`Failure`] is what the API shows.
//! - [`StoredFailure`] is what Postgres holds. It is a released format, so the other two can change without it.

mod call_error;
mod shown;
mod stored;

pub(crate) use self::stored::StoredFailure;
pub use self::{
    call_error::{CallError, Dispatch},
    shown::Failure,
};
