//! Executing sends, RDMA reads and RDMA writes between two QPs of the card.

use zerocopy::FromBytes;

use super::access::Accessor;
use super::card::Card;
use super::queue::{Qp, Wqe};
use super::report::invented;
use super::ring::Entry;
use super::{Message, QpState, Violation};
use crate::wire::{
    Access, Completion, CqeOpcode, CtrlSegment, DataSegment, Key, OCTOWORD_BYTES, Opcode,
    RemoteSegment, Syndrome,
};

/// In a data segment's byte count: the data follows in the WQE.
const INLINE: u32 = 1 << 31;
/// What a data segment means by a byte count of 0.
const UNCOUNTED_BYTES: u64 = 1 << 31;
/// The longest message: real cards have a `log_max_msg` of 30.
const MAX_MESSAGE_BYTES: u64 = 1 << 30;
/// The lkey that ends a receive's scatter list.
const END_OF_LIST: u32 = 0x100;
const COPY_BYTES: u64 = 64 << 10;
/// The model's own peer keeps this many messages, and takes none longer than this.
const INBOX_MESSAGES: usize = 1024;
const INBOX_MESSAGE_BYTES: u64 = 16 << 20;

/// What the CQE of a WQE that succeeded carries.
#[derive(Debug, Default)]
pub(super) struct Done {
    pub bytes: u32,
    pub scattered: Vec<u8>,
}

enum Part<'a> {
    Inline(&'a [u8]),
    Memory { key: Key, addr: u64, len: u64 },
}

/// One end of a transfer.
struct Buffer<'a> {
    who: Accessor,
    parts: Vec<Part<'a>>,
}

impl Part<'_> {
    fn from_segment(segment: &DataSegment) -> Self {
        let len = match segment.byte_count.get() {
            0 => UNCOUNTED_BYTES,
            len => len.into(),
        };
        Self::Memory { key: Key(segment.lkey.get()), addr: segment.addr.get(), len }
    }

    fn len(&self) -> u64 {
        match *self {
            Self::Inline(bytes) => bytes.len() as u64,
            Self::Memory { len, .. } => len,
        }
    }
}

impl Buffer<'_> {
    fn len(&self) -> u64 {
        self.parts.iter().map(Part::len).sum()
    }

    /// The parts that hold `len` bytes from `at`, cut to fit.
    fn window(&self, mut at: u64, mut len: u64) -> impl Iterator<Item = Part<'_>> {
        self.parts.iter().map(move |part| {
            let skip = at.min(part.len());
            let take = len.min(part.len() - skip);
            (at, len) = (at - skip, len - take);
            match *part {
                Part::Inline(bytes) => Part::Inline(&bytes[skip as usize..][..take as usize]),
                Part::Memory { key, addr, .. } => {
                    Part::Memory { key, addr: addr.wrapping_add(skip), len: take }
                }
            }
        })
    }
}

fn malformed(text: impl Into<String>) -> Violation {
    Violation::new(5, Syndrome::LocalQpOperation, text)
}

fn parse_parts(mut bytes: &[u8], may_inline: bool) -> Result<Vec<Part<'_>>, Violation> {
    let mut parts = Vec::new();
    while let Ok((segment, rest)) = DataSegment::read_from_prefix(bytes) {
        let count = segment.byte_count.get();
        if count & INLINE == 0 {
            parts.push(Part::from_segment(&segment));
            bytes = rest;
            continue;
        }
        let end = 4 + (count & !INLINE) as usize;
        let data = bytes.get(4..end).filter(|_| may_inline);
        parts
            .push(Part::Inline(data.ok_or_else(|| malformed("inline data does not fit the WQE"))?));
        bytes = &bytes[end.next_multiple_of(OCTOWORD_BYTES)..];
    }
    Ok(parts)
}

/// What the receiver's CQE says, for the opcodes that take a receive.
fn arrival(opcode: Opcode) -> Option<CqeOpcode> {
    match opcode {
        Opcode::Send => Some(CqeOpcode::ReceivedSend),
        Opcode::SendImmediate => Some(CqeOpcode::ReceivedSendImmediate),
        Opcode::SendInvalidate => Some(CqeOpcode::ReceivedSendInvalidate),
        Opcode::RdmaWriteImmediate => Some(CqeOpcode::ReceivedWriteImmediate),
        _ => None,
    }
}

impl Qp {
    fn answers(&self, qpn: u32) -> bool {
        let ready = matches!(self.attributes.state, QpState::ReadyToReceive | QpState::ReadyToSend);
        ready && self.attributes.peer == qpn
    }

    fn has_receive(&self) -> bool {
        !self.spec.receive_ring.is_empty() && self.spec.receive_record() != self.run.received
    }
}

impl Card {
    pub fn waits_for_receive(&self, qp: &Qp, wqe: &Wqe) -> bool {
        let peer = self.qps.get(&qp.attributes.peer).map_or(qp, |peer| peer);
        arrival(wqe.ctrl.opcode()).is_some()
            && qp.attributes.waits_for_receive
            && peer.answers(qp.qpn)
            && !peer.has_receive()
    }

