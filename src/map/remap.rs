//! Changing a live mapping, under the same key.
#![allow(unsafe_code)]

use std::time::Instant;

use super::scatter::READ_ONLY;
use super::slot::{Keys, Phase, Posted};
use super::{Direction, Error, Format, Mapper, Mapping, Options, Plan, Refused, Scatter};
use crate::wire::{Access, Mode};

impl Mapper {
    /// Points a mapping's key at `list`, waits for the device, and gives the old list back.
    ///
    /// The new list must fit the key that the mapping has, in mode and in size; to leave the most
    /// open, make the mapping as [`Format::Klm`]. If it does not, it comes back with the error and
    /// the mapping works as before. If the device fails or the deadline passes, the error comes
    /// with an empty list: the mapping has failed, and unmapping it gives the buffers of both.
    pub fn remap(
        &mut self,
        mapping: &Mapping,
        list: Scatter,
        deadline: Instant,
    ) -> Result<Scatter, Refused<Scatter>> {
        let index = self.ledger.index(&mapping.0);
        let plan = self.wait(mapping, deadline).and_then(|_| self.plan_for_key(index, &list));
        let plan = match plan {
            Ok(plan) => plan,
            Err(error) => return Err(Refused::new(error, list)),
        };

        let (before, mut addr) = (self.queue.everything(), 0);
        let posted = self.queue.post(|batch| {
            // SAFETY: unless the device hears nothing of it, the slot gets the list.
            unsafe { self.ledger.reload(index, &plan, list.fragments(), batch) }.map(|at| addr = at)
        });
        if let (Err(error), true) = (posted, self.queue.everything() == before) {
            return Err(Refused::new(error, list));
        }

        let outcome = posted.and_then(|token| self.queue.wait(token, deadline));
        let slot = &mut self.ledger.slots[index];
        let old = slot.list.replace(list).unwrap_or_default();
        (slot.plan, slot.window.addr, slot.window.len) = (plan, addr, plan.len);
        match outcome {
            Ok(()) => Ok(old),
            Err(error) => {
                slot.fail(error);
                slot.posted = Posted::Dedicated(self.queue.everything());
                slot.displaced = Some(Box::new(old));
                Err(Refused::new(error, Scatter::new()))
            }
        }
    }

    fn plan_for_key(&mut self, index: usize, list: &Scatter) -> Result<Plan, Error> {
        let (spec, options) = (*self.only_key(index)?, self.ledger.slots[index].options);
        let format = match spec.mode {
            Mode::Mtt => Format::Mtt,
            Mode::Ksm => Format::Ksm,
            Mode::Klm => Format::Klm,
        };
        let max_blocks = self.queue.max_table_blocks();
        let plan =
            self.ledger.plan(list.fragments(), Some(list), options.format(format), max_blocks)?;
        Ok(match spec.mode {
            // The slot size is the key's, and the table checks the list against it.
            Mode::Ksm => {
                let entries = plan.len.div_ceil(1 << spec.page_shift) as usize;
                Plan { entries, page_shift: Some(spec.page_shift), ..plan }
            }
            _ => Plan { keys: 1, ..plan },
        })
    }

    /// Gives a ready mapping the rights of another direction. It is ready again once
    /// [`poll`](Self::poll) or [`wait`](Self::wait) says so.
    pub fn redirect(&mut self, mapping: &Mapping, direction: Direction) -> Result<(), Error> {
        let index = self.ledger.index(&mapping.0);
        if self.poll(mapping)?.is_pending() {
            return Err(Error::Pending);
        }
        self.only_key(index)?;
        let (slot, access) = (&mut self.ledger.slots[index], direction.access());
        if slot.list.as_ref().is_some_and(|list| !list.allows(access & Access::LOCAL_WRITE)) {
            return Err(READ_ONLY);
        }
        // SAFETY: the slot keeps the key and the list, and `exposed` keeps slices from a peer.
        let token = self
            .queue
            .post(|batch| unsafe { batch.set_access(&mut slot.keys.pooled()[0], access) })?;
        slot.exposed |= access;
        (slot.options, slot.posted) =
            (Options { direction, ..slot.options }, Posted::Dedicated(token));
        Ok(())
    }

    fn only_key(&self, index: usize) -> Result<&crate::wire::KeySpec, Error> {
        let slot = &self.ledger.slots[index];
        match (slot.phase, &slot.keys) {
            (Phase::Mapped, Keys::One(key)) => Ok(key.spec()),
            _ => Err(Error::Unfit("only a mapping with exactly one key of its own can be changed")),
        }
    }
}
