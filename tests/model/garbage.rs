//! Damaged WQEs: the model answers each, and touches nothing that is not pinned for it.

use std::collections::BTreeSet;

use mlx5_umr::device::Device;
use mlx5_umr::wire::{Access, DataSegment, KeySpec, Klm, Mask, Mtt, Opcode};

use crate::rig::{MEMORY_BYTES, Rig, Wqe, bytes_at};
use crate::rules::repeat_block;

#[test]
fn damaged_wqes_get_an_answer_and_stay_within_pinned_memory() {
    let mut rig = Rig::privileged();
    let mut state = 0x2545_f491_4f6c_dd1d_u64;
    let mut random = |below: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % below
    };
    // Only the middle of this memory is pinned.
    let mut guarded = bytes_at(&[(0, 3 * MEMORY_BYTES)]);
    let middle = &mut guarded[MEMORY_BYTES..2 * MEMORY_BYTES];
    let addr = middle.as_ptr() as u64;
    // SAFETY: it is unpinned below, and not touched until then.
    let pinning = unsafe { rig.sim.pin(middle.into(), Access::LOCAL_WRITE) }.unwrap();
    let edges = [addr, addr + MEMORY_BYTES as u64 - 4096].map(|at| Klm::new(at, 4096, pinning.key));
    let page = Mtt::new(pinning.dma_addr.unwrap().next_multiple_of(4096));

    let keys = [KeySpec::klm(8), KeySpec::klm(8), KeySpec::ksm(8, 12), KeySpec::mtt(16)];
    let keys @ [list, parent, ksm, mtt] = keys.map(|spec| rig.key(spec));
    let mut seeds = vec![
        Wqe::umr(list).table(&edges).enable(8192).start(0),
        Wqe::umr(list).table(&repeat_block(&rig, 16, 512, 2)[..]).enable(8192),
        Wqe::umr(parent).table(&[Klm::new(0, 4096, list), Klm::new(0, 4096, ksm)]).enable(8192),
        Wqe::umr(parent).pointer(rig.segment(0, 64), 4).offset(4),
        Wqe::umr(ksm).table(&edges).enable(8192).start(0),
        Wqe::umr(mtt).table(&[page; 2]).enable(8192).set(Mask::PAGE_SHIFT, |k| k.page_size.set(12)),
    ];
    for key in keys {
        seeds.push(Wqe::rdma(Opcode::RdmaWrite, rig.segment(0, 8192), key, 0));
        seeds.push(Wqe::rdma(Opcode::RdmaRead, DataSegment::new(0, 8192, key), parent, 0));
        seeds.push(Wqe::send(DataSegment::new(4000, 200, key)));
    }

    let (mut rules, mut successes) = (BTreeSet::new(), 0);
    for round in 0..60_000 {
        let mut wqe = seeds[random(seeds.len())].clone();
        for _ in 0..random(3) {
            let at = random(wqe.0.len());
            wqe.0[at] ^= [1 << random(8), 0xff][random(2)];
        }
        // The damage may have made it unsignalled.
        let syndromes = rig.run([wqe, Wqe::nop()]);
        assert!(!syndromes.is_empty());
        rules.extend(rig.flagged());
        if syndromes.iter().all(Option::is_none) {
            successes += 1;
        } else {
            rig.reset();
        }
        assert!(!rig.sim.reaches(addr - 64..addr));
        // Damage that lasts, such as a new tag or PD, is undone from time to time.
        if round % 200 == 0 {
            for key in keys {
                let mode = rig.sim.key(key).unwrap().mode;
                // SAFETY: every WQE has completed.
                unsafe { rig.sim.destroy_key(key) }.unwrap();
                rig.key(KeySpec { mode, page_shift: 12, ..KeySpec::klm(8) });
            }
        }
    }
    assert!(successes > 10_000 && rules.len() >= 12, "{successes} {rules:?}");
    // SAFETY: no WQE runs again.
    unsafe { rig.sim.unpin(pinning.key) }.unwrap();
    for guard in [0, 2 * MEMORY_BYTES] {
        assert!(guarded[guard..][..MEMORY_BYTES] == bytes_at(&[(guard, MEMORY_BYTES)]));
    }
}
