//! Any scatter list under one memory key, on NVIDIA ConnectX NICs.
#![cfg_attr(not(feature = "std"), no_std)]
#![deny(unsafe_code)]

#[cfg(feature = "std")]
pub mod device;
pub mod mtt;
#[cfg(feature = "sim")]
pub mod sim;
pub mod umr;
pub mod wire;
