//! The C interface of [`mlx5_umr`]. `include/mlx5_umr.h` is generated from this crate.
//!
//! Every function that can fail returns 0 or a positive `errno` value, as verbs do, and leaves a
//! message for [`mlx5_umr_last_error`]. None unwinds.
//!
//! # Safety
//!
//! The same holds for every function. Each pointer is null, which is refused unless the function
//! gives it a meaning, or points to what its type says; a handle has not been destroyed. No other
//! thread uses a handle during the call, unless it is a [`Nic`]. What more a function takes on
//! trust, its own description says.
#![expect(clippy::missing_safety_doc, reason = "the crate's description has the common contract")]

mod argument;
mod config;
mod error;
mod handle;
mod ids;
mod key;
mod mapper;
mod mapper_qp;
mod nic;
mod qp;
mod queue;
mod request;
mod token;

pub use config::*;
pub use error::mlx5_umr_last_error;
pub use key::*;
pub use mapper::*;
pub use mapper_qp::*;
pub use nic::*;
pub use qp::*;
pub use queue::*;
pub use request::*;
pub use token::Token;
