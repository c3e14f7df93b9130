//! The card's pace, and each fault that can be injected.

use mlx5_umr::device::{Device, Error, PinnedMemory};
use mlx5_umr::sim::{Config, Fault, QpAttributes, QpState};
use mlx5_umr::wire::{Access, CqeOpcode, DataSegment, Fence, KeySpec, Opcode, Syndrome};

use crate::rig::{Rig, Wqe};

const FLUSHED: Option<Syndrome> = Some(Syndrome::Flushed);

fn nops(count: usize) -> Vec<Wqe> {
    vec![Wqe::nop(); count]
}

/// How many CQEs each of the next polls finds.
fn arrivals<const POLLS: usize>(rig: &mut Rig) -> [usize; POLLS] {
    [(); POLLS].map(|()| rig.poll().len())
}

#[test]
fn holding_stepping_and_pacing() {
    let mut rig = Rig::ordinary();
    rig.sim.hold(true);
    assert_eq!(rig.run(nops(5)), []);
    assert_eq!((rig.sim.step(2), rig.poll().len()), (2, 2));
    let stats = rig.sim.stats();
    assert_eq!((stats.wqes, stats.pending, stats.doorbells), (2, 3, 1));
    rig.sim.hold(false);
    rig.sim.set_pace(2, 2);
    assert_eq!(arrivals(&mut rig), [0, 2, 0, 1]);
}

#[test]
fn held_completions_do_not_hold_the_work() {
    let mut rig = Rig::ordinary();
    let key = rig.live_key();
    rig.sim.hold_completions(true);
    assert_eq!(rig.run([Wqe::invalidate(key)]), []);
    assert!(rig.sim.key(key).unwrap().free);
    rig.sim.hold_completions(false);
    assert_eq!(rig.poll(), [None]);
}

#[test]
fn an_invalidate_overtakes_a_delayed_read_unless_it_is_fenced() {
    let overtaken = [Some(Syndrome::LocalProtection), FLUSHED];
    for (fence, expected) in [
        (Fence::None, overtaken),
        (Fence::Small, overtaken),
        (Fence::Reads, [None; 2]),
        (Fence::Strong, [None; 2]),
        (Fence::SmallAndReads, [None; 2]),
    ] {
        let mut rig = Rig::ordinary();
        let (key, source) = (rig.live_key(), rig.live_key());
        rig.sim.delay_reads(true);
        let read = Wqe::rdma(Opcode::RdmaRead, DataSegment::new(0, 100, key), source, 0);
        assert_eq!(rig.run([read, Wqe::invalidate(key).fence(fence)]), expected);
        assert!(rig.sim.key(key).unwrap().free);
    }
}

#[test]
fn an_error_at_the_nth_wqe() {
    let mut rig = Rig::ordinary();
    let key = rig.live_key();
    rig.sim.inject_after(2, Fault::WqeError);
    let wqes = [Wqe::nop(), Wqe::nop(), Wqe::invalidate(key), Wqe::nop()];
    assert_eq!(rig.run(wqes), [None, None, Some(Syndrome::Bind), FLUSHED]);
    assert!(rig.sim.key(key).is_some_and(|key| key.undefined && !key.free));
    rig.reset();
    rig.accepts(Wqe::invalidate(key));
    assert_eq!(rig.sim.stats().faults, 1);
}

#[test]
fn late_and_lost_completions() {
    let mut rig = Rig::with(Config::default(), |config| config.late_polls = 3);
    rig.sim.inject_after(1, Fault::LateCompletion);
    rig.queue.post(nops(3));
    assert_eq!(arrivals(&mut rig), [1, 0, 0, 2]);
    rig.sim.inject(Fault::LostCompletion);
    rig.queue.post(nops(2));
    rig.sim.progress();
    assert_eq!(rig.queue.completions().iter().map(|c| c.wqe_counter).collect::<Vec<_>>(), [4]);
}

#[test]
fn late_flushes_are_dropped_by_a_reset() {
    let mut rig = Rig::with(Config::default(), |config| config.late_polls = 2);
    rig.sim.inject(Fault::WqeError);
    rig.sim.inject(Fault::LateFlushes);
    rig.queue.post(nops(3));
    assert_eq!(arrivals(&mut rig), [1, 0, 1, 0]);
    rig.reset();
    assert_eq!(arrivals(&mut rig), [0; 8]);
    rig.accepts(Wqe::nop());
}

