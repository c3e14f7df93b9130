//! What Linux's `umr.c` writes on its own UMR QP.

use std::collections::HashMap;
use std::ops::Range;

use mlx5_umr::mtt::{self, Entry, Mtts, Patch, Table};
use mlx5_umr::umr::{Check, Error, Request};
use mlx5_umr::wire::{Access, Fence, Key, Klm, Mtt};
use zerocopy::IntoBytes;

use crate::Outcome;
use crate::case::Json;
use crate::wqes::{Posted, Qp, judge};

/// What each child of an implicit on-demand key covers (`MLX5_IMR_MTT_SIZE`).
const CHILD_BYTES: u32 = 1 << 30;

/// Every WQE on this QP has the small fence and a CQE.
fn delivered(request: Request) -> Request {
    request.fence(Fence::Small).signalled()
}

/// Sets the PD and every right that the device has.
fn pd_and_access(request: Request, inputs: Json) -> Request {
    let caps = inputs.kernel_caps();
    let mut among = caps.changeable_access();
    among.set(Access::ATOMIC, caps.atomic);
    let mut granted = inputs.access("access") | Access::LOCAL_READ;
    if inputs.has("access", "relaxed_ordering") {
        let reads = ["relaxed_ordering_read", "pcie_relaxed_ordering"];
        granted.insert(Access::RELAXED_WRITE);
        granted.set(Access::RELAXED_READ, reads.iter().any(|cap| inputs.has("caps", cap)));
    }
    request.pd(inputs.num("pdn")).access(granted & among, among)
}

fn without_table(case: Json, request: Request) -> Outcome {
    let ours = Qp::of_kernel(case.get("inputs")).post(|to| to.encoder.push(delivered(request)));
    judge(case, ours, |_| ())
}

pub fn rereg_pd_access(case: Json) -> Outcome {
    let inputs = case.get("inputs");
    without_table(case, pd_and_access(Request::new(inputs.key("mkey")).check(Check::Live), inputs))
}

pub fn revoke_mr(case: Json) -> Outcome {
    let inputs = case.get("inputs");
    without_table(case, Request::revoke(inputs.key("mkey"), inputs.num("umr_pdn")))
}

/// Loads `table` as the case's flags say, from `first_block` on if that is given.
fn load(inputs: Json, table: impl Table, first_block: Option<u64>) -> Result<Posted, Error> {
    let (qp, key) = (Qp::of_kernel(inputs), inputs.key("mkey"));
    let [enable, addr, pd, access] =
        ["enable", "addr", "pd", "access"].map(|flag| inputs.has("flags", flag));
    let mut request = match (enable, addr) {
        (true, _) => Request::register(key, &table, &qp.caps),
        (false, true) => Request::replace(key, &table, &qp.caps),
        (false, false) => Request::new(key).check(Check::Live),
    };
    // A patch does not know the key's geometry.
    if (enable || addr) && table.page_shift().is_none() {
        let (len, shift) = (inputs.num("length"), inputs.num("page_shift"));
        request = request.start(inputs.num("iova"));
        request = if len == 0 { request.len_2_64() } else { request.len(len) };
        request = match qp.caps.wide_page_shift {
            true => request.wide_page_shift(shift),
            false => request.page_shift(shift),
        };
    }
    if enable || pd || access {
        request = pd_and_access(request, inputs);
    }
    let request = delivered(first_block.map_or(request, |block| request.offset(block)));
    let chunk_bytes = match inputs.get("alloc").str() {
        "normal" => (1 << 20) - 64,
        "spare" => 64 << 10,
        "page" | "emergency" => 4096,
        alloc => panic!("unknown allocation limit {alloc}"),
    };
    qp.post(|to| to.chunks(request, table, inputs, chunk_bytes))
}

