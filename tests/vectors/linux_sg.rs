//! Linux's scatter-list mapping: `ib_sg_to_pages`, `mlx5_ib_sg_to_klms`, `ib_umem_find_best_pgsz`.

use mlx5_umr::mtt::{Consumed, Error, Extent, Klms, Pages, Sge, Table, best_page_shift};
use mlx5_umr::wire::BLOCK_BYTES;
use zerocopy::IntoBytes;

use crate::Outcome;
use crate::case::Json;
use crate::wqes::{STALE, compare_table};

pub fn extents(inputs: Json) -> Vec<Extent> {
    inputs.pairs("sg").map(|(addr, len)| Extent { addr, len }).collect()
}

pub fn sges(inputs: Json) -> Vec<Sge> {
    let lkey = inputs.key("local_dma_lkey");
    inputs.pairs("sg").map(|(addr, len)| Sge::new(addr, len.try_into().unwrap(), lkey)).collect()
}

pub fn pages<'a>(inputs: Json, list: &'a [Extent]) -> Result<(Pages<'a>, Consumed), Error> {
    let shift = inputs.num::<u64>("page_size").ilog2() as u8;
    Pages::prefix(list, inputs.num("sg_offset"), shift, inputs.num("max_descs"))
}

pub fn klms<'a>(inputs: Json, list: &'a [Sge]) -> Result<(Klms<'a>, Consumed), Error> {
    Klms::prefix(list, inputs.num("sg_offset"), inputs.num("max_descs"))
}

/// Judges our mapping of a case's list against `map`, the kernel's. Returns the table and its
/// length, unless we refuse the list.
pub fn judge_mapping<T: Table + Clone>(
    case: Json,
    map: Json,
    ours: Result<(T, Consumed), Error>,
) -> (Outcome, Option<(T, u64)>) {
    let (inputs, expect) = (case.get("inputs"), case.get("expect"));
    let (table, consumed, len) = match ours.and_then(|(t, c)| t.check().map(|len| (t, c, len))) {
        Ok(mapped) => mapped,
        Err(error) => return (judge_refusal(case, map, error), None),
    };
    assert_eq!((table.start(), table.entries()), (map.num("iova"), map.num("ndescs")));
    let ours = (len, consumed.fragments as i64, consumed.offset);
    if !expect.has("quirks", "last_page_uncounted") {
        assert_eq!(ours, (map.num("length"), map.num("ret"), map.num("sg_offset")));
        return (Outcome::Matched, Some((table, len)));
    }

    // The key covers its last page too, and the remainder starts after that page.
    let page_bytes: u64 = inputs.num("page_size");
    let right_len = table.entries() as u64 * page_bytes - table.start() % page_bytes;
    let whole = map.num::<i64>("ret").max(0);
    let whole_bytes: u64 = inputs.pairs("sg").take(whole as usize).map(|(_, len)| len).sum();
    assert_eq!(ours, (right_len, whole, inputs.num::<u64>("sg_offset") + right_len - whole_bytes));
    (Outcome::Quirk, Some((table, len)))
}

fn judge_refusal(case: Json, map: Json, error: Error) -> Outcome {
    let (inputs, expect) = (case.get("inputs"), case.get("expect"));
    let list = extents(inputs);
    let deserved = match error {
        Error::Empty => list.is_empty(),
        Error::Offset { .. } => inputs.num::<u64>("sg_offset") >= list[0].len,
        Error::ZeroLength { index } => list[index].len == 0,
        Error::TooLong { index, .. } => list[index].len > 1 << 31,
        _ => false,
    };
    assert!(deserved, "{error}");
    if map.num::<i32>("ret") < 0 {
        Outcome::BothRefuse
    } else if expect.has("quirks", "empty_element") || expect.has("quirks", "offset_unchecked") {
        Outcome::Quirk
    } else {
        Outcome::RefusedEarly
    }
}

/// The first `blocks` of a table.
fn filled(mut table: impl Table, blocks: usize) -> Vec<u8> {
    let mut out = vec![STALE; blocks.min(table.blocks())];
    table.fill(&mut out).unwrap();
    out.as_bytes().to_vec()
}

fn judge_descriptors<T: Table + Clone>(case: Json, ours: Result<(T, Consumed), Error>) -> Outcome {
    let expect = case.get("expect");
    let (outcome, mapped) = judge_mapping(case, expect, ours);
    if let Some((table, _)) = mapped {
        let used = table.entries() * BLOCK_BYTES / table.mode().block_entries();
        let bytes = filled(table, usize::MAX);
        compare_table(&bytes[..used], expect.get("descs"));
        assert!(bytes[used..].iter().all(|&byte| byte == 0), "padding");
    }
    outcome
}

pub fn sg_to_pages(case: Json) -> Outcome {
    let inputs = case.get("inputs");
    judge_descriptors(case, pages(inputs, &extents(inputs)))
}

pub fn sg_to_klms(case: Json) -> Outcome {
    let inputs = case.get("inputs");
    judge_descriptors(case, klms(inputs, &sges(inputs)))
}

pub fn find_best_pgsz(case: Json) -> Outcome {
    let (inputs, expect) = (case.get("inputs"), case.get("expect"));
    // A umem lists whole pages; we are given the bytes themselves.
    let mut list = extents(inputs);
    let skipped = inputs.num::<u64>("address") % 4096;
    list[0] = Extent { addr: list[0].addr + skipped, len: list[0].len - skipped };
    let mut left: u64 = inputs.num("length");
    list.retain_mut(|extent| {
        extent.len = extent.len.min(left);
        left -= extent.len;
        extent.len > 0
    });

    let iova: u64 = inputs.num("iova");
    let shift = best_page_shift(&list, iova, inputs.num("pgsz_bitmap")).unwrap_or_else(|error| {
        assert!(iova.checked_add(inputs.num::<u64>("length") - 1).is_none(), "{error}");
        None
    });
    assert_eq!(shift.map_or(0, |shift| 1 << shift), expect.num::<u64>("page_size"));
    let Some(shift) = shift else { return Outcome::BothRefuse };

    let table = Pages::new(&list, shift).and_then(|table| table.at(iova)).unwrap();
    assert_eq!(table.entries(), expect.num::<usize>("num_blocks"));
    let theirs = expect.list("first_blocks").map(|page| page.int::<u64>() | 3);
    let theirs: Vec<u8> = theirs.flat_map(u64::to_be_bytes).collect();
    assert_eq!(filled(table, 2)[..table.entries().min(16) * 8], theirs);
    Outcome::Matched
}
