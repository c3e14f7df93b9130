//! The dedicated UMR queue.

use std::ffi::{c_int, c_uint};
use std::task::Poll;

use mlx5_umr::umr;

use crate::argument::{self, deadline, output};
use crate::error::{Errno, call};
use crate::handle::{self, Kind};
use crate::request::{MIXED, add_requests, specialised};
use crate::{Config, Nic, Request, Token};

/// A QP of ours that carries nothing but UMRs, with its CQ. It recovers from errors by itself.
#[derive(Debug)]
pub struct Queue(umr::Queue);

impl Kind for Queue {
    const NAME: &str = "queue";
    const MARK: u32 = u32::from_be_bytes(*b"Uque");
}

/// Brings up a queue. `config` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_umr_queue_create(
    nic: *const Nic,
    config: *const Config,
    queue: *mut *mut Queue,
) -> c_int {
    // SAFETY: the caller's promise.
    call(|| unsafe {
        handle::create(queue, || {
            Ok(Queue(umr::Queue::new(Nic::get(nic)?, &Config::read(config)?.queue)?))
        })
    })
}

/// For `mlx5_umr_queue_post`: asks for no CQE. Waiting for the token asks for one then.
pub const MLX5_UMR_POST_UNSIGNALLED: c_uint = 1;

/// Posts all the requests under one doorbell, or none of them. It never waits: after `EAGAIN`,
/// wait for an earlier token and post again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_umr_queue_post(
    queue: *mut Queue,
    requests: *mut Request,
    count: usize,
    flags: c_uint,
    token: *mut Token,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { specialised!(post(queue, requests, count, flags, token)) }
}

#[inline(never)]
unsafe extern "C" fn post<const OP: u32, const ONE: bool>(
    queue: *mut Queue,
    requests: *mut Request,
    count: usize,
    flags: c_uint,
    token: *mut Token,
) -> c_int {
    // SAFETY: the caller's promise.
    call(|| unsafe {
        handle::with(queue, |Queue(queue)| {
            let flags = argument::flags("flags", flags, MLX5_UMR_POST_UNSIGNALLED)?;
            let (token, mut batch) = (output("token", token)?, queue.batch());
            if let Err(errno) = add_requests::<OP, ONE>(&mut batch, requests, count) {
                drop(batch);
                // The poll may be what empties the queue, so only a trial after it can tell.
                return Err(errno.unless_hopeless(move || {
                    queue.poll(queue.everything()).is_ready()
                        && add_requests::<MIXED, false>(&mut queue.batch(), requests, count)
                            .is_err_and(Errno::is_again)
                }));
            }
            token.write(Token::new(match flags {
                0 => batch.ring(),
                _ => batch.ring_unsignalled(),
            }?));
            Ok(())
        })
    })
}

/// Says how a token's requests ended, and frees their room. With a `timeout_ms` of 0 it polls, and
/// may return `EINPROGRESS`. After `ETIMEDOUT` the requests may still run, and the token holds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_umr_queue_wait(
    queue: *mut Queue,
    token: *const Token,
    timeout_ms: u32,
) -> c_int {
    // SAFETY: the caller's promise.
    call(|| unsafe {
        handle::with(queue, |Queue(queue)| {
            let token = Token::read(token)?;
            match queue.poll(token) {
                Poll::Ready(outcome) => Ok(outcome?),
                Poll::Pending if timeout_ms == 0 => Err(Errno::PENDING),
                Poll::Pending => Ok(queue.wait(token, deadline(timeout_ms))?),
            }
        })
    })
}

/// Destroys a queue. 0 confirms that none of its requests can still run. If the device refuses,
/// the handle is gone all the same.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5_umr_queue_destroy(queue: *mut Queue) -> c_int {
    // SAFETY: the caller's promise.
    call(|| Ok(unsafe { handle::destroy(queue, |_| Ok(())) }?.0.shut_down()?))
}
