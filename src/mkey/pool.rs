//! Free keys, in classes by mode, slot size and capacity.

use std::collections::VecDeque;

use super::Mkey;
use crate::wire::{KeySpec, Mode};

/// The keys of one thread. Taking and giving back allocate nothing and call no firmware.
#[derive(Debug, Default)]
pub(crate) struct Pool {
    /// By mode and slot size, then from small to large.
    classes: Vec<Class>,
    /// The kinds of key that were asked for in vain since the last upkeep.
    missed: [Option<KeySpec>; 8],
    starved: bool,
}

#[derive(Debug)]
struct Class {
    spec: KeySpec,
    kind: u16,
    /// Oldest first, so that an rkey comes round again as late as it can.
    free: VecDeque<Mkey>,
    /// The keys that exist, free or not.
    total: usize,
    /// Upkeep keeps at least this many.
    floor: usize,
    /// The fewest free keys since the last upkeep: so many were never needed.
    idle: usize,
}

/// What a key must share with a request: its mode, and for KSM its slot size.
#[inline]
fn kind(spec: &KeySpec) -> u16 {
    u16::from_be_bytes([spec.mode as u8, if spec.mode == Mode::Ksm { spec.page_shift } else { 0 }])
}

impl Class {
    #[inline]
    fn suits(&self, need: &KeySpec) -> bool {
        self.spec.entries >= need.entries && self.kind == kind(need)
    }
}

impl Pool {
    /// Takes the oldest free key of the smallest class that suits `need`.
    #[inline(always)]
    pub fn take(&mut self, need: &KeySpec) -> Option<Mkey> {
        let found = self.classes.iter_mut().find(|it| it.suits(need) && !it.free.is_empty());
        let Some(class) = found else {
            self.note_miss(*need);
            return None;
        };
        class.idle = class.idle.min(class.free.len() - 1);
        class.free.pop_front()
    }

    /// Whether `take` would succeed. If not, that counts as a miss too.
    #[inline]
    pub fn has(&mut self, need: &KeySpec) -> bool {
        let found = self.classes.iter().any(|class| class.suits(need) && !class.free.is_empty());
        if !found {
            self.note_miss(*need);
        }
        found
    }

    #[cold]
    fn note_miss(&mut self, need: KeySpec) {
        self.starved = true;
        let class = Some(Self::class_for(need));
        if let Some(note) = self.missed.iter_mut().find(|note| note.is_none() || **note == class) {
            *note = class;
        }
    }

    /// Capacities are powers of two from one block up, as in Linux's key cache.
    fn class_for(need: KeySpec) -> KeySpec {
        let entries = need.entries.max(need.mode.block_entries() as u32);
        KeySpec { entries: entries.checked_next_power_of_two().unwrap_or(entries), ..need }
    }

    #[inline]
    fn class_of(&mut self, key: &Mkey) -> &mut Class {
        let spec = key.spec();
        self.classes.iter_mut().find(|class| class.suits(spec)).expect("the key is this pool's")
    }

    /// Gives back a key that the device has confirmed to be free.
    #[inline(always)]
    pub fn give(&mut self, key: Mkey) {
        self.starved = false;
        self.class_of(&key).free.push_back(key);
    }

    /// Notes that a key will not come back.
    pub fn write_off(&mut self, key: &Mkey) {
        self.class_of(key).total -= 1;
    }

    /// Whether some class has run dry, and has had no key back since.
    #[inline]
    pub fn is_starved(&self) -> bool {
        self.starved
    }

    /// The free keys that suit `need`.
    pub fn available(&self, need: &KeySpec) -> usize {
        self.classes.iter().filter(|class| class.suits(need)).map(|class| class.free.len()).sum()
    }

    /// Adds `count` keys that suit `need`. With `keep`, upkeep does not trim them.
    pub fn grow<E>(
        &mut self,
        need: KeySpec,
        count: usize,
        keep: bool,
        create: impl Fn(KeySpec) -> Result<Mkey, E>,
    ) -> Result<(), E> {
        let spec = Self::class_for(need);
        let order = |spec: &KeySpec| (kind(spec), spec.entries);
        let found = self.classes.binary_search_by_key(&order(&spec), |class| order(&class.spec));
        let at = found.unwrap_or_else(|at| {
            self.classes.insert(
                at,
                Class {
                    spec,
                    kind: kind(&spec),
                    free: VecDeque::new(),
                    total: 0,
                    floor: 0,
                    idle: 0,
                },
            );
            at
        });
        let added = self.classes[at].add(count, keep, &create);
        // A class that never had a key may have a spec that the device refuses.
        self.classes.retain(|class| class.total + class.floor > 0);
        added
    }

    /// Doubles the classes that ran dry and makes up for keys written off. Of the keys that lay
    /// unused since the last upkeep, it destroys half, down to the reserved number.
    pub fn upkeep<E>(&mut self, create: impl Fn(KeySpec) -> Result<Mkey, E>) -> Result<(), E> {
        let missed = std::mem::take(&mut self.missed);
        for class in &mut self.classes {
            let surplus = class.idle.div_ceil(2).min(class.total.saturating_sub(class.floor));
            class.free.drain(..surplus);
            class.total -= surplus;
            class.add(class.floor.saturating_sub(class.total), false, &create)?;
            class.idle = class.free.len();
        }
        for need in missed.into_iter().flatten() {
            let same = self.classes.iter().find(|class| class.suits(&need) && class.total > 0);
            let count = same.filter(|it| it.spec.entries == need.entries).map_or(1, |it| it.total);
            self.grow(need, count, false, &create)?;
        }
        Ok(())
    }
}

impl Class {
    fn add<E>(
        &mut self,
        count: usize,
        keep: bool,
        create: &impl Fn(KeySpec) -> Result<Mkey, E>,
    ) -> Result<(), E> {
        for _ in 0..count {
            let key = create(self.spec)?;
            // Room for every key of the class, so that giving one back never allocates.
            self.free.reserve(self.total + 1 - self.free.len());
            self.free.push_back(key);
            self.total += 1;
            self.floor += usize::from(keep);
        }
        Ok(())
    }
}
