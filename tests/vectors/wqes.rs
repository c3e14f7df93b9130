//! Collects what our encoder writes, and compares it with a reference as the device would.

use std::ops::Range;

use mlx5_umr::mtt::{self, Table};
use mlx5_umr::umr::{DoorbellWrite, Encoder, Error, Request, Staged, Update};
use mlx5_umr::wire::{BLOCK_BYTES, Block, Capabilities, Key, Mask, UmrHeader, Wqe};
use sha2::{Digest, Sha256};
use zerocopy::{FromBytes, IntoBytes};

use crate::Outcome;
use crate::case::Json;

/// What rings and staging hold at first, so that a byte that we leave unwritten shows.
pub const STALE: Block = Block([0xa5; BLOCK_BYTES]);
const SIGNATURE_BYTE: usize = 8;
const CONTEXT_BYTES: Range<usize> = 64..128;

/// For each mask bit, the bytes of the WQE and the bits in them that it makes the device read.
/// From `mlx5_ifc_mkc_bits` and `MLX5_MKEY_MASK_*`, not from our own layouts.
const CONTEXT_FIELDS: [(u8, Range<usize>, u8); 20] = [
    (0, 88..96, 0xff),
    (0, 76..77, 0x80),
    (1, 123..124, 0x1f),
    (6, 80..88, 0xff),
    (7, 77..80, 0xff),
    (8, 76..77, 0x01),
    (9, 76..77, 0x04),
    (12, 76..77, 0x40),
    (13, 71..72, 0xff),
    (14, 68..71, 0xff),
    (17, 66..67, 0x04),
    (18, 66..67, 0x08),
    (19, 66..67, 0x10),
    (20, 66..67, 0x20),
    (21, 66..67, 0x40),
    (23, 65..66, 0x01),
    (25, 65..66, 0x04),
    (29, 64..65, 0x40),
    (42, 123..124, 0x20),
    (47, 123..124, 0x40),
];

/// The bits of each byte of `wqe` that the device reads.
fn read_bits(wqe: &[u8]) -> Vec<u8> {
    let mut read = vec![0xff; wqe.len()];
    if wqe[3] == 0x25 {
        let mask = u64::from_be_bytes(wqe[24..32].try_into().unwrap());
        let known = CONTEXT_FIELDS.iter().fold(0, |all, field| all | 1 << field.0);
        assert_eq!(mask & !known, 0, "the reference masks a field that is not listed here");
        read[CONTEXT_BYTES].fill(0);
        for (_, bytes, bits) in CONTEXT_FIELDS.into_iter().filter(|field| mask >> field.0 & 1 == 1)
        {
            read[bytes].iter_mut().for_each(|byte| *byte |= bits);
        }
    }
    read
}

/// Compares two WQEs. The recorders left zeros where the reference wrote nothing, so ours must
/// be zero there.
pub fn compare(
    ours: &[u8],
    theirs: &[u8],
    mut unwritten: impl Iterator<Item = Range<usize>>,
) -> Outcome {
    assert_eq!(ours.len(), theirs.len(), "WQE size");
    let read = read_bits(theirs);
    let seen = |wqe: &[u8]| -> Vec<u8> { wqe.iter().zip(&read).map(|(a, b)| a & b).collect() };
    assert_eq!(hex::encode(seen(ours)), hex::encode(seen(theirs)), "ours, then the reference's");
    for wqe in [ours, theirs] {
        assert_eq!(Wqe::parse(wqe).unwrap().check(), Ok(()), "the decoder's verdict");
    }
    match unwritten.any(|range| read[range].iter().any(|&bits| bits != 0)) {
        true => Outcome::Unwritten,
        false => Outcome::Matched,
    }
}

/// What a request did to a ring.
pub struct Posted {
    /// Each WQE, unwrapped.
    pub wqes: Vec<Vec<u8>>,
    /// The table of each WQE that points to one.
    pub tables: Vec<Vec<u8>>,
    pub doorbell: DoorbellWrite,
}

/// A QP, and what was posted on it just before.
pub struct Qp {
    pub caps: Capabilities,
    pub qpn: u32,
    pub ring_blocks: usize,
    /// The index of the first WQE that counts.
    pub index: u16,
    pub signatures: bool,
    /// Whether a UMR comes before that WQE, and if so whether under the same doorbell.
    pub after_umr: Option<bool>,
}

/// Where a request's WQEs and tables go.
pub struct Poster<'a> {
    pub encoder: Encoder<'a>,
    tables: Vec<Vec<u8>>,
}

impl Qp {
    /// The QP of a Linux case, with room for every WQE of the longest update.
    pub fn of_kernel(inputs: Json) -> Self {
        Self {
            caps: inputs.kernel_caps(),
            qpn: inputs.num("qpn"),
            ring_blocks: 1 << 15,
            index: inputs.num("wqe_index"),
            signatures: inputs.is("wq_signature"),
            after_umr: inputs.is("fence_pending").then_some(false),
        }
    }

