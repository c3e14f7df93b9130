//! What only the VFIO back end does.

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Instant;

use mlx5_umr::device::{self, Device, Error, Mlx5dv, PinnedMemory, Vfio, VfioError, sys};
use mlx5_umr::map::Format;
use mlx5_umr::wire::{Access, KeySpec};
use mlx5_umr_launch::Card;

use crate::both::{a_queue_recovers, assert_advice, deadline, lists_map, verify};

crate::cases! {
    memory_has_dma_addresses_unlike_its_virtual_ones: "";
    mtts_are_refused_without_right_dma_addresses:
        "MLX5_UMR_VFIO_FAULT=wrong-dma", "MLX5_UMR_VFIO_FAULT=hidden-dma";
    no_failing_call_of_the_probes_leaks_an_object: "";
    a_function_that_is_not_ready_is_explained: "";
    no_permission_is_explained: "MLX5_UMR_VFIO_FAULT=no-permission";
    no_forced_loopback_is_explained: "MLX5_UMR_SIM_LINK=roce MLX5_UMR_VFIO_FAULT=no-loopback";
    polling_serves_events_but_seldom: "";
    signal_handlers_wait_for_commands: "";
    the_stand_in_refuses_what_a_vfio_context_lacks: "";
}

fn memory_has_dma_addresses_unlike_its_virtual_ones(name: &str, _: Card) {
    let device = device::open(name).unwrap();
    // The largest takes several of the 2 GiB pages that rdma-core uses at most.
    for len in [1, 5000, 1 << 21, 5 << 30] {
        let memory = PinnedMemory::new(&device, len, 1, Access::empty()).unwrap();
        let dma_addr = memory.dma_addr().unwrap();
        assert_ne!(dma_addr, memory.addr());
        assert_eq!(dma_addr % (1 << 40), memory.addr() % (1 << 40), "the model keeps 40 bits");
    }
}

fn mtts_are_refused_without_right_dma_addresses(name: &str, _: Card) {
    let nic = mlx5_umr::open(name).unwrap();
    assert!(!nic.support().mtt);
    let refusal = nic.create_key(KeySpec::mtt(8)).unwrap_err().to_string();
    assert!(refusal.contains("DMA addresses"), "{refusal}");
    verify(&nic, Format::Ksm, 100);
}

fn no_failing_call_of_the_probes_leaks_an_object(name: &str, card: Card) {
    mlx5_umr::open(name).unwrap();
    for nth in 1..=card.calls() {
        card.fail_call(nth);
        drop(mlx5_umr::open(name));
        assert_eq!(card.objects(), 0, "call {nth}");
    }
}

fn a_function_that_is_not_ready_is_explained(name: &str, _: Card) {
    for (name, error, advice) in [
        ("vfio:mlx5_0", VfioError::BadAddress, "0000:08:00.0"),
        ("vfio:0000:77:00.0", VfioError::Absent, "lspci"),
        ("vfio:0000:09:00.0", VfioError::NotConnectX, "lspci"),
        ("vfio:0000:08:00.1", VfioError::NotBound, "driverctl"),
        ("vfio:0000:08:00.2", VfioError::NoIommu, "intel_iommu=on"),
    ] {
        assert_advice(device::open(name), error.into(), advice);
    }
    assert_eq!(Vfio::list().unwrap(), ["0000:08:00.0"]);
    assert_advice(Mlx5dv::list(), Error::NoDevice, "mlx5_ib");
    let _first = device::open(name).unwrap();
    assert_advice(device::open(name), VfioError::GroupInUse { group: 42 }.into(), "other programs");
}

fn no_permission_is_explained(name: &str, _: Card) {
    assert_advice(device::open(name), VfioError::Permission { group: 42 }.into(), "/dev/vfio/42");
}

fn no_forced_loopback_is_explained(name: &str, _: Card) {
    let error = VfioError::Unsupported("fl_rc_qp_when_roce_enabled");
    assert_advice(device::open(name), error.into(), "update");
}

fn polling_serves_events_but_seldom(_: &str, card: Card) {
    let (start, deadline) = (Instant::now(), deadline());
    let device = Vfio::open("08:00.0").unwrap();
    while card.events_served() < 3 {
        device.progress();
        assert!(Instant::now() < deadline, "polling serves no events");
    }
    // A slow machine can only make this longer.
    assert!(start.elapsed().as_millis() >= 300);

    assert!(device.events_fd().as_raw_fd() >= 0);
    device.serve_events().unwrap();
    assert_eq!(card.events_served(), 4);
}

/// The stand-in raises the signal in every command, and fails the command if it is delivered.
fn signal_handlers_wait_for_commands(name: &str, card: Card) {
    static HANDLED: AtomicU32 = AtomicU32::new(0);
    extern "C" fn count(_: libc::c_int) {
        HANDLED.fetch_add(1, SeqCst);
    }
    // SAFETY: the handler only counts.
    unsafe { libc::signal(libc::SIGUSR1, count as extern "C" fn(_) as usize) };
    lists_map(name, card);
    a_queue_recovers(name, card);
    let before = HANDLED.load(SeqCst);
    drop(device::open(name).unwrap());
    assert_eq!(HANDLED.load(SeqCst) - before, 2, "once after opening, and once after closing");
}

fn the_stand_in_refuses_what_a_vfio_context_lacks(_: &str, _: Card) {
    let (library, null) = (sys::library().unwrap(), std::ptr::null_mut());
    // SAFETY: a refused call does not read its arguments.
    unsafe {
        assert!(library.ibv_create_cq(null, 1, null.cast(), null.cast(), 0).is_null());
        assert!(library.mlx5dv_create_mkey(null.cast()).is_null());
        assert_ne!(library.ibv_query_port(null, 1, null.cast()), 0);
        assert_ne!(library.mlx5dv_init_obj(null.cast(), sys::MLX5DV_OBJ_QP.into()), 0);
    }
}
