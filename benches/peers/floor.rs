//! What nothing can beat: copying the finished bytes, and ringing.

use std::hint::black_box;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use mlx5_umr::wire::{Block, TABLE_ALIGN};

use crate::report::{Side, timed};
use crate::rig::ROUND;

#[inline(always)]
fn memcpy(to: &mut [Block], from: &[Block]) {
    to.copy_from_slice(from);
}

/// `memcpy` alone can be many times too slow on unlucky alignments.
#[inline(always)]
fn vector_copy(to: &mut [Block], from: &[Block]) {
    for (to, from) in to.iter_mut().zip(from) {
        *to = *from;
        // SAFETY: it is empty. It keeps the compiler from making this loop a `memcpy`.
        unsafe { std::arch::asm!("", options(nostack, preserves_flags)) };
    }
}

/// Runs `work` with the vectors that our own kernels use.
#[inline(always)]
fn widest(work: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn avx2(work: impl FnOnce()) {
            work();
        }
        // SAFETY: just detected.
        return unsafe { avx2(work) };
    }
    work();
}

#[inline(always)]
fn flush_writes() {
    // SAFETY: a barrier changes nothing.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("sfence", options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("dsb st", options(nostack, preserves_flags));
    }
}

/// A round of WQEs of `blocks` into a ring the size of ours, `batch` to a doorbell.
pub fn post(blocks: usize, batch: usize) -> Vec<Side<'static>> {
    fn side(
        blocks: usize,
        batch: usize,
        copy: impl Fn(&mut [Block], &[Block]) + 'static,
    ) -> Side<'static> {
        const RING: usize = 4096;
        let (mut ring, wqe) = (vec![Block::ZERO; RING + blocks], vec![Block([1; 64]); blocks]);
        let (record, register, mut head) = (AtomicU32::new(0), AtomicU64::new(0), 0);
        Box::new(move || {
            timed(|| {
                widest(
                    #[inline(always)]
                    || {
                        for _ in 0..ROUND / batch {
                            for _ in 0..batch {
                                copy(&mut ring[head % RING..][..blocks], &wqe);
                                head += blocks;
                            }
                            record.store((head as u32).to_be(), Relaxed);
                            flush_writes();
                            register.store(head as u64, Relaxed);
                            flush_writes();
                        }
                    },
                );
                black_box((&ring, &record, &register));
            })
        })
    }
    vec![side(blocks, batch, memcpy), side(blocks, batch, vector_copy)]
}

/// `count` tables of `blocks`, one after the other into staging.
pub fn tables(blocks: usize, count: usize) -> Vec<Side<'static>> {
    fn side(
        blocks: usize,
        count: usize,
        copy: impl Fn(&mut [Block], &[Block]) + 'static,
    ) -> Side<'static> {
        let stride = blocks.next_multiple_of(TABLE_ALIGN / size_of::<Block>());
        let (mut staging, table) =
            (vec![Block([2; 64]); stride * count], vec![Block([1; 64]); blocks]);
        Box::new(move || {
            timed(|| {
                widest(
                    #[inline(always)]
                    || staging.chunks_mut(stride).for_each(|to| copy(&mut to[..blocks], &table)),
                );
                black_box(&staging);
            })
        })
    }
    vec![side(blocks, count, memcpy), side(blocks, count, vector_copy)]
}