    pub fn transfer(&mut self, qp: &mut Qp, wqe: &Wqe) -> Result<Done, Violation> {
        let mut bytes = &wqe.bytes()[size_of::<CtrlSegment>()..];
        let (opcode, mut remote) = (wqe.ctrl.opcode(), None);
        match opcode {
            Opcode::RdmaRead | Opcode::RdmaWrite | Opcode::RdmaWriteImmediate => {
                let (segment, rest) = RemoteSegment::read_from_prefix(bytes)
                    .map_err(|_| malformed("an RDMA WQE has no remote segment"))?;
                (remote, bytes) = (Some(segment), rest);
            }
            Opcode::Send | Opcode::SendImmediate | Opcode::SendInvalidate => {}
            _ => return Err(malformed(format!("the model does not execute {opcode:x?}"))),
        }
        let reads = opcode == Opcode::RdmaRead;
        let right = if reads { Access::LOCAL_WRITE } else { Access::LOCAL_READ };
        let who = qp.accessor(right, wqe.posted_at);
        let local = Buffer { who, parts: parse_parts(bytes, !reads)? };
        let len = local.len();
        if len > MAX_MESSAGE_BYTES {
            let text = format!("a message has at most {MAX_MESSAGE_BYTES} bytes, not {len}");
            return Err(Violation::new(0, Syndrome::LocalLength, text));
        }
        let in_cqe = reads && wqe.ctrl.is_signalled() && len <= qp.spec.read_scatter_bytes as u64;
        if !in_cqe {
            self.check_buffer(&local, len)?;
        }

        let (qpn, peer_qpn) = (qp.qpn, qp.attributes.peer);
        let mut other = self.qps.remove(&peer_qpn);
        let peer = other.as_deref_mut().or((peer_qpn == qpn).then_some(qp));
        let scattered = match (peer.filter(|peer| peer.answers(qpn)), remote) {
            (Some(peer), Some(remote)) => self.rdma(peer, wqe, &local, remote, in_cqe),
            (Some(peer), None) => self.send(peer, wqe, &local).map(|()| Vec::new()),
            (None, _) => {
                let text = format!("QP {peer_qpn:#x} does not answer");
                Err(Violation::new(0, Syndrome::TransportRetries, text))
            }
        };
        self.qps.extend(other.map(|other| (peer_qpn, other)));
        Ok(Done { bytes: len as u32, scattered: scattered? })
    }

    /// Gives the data of a read that lands in its CQE.
    fn rdma(
        &mut self,
        peer: &mut Qp,
        wqe: &Wqe,
        local: &Buffer,
        remote: RemoteSegment,
        in_cqe: bool,
    ) -> Result<Vec<u8>, Violation> {
        let (opcode, len) = (wqe.ctrl.opcode(), local.len());
        let reads = opcode == Opcode::RdmaRead;
        let right = if reads { Access::REMOTE_READ } else { Access::REMOTE_WRITE };
        let part = Part::Memory { key: Key(remote.rkey.get()), addr: remote.addr.get(), len };
        let remote = Buffer { who: peer.accessor(right, wqe.posted_at), parts: vec![part] };
        let allowed = if peer.attributes.access.contains(right) {
            self.check_buffer(&remote, len)
        } else {
            let text = format!("QP {:#x} does not allow {right:?}", peer.qpn);
            Err(Violation::new(14, Syndrome::RemoteInvalidRequest, text))
        };
        allowed.inspect_err(|_| peer.attributes.state = QpState::Error)?;
        if in_cqe {
            return self.gather(&remote, 0, len);
        }
        if reads {
            self.copy(&remote, local, len)?;
        } else if arrival(opcode).is_none() {
            self.copy(local, &remote, len)?;
        } else {
            expect_receive(peer)?;
            self.copy(local, &remote, len)?;
            self.arrive(peer, wqe, len, Vec::new());
        }
        Ok(Vec::new())
    }

    fn send(&mut self, peer: &mut Qp, wqe: &Wqe, from: &Buffer) -> Result<(), Violation> {
        expect_receive(peer)?;
        match self.receive(peer, wqe, from) {
            Ok(data) => {
                self.arrive(peer, wqe, from.len(), data);
                Ok(())
            }
            Err(violation) => {
                let fault = violation.fault.unwrap_or(invented(Syndrome::LocalProtection));
                let (here, there) = match fault.syndrome {
                    Syndrome::LocalLength => (fault.syndrome, Syndrome::RemoteInvalidRequest),
                    Syndrome::RemoteAccess => (Syndrome::LocalAccess, fault.syndrome),
                    _ => (fault.syndrome, Syndrome::RemoteOperation),
                };
                peer.attributes.state = QpState::Error;
                if peer.has_receive() {
                    self.fail_receive(peer, here);
                }
                Err(Violation::new(violation.rule, there, violation.text))
            }
        }
    }

