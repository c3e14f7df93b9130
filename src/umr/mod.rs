//! UMR work requests, and the queues that post them.

mod encoder;
mod error;
mod limits;
mod request;
mod ring;
mod transfer;
mod update;

pub use encoder::{DoorbellWrite, Encoder, Mark};
pub use error::Error;
pub use request::{Check, Request};
pub use transfer::Transfer;
pub use update::{Staged, Update};
