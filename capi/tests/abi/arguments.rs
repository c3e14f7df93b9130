//! Null pointers, bad values, and handles that are stale or belong elsewhere.

use libc::{E2BIG, EBUSY, EINVAL, ENOENT};

use super::*;

/// Calls a function once for each argument that is marked `name: value`, with that one null.
macro_rules! each_null {
    ($function:ident($($($name:ident:)? [$value:expr]),*)) => {
        for nulled in [$($(stringify!($name),)?)*] {
            let code = unsafe { $function($(each_null!(@one nulled, $($name)? [$value])),*) };
            refused(code, EINVAL, &format!("`{nulled}` is null"));
        }
    };
    (@one $nulled:ident, [$value:expr]) => { $value };
    (@one $nulled:ident, $name:ident [$value:expr]) => {
        if $nulled == stringify!($name) { std::mem::zeroed() } else { $value }
    };
}

#[test]
#[rustfmt::skip]
fn every_null_pointer_is_named() {
    let rig = Rig::new();
    let Rig { nic, queue, mapper, key, region, .. } = rig;
    let (fragments, mut word, mut id, mut token) = (rig.list(2), 0_u32, 0, Token::default());
    let (list, mut request, mut window) = (fragments.as_ptr(), invalidate(key), Window::default());
    let (word, id, token) = (&raw mut word, &raw mut id, &raw mut token);
    let mut place = null_mut::<()>();
    let place = &raw mut place;
    // Something that is not null, for calls that must stop before they follow it.
    let unused = std::ptr::dangling_mut::<u64>();
    let attr = QpAttr { qp: unused.cast(), max_send_wr: 1, credits: 1 };

    each_null!(mlx5_umr_nic_open(name: [c"sim".as_ptr()], nic: [place.cast()]));
    each_null!(mlx5_umr_nic_borrow(context: [unused.cast()], pd: [unused.cast()], nic: [place.cast()]));
    each_null!(mlx5_umr_nic_read(nic: [nic], [0], [0], buffer: [word.cast()], [4]));
    each_null!(mlx5_umr_nic_close(nic: [nic]));
    each_null!(mlx5_umr_region_create(nic: [nic], addr: [word.cast()], [4], [0], lkey: [word], region: [place.cast()]));
    each_null!(mlx5_umr_region_destroy(region: [region]));
    each_null!(mlx5_umr_key_create(nic: [nic], [4], [0], [0], key: [place.cast()]));
    each_null!(mlx5_umr_key_peer_invalidated(key: [key]));
    each_null!(mlx5_umr_key_destroy(key: [key]));
    each_null!(mlx5_umr_queue_create(nic: [nic], [null()], queue: [place.cast()]));
    each_null!(mlx5_umr_queue_post(queue: [queue], requests: [&raw mut request], [1], [0], token: [token]));
    each_null!(mlx5_umr_queue_wait(queue: [queue], token: [token], [0]));
    each_null!(mlx5_umr_queue_destroy(queue: [queue]));
    each_null!(mlx5_umr_qp_attach(nic: [nic], attr: [&raw const attr], [null()], qp: [place.cast()]));
    each_null!(mlx5_umr_qp_post(qp: [null_mut()], [&raw mut request], [1], [0], [null()], [token]));
    each_null!(mlx5_umr_qp_completed(qp: [null_mut()], [token]));
    each_null!(mlx5_umr_qp_detach(qp: [null_mut()]));
    each_null!(mlx5_umr_mapper_create(nic: [nic], [null()], mapper: [place.cast()]));
    each_null!(mlx5_umr_mapper_prepare(mapper: [mapper], list: [list], [2], [READ]));
    each_null!(mlx5_umr_mapper_maintain(mapper: [mapper]));
    each_null!(mlx5_umr_mapper_destroy(mapper: [mapper]));
    each_null!(mlx5_umr_map(mapper: [mapper], list: [list], [2], [READ], mapping: [id]));
    each_null!(mlx5_umr_wait(mapper: [mapper], [1], [0], window: [&raw mut window]));
    each_null!(mlx5_umr_unmap(mapper: [mapper], [1]));
    each_null!(mlx5_umr_peer_invalidated(mapper: [mapper], [1], [1]));
    each_null!(mlx5_umr_reclaim(mapper: [mapper], [1], [0]));
    each_null!(mlx5_umr_mapper_attach(mapper: [mapper], attr: [&raw const attr], qp: [id]));
    each_null!(mlx5_umr_mapper_post(mapper: [mapper], [1], batch: [null()], token: [token]));
    each_null!(mlx5_umr_mapper_completed(mapper: [mapper], [1], [token]));
    each_null!(mlx5_umr_mapper_detach(mapper: [mapper], [1]));
}

