//! A WQE fails: what goes down with it, and what runs again.

use mlx5_umr::mkey::Mkey;
use mlx5_umr::mtt::{Klms, Patch, Sge};
use mlx5_umr::sim::{Config, Fault};
use mlx5_umr::umr::{Error, Queue, QueueConfig};
use mlx5_umr::wire::{Key, Klm, Syndrome};

use crate::support::{READ, Rig, bytes_of, run};
use crate::{Bench, PATIENT};

/// A list of `entries` that names the first byte of `child` once, as its last entry.
fn built_on(bench: &Bench, child: &Mkey, entries: u64) -> Vec<Sge> {
    [bench.list(entries - 1), vec![Sge::new(0, 1, child.key())]].concat()
}

#[test]
fn the_request_at_fault_gets_the_devices_own_error() {
    let mut bench = Bench::new(&PATIENT);
    let [mut key, mut other] = bench.keys();
    let _ = bench.register(&mut key, 2);
    key.peer_invalidated();
    let [twice, innocent] = [bench.register(&mut key, 3), bench.register(&mut other, 4)];

    let Err(error @ Error::Failed { completion, .. }) = bench.outcome(twice) else { panic!() };
    let fault = completion.fault.unwrap();
    assert_eq!((fault.syndrome, fault.vendor_syndrome), (Syndrome::Bind, 0x78));
    assert!(error.to_string().contains(&key.key().to_string()), "{error}");
    assert_eq!(bench.rig.broken_rules(), [1]);
    assert_eq!(bench.outcome(innocent), Ok(()));
    assert!(bench.is_free(&key));
    assert_eq!(bench.queue.stats().recoveries, 1);
}

#[test]
fn innocent_requests_run_again_once_each_and_in_order() {
    let mut bench = Bench::new(&PATIENT);
    let [mut earlier, mut bad, mut key] = bench.keys();
    let umrs = bench.rig.sim.stats().umrs;
    bench.rig.sim.inject_after(1, Fault::WqeError);
    let mut batch = bench.queue.batch();
    let list = bench.memory.sges(&[(0, 5)]);
    unsafe { batch.register(&mut earlier, Klms::new(&list), READ) }.unwrap();
    let mut tokens = vec![batch.ring_unsignalled().unwrap()];
    let failed = bench.register(&mut bad, 1);
    // In any other order, or with any of them twice, a registration would find its key live.
    for fragments in [2, 40, 7] {
        tokens.extend([bench.invalidate(&mut key), bench.register(&mut key, fragments)]);
    }

    for token in tokens {
        assert_eq!(bench.outcome(token), Ok(()));
    }
    bench.assert_failed(failed, &bad);
    bench.assert_maps(&key, 7);
    assert_eq!(bench.rig.sim.stats().umrs - umrs, bench.queue.stats().umrs + 1);
}

#[test]
fn a_replay_works_from_every_place_in_a_full_ring() {
    for (start, signatures) in (0..32).zip([false, true].into_iter().cycle()) {
        let rig = Rig::new(Config { signatures, ..Config::default() });
        let queue = Queue::new(&rig.nic, &QueueConfig { ring_blocks: 32, ..PATIENT }).unwrap();
        let mut bench = Bench { queue, memory: rig.memory(4096), rig };
        let mut keys = bench.keys::<5>();
        for _ in 0..start {
            // Five blocks, which has no factor in common with the ring's size.
            let tokens = [bench.register(&mut keys[0], 1), bench.invalidate(&mut keys[0])];
            bench.outcome(tokens[1]).unwrap();
        }
        bench.rig.sim.inject(Fault::WqeError);
        let sizes = [20, 20, 20, 24, 4];
        let tokens: Vec<_> =
            keys.iter_mut().zip(sizes).map(|it| bench.register(it.0, it.1)).collect();
        assert_eq!(bench.rig.sim.stats().pending, 6, "30 blocks wait");

        bench.assert_failed(tokens[0], &keys[0]);
        for index in 1..5 {
            assert_eq!(bench.outcome(tokens[index]), Ok(()));
            bench.assert_maps(&keys[index], sizes[index]);
        }
    }
}

#[test]
fn a_failure_takes_the_later_requests_on_its_key() {
    let mut bench = Bench::new(&PATIENT);
    let [mut key] = bench.keys();
    bench.rig.sim.inject(Fault::WqeError);
    let tokens = [
        bench.register(&mut key, 2),
        bench.queue.post(|batch| unsafe { batch.retag(&mut key) }).unwrap(),
        bench.invalidate(&mut key),
        bench.register(&mut key, 40),
    ];
    tokens.into_iter().for_each(|token| bench.assert_failed(token, &key));
    assert!(bench.is_free(&key));

    let tokens = [bench.invalidate(&mut key), bench.register(&mut key, 3)];
    assert_eq!(tokens.map(|token| bench.outcome(token)), [Ok(()); 2]);
    bench.assert_maps(&key, 3);
}

