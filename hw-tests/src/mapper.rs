//! The safe API.

use std::time::Duration;

use anyhow::{Result, ensure};
use mlx5_umr::map::{Direction, Format, Lazy, Mapper, MapperConfig, Options};
use mlx5_umr::umr::{Nic, QueueConfig};
use mlx5_umr::wire::Mode;

use crate::data::{self, MEMORY_BYTES, Peer, Piece, deadline, small_mapper};
use crate::harness::{KLMS, Need, Suite};

pub fn add(suite: &mut Suite) {
    let mut test = |name, needs: &[Need], body: fn(&Nic) -> Result<()>| {
        suite.test(format!("mapper/{name}"), needs, move |target| body(&target.nic));
    };
    test("klm", &[KLMS], |nic| round_trip(nic, Format::Klm, &data::pieces(nic, Mode::Klm, 257, 0)));
    test("repeat", &[KLMS], |nic| {
        let pieces: Vec<_> = (0..1000).map(|i| i * 1001..i * 1001 + 100).collect();
        round_trip(nic, Format::Repeat, &pieces)
    });
    test("ksm", &[Need::Tables(Mode::Ksm)], |nic| round_trip(nic, Format::Ksm, &large_pages(0)));
    test("mtt", &[Need::Tables(Mode::Mtt)], |nic| round_trip(nic, Format::Mtt, &large_pages(777)));
    test("bounce", &[], |nic| {
        round_trip(nic, Format::Bounce, &data::pieces(nic, Mode::Klm, 20, 0))
    });
    test("key-of-keys", &[KLMS], key_of_keys);
    test("remap-and-redirect", &[KLMS], remap_and_redirect);
    test("lazy", &[KLMS], lazy);
    test("dropped", &[KLMS], dropped);
}

/// Runs of 64 KiB. The first starts `skip` bytes in, and the last ends early.
fn large_pages(skip: u64) -> Vec<Piece> {
    let mut runs: Vec<_> = [9, 2, 14, 5, 0, 11].map(|run| run << 16..(run + 1) << 16).into();
    (runs[0].start, runs[5].end) = (runs[0].start + skip, runs[5].end - 1234);
    runs
}

fn round_trip(nic: &Nic, format: Format, pieces: &[Piece]) -> Result<()> {
    let (mut mapper, mut peer) = (Mapper::new(nic, &small_mapper())?, Peer::new(nic)?);
    let (list, new) = (data::list(nic, 0, pieces)?, data::pattern(1, pieces));
    let options = Options::new(Direction::PeerReadsAndWrites).format(format);
    mapper.prepare(&list, options)?;
    let mapping = mapper.map(list, options)?;
    let window = mapper.wait(&mapping, deadline())?;
    peer.reads(window, 0, &data::pattern(0, pieces))?;
    peer.writes(window, &new)?;
    peer.cannot_read(window, window.len, "the byte after the mapping's end")?;
    let mut list = data::unmap(&mut mapper, mapping)?;
    peer.cannot_write(window, "what is unmapped")?;
    data::arrived(&mut list, pieces, &new)
}

fn key_of_keys(nic: &Nic) -> Result<()> {
    let queue = QueueConfig { staging_bytes: 1 << 20, ..data::small_queue() };
    let mut mapper = Mapper::new(nic, &MapperConfig { queue, ..small_mapper() })?;
    let piece = |index: u64| {
        let start = index * 4099 % (MEMORY_BYTES - 16);
        start..start + 4 + index % 5
    };
    let pieces: Vec<_> =
        (0..u64::from(nic.capabilities().max_klm_entries) + 99).map(piece).collect();
    let (list, mut peer) = (data::list(nic, 0, &pieces)?, Peer::new(nic)?);
    ensure!(mapper.prepare(&list, Direction::PeerReads)?.keys > 1);
    let mapping = mapper.map(list, Direction::PeerReads)?;
    let window = mapper.wait(&mapping, deadline())?;
    peer.reads(window, 0, &data::pattern(0, &pieces))?;
    // Were the region gone, the read would fail whatever became of the key.
    let _list = data::unmap(&mut mapper, mapping)?;
    peer.cannot_read(window, 0, "what is unmapped")
}

fn remap_and_redirect(nic: &Nic) -> Result<()> {
    let (mut mapper, mut peer) = (Mapper::new(nic, &small_mapper())?, Peer::new(nic)?);
    let (old, new) = (data::pieces(nic, Mode::Klm, 5, 0), data::pieces(nic, Mode::Klm, 100, 1));
    let mapping = mapper.map(data::list(nic, 2, &old)?, Direction::PeerReads)?;
    let first = mapper.wait(&mapping, deadline())?;
    peer.reads(first, 0, &data::pattern(2, &old))?;

    drop(mapper.remap(&mapping, data::list(nic, 0, &new)?, deadline())?);
    let window = mapper.wait(&mapping, deadline())?;
    ensure!(window.key == first.key);
    peer.reads(window, 0, &data::pattern(0, &new))?;
    peer.cannot_write(window, "a mapping that it may only read")?;

    mapper.redirect(&mapping, Direction::PeerReadsAndWrites)?;
    let written = data::pattern(1, &new);
    peer.writes(mapper.wait(&mapping, deadline())?, &written)?;
    data::arrived(&mut data::unmap(&mut mapper, mapping)?, &new, &written)
}

fn lazy(nic: &Nic) -> Result<()> {
    let lazy = Some(Lazy { max_count: 4, max_bytes: u64::MAX, max_age: Duration::MAX });
    let mut mapper = Mapper::new(nic, &MapperConfig { lazy, ..small_mapper() })?;
    let (mut peer, mut unmapped) = (Peer::new(nic)?, Vec::new());
    for generation in 0..3 {
        let mapping =
            mapper.map(data::buffer(nic, generation, 999)?.into(), Direction::PeerReads)?;
        let window = mapper.wait(&mapping, deadline())?;
        unmapped.push((window, mapper.unmap(mapping)));
        peer.reads(window, 0, &data::plain(generation, 999))?;
    }
    ensure!(mapper.counters().dirty_bytes == 3 * 999);
    mapper.flush();
    unmapped.into_iter().try_for_each(|(window, unmapping)| {
        let _list = mapper.reclaim_wait(unmapping, deadline())?;
        peer.cannot_read(window, 0, "what is flushed")
    })
}

fn dropped(nic: &Nic) -> Result<()> {
    let (mut mapper, mut peer) = (Mapper::new(nic, &small_mapper())?, Peer::new(nic)?);
    // The rest keeps the region registered, so that only the key's end can stop the peer.
    let mut rest = data::buffer(nic, 0, 1000)?;
    let mapping = mapper.map(rest.split_to(500).into(), Direction::PeerReads)?;
    let window = mapper.wait(&mapping, deadline())?;
    peer.reads(window, 0, &data::plain(0, 500))?;
    drop(mapping);
    data::await_some("the end of the quarantine", || {
        mapper.reap();
        (mapper.counters().quarantined_bytes == 0).then_some(())
    })?;
    peer.cannot_read(window, 0, "a mapping that was dropped")
}
