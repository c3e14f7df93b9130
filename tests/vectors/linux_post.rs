//! What Linux's `mlx5_ib_post_send` writes on a data QP: fast registration and local invalidation.

use mlx5_umr::mtt::{Consumed, Error, Table};
use mlx5_umr::umr::Request;
use mlx5_umr::wire::{Access, Capabilities, Fence, Mode};

use crate::Outcome;
use crate::case::Json;
use crate::linux_sg::{extents, judge_mapping, klms, pages, sges};
use crate::wqes::{Qp, judge};

fn delivered(mut request: Request, inputs: Json) -> Request {
    if inputs.is("signal_all") || inputs.has("send_flags", "signaled") {
        request = request.signalled();
    }
    if inputs.has("send_flags", "solicited") { request.solicited() } else { request }
}

pub fn local_inv(case: Json) -> Outcome {
    let inputs = case.get("inputs");
    let fence = if inputs.has("send_flags", "fence") { Fence::Reads } else { Fence::None };
    let request = delivered(Request::invalidate(inputs.key("mkey")).fence(fence), inputs);
    judge(case, Qp::of_kernel(inputs).post(|to| to.encoder.push(request)), |_| ())
}

pub fn reg_mr(case: Json) -> Outcome {
    let inputs = case.get("inputs");
    match inputs.get("mode").str() {
        "mtt" => register(case, pages(inputs, &extents(inputs))),
        "klm" => register(case, klms(inputs, &sges(inputs))),
        mode => panic!("unknown mode {mode}"),
    }
}

fn register<T: Table + Clone>(case: Json, mapped: Result<(T, Consumed), Error>) -> Outcome {
    let (inputs, expect) = (case.get("inputs"), case.get("expect"));
    let (mapping, mapped) = judge_mapping(case, expect.get("map"), mapped);
    let Some((table, len)) = mapped else { return mapping };

    let qp = Qp::of_kernel(inputs);
    let request = registration(inputs, &table, &qp.caps);
    let ours = qp.post(|to| match table.blocks() {
        1 => to.encoder.push_inline(request, table),
        _ => to.chunks(request, table, inputs, usize::MAX),
    });
    // In verbs this flag means inline data, which a registration does not have.
    if inputs.has("send_flags", "inline") {
        assert!(expect.num::<i32>("ret") < 0);
        return if ours.is_ok() { Outcome::ApiLimit } else { Outcome::BothRefuse };
    }
    mapping.max(judge(case, ours, |wqe| {
        if mapping == Outcome::Quirk {
            wqe[88..96].copy_from_slice(&len.to_be_bytes());
        }
    }))
}

fn registration(inputs: Json, table: &impl Table, caps: &Capabilities) -> Request {
    let fence = match inputs.get("umr_fence").str() {
        "none" => Fence::None,
        "small" => Fence::Small,
        _ => Fence::Strong,
    };
    let among = Access::LOCAL_WRITE | Access::REMOTE_READ | Access::REMOTE_WRITE;
    let granted = inputs.access("access") | Access::LOCAL_READ | fixed_ordering(inputs, caps);
    // Fast registration never masks the page shift's sixth bit.
    let narrow = Capabilities { wide_page_shift: false, ..*caps };
    let request = Request::register(inputs.key("mkey"), table, &narrow)
        .access(granted, among)
        .remote_invalidate(true)
        .fence_read_responses(false)
        .exact_fence(fence);
    delivered(if table.mode() == Mode::Klm { request.page_shift(0) } else { request }, inputs)
}

/// The relaxed ordering that is asked for and that the device has, but that no UMR may change.
/// Linux refuses that, and otherwise leaves the ordering as it was when the key was created.
fn fixed_ordering(inputs: Json, caps: &Capabilities) -> Access {
    let has = |cap| inputs.has("access", "relaxed_ordering") && inputs.has("caps", cap);
    let mut ordering = Access::empty();
    ordering.set(Access::RELAXED_WRITE, has("relaxed_ordering_write"));
    ordering.set(
        Access::RELAXED_READ,
        has("relaxed_ordering_read") || has("relaxed_ordering_read_pci_enabled"),
    );
    ordering - caps.changeable_access()
}