#[test]
fn a_bad_request_is_explained_and_takes_back_the_good_one_before_it() {
    let (rig, other) = (Rig::new(), Rig::new());
    let second = made(|it| unsafe { mlx5_umr_key_create(rig.nic, 4, 0, 0, it) });
    let (list, long, hollow) = (rig.list(3), rig.list(5), [rig.sge(0, 1), rig.sge(9, 0)]);
    let good = register(second, &list);
    for (bad, errno, words) in [
        (Request { op: 0, ..good }, EINVAL, "request 1 has op 0"),
        (Request { key: null_mut(), ..good }, EINVAL, "`key` is null"),
        (Request { key: rig.queue.cast(), ..good }, libc::EDEADLK, "in use"),
        (Request { key: rig.mapper.cast(), ..good }, EINVAL, "not a handle of that kind"),
        (Request { key: other.key, ..good }, EINVAL, "another device"),
        (Request { key: rig.key, ..good }, EBUSY, "is live"),
        (Request { list: null(), ..good }, EINVAL, "`list` is null"),
        (Request { list: good.list.wrapping_byte_add(1), ..good }, EINVAL, "not aligned"),
        (Request { count: 0, ..good }, EINVAL, "empty"),
        (Request { count: usize::MAX, ..good }, EINVAL, "18446744073709551615 items"),
        (Request { access: IBV_ACCESS_MW_BIND, ..good }, EINVAL, "`access` is 0x10"),
        (Request { start: u64::MAX, ..good }, EINVAL, "overflows"),
        (Request { op: MLX5_UMR_OP_INTERLEAVED, ..good }, EINVAL, "`strands` is null"),
        (register(second, &long), E2BIG, "is 5, and the limit is 4"),
        (register(second, &hollow), EINVAL, "fragment 1 has zero length"),
    ] {
        refused(rig.post(&mut [register(rig.key, &list), bad]), errno, words);
    }
    ok(rig.post(&mut [register(rig.key, &list), good]));
    ok(unsafe { mlx5_umr_key_destroy(second) });
}

#[test]
fn a_failed_creation_leaves_a_null_handle() {
    let rig = Rig::new();
    for (entries, shift, flags, errno, words) in [
        (0, 0, 0, EINVAL, "not 0"),
        (u32::MAX, 0, 0, E2BIG, "65536"),
        (4, 5, 0, EINVAL, "page shift 5"),
        (4, 0, 2, EINVAL, "`flags` is 0x2"),
    ] {
        let mut key = rig.key;
        refused(
            unsafe { mlx5_umr_key_create(rig.nic, entries, shift, flags, &mut key) },
            errno,
            words,
        );
        assert!(key.is_null());
    }
    let config = Config { ring_blocks: 1 << 20, ..mlx5_umr_config_default() };
    refused(unsafe { mlx5_umr_queue_create(rig.nic, &config, &mut null_mut()) }, E2BIG, "32768");
    refused(unsafe { mlx5_umr_mapper_create(rig.nic, &config, &mut null_mut()) }, E2BIG, "32768");
    let attr = QpAttr { qp: null_mut(), max_send_wr: 1, credits: 1 };
    refused(
        unsafe { mlx5_umr_mapper_attach(rig.mapper, &attr, &mut 0) },
        EINVAL,
        "`attr->qp` is null",
    );
}