#[test]
fn nonsense_in_place_of_a_cqe() {
    let mut rig = Rig::ordinary();
    rig.sim.set_fault_rates(1, &[(Fault::NonsenseCqe, 1.0)]);
    rig.queue.post(nops(30));
    rig.sim.progress();
    let (qpn, mut kinds) = (rig.queue.raw.send.qpn, [0; 3]);
    for done in rig.queue.completions() {
        let wrong = [done.qpn != qpn, done.wqe_counter >= 30, done.opcode != CqeOpcode::Requester];
        kinds[wrong.iter().position(|&wrong| wrong).unwrap()] += 1;
    }
    assert!(kinds.iter().all(|&count| count > 0) && kinds.iter().sum::<u32>() == 30);
}

#[test]
fn a_failed_reset_leaves_the_qp_in_error() {
    let mut rig = Rig::ordinary();
    rig.sim.inject(Fault::Reset);
    // SAFETY: the queue is ours.
    assert!(unsafe { rig.sim.reset_queue(rig.queue.raw.send.qpn) }.is_err());
    assert_eq!(rig.run(nops(1)), [FLUSHED]);
}

#[test]
fn a_drivers_queue_can_be_stopped_from_outside_but_not_reset() {
    let mut rig = Rig::ordinary();
    let qpn = rig.queue.raw.send.qpn;
    assert!(rig.sim.modify_qp(qpn, QpAttributes::default()).is_err());
    rig.sim.modify_qp(qpn, QpAttributes { state: QpState::Error, ..Default::default() }).unwrap();
    assert_eq!(rig.run(nops(1)), [FLUSHED]);
}

#[test]
fn a_dead_device_does_nothing_but_let_go() {
    let mut rig = Rig::ordinary();
    let (key, qpn) = (rig.live_key(), rig.queue.raw.send.qpn);
    rig.sim.inject(Fault::Fatal);
    rig.queue.post([Wqe::invalidate(key)]);
    assert_eq!(arrivals(&mut rig), [0; 40]);
    assert!(!rig.sim.key(key).unwrap().free);
    assert_eq!(rig.sim.create_key(&KeySpec::klm(1)), Err(Error::Fatal));
    assert_eq!(rig.sim.create_queue(8).unwrap_err(), Error::Fatal);
    // SAFETY: the objects are ours, and are not used again.
    unsafe {
        assert_eq!(rig.sim.reset_queue(qpn), Err(Error::Fatal));
        assert_eq!((rig.sim.destroy_queue(qpn), rig.sim.destroy_key(key)), (Ok(()), Ok(())));
    }
}

#[test]
fn a_refused_call_changes_nothing_and_succeeds_the_next_time() {
    let mut rig = Rig::ordinary();
    let (key, qpn) = (rig.live_key(), rig.queue.raw.send.qpn);
    let (sim, memory) = (&rig.sim, rig.memory.as_ptr());
    let pin = || PinnedMemory::new(&sim.device(), 64, 64, Access::empty()).map(drop);
    // SAFETY: the rig keeps the memory.
    let region = unsafe { sim.pin(memory, Access::empty()) }.unwrap().key;
    type Call<'a> = &'a dyn Fn() -> Result<(), Error>;
    // SAFETY: the objects are ours, and are not used again.
    let calls: [(Fault, Call); 7] = unsafe {
        [
            (Fault::Pin, &pin),
            (Fault::Allocation, &pin),
            (Fault::Allocation, &|| sim.create_queue(8).map(drop)),
            (Fault::CreateKey, &|| sim.create_key(&KeySpec::klm(1)).map(drop)),
            (Fault::DestroyKey, &|| sim.destroy_key(key)),
            (Fault::Unpin, &|| sim.unpin(region)),
            (Fault::DestroyQueue, &|| sim.destroy_queue(qpn)),
        ]
    };
    for (fault, call) in calls {
        let mut expected = sim.stats();
        expected.faults += 1;
        sim.inject(fault);
        assert!(call().is_err(), "{fault:?}");
        assert_eq!((sim.stats(), call()), (expected, Ok(())));
    }
}

#[test]
fn a_seed_decides_the_random_faults() {
    let refusals = |seed| {
        let sim = Rig::ordinary().sim;
        sim.set_fault_rates(seed, &[(Fault::CreateKey, 0.25)]);
        let refused = |_: &u32| sim.create_key(&KeySpec::klm(1)).is_err();
        let refusals: Vec<_> = (0..1000).filter(refused).collect();
        sim.clear_faults();
        assert_eq!((0..100).filter(refused).count(), 0);
        refusals
    };
    assert!((200..300).contains(&refusals(1).len()));
    assert_eq!(refusals(1), refusals(1));
    assert_ne!(refusals(1), refusals(2));
}
