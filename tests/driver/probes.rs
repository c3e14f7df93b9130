//! What the probes find on each kind of card, and the loopback peer that they use.

use mlx5_umr::mtt::Klms;
use mlx5_umr::sim::{Config, Fault, Sim};
use mlx5_umr::umr::{Error, Loopback, Nic, Support};
use mlx5_umr::wire::{Capabilities, KeySpec};

use crate::support::*;

const ORDINARY: Support = Support { offsets: true, ksm: true, mtt: false, holes: true };

#[test]
fn the_probes_find_what_the_card_does_and_leave_nothing_behind() {
    let (ordinary, all) = (Config::default(), Support { mtt: true, ..ORDINARY });
    let privileged = |change: fn(&mut Capabilities)| {
        card(|caps| {
            caps.privileged = true;
            change(caps);
        })
    };
    let cases = [
        (ordinary, ORDINARY),
        (Config { offsets: false, ..ordinary }, Support { offsets: false, ..ORDINARY }),
        (Config { ignore_offsets: true, ..ordinary }, Support { offsets: false, ..ORDINARY }),
        (Config { ksm_updates: false, ..ordinary }, Support { ksm: false, ..ORDINARY }),
        (Config { holes: false, ..ordinary }, Support { holes: false, ..ORDINARY }),
        (card(|caps| caps.ksm = false), Support { ksm: false, ..ORDINARY }),
        (
            card(|it| it.indirect = false),
            Support { offsets: false, ksm: false, mtt: false, holes: false },
        ),
        (privileged(|_| {}), all),
        (privileged(|caps| caps.max_klm_entries = 8), all),
        (privileged(|caps| caps.min_page_shift = 16), all),
        (privileged(|caps| caps.modify_page_size = false), ORDINARY),
        (privileged(|caps| caps.indirect = false), Support { ksm: false, holes: false, ..all }),
        (
            Config { ignore_offsets: true, ..Config::privileged() },
            Support { offsets: false, ..all },
        ),
    ];
    for (config, support) in cases {
        let rig = Rig::new(config);
        assert_eq!(rig.nic.support(), support, "{config:?}");
        let stats = rig.sim.stats();
        assert_eq!((stats.keys, stats.regions, stats.queues), (0, 0, 0));

        let specs =
            [KeySpec::klm(4), KeySpec::ksm(4, 16), KeySpec { page_shift: 16, ..KeySpec::mtt(8) }];
        let created = specs.map(|spec| match rig.nic.create_key(spec) {
            Err(Error::Unsupported(_) | Error::NotPrivileged) => false,
            other => other.map(|_| true).unwrap(),
        });
        assert_eq!(created, [config.capabilities.indirect, support.ksm, support.mtt]);
    }
}

#[test]
fn a_list_for_one_pointer_umr_maps_with_every_probe_failed() {
    for ignore_offsets in [false, true] {
        let bare = Config { offsets: false, ksm_updates: false, holes: false, ..Config::default() };
        let rig = Rig::new(Config { ignore_offsets, ..bare });
        let memory = rig.memory(1 << 20);
        let (list, mut key) = (memory.sges(&ragged(65_532)), rig.key(KeySpec::klm(65_532)));
        let mut queue = rig.queue();
        rig.assert_maps(register(&mut queue, &mut key, Klms::new(&list)), 0, &bytes_of(&list));
        assert_eq!(queue.stats().umrs, 1);
    }
}

#[test]
fn a_refusal_means_no_such_feature_only_where_the_feature_is_at_stake() {
    let probe = |after, fault| {
        let sim = Sim::ordinary();
        sim.inject_after(after, fault);
        Nic::new(sim.device()).map(|nic| nic.support())
    };
    // Each trial creates two keys. The plain list is first, then KSM, then offsets by mode.
    assert!(matches!(probe(0, Fault::CreateKey), Err(Error::Device(_))));
    assert_eq!(probe(2, Fault::CreateKey), Ok(Support { ksm: false, ..ORDINARY }));
    assert!(matches!(probe(6, Fault::CreateKey), Err(Error::Device(_))));
    assert!(matches!(probe(0, Fault::WqeError), Err(Error::Failed { .. })));
}

#[test]
fn a_trial_whose_qp_may_still_run_keeps_its_keys() {
    let sim = Sim::ordinary();
    sim.inject(Fault::DestroyQueue);
    assert_eq!(Nic::new(sim.device()).unwrap().support(), ORDINARY);
    assert_eq!(sim.stats().keys, 2);
}

#[test]
fn the_loopback_peer_moves_data_in_pieces_and_outlives_a_refusal() {
    let rig = Rig::ordinary();
    let memory = rig.memory(PAGE);
    let (list, mut key) = (memory.sges(&ragged(20)), rig.key(KeySpec::klm(20)));
    let rkey = register(&mut rig.queue(), &mut key, Klms::new(&list).at(1000));
    let mut peer = Loopback::new(&rig.nic, 7).unwrap();
    let data: Vec<u8> = (0..bytes_of(&list).len() as u8).collect();
    let resets = rig.sim.stats().resets;

    assert!(
        matches!(peer.read(rkey, 999, &mut [0]), Err(Error::Failed { key, .. }) if key == rkey)
    );
    peer.write(rkey, 1000, &data).unwrap();
    assert!(matches!(peer.write(rkey, 999, &[0]), Err(Error::Failed { .. })));
    let mut seen = vec![0; data.len()];
    peer.read(rkey, 1000, &mut seen).unwrap();
    assert_eq!([&seen, &bytes_of(&list)], [&data; 2]);
    assert_eq!((rig.sim.stats().resets - resets, rig.broken_rules()), (2, vec![14, 14]));
}

#[test]
fn a_card_that_shows_the_wrong_page_is_not_used() {
    let mut card = Spy::new(&Sim::ordinary());
    card.mixes_pages = true;
    let refused = Nic::new(std::sync::Arc::new(card)).unwrap_err();
    assert!(refused.to_string().contains("other bytes"), "{refused}");
}
