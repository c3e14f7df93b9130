//! A whole life of a mapping through the safe API, against libmlx5's bare requests.

use std::task::Poll;
use std::time::Duration;

use mlx5_umr::map::{Buffer, Direction, Mapper, MapperConfig, Mapping, Scatter, Unmapping};

use crate::libmlx5::Peer;
use crate::report::{Report, Side, timed};
use crate::rig::{ROUND, Rig, scatter};

/// A list of separate buffers, with gaps.
fn list(rig: &Rig, fragments: usize, seed: usize) -> Scatter {
    let mut memory = Buffer::new(&rig.nic, fragments * 16_384).unwrap();
    let fragment = |index| {
        let _gap = memory.split_to(512);
        memory.split_to(1 + scatter(seed * 64 + index) % 9000)
    };
    (0..fragments).map(fragment).collect()
}

pub fn lists(rig: &Rig, fragments: usize) -> Vec<Scatter> {
    (0..ROUND).map(|seed| list(rig, fragments, seed)).collect()
}

/// Maps, polls, unmaps and reclaims a round of lists, each with a doorbell and a CQE of its own.
pub struct Cycle {
    mapper: Mapper,
    lists: Vec<Scatter>,
    mappings: Vec<Mapping>,
    unmappings: Vec<Unmapping>,
}

impl Cycle {
    pub fn new(rig: &Rig, fragments: usize) -> Self {
        let key_entries = fragments as u32;
        let config = MapperConfig { keys: ROUND, key_entries, ..MapperConfig::default() };
        let (mappings, unmappings) = Default::default();
        Self {
            mapper: Mapper::new(&rig.nic, &config).unwrap(),
            lists: lists(rig, fragments),
            mappings,
            unmappings,
        }
    }

    /// `between` lets the model run.
    #[inline(never)]
    pub fn round(&mut self, between: impl Fn()) -> Duration {
        let Self { mapper, lists, mappings, unmappings } = self;
        let mut time = timed(|| {
            mappings.extend(
                lists.drain(..).map(|list| mapper.map(list, Direction::PeerWrites).unwrap()),
            );
        });
        between();
        time += timed(|| {
            mappings
                .iter()
                .for_each(|mapping| assert!(matches!(mapper.poll(mapping), Poll::Ready(Ok(_)))));
            unmappings.extend(mappings.drain(..).map(|mapping| mapper.unmap(mapping)));
        });
        between();
        time + timed(|| lists.extend(unmappings.drain(..).map(|it| mapper.reclaim(it).unwrap())))
    }
}

fn on_libmlx5<'a>(rig: &'a Rig, peer: &'a Peer, fragments: usize) -> Side<'a> {
    let lists = lists(rig, fragments);
    Box::new(move || {
        let list = |request, flags| peer.list(request, flags, Scatter::fragments(&lists[request]));
        let mut time = timed(|| peer.round(1, 1, list));
        rig.run();
        time += timed(|| {
            peer.poll(ROUND);
            peer.round(1, 1, |request, flags| peer.invalidate(request, flags));
        });
        rig.run();
        time + timed(|| peer.poll(ROUND))
    })
}

pub fn run(report: &mut Report, rig: &Rig) {
    let peer = Peer::new(rig);
    for fragments in [3, 4, 7, 16, 23, 52, 53, 257] {
        let case = format!("mapper/list_{fragments}");
        if report.wants(&case) {
            let mut cycle = Cycle::new(rig, fragments);
            let peer =
                peer.as_ref().filter(|_| fragments <= 52).map(|it| on_libmlx5(rig, it, fragments));
            report.case(&case, ROUND, Box::new(|| cycle.round(|| rig.run())), peer, Vec::new());
        }
    }
}
