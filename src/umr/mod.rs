//! UMR work requests, and the queues that post them.
//!
//! There are two ways in, the second built on the first:
//!
//! - The [`Encoder`] writes a [`Request`] into a ring that the caller drives. It needs neither
//!   `std` nor `alloc`, and leaves placement, chunk size, fence, check and fields to the caller.
//! - A `Queue` (a QP of our own) or a `DataQueue` (the caller's) takes a `Batch` of requests on
//!   keys. It tracks their states and tags, stages large tables and picks the fences.

mod encoder;
mod error;
mod lap;
mod limits;
mod request;
mod ring;
mod transfer;
mod update;

pub use encoder::{DoorbellWrite, Encoder};
pub use error::Error;
pub use request::{Check, Request};
pub use ring::Mark;
pub use transfer::Transfer;
pub use update::{Staged, Update};

#[cfg(feature = "std")]
mod batch;
#[cfg(feature = "std")]
mod completions;
#[cfg(feature = "std")]
mod data;
#[cfg(feature = "std")]
mod doorbell;
#[cfg(feature = "std")]
mod failures;
#[cfg(feature = "std")]
mod load;
#[cfg(feature = "std")]
mod loopback;
#[cfg(feature = "std")]
mod nic;
#[cfg(feature = "std")]
mod probe;
#[cfg(feature = "std")]
mod qp;
#[cfg(feature = "std")]
mod queue;
#[cfg(feature = "std")]
mod recovery;
#[cfg(feature = "std")]
mod sender;
#[cfg(feature = "std")]
mod staging;
#[cfg(feature = "std")]
mod token;
#[cfg(feature = "std")]
mod undo;
#[cfg(feature = "mlx5dv")]
mod verbs;

#[cfg(feature = "mlx5dv")]
pub use verbs::VerbsRequest;

#[cfg(feature = "std")]
pub(crate) use encoder::within;
#[cfg(feature = "std")]
pub use {
    batch::Batch,
    completions::CompletionQueue,
    data::DataQueue,
    loopback::Loopback,
    nic::{Nic, Support},
    queue::{Queue, QueueConfig, QueueStats},
    sender::Sends,
    token::Token,
};