/// A region's number of pages, and the page at each index.
fn region(inputs: Json) -> (u64, Box<dyn Fn(u64) -> u64>) {
    let pages = inputs.get("pages");
    if pages.0.is_array() {
        let list: Vec<u64> = inputs.list("pages").map(Json::int).collect();
        return (list.len() as u64, Box::new(move |index| list[index as usize]));
    }
    let [count, base, mul, add, bits, shift] =
        ["count", "base", "mul", "add", "bits", "shift"].map(|name| pages.num::<u64>(name));
    let number = move |index| (u128::from(index) * u128::from(mul) + u128::from(add)) % (1 << bits);
    (count, Box::new(move |index| base.wrapping_add((number(index) << shift) as u64)))
}

pub fn update_mr_pas(case: Json) -> Outcome {
    let inputs = case.get("inputs");
    let (count, page) = region(inputs);
    let ours = if inputs.is("dmabuf") && inputs.has("flags", "zap") {
        let zap = Patch::zap(0..count, Key(0), count, |index| Mtt::new(page(index)));
        load(inputs, zap.unwrap(), None)
    } else {
        let pages: Vec<_> = (0..count).map(page).collect();
        let (start, len) = (inputs.num("iova"), inputs.num("length"));
        load(inputs, Mtts::new(&pages, inputs.num("page_shift"), start, len).unwrap(), None)
    };
    judge(case, ours, |_| ())
}

pub fn update_xlt(case: Json) -> Outcome {
    let inputs = case.get("inputs");
    if !inputs.has("flags", "indirect") {
        let (count, page) = region(inputs);
        return patch(case, count, Mtt::default(), Key(0), |index| Mtt(page(index).into()));
    }
    let null_key = inputs.key("null_mkey");
    let hole = Klm::new(0, CHILD_BYTES, null_key);
    let children: HashMap<_, _> = inputs.pairs("children").collect();
    // The key spans all 64-bit addresses.
    patch(case, 1 << (64 - CHILD_BYTES.ilog2()), hole, null_key, |index| {
        let addr = index * u64::from(CHILD_BYTES);
        children.get(&index).map_or(hole, |&lkey| Klm::new(addr, CHILD_BYTES, Key(lkey as u32)))
    })
}

/// Writes or zaps some of a table's `count` entries. `hole` is what a zapped one must be.
fn patch<E: Entry>(
    case: Json,
    count: u64,
    hole: E,
    null_key: Key,
    entry: impl Fn(u64) -> E,
) -> Outcome {
    let (inputs, expect) = (case.get("inputs"), case.get("expect"));
    let first: u64 = inputs.num("index");
    let asked = first..(first + inputs.num::<u64>("npages")).min(count);
    let send = |patch: Result<Patch<E, &dyn Fn(u64) -> E>, mtt::Error>| {
        let patch = patch?;
        let first_block = patch.first_block();
        load(inputs, patch, Some(first_block))
    };
    let zap = |range: Range<u64>| send(Patch::zap(range, null_key, count, &entry));

    let ours = if inputs.has("flags", "zap") {
        zap(asked.clone())
    } else {
        let new: Vec<E> = asked.clone().map(&entry).collect();
        let before = |index| if asked.contains(&index) { hole } else { entry(index) };
        send(Patch::write(first, &new, count, &before))
    };
    if asked.is_empty() {
        assert_eq!(ours.err(), Some(mtt::Error::Empty.into()));
        let idle = expect.list("wqes").next().is_none();
        return if idle { Outcome::Matched } else { Outcome::RefusedEarly };
    }
    let (Ok(posted), true) = (&ours, expect.has("quirks", "zap_hits_neighbours")) else {
        return judge(case, ours, |_| ());
    };

    // We keep the neighbours. Asked to zap them too, we write what the kernel does.
    let block = E::MODE.block_entries() as u64;
    let widened = first / block * block..asked.end.next_multiple_of(block);
    let right = widened.clone().map(|index| match index {
        _ if asked.contains(&index) => hole,
        _ if index < count => entry(index),
        _ => E::default(),
    });
    assert!(posted.tables.concat() == right.collect::<Vec<_>>().as_bytes(), "zapped table");
    let as_linux = zap(widened.start..widened.end.min(count));
    assert_eq!(posted.wqes, as_linux.as_ref().unwrap().wqes);
    judge(case, as_linux, |_| ()).max(Outcome::Quirk)
}
