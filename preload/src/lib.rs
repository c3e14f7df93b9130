//! A ConnectX for any verbs program: `LD_PRELOAD=libmlx5_umr_preload.so PROGRAM`.
//!
//! The library answers the kernel interface of unmodified libibverbs and libmlx5, and puts
//! [`mlx5_umr::sim`] behind it as the device `mlx5_0`. `docs/model.md` has its settings and limits.
//! The functions here let a test or benchmark control the card; find them with `dlsym`.

mod abi;
mod call;
mod engine;
mod firmware;
mod hooks;
mod kernel;
mod memory;
mod port;
mod qp;
mod settings;
mod sysfs;

use std::sync::atomic::Ordering;
use std::sync::{Mutex, MutexGuard, PoisonError};

use mlx5_umr::sim::Fault;

use crate::engine::CARD;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Puts the device's thread to sleep. It runs no WQE after this returns.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5_umr_sim_pause() {
    engine::set_paused(true);
}

/// Wakes the device's thread.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5_umr_sim_resume() {
    engine::set_paused(false);
}

/// Runs what has been posted, on the caller's thread, and returns the number of WQEs.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5_umr_sim_run() -> u64 {
    engine::run()
}

/// Counts the open contexts and all their objects.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5_umr_sim_objects() -> u64 {
    kernel::count_objects()
}

/// Counts the calls that the kernel has had.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5_umr_sim_calls() -> u64 {
    call::CALLS.load(Ordering::SeqCst)
}

/// Makes the `nth` kernel call from now fail with `EIO`. 1 is the next, and 0 is none.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5_umr_sim_fail_call(nth: u64) {
    call::FAILING.store(mlx5_umr_sim_calls().saturating_add(nth), Ordering::SeqCst);
}

/// Makes the `nth` WQE from now fail. 1 is the next, and 0 is none.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5_umr_sim_fail_wqe(nth: u64) {
    CARD.clear_faults();
    if let Some(before) = nth.checked_sub(1) {
        CARD.inject_after(before, Fault::WqeError);
    }
}

/// Counts what the model has refused or flagged.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5_umr_sim_violations() -> u64 {
    CARD.stats().violations
}