#[test]
fn a_token_works_on_its_own_queue_only() {
    let (rig, other, mut token) = (Rig::new(), Rig::new(), Token::default());
    unsafe {
        refused(mlx5_umr_queue_wait(rig.queue, &token, 0), EINVAL, "does not come from a post");
        let mut request = invalidate(rig.key);
        refused(mlx5_umr_queue_post(rig.queue, &mut request, 1, 6, &mut token), EINVAL, "`flags`");
        ok(mlx5_umr_queue_post(rig.queue, &mut request, 1, 0, &mut token));
        refused(mlx5_umr_queue_wait(other.queue, &token, 0), EINVAL, "another device or queue");
        ok(mlx5_umr_queue_wait(rig.queue, &token, WAIT_MS));
    }
}

#[test]
fn stale_and_foreign_ids_leave_live_mappings_alone() {
    let (rig, other, mut window) = (Rig::new(), Rig::new(), Window::default());
    let list = rig.list(3);
    let (stale, foreign) = (rig.map(&list, READ).0, other.map(&other.list(3), READ).0);
    rig.unmap(stale);
    refused(unsafe { mlx5_umr_unmap(rig.mapper, stale) }, ENOENT, "has ended");
    let (live, live_window) = rig.map(&list, READ);
    for id in [0, stale, foreign, live + 1, u64::MAX] {
        unsafe {
            refused(mlx5_umr_wait(rig.mapper, id, 0, &mut window), ENOENT, "mapping");
            refused(mlx5_umr_unmap(rig.mapper, id), ENOENT, "mapping");
            refused(mlx5_umr_peer_invalidated(rig.mapper, id, 0), ENOENT, "mapping");
            refused(mlx5_umr_reclaim(rig.mapper, id, 0), ENOENT, "mapping");
        }
    }
    refused(unsafe { mlx5_umr_mapper_detach(rig.mapper, live) }, ENOENT, "QP");
    assert!(rig.reaches(live_window.key, live_window.addr, &list));
    rig.unmap(live);
    other.unmap(foreign);
}

#[test]
fn calls_out_of_order_change_nothing() {
    let rig = Rig::new();
    let list = rig.list(3);
    let (id, mut window) = rig.map(&list, READ);
    unsafe {
        refused(mlx5_umr_reclaim(rig.mapper, id, 0), EINVAL, "has not been unmapped");
        refused(mlx5_umr_peer_invalidated(rig.mapper, id, window.key + 1), EINVAL, "invalidated");
        refused(mlx5_umr_mapper_destroy(rig.mapper), EBUSY, "1 of its mappings");
        refused(mlx5_umr_key_destroy(rig.mapper.cast()), EINVAL, "not a handle of that kind");
        assert!(rig.reaches(window.key, window.addr, &list));
        ok(mlx5_umr_unmap(rig.mapper, id));
        refused(mlx5_umr_wait(rig.mapper, id, 0, &mut window), EINVAL, "has been unmapped");
    }
    rig.unmap(id);
}

#[test]
fn the_mapper_refuses_atomics() {
    let rig = Rig::new();
    let (list, access) = (rig.list(3), IBV_ACCESS_REMOTE_ATOMIC);
    let code = unsafe { mlx5_umr_map(rig.mapper, list.as_ptr(), list.len(), access, &mut 0) };
    refused(code, EINVAL, "`access` is 0x8");
}

#[test]
fn each_thread_has_its_own_message() {
    refused(unsafe { mlx5_umr_nic_close(null_mut()) }, EINVAL, "`nic`");
    assert_eq!(std::thread::spawn(message).join().unwrap(), "");
    assert_eq!(message(), "`nic` is null");
}