    /// Runs `request`, which must post something, or else fail and post nothing.
    pub fn post(
        &self,
        request: impl FnOnce(&mut Poster) -> Result<(), Error>,
    ) -> Result<Posted, Error> {
        let mut ring = vec![STALE; self.ring_blocks];
        let first = self.index.wrapping_sub(if self.after_umr.is_some() { 2 } else { 0 });
        let mut encoder = Encoder::new(&mut ring, self.qpn, first, &self.caps).unwrap();
        encoder.set_signatures(self.signatures);
        if let Some(same_doorbell) = self.after_umr {
            encoder.push(Request::invalidate(Key(0x100))).unwrap();
            assert!(same_doorbell || encoder.publish().is_some());
        }
        let mut poster = Poster { encoder, tables: Vec::new() };
        if let Err(error) = request(&mut poster) {
            assert_eq!(poster.encoder.index(), self.index, "{error}, yet a WQE was written");
            return Err(error);
        }
        let (doorbell, tables) = (poster.encoder.publish().expect("a new WQE"), poster.tables);

        let (mut wqes, mut index) = (Vec::new(), self.index);
        while index != doorbell.index {
            let blocks = (usize::from(index)..).map(|at| ring[at % ring.len()].0);
            let ds = usize::from(blocks.clone().next().unwrap()[7]);
            wqes.push(blocks.flatten().take(ds * 16).collect());
            index = index.wrapping_add(ds.div_ceil(4) as u16);
        }
        Ok(Posted { wqes, tables, doorbell })
    }
}

impl Poster<'_> {
    /// Sends `table` by pointer, through the buffer that a Linux case names.
    pub fn chunks(
        &mut self,
        request: Request,
        table: impl Table,
        inputs: Json,
        chunk_bytes: usize,
    ) -> Result<(), Error> {
        let (addr, lkey) = (inputs.num("buffer_addr"), inputs.key("local_dma_lkey"));
        let mut update = Update::new(request, table);
        while update.blocks_left() > 0 {
            let mut blocks = vec![STALE; update.blocks_left().min(chunk_bytes / BLOCK_BYTES)];
            self.encoder.push_chunk(&mut update, Staged { blocks: &mut blocks, addr, lkey })?;
            self.tables.push(blocks.as_bytes().to_vec());
        }
        Ok(())
    }
}

/// Compares a table with its record, which is hex digits or a hash.
pub fn compare_table(ours: &[u8], record: Json) {
    assert_eq!(ours.len(), record.num::<usize>("len"), "table size");
    match record.optional("hex") {
        Some(digits) => assert_eq!(hex::encode(ours), digits.str(), "table"),
        None => assert_eq!(Sha256::digest(ours)[..], record.bytes("sha256"), "table's hash"),
    }
}

/// Judges what we did in a Linux case. `mend` puts a quirk right in the kernel's WQE.
pub fn judge(case: Json, ours: Result<Posted, Error>, mend: impl Fn(&mut [u8])) -> Outcome {
    let (inputs, expect) = (case.get("inputs"), case.get("expect"));
    let records: Vec<_> = expect.list("wqes").collect();
    let posted = match (ours, expect.num::<i32>("ret")) {
        (Ok(posted), 0) => posted,
        (Ok(_), errno) => panic!("the kernel refuses with {errno}, and we do not"),
        (Err(error), 0) => {
            assert!(is_forbidden(error, inputs, &records), "the kernel accepts, but: {error}");
            return Outcome::RefusedEarly;
        }
        (Err(error), _) => {
            assert!(matches!(error, Error::Unchangeable(_) | Error::Unsupported(_)), "{error}");
            // The kernel checks the mask only when it comes to the last chunk.
            return if records.is_empty() { Outcome::BothRefuse } else { Outcome::RefusedEarly };
        }
    };
    assert_eq!(posted.wqes.len(), records.len(), "WQEs");
    assert_eq!(posted.doorbell.index, expect.num::<u16>("next_wqe_index"));

    let mut outcome = Outcome::Matched;
    for (index, (wqe, record)) in posted.wqes.iter().zip(records).enumerate() {
        let mut theirs = record.bytes("hex");
        mend(&mut theirs);
        if expect.has("quirks", "constant_signature") {
            assert_eq!(wqe.iter().fold(0, |all, byte| all ^ byte), 0xff, "signature");
            (theirs[SIGNATURE_BYTE], outcome) = (wqe[SIGNATURE_BYTE], Outcome::Quirk);
        }
        outcome = outcome.max(compare(wqe, &theirs, record.ranges("unwritten")));

        let Some(xlt) = record.optional("xlt") else { continue };
        let mut table = posted.tables[index].clone();
        for padding in xlt.ranges("stale") {
            assert!(expect.has("quirks", "stale_padding"));
            assert!(table[padding.clone()].iter().all(|&byte| byte == 0), "our padding");
            table[padding.clone()].copy_from_slice(&posted.tables[index - 1][padding]);
            outcome = Outcome::Quirk;
        }
        compare_table(&table, xlt);
        if xlt.ranges("unwritten").next().is_some() {
            outcome = outcome.max(Outcome::Unwritten);
        }
    }
    outcome
}

/// Whether the kernel's own WQEs do what our error speaks of, on a device that does not allow it.
fn is_forbidden(error: Error, inputs: Json, records: &[Json]) -> bool {
    let caps = inputs.kernel_caps();
    let is_klm = inputs.has("flags", "indirect") || inputs.0["mode"] == "klm";
    records.iter().any(|record| {
        let (UmrHeader { umr, mkc, .. }, _) =
            UmrHeader::read_from_prefix(&record.bytes("hex")).unwrap();
        let sets_page_shift = umr.mask().contains(Mask::PAGE_SHIFT);
        match error {
            Error::Unchangeable(_) => {
                umr.mask().contains(Mask::ATOMIC) && !caps.modify_atomic
                    || sets_page_shift && !caps.modify_page_size
                    || sets_page_shift && mkc.page_shift() > caps.max_page_shift()
            }
            Error::Unsupported(_) => is_klm && !caps.indirect,
            Error::Limit { .. } => {
                let end = umr.offset_octowords() + u64::from(umr.xlt_octowords.get());
                end > 1 << 16 && !caps.extended_offset
            }
            Error::Table(mtt::Error::PageShift { .. }) => !is_klm && mkc.page_shift() < 12,
            _ => false,
        }
    })
}
