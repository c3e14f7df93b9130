//! A ConnectX for any verbs program: `LD_PRELOAD=libmlx5_umr_preload.so PROGRAM`.
//!
//! The library answers the kernel interface of unmodified libibverbs and libmlx5, and puts
//! [`mlx5_umr::sim`] behind it as the device `mlx5_0`. `docs/model.md` has its settings and limits.

mod abi;
mod call;
mod controls;
mod engine;
mod firmware;
mod hooks;
mod kernel;
mod memory;
mod port;
mod qp;
mod settings;
mod sysfs;

use controls::lock;
use kernel::count_objects;

/// The VFIO stand-in shares the controls, the engine, the firmware and the settings, but for this.
const PRIVILEGED: bool = false;