#[test]
fn a_failure_takes_the_keys_built_on_its_key_inline_or_by_pointer() {
    for entries in [1, 20, 21, 40] {
        let mut bench = Bench::new(&PATIENT);
        let [mut bad, mut parent, mut top, mut good, mut uncle] = bench.keys();
        bench.rig.sim.inject(Fault::WqeError);
        let _ = [bench.register(&mut bad, 2), bench.register(&mut good, 2)];
        let on_bad = bench.load(&mut parent, &built_on(&bench, &bad, entries));
        let on_parent = bench.load(&mut top, &built_on(&bench, &parent, entries));
        let on_good = bench.load(&mut uncle, &built_on(&bench, &good, entries));

        bench.assert_failed(on_bad, &parent);
        bench.assert_failed(on_parent, &top);
        assert!([&bad, &parent, &top].iter().all(|key| bench.is_free(key)));
        assert_eq!(bench.outcome(on_good), Ok(()));
        let first_byte = bytes_of(&bench.list(1))[..1].to_vec();
        let expected = [bytes_of(&bench.list(entries - 1)), first_byte].concat();
        bench.rig.assert_maps(uncle.key(), 0, &expected);
    }
}

#[test]
fn a_token_about_one_key_ignores_the_failures_of_others() {
    let mut bench = Bench::new(&PATIENT);
    let ([mut a, mut b], list) = (bench.keys(), bench.list(2));
    bench.rig.sim.inject(Fault::WqeError);
    let both = bench.queue.post(|batch| unsafe {
        batch.register(&mut a, Klms::new(&list), READ)?;
        batch.register(&mut b, Klms::new(&list), READ)
    });
    bench.assert_failed(both.unwrap(), &a);
    bench.assert_failed(both.unwrap().about(a.key()), &a);
    assert_eq!(bench.outcome(both.unwrap().about(b.key())), Ok(()));
}

#[test]
fn the_remaining_chunks_never_run_and_the_key_is_never_enabled() {
    // The small ring meets the failure while it is still posting, and the large one afterwards.
    for (ring_blocks, chunk) in [32, 256].into_iter().flat_map(|it| (0..25).map(move |n| (it, n))) {
        let mut bench = Bench::new(&QueueConfig { ring_blocks, ..PATIENT });
        let ([mut key], list) = (bench.keys(), bench.list(25 * 16));
        let umrs = bench.rig.sim.stats().umrs;
        bench.rig.sim.inject_after(chunk, Fault::WqeError);
        let outcome = run(&mut bench.queue, |batch| unsafe {
            batch.register(&mut key, Klms::new(&list), READ)
        });

        assert!(matches!(outcome, Err(Error::Failed { .. })), "{outcome:?}");
        bench.assert_failed(bench.queue.everything(), &key);
        assert_eq!(bench.rig.sim.stats().umrs - umrs, chunk + 2, "with one invalidation");
        let info = bench.rig.sim.key(key.key()).unwrap();
        assert!(info.free && info.tag == 0 && info.len == 0);
    }
}

#[test]
fn a_failed_update_leaves_a_live_key_free() {
    for chunk in 0..3 {
        let mut bench = Bench::new(&PATIENT);
        let ([mut key], list) = (bench.keys(), bench.list(48));
        let token = bench.load(&mut key, &list);
        bench.outcome(token).unwrap();
        let table: Vec<_> = list.iter().map(|it| Klm::new(it.addr, it.len, it.lkey)).collect();
        let patch = Patch::zap(0..48, Key(0x100), 48, |index| table[index as usize]).unwrap();
        bench.rig.sim.inject_after(chunk, Fault::WqeError);
        let token = bench.queue.post(|batch| unsafe { batch.update(&mut key, patch) }).unwrap();
        bench.assert_failed(token, &key);
        assert!(bench.is_free(&key));
    }
}

