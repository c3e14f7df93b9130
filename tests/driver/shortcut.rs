//! A queue takes its shortcut only from its second request on, so each rule is tried again there.

use mlx5_umr::mkey::Mkey;
use mlx5_umr::mtt::{self, Klms, Ksms, Mtts, Repeat, Sge, Strand, Table};
use mlx5_umr::umr::{Error, Queue, QueueConfig};
use mlx5_umr::wire::{Access, Key, KeySpec, Mask, Mode};

use crate::support::*;
use crate::{header, limit};

const PAGE: Sge = Sge { addr: 0x1000, len: 0x1000, lkey: Key(0x700) };

fn warm(rig: &Rig, queue: &mut Queue) {
    invalidate(queue, &mut rig.key(KeySpec::klm(4)));
}

#[track_caller]
fn refusal(rig: &Rig, key: &mut Mkey, table: impl Table, access: Access) -> Error {
    let (mut queue, ring) = rig.watched_queue(&QueueConfig::default());
    warm(rig, &mut queue);
    let before = (key.key(), key.is_live(), ring.index());
    let mut batch = queue.batch();
    let error = unsafe { batch.register(key, table, access) }.unwrap_err();
    let _ = batch.ring_unsignalled().unwrap();
    assert_eq!((key.key(), key.is_live(), ring.index()), before);
    error
}

#[test]
fn a_table_must_fit_its_key() {
    let rig = Rig::ordinary();
    let (klm, ksm) = (&mut rig.key(KeySpec::klm(4)), &mut rig.key(KeySpec::ksm(4, 13)));
    for entries in 5..=8 {
        let error = refusal(&rig, klm, Klms::new(&vec![PAGE; entries]), READ);
        assert_eq!(limit(error), (entries as u64, 4));
    }
    assert_eq!(refusal(&rig, klm, Klms::new(&[]), READ), mtt::Error::Empty.into());
    let slots = || Ksms::new(&[PAGE], 12).unwrap();
    let wrong_mode = Error::WrongMode { table: Mode::Ksm, key: Mode::Klm };
    assert_eq!(refusal(&rig, klm, slots(), READ), wrong_mode);
    assert_eq!(refusal(&rig, ksm, slots(), READ), Error::WrongSlotSize { table: 12, key: 13 });
}

#[test]
fn a_key_must_be_free_and_of_this_device() {
    let (rig, other) = (Rig::ordinary(), Rig::ordinary());
    let (memory, key) = (rig.memory(4096), &mut rig.key(KeySpec::klm(4)));
    let list = [memory.sge(0, 64)];
    assert_eq!(refusal(&other, key, Klms::new(&list), READ), Error::Foreign("key"));
    let mut foreign = other.queue();
    warm(&other, &mut foreign);
    assert_eq!(unsafe { foreign.batch().invalidate(key) }, Err(Error::Foreign("key")));

    let live = register(&mut rig.queue(), key, Klms::new(&list));
    assert_eq!(refusal(&rig, key, Klms::new(&list), READ), Error::KeyLive(live));
}

#[test]
fn the_device_must_allow_the_request() {
    let rig = Rig::new(card(|caps| (caps.repeat_blocks, caps.modify_atomic) = (false, false)));
    let key = &mut rig.key(KeySpec::klm(4));
    let strands = [Strand { addr: PAGE.addr, len: 8, skip: 8, lkey: PAGE.lkey }];
    let repeat = Repeat::new(&strands, 2);
    assert_eq!(refusal(&rig, key, repeat, READ), Error::Unsupported("repeat blocks"));
    let error = refusal(&rig, key, Klms::new(&[PAGE]), WRITE | Access::ATOMIC);
    assert_eq!(error, Error::Unchangeable(Mask::ATOMIC));
}

#[test]
fn an_mtt_table_must_have_pages_that_the_device_takes() {
    let mut config = mlx5_umr::sim::Config::privileged();
    config.capabilities.wide_page_shift = false;
    let rig = Rig::new(config);
    let key = &mut rig.key(KeySpec { page_shift: 31, ..KeySpec::mtt(8) });
    let table = Mtts::new(&[0], 32, 0, 1).unwrap();
    assert_eq!(refusal(&rig, key, table, READ), Error::Unchangeable(Mask::PAGE_SHIFT_5));
}

#[test]
fn a_rare_right_ends_with_the_next_registration() {
    let rig = Rig::ordinary();
    let (memory, key) = (rig.memory(4096), &mut rig.key(KeySpec::klm(4)));
    let (mut queue, ring) = rig.watched_queue(&QueueConfig::default());
    let list = [memory.sge(0, 64)];
    for access in [WRITE | Access::ATOMIC, WRITE] {
        invalidate(&mut queue, key);
        let from = ring.index();
        run(&mut queue, |batch| unsafe { batch.register(key, Klms::new(&list), access) }).unwrap();
        let header = header(&ring.wqes(from)[0]);
        assert!(header.umr.mask().contains(Mask::ATOMIC));
        assert_eq!(header.mkc.access() - Access::LOCAL_READ, access);
    }
}