    /// Places a send's data, or gives it if it goes in the CQE or to the model's own peer.
    fn receive(&mut self, peer: &Qp, wqe: &Wqe, from: &Buffer) -> Result<Vec<u8>, Violation> {
        let who = peer.accessor(Access::LOCAL_WRITE, wqe.posted_at);
        let segments = peer.spec.receive_wqe(peer.run.received);
        let segments = segments.iter().skip(peer.spec.signatures.into());
        let segments = segments.take_while(|segment| segment.lkey.get() != END_OF_LIST);
        let to = Buffer { who, parts: segments.map(Part::from_segment).collect() };
        let own = peer.memory.is_some();
        let (len, room) = (from.len(), if own { INBOX_MESSAGE_BYTES } else { to.len() });
        if len > room {
            let text = format!("a send of {len} bytes meets a receive of {room}");
            return Err(Violation::new(0, Syndrome::LocalLength, text));
        }
        let data = if own || len <= peer.spec.receive_scatter_bytes as u64 {
            self.gather(from, 0, len)?
        } else {
            self.check_buffer(&to, len)?;
            self.copy(from, &to, len)?;
            Vec::new()
        };
        if wqe.ctrl.opcode() == Opcode::SendInvalidate {
            self.keys.invalidate(who, Key(wqe.ctrl.imm.get()))?;
        }
        Ok(data)
    }

    fn arrive(&mut self, peer: &mut Qp, wqe: &Wqe, len: u64, data: Vec<u8>) {
        let Some(opcode) = arrival(wqe.ctrl.opcode()) else { return };
        let imm = (opcode != CqeOpcode::ReceivedSend).then(|| wqe.ctrl.imm.get());
        if peer.memory.is_some() {
            if self.inbox.len() == INBOX_MESSAGES {
                self.inbox.pop_front();
            }
            return self.inbox.push_back(Message { qpn: wqe.ctrl.qpn(), data, imm });
        }
        let mut entry = take_receive(peer, opcode, None);
        entry.cqe.imm.set(imm.unwrap_or(0));
        entry.cqe.byte_count.set(len as u32);
        self.write_cqe(peer, peer.spec.receive_cq, Entry { data, ..entry });
    }

    fn fail_receive(&mut self, qp: &mut Qp, syndrome: Syndrome) {
        let entry = take_receive(qp, CqeOpcode::ResponderError, Some(syndrome));
        self.write_cqe(qp, qp.spec.receive_cq, entry);
    }

    pub fn flush_receives(&mut self, qp: &mut Qp) {
        while qp.attributes.state == QpState::Error && qp.has_receive() && !self.fatal {
            self.fail_receive(qp, Syndrome::Flushed);
        }
    }

    fn check_buffer(&self, buffer: &Buffer, len: u64) -> Result<(), Violation> {
        buffer.window(0, len).try_for_each(|part| match part {
            Part::Inline(_) => Ok(()),
            Part::Memory { key, addr, len } => self.check(buffer.who, key, addr, len),
        })
    }

    fn gather(&self, from: &Buffer, at: u64, len: u64) -> Result<Vec<u8>, Violation> {
        let (mut data, mut done) = (vec![0; len as usize], 0);
        for part in from.window(at, len) {
            let to = &mut data[done..][..part.len() as usize];
            match part {
                Part::Inline(bytes) => to.copy_from_slice(bytes),
                Part::Memory { key, addr, .. } => self.read(from.who, key, addr, to)?,
            }
            done += to.len();
        }
        Ok(data)
    }

    fn copy(&self, from: &Buffer, to: &Buffer, len: u64) -> Result<(), Violation> {
        for at in (0..len).step_by(COPY_BYTES as usize) {
            let data = self.gather(from, at, COPY_BYTES.min(len - at))?;
            let mut rest = &data[..];
            for part in to.window(at, data.len() as u64) {
                let (now, later) = rest.split_at(part.len() as usize);
                if let Part::Memory { key, addr, .. } = part {
                    self.write(to.who, key, addr, now)?;
                }
                rest = later;
            }
        }
        Ok(())
    }
}

fn expect_receive(peer: &Qp) -> Result<(), Violation> {
    if peer.memory.is_some() || peer.has_receive() {
        return Ok(());
    }
    let text = format!("QP {:#x} has no receive posted", peer.qpn);
    Err(Violation::new(0, Syndrome::ReceiverNotReady, text))
}

/// Uses up the next receive, and gives its CQE.
fn take_receive(qp: &mut Qp, opcode: CqeOpcode, error: Option<Syndrome>) -> Entry {
    let (qpn, wqe_counter, fault) = (qp.qpn, qp.run.received, error.map(invented));
    qp.run.received = wqe_counter.wrapping_add(1);
    let mut cqe =
        Completion { opcode, wqe_opcode: Opcode::Nop, qpn, wqe_counter, fault }.emit(false);
    cqe.srqn_uidx.set(qp.spec.user_index);
    Entry { cqe, data: Vec::new() }
}
