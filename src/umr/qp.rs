//! A QP of our own, connected to itself.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::doorbell::Doorbell;
use super::{CompletionQueue, Encoder, Error};
use crate::device::{self, Device};
use crate::wire::Completion;

/// Owns the QP, its CQ and its doorbell. Its ring goes to an [`Encoder`].
#[derive(Debug)]
pub(super) struct OwnQp {
    device: Arc<dyn Device>,
    qpn: u32,
    pub doorbell: Doorbell,
    cq: CompletionQueue,
    /// How the QP's destruction went, once it has been tried.
    destroyed: Option<Result<(), device::Error>>,
}

impl OwnQp {
    /// # Safety
    ///
    /// The encoder, the doorbell and `poll` are not used once the QP is destroyed or dropped.
    pub unsafe fn new(
        device: &Arc<dyn Device>,
        blocks: u32,
    ) -> Result<(Self, Encoder<'static>), Error> {
        let raw = device.create_queue(blocks)?;
        let (send, qpn) = (raw.send, raw.send.qpn);
        // SAFETY: the device keeps all of this valid until the QP is destroyed.
        let (doorbell, cq, encoder) = unsafe {
            let encoder = Encoder::from_raw(send.ring, qpn, 0, device.capabilities());
            (Doorbell::new(&send), CompletionQueue::new(raw.completions), encoder)
        };
        let qp = Self { device: device.clone(), qpn, doorbell, cq, destroyed: None };
        let mut encoder = encoder?;
        encoder.set_signatures(send.signatures);
        Ok((qp, encoder))
    }

    /// Frees the WQEs whose successes come next in the CQ, giving the device a turn if it is
    /// empty, and then takes the completion that follows: an error or nonsense, most likely.
    #[inline]
    pub fn poll_past_successes(&mut self, encoder: &mut Encoder<'_>) -> Option<Completion> {
        if self.cq.is_empty() {
            self.device.progress();
        }
        if !self.cq.is_empty() {
            self.cq.poll_successes(encoder);
        }
        self.cq.poll()
    }

    /// Takes the next completion that is there already.
    pub fn poll_ready(&mut self) -> Option<Completion> {
        self.cq.poll()
    }

    /// Takes the next completion, giving the device a turn if there is none.
    #[inline]
    pub fn poll(&mut self) -> Option<Completion> {
        self.cq.poll().or_else(|| {
            self.device.progress();
            self.cq.poll()
        })
    }

    /// Resets the QP, empties its CQ and starts `encoder` again at index 0.
    pub fn reset(&mut self, encoder: &mut Encoder<'_>) -> Result<(), device::Error> {
        // SAFETY: the queue is ours.
        unsafe { self.device.reset_queue(self.qpn) }?;
        while self.cq.poll().is_some() {}
        encoder.ring.restart();
        Ok(())
    }

    /// Destroys the QP. `Ok` confirms that none of its WQEs can still run.
    pub fn destroy(&mut self) -> Result<(), device::Error> {
        // SAFETY: the queue is ours, and the promise made to `new` keeps us off its memory.
        *self.destroyed.get_or_insert_with(|| unsafe { self.device.destroy_queue(self.qpn) })
    }
}

impl Drop for OwnQp {
    fn drop(&mut self) {
        // Owners of memory that the QP may touch have asked already.
        let _ = self.destroy();
    }
}
