//! Faults on demand and by chance.

/// Something that can go wrong although the caller did nothing wrong.
///
/// Each has its occasions, named first below. [`Sim::inject`](super::Sim::inject) makes it strike
/// on the next one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fault {
    /// A WQE: it fails and stops its QP. The key of a UMR is left undefined.
    WqeError,
    /// A WQE: the device dies before it. Nothing runs or completes again, and nothing can be
    /// created or reset. Destruction succeeds, as it does under Linux.
    Fatal,
    /// A send completion: it comes [`late_polls`](super::Config::late_polls) late, and those
    /// behind it wait.
    LateCompletion,
    /// A send completion: it is never written.
    LostCompletion,
    /// A send completion: a CQE with an impossible opcode, QP or index is written in its place.
    NonsenseCqe,
    /// A QP's error: each flush completion comes `late_polls` after the one before, and a reset
    /// drops those that have not come.
    LateFlushes,
    /// A QP's reset: it is refused, and the QP is left in error.
    Reset,
    /// Pinning: it is refused for the locked-memory limit.
    Pin,
    /// Pinning, or the creation of a queue: it is refused for lack of memory.
    Allocation,
    /// A key's creation: it is refused.
    CreateKey,
    /// A key's destruction: it is refused, and the key stays as it is.
    DestroyKey,
    /// Unpinning: it is refused, and the memory stays pinned.
    Unpin,
    /// A queue's destruction: it is refused, and the queue goes on.
    DestroyQueue,
}

#[derive(Debug, Default)]
pub(super) struct Injector {
    /// Each with the occasions that it lets pass first.
    armed: Vec<(Fault, u64)>,
    rates: Vec<(Fault, f64)>,
    random: u64,
    pub struck: u64,
}

impl Injector {
    pub fn arm(&mut self, fault: Fault, skip: u64) {
        self.armed.push((fault, skip));
    }

    pub fn disarm(&mut self) {
        self.armed.clear();
        self.rates.clear();
    }

    pub fn set_rates(&mut self, seed: u64, rates: &[(Fault, f64)]) {
        self.random = seed;
        self.rates = rates.to_vec();
    }

    /// Counts an occasion for `fault`, and says whether it strikes now.
    pub fn strikes(&mut self, fault: Fault) -> bool {
        let mut strikes = false;
        self.armed.retain_mut(|(armed, skip)| {
            if *armed != fault {
                return true;
            }
            // Two that are due together strike one after the other.
            let due = *skip == 0 && !strikes;
            *skip = skip.saturating_sub(1);
            strikes |= due;
            !due
        });
        if let Some(&(_, rate)) = self.rates.iter().find(|(rated, _)| *rated == fault) {
            strikes |= (self.random() as f64) < rate * u64::MAX as f64;
        }
        self.struck += u64::from(strikes);
        strikes
    }

    /// SplitMix64: a seed must give the same faults in every version of every dependency.
    pub fn random(&mut self) -> u64 {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.random ^ self.random >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ z >> 31
    }
}
