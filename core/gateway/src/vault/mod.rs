//! Encrypts ("seals") secrets and payloads before they are stored. There is no I/O here.
//!
//! The master key seals one key for each tenant, and the tenant's key seals that tenant's secrets and payloads. Every
//! sealed value is bound to the row that it was sealed for, so a copy in another row cannot be opened.

mod master;
mod payloads;
mod sealing;
pub(crate) mod signature;

pub use self::master::MasterKey;
pub(crate) use self::{
    master::MasterKeys,
    payloads::{PayloadColumn, PayloadKey},
    sealing::{SealingKey, hmac},
};
