//! What real drivers post, and so the model must accept.

use mlx5_umr::sim::Config;
use mlx5_umr::wire::{Key, KeySpec, Mask, MkeyContext, UmrFlags};
use zerocopy::IntoBytes;

use crate::rig::{BLOCKS, Rig, Wqe, bytes_at};

#[test]
fn rewriting_a_live_key_with_no_check() {
    let mut rig = Rig::ordinary();
    let key = rig.live_key();
    rig.accepts(Wqe::umr(key).table(&[rig.klm(500, 10), rig.klm(7, 3)]).enable(13));
    assert_eq!(rig.read(key, 0, 13), Ok(bytes_at(&[(500, 10), (7, 3)])));
}

#[test]
fn a_table_with_no_mask_then_enabling_with_no_table() {
    let mut rig = Rig::ordinary();
    let key = rig.key(KeySpec::klm(4));
    rig.accepts(Wqe::umr(key).table(&[rig.klm(9, 20)]));
    assert_eq!(rig.read(key, 0, 20), Err(14));
    rig.accepts(Wqe::umr(key).enable(20));
    assert_eq!(rig.read(key, 0, 20), Ok(bytes_at(&[(9, 20)])));
}

#[test]
fn enabling_a_key_that_never_had_a_table() {
    let mut rig = Rig::privileged();
    for spec in [KeySpec::klm(4), KeySpec::ksm(4, 12), KeySpec::mtt(8)] {
        let key = rig.key(spec);
        rig.accepts(Wqe::umr(key).set(Mask::FREE, |_| {}));
        assert!(!rig.sim.key(key).unwrap().free);
    }
    // As on-demand paging does: the pages come later.
    rig.accepts(Wqe::umr(rig.key(KeySpec::mtt(8))).enable(8 << 12));
}

#[test]
fn a_pointer_with_a_byte_count_of_zero() {
    let mut rig = Rig::ordinary();
    let key = rig.key(KeySpec::klm(4));
    let table = [rig.klm(4096, 5); 4];
    rig.bytes()[..64].copy_from_slice(table.as_bytes());
    rig.accepts(Wqe::umr(key).pointer(rig.segment(0, 0), 4).enable(20));
    assert_eq!(rig.read(key, 0, 20), Ok(bytes_at(&[(4096, 5); 4])));
}

#[test]
fn libmlx5s_invalidate_of_a_live_key_and_of_a_free_one() {
    let mut rig = Rig::ordinary();
    let key = rig.live_key();
    let unbind = |mkc: &mut MkeyContext| mkc.qpn_tag.set(MkeyContext::UNBOUND << 8);
    let wqe = Wqe::invalidate(key).flag(UmrFlags::CHECK_QPN | UmrFlags::OFFSET);
    for _ in 0..2 {
        rig.accepts(wqe.clone().set(Mask::TAG | Mask::QPN, unbind));
        assert!(rig.sim.key(key).unwrap().free);
    }
}

#[test]
fn a_target_named_with_another_tag() {
    let mut rig = Rig::ordinary();
    let key = rig.live_key();
    rig.accepts(Wqe::umr(Key::new(key.index(), 0x99)).set(Mask::TAG, |mkc| mkc.qpn_tag.set(5)));
    assert!(rig.read(Key::new(key.index(), 5), 0, 100).is_ok());
    assert_eq!(rig.read(key, 0, 100), Err(14));
}

#[test]
fn junk_in_unmasked_fields() {
    let mut rig = Rig::ordinary();
    let key = rig.live_key();
    let mut expected = rig.sim.key(key).unwrap();
    rig.accepts(Wqe::umr(key).header(|header| header.mkc.as_mut_bytes().fill(0xff)).len(50));
    expected.len = 50;
    assert_eq!(rig.sim.key(key), Some(expected));
}

#[test]
fn a_wqe_that_wraps_at_each_of_its_blocks() {
    for before in BLOCKS - 5..=BLOCKS {
        let mut rig = Rig::with(Config::default(), |config| config.cqe_bytes = 128);
        (0..before).for_each(|_| rig.accepts(Wqe::nop()));
        let key = rig.key(KeySpec::klm(12));
        let klms: Vec<_> = (0..12).map(|i| rig.klm(i * 7, 1)).collect();
        rig.accepts(Wqe::umr(key).table(&klms[..]).enable(12));
        assert_eq!(rig.read(key, 0, 12), Ok((0..12).map(|i| i * 7).collect()));
    }
}

#[test]
fn the_index_wraps_at_16_bits() {
    let mut rig = Rig::ordinary();
    let key = rig.key(KeySpec::klm(4));
    for _ in 0..(1 << 16) / 3 + 10 {
        rig.accepts(rig.register(key));
    }
    assert_eq!(rig.queue.posted, 29);
}

#[test]
fn a_key_of_two_to_the_64_bytes() {
    let mut rig = Rig::ordinary();
    let key = rig.key(KeySpec::ksm(4, 12));
    let wqe = Wqe::umr(key).table(&[rig.klm(0, 0)]).enable(0);
    rig.accepts(wqe.header(|header| header.mkc.flags_pd.set(MkeyContext::LENGTH64)));
    assert!(rig.read(key, 0, 4096).is_ok());
    assert_eq!(rig.read(key, u64::MAX, 1), Err(14));
}
