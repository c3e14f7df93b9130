//! The objects that C holds by number, so that a stale or foreign number is refused.

use std::sync::atomic::{AtomicU16, Ordering};

use crate::error::{Errno, Result};

/// An id is, from the top: 24 bits that count its place's uses, 16 for its table, and its place.
const PLACES: u64 = 1 << 24;
const USE: u64 = PLACES << 16;

#[derive(Debug)]
pub(crate) struct Ids<T> {
    name: &'static str,
    places: Vec<Place<T>>,
    /// The next id of the first vacant place, or 0.
    vacant: u64,
    table: u64,
}

#[derive(Debug)]
struct Place<T> {
    /// In a vacant place, what `Ids::vacant` was before.
    id: u64,
    object: Option<T>,
}

impl<T> Ids<T> {
    pub(crate) fn new(name: &'static str) -> Self {
        static TABLES: AtomicU16 = AtomicU16::new(1);
        // No table has the number 0, and so no id is 0.
        let table = u64::from(TABLES.fetch_add(1, Ordering::Relaxed).max(1)) * PLACES;
        Self { name, places: Vec::new(), vacant: 0, table }
    }

    pub(crate) fn len(&self) -> usize {
        self.places.iter().filter(|place| place.object.is_some()).count()
    }

    #[inline(always)]
    pub(crate) fn insert(&mut self, object: T) -> Result<u64> {
        let id = if self.vacant == 0 { self.grow()? } else { self.vacant };
        let place = &mut self.places[(id % PLACES) as usize];
        self.vacant = place.id;
        // A vacant place has nothing to drop.
        std::mem::forget(std::mem::replace(place, Place { id, object: Some(object) }));
        Ok(id)
    }

    #[cold]
    fn grow(&mut self) -> Result<u64> {
        let (name, index) = (self.name, self.places.len() as u64);
        if index == PLACES {
            return Err(Errno::new(libc::ENOSPC, format_args!("{PLACES} {name}s are the limit")));
        }
        self.places.push(Place { id: 0, object: None });
        Ok(self.table | index)
    }

    #[inline(always)]
    pub(crate) fn get(&self, id: u64) -> Result<&T> {
        let place = self.places.get((id % PLACES) as usize).filter(|place| place.id == id);
        place.and_then(|place| place.object.as_ref()).ok_or_else(|| unknown(self.name, id))
    }

    /// Hands an object to `change`, which gives back what the id stands for from now on, if
    /// anything.
    #[inline(always)]
    pub(crate) fn update(
        &mut self,
        id: u64,
        change: impl FnOnce(T) -> (Option<T>, Result),
    ) -> Result {
        let place = self.places.get_mut((id % PLACES) as usize).filter(|place| place.id == id);
        let taken = place.and_then(|place| Some((place.object.take()?, place)));
        let (object, place) = taken.ok_or_else(|| unknown(self.name, id))?;
        let (object, outcome) = change(object);
        match object {
            Some(object) => std::mem::forget(place.object.replace(object)),
            None => place.id = std::mem::replace(&mut self.vacant, id.wrapping_add(USE)),
        }
        outcome
    }
}

#[cold]
fn unknown(name: &str, id: u64) -> Errno {
    Errno::new(libc::ENOENT, format_args!("{name} {id:#x} has ended, or is not this mapper's"))
}
