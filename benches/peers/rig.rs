//! The device under the benchmarks, and their inputs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use mlx5_umr::device::{Mlx5dv, Mlx5dvOptions};
use mlx5_umr::mtt::{Sge, Strand};
use mlx5_umr::sim::{Config, Sim};
use mlx5_umr::umr::Nic;
use mlx5_umr::wire::Key;
use mlx5_umr_launch::Card;

/// The requests in a round.
pub const ROUND: usize = 256;

/// A card with 1,024-byte WQEs that does nothing until it is told to.
pub struct Rig {
    pub nic: Nic,
    pub model: Model,
}

pub enum Model {
    /// Behind rdma-core, where libmlx5 can have it too.
    Preloaded(Card, Arc<Mlx5dv>),
    InProcess(Sim),
}

impl Rig {
    pub fn new(card: Option<Card>) -> Self {
        let Some(card) = card else {
            eprintln!("rdma-core is not installed, so libmlx5 is left out");
            return Self::in_process(Config::default());
        };
        let device = Arc::new(Mlx5dv::open("mlx5_0", Mlx5dvOptions::default()).unwrap());
        let nic = Nic::new(device.clone()).unwrap();
        card.pause();
        Self { nic, model: Model::Preloaded(card, device) }
    }

    pub fn in_process(mut config: Config) -> Self {
        config.capabilities.max_wqe_bytes = 1024;
        let sim = Sim::new(config);
        let nic = Nic::new(sim.device()).unwrap();
        sim.hold(true);
        Self { nic, model: Model::InProcess(sim) }
    }

    /// Lets the model catch up. This is never timed.
    pub fn run(&self) {
        match &self.model {
            Model::Preloaded(card, _) => card.run(),
            Model::InProcess(sim) => sim.step(u64::MAX),
        };
    }
}

pub fn soon() -> Instant {
    Instant::now() + Duration::from_secs(10)
}

/// A number that looks random, and is the same in every run.
pub fn scatter(index: usize) -> u64 {
    (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 24
}

/// Fragments of any length. The model looks at their keys only when data moves.
pub fn fragments(count: usize) -> Vec<Sge> {
    let sge =
        |index| Sge::new(scatter(index) << 4, 1 + scatter(index) as u32 % 9000, Key(0xabcd_ef01));
    (0..count).map(sge).collect()
}

pub fn strands(count: usize) -> Vec<Strand> {
    let strand = |Sge { addr, len, lkey }| Strand { addr, len, skip: len / 3, lkey };
    fragments(count).into_iter().map(strand).collect()
}

/// The input of a round's request: another window on `pool` each time, at every alignment.
#[inline(always)]
pub fn window<T>(pool: &[T], request: usize, entries: usize) -> &[T] {
    &pool[request..request + entries]
}