#[test]
fn no_replay_revives_a_key_that_a_peer_has_invalidated() {
    for fragments in [3, 40] {
        let mut bench = Bench::new(&PATIENT);
        let spec =
            mlx5_umr::wire::KeySpec { remote_invalidate: true, ..*bench.keys::<1>()[0].spec() };
        let (mut key, [mut bad], list) = (bench.rig.key(spec), bench.keys(), bench.list(fragments));
        let token = bench.register(&mut key, 2);
        bench.outcome(token).unwrap();

        bench.rig.sim.inject(Fault::WqeError);
        let _ = bench.register(&mut bad, 1);
        let replace =
            bench.queue.post(|batch| unsafe { batch.replace(&mut key, Klms::new(&list)) });
        // The replacement is flushed first, and replayed after the peer has acted.
        bench.rig.sim.step(u64::MAX);
        bench.rig.sim.invalidate(key.key()).unwrap();
        bench.assert_failed(replace.unwrap(), &key);
        assert!(bench.is_free(&key));
        assert_eq!(bench.rig.broken_rules(), [3]);
    }
}

#[test]
fn no_replay_revives_a_key_whose_cqes_were_lost() {
    let mut bench = Bench::new(&PATIENT);
    let [mut key, mut bad, mut last] = bench.keys();
    (0..3).for_each(|_| bench.rig.sim.inject(Fault::LostCompletion));
    bench.rig.sim.inject_after(2, Fault::WqeError);
    let [registered, _] = [bench.register(&mut key, 2), bench.invalidate(&mut key)];
    let _ = [bench.register(&mut bad, 1), bench.register(&mut last, 1)];

    bench.rig.sim.hold(true);
    bench.rig.sim.step(4);
    bench.rig.sim.hold(false);
    bench.rig.sim.set_pace(1, 1);
    while bench.queue.poll(bench.queue.everything()).is_pending() {
        assert!(bench.is_free(&key));
    }
    assert_eq!(bench.outcome(registered), Err(Error::Unknown));
}

#[test]
fn a_failure_during_the_replay_is_recovered_from_too() {
    let mut bench = Bench::new(&PATIENT);
    let [mut a, mut b, mut c] = bench.keys();
    bench.rig.sim.inject(Fault::WqeError);
    // After A come its invalidation, a NOP for its third block, and B.
    bench.rig.sim.inject_after(3, Fault::WqeError);
    let tokens = [bench.register(&mut a, 1), bench.register(&mut b, 2), bench.register(&mut c, 40)];
    assert_eq!(bench.outcome(tokens[2]), Ok(()));
    bench.assert_failed(tokens[0], &a);
    bench.assert_failed(tokens[1], &b);
    bench.assert_maps(&c, 40);
    assert_eq!(bench.queue.stats().recoveries, 2);
}

#[test]
fn a_key_ends_up_free_even_if_the_invalidation_after_its_failure_fails() {
    let mut bench = Bench::new(&PATIENT);
    let [mut key] = bench.keys();
    let _ = bench.register(&mut key, 2);
    (1..3).for_each(|wqes| bench.rig.sim.inject_after(wqes, Fault::WqeError));
    let token = bench.queue.post(|batch| unsafe { batch.retag(&mut key) }).unwrap();
    bench.assert_failed(token, &key);
    assert!(bench.is_free(&key));
    assert_eq!(bench.queue.stats().recoveries, 2);
}

#[test]
fn an_invalidation_that_can_never_succeed_is_given_up() {
    let mut bench = Bench::new(&PATIENT);
    let [mut gone, mut other] = bench.keys();
    unsafe { bench.rig.nic.device().destroy_key(gone.key()) }.unwrap();
    let tokens = [bench.register(&mut gone, 1), bench.register(&mut other, 2)];
    bench.assert_failed(tokens[0], &gone);
    assert_eq!(bench.outcome(tokens[1]), Ok(()));
    assert_eq!(bench.rig.broken_rules(), [10; 3], "the registration, and two invalidations");
}

#[test]
fn a_token_older_than_the_remembered_failures_is_unknown() {
    let mut bench = Bench::new(&QueueConfig { ring_blocks: 4096, ..PATIENT });
    let [mut good, mut key] = bench.keys();
    let oldest = bench.register(&mut good, 1);
    let mut rounds = Vec::new();
    for _ in 0..65 {
        assert_eq!(bench.outcome(oldest), Ok(()));
        bench.rig.sim.inject(Fault::WqeError);
        let all = |batch: &mut mlx5_umr::umr::Batch<'_, Queue>| {
            (0..1024).try_for_each(|_| unsafe { batch.invalidate(&mut key) })
        };
        let token = bench.queue.post(all).unwrap();
        bench.assert_failed(token, &key);
        rounds.push(token);
    }
    assert_eq!([oldest, rounds[0]].map(|token| bench.outcome(token)), [Err(Error::Unknown); 2]);
    bench.assert_failed(rounds[1], &key);
    let token = bench.invalidate(&mut key);
    assert_eq!(bench.outcome(token), Ok(()));
}
