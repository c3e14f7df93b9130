//! A key in the device, and what we believe of it.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::device::{self, Device};
use crate::wire::{Access, Key, KeySpec, Mode};

/// A memory key that UMRs can point at one list after another. Dropping it destroys it.
///
/// Its state is the one that it will have once the requests posted for it have run. When one of
/// them fails, the queue makes the key free if it can; invalidate it before using it again.
#[derive(Debug)]
pub struct Mkey(Arc<Inner>);

/// On the heap, so that an open batch can still take back a change after the key has moved.
/// The `Arc` is never cloned: unlike a `Box`, moving it leaves other pointers valid.
///
/// The 32 bytes that a post reads come first, and are aligned so that they cost one cache miss.
#[derive(Debug)]
#[repr(C, align(32))]
struct Inner {
    state: StateCell,
    /// The entries that the table holds.
    capacity: usize,
    device: Arc<dyn Device>,
    spec: KeySpec,
    destroyed: bool,
}

/// A key's value and mode, whether it is live, and the rare rights that it has ever had.
///
/// The value is in the high half with its bytes swapped. That is how a WQE wants it, and it puts
/// the tag on top, where it wraps by itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct State(u64);

impl State {
    /// The rights that a UMR states only for keys that have had them.
    pub const RARE: Access =
        Access::ATOMIC.union(Access::RELAXED_WRITE).union(Access::RELAXED_READ);
    const LIVE: u64 = 1;

    #[inline]
    fn new(key: Key, mode: Mode) -> Self {
        Self(u64::from(key.0).swap_bytes() | (mode as u64) << 1)
    }

    /// In one comparison: whether the key is free, is of this mode, and never had a rare right.
    #[inline]
    pub fn is_plain_and_free(self, mode: Mode) -> bool {
        self.0 as u32 == Self::new(Key(0), mode).0 as u32
    }

    #[inline]
    pub fn rare_rights(self) -> Access {
        Access::from_bits_retain(self.0 as u16) & Self::RARE
    }

    #[inline]
    pub fn granting(self, access: Access) -> Self {
        Self(self.0 | u64::from((access & Self::RARE).bits()))
    }

    #[inline]
    pub fn key(self) -> Key {
        Key(((self.0 >> 32) as u32).swap_bytes())
    }

    #[inline]
    pub fn is_live(self) -> bool {
        self.0 & Self::LIVE != 0
    }

    #[inline]
    pub fn live(self, live: bool) -> Self {
        Self(self.0 & !Self::LIVE | u64::from(live))
    }

    /// A free key's state once it is registered: live, with the next tag.
    #[inline]
    pub fn registered(self) -> Self {
        Self(self.next_tag().0.wrapping_add(Self::LIVE))
    }

    #[inline]
    pub fn next_tag(self) -> Self {
        Self(self.0.wrapping_add(1 << 56))
    }
}

/// Where a [`State`] is kept. Atomic only so that it can be shared; there is one writer.
#[derive(Debug)]
pub(crate) struct StateCell(AtomicU64);

impl StateCell {
    #[inline]
    pub fn get(&self) -> State {
        State(self.0.load(Relaxed))
    }

    #[inline]
    pub fn set(&self, state: State) {
        self.0.store(state.0, Relaxed);
    }
}

impl Mkey {
    pub(crate) fn new(device: &Arc<dyn Device>, spec: KeySpec) -> Result<Self, device::Error> {
        let state = StateCell(State::new(device.create_key(&spec)?, spec.mode).0.into());
        let (capacity, device) =
            (spec.blocks() as usize * spec.mode.block_entries(), device.clone());
        Ok(Self(Arc::new(Inner { state, capacity, spec, device, destroyed: false })))
    }

    /// The lkey and rkey. Each registration gives it the next tag.
    #[inline]
    pub fn key(&self) -> Key {
        self.0.state.get().key()
    }

    /// Whether the key is registered.
    #[inline]
    pub fn is_live(&self) -> bool {
        self.0.state.get().is_live()
    }

    /// What the key was created with.
    #[inline]
    pub fn spec(&self) -> &KeySpec {
        &self.0.spec
    }

    /// Notes that a peer's send with invalidate has made the key free.
    #[inline]
    pub fn peer_invalidated(&mut self) {
        self.0.state.set(self.0.state.get().live(false));
    }

    /// Destroys the key, as dropping it does. `Ok` confirms that nothing reaches memory through
    /// it any more.
    pub fn destroy(mut self) -> Result<(), device::Error> {
        Arc::get_mut(&mut self.0).expect("a key has one owner").destroy()
    }

    #[inline]
    pub(crate) fn state(&self) -> &StateCell {
        &self.0.state
    }

    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        self.0.capacity
    }

    #[inline]
    pub(crate) fn belongs_to(&self, device: &Arc<dyn Device>) -> bool {
        Arc::ptr_eq(&self.0.device, device)
    }
}

impl Inner {
    fn destroy(&mut self) -> Result<(), device::Error> {
        if std::mem::replace(&mut self.destroyed, true) {
            return Ok(());
        }
        // SAFETY: the key is ours, and whoever posted on it promised to keep it until those
        // requests had ended.
        unsafe { self.device.destroy_key(self.state.get().key()) }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // Whoever needs to know calls `destroy`.
        let _ = self.destroy();
    }
}
