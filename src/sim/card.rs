//! The card's state, and the engine that takes WQEs from doorbell to completion (rules 15 to 17).

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound;

use super::fault::Injector;
use super::keys::{Keys, LastUmr};
use super::queue::{Outgoing, Qp, Unconfirmed, Wqe};
use super::report::{Log, invented};
use super::ring::{Cq, Entry};
use super::transfer::Done;
use super::{Config, Fault, Message, QpState, Stats, Violation};
use crate::wire::{self, Completion, CqeOpcode, CtrlSegment, Fence, Opcode, Syndrome};

/// How fast the card works.
#[derive(Debug)]
pub(super) struct Pace {
    pub held: bool,
    pub completions_held: bool,
    pub late_reads: bool,
    pub wqes: u64,
    pub every: u64,
}

#[derive(Debug)]
pub(super) struct Card {
    pub config: Config,
    pub keys: Keys,
    /// A QP is out of this map while it runs.
    pub qps: BTreeMap<u32, Box<Qp>>,
    pub cqs: BTreeMap<u32, Cq>,
    /// The last number given to a PD, CQ or QP.
    pub last_number: u32,
    /// The tag of the last region. Like Linux, the card varies it.
    pub region_tag: u8,
    pub inbox: VecDeque<Message>,
    pub pace: Pace,
    pub faults: Injector,
    pub fatal: bool,
    pub log: Log,
    pub stats: Stats,
    /// Orders doorbells, UMRs and CQEs.
    clock: u64,
    polls: u64,
    /// The QP that ran last, so that QPs take turns on a slow card.
    last_run: u32,
}

impl Card {
    pub fn new(config: Config) -> Self {
        Self {
            config,
            keys: Keys::default(),
            qps: BTreeMap::new(),
            cqs: BTreeMap::new(),
            last_number: 0,
            region_tag: 0,
            inbox: VecDeque::new(),
            pace: Pace {
                held: false,
                completions_held: false,
                late_reads: false,
                wqes: u64::MAX,
                every: 1,
            },
            faults: Injector::default(),
            fatal: false,
            log: Log::default(),
            stats: Stats::default(),
            clock: 0,
            polls: 0,
            last_run: 0,
        }
    }

    pub fn max_depth(&self) -> u8 {
        self.config.capabilities.max_indirection
    }

    pub fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// One call of `progress`. Gives the number of WQEs taken.
    pub fn poll(&mut self) -> u64 {
        self.polls += 1;
        let idle = self.pace.held || !self.polls.is_multiple_of(self.pace.every);
        self.run(if idle { 0 } else { self.pace.wqes })
    }

    /// Takes at most `budget` WQEs, writes the CQEs that are due, and gives the number taken.
    pub fn run(&mut self, budget: u64) -> u64 {
        self.notice_doorbells();
        let (mut left, mut qpn) = (budget, self.last_run);
        for _ in 0..self.qps.len() {
            let mut next =
                self.qps.range((Bound::Excluded(qpn), Bound::Unbounded)).chain(&self.qps);
            let Some((&number, qp)) = next.next() else { break };
            qpn = number;
            let busy = !qp.run.batches.is_empty() || !qp.run.outbox.is_empty();
            if !busy && qp.attributes.state != QpState::Error {
                continue;
            }
            let Some(mut qp) = self.qps.remove(&qpn) else { break };
            while left > 0 && self.take_wqe(&mut qp) {
                (left, self.last_run) = (left - 1, qpn);
            }
            self.write_completions(&mut qp);
            self.flush_receives(&mut qp);
            self.qps.insert(qpn, qp);
        }
        budget - left
    }

    /// A doorbell makes the card read the record of every QP on that UAR page, because one QP's
    /// doorbell can overwrite another's before the model looks.
    pub fn notice_doorbells(&mut self) {
        let mut rung = Vec::new();
        for qp in self.qps.values() {
            let doorbells = qp.spec.take_doorbells().into_iter().flatten();
            rung.extend(doorbells.map(|ctrl| (qp.spec.uar, ctrl)));
        }
        for &(uar, ctrl) in &rung {
            self.stats.doorbells += 1;
            let (qpn, index) = (ctrl.qpn(), ctrl.index());
            let text = match self.qps.get(&qpn).filter(|qp| qp.spec.uar == uar) {
                None => format!("a doorbell names QP {qpn:#x}, which is not on its UAR page"),
                Some(qp) if (1..=1 << 15).contains(&qp.spec.send_record().wrapping_sub(index)) => {
                    continue;
                }
                Some(_) => format!("the doorbell of WQE {index} came before its record"),
            };
            self.log.push(Violation::flagged(16, text));
        }
        if rung.is_empty() {
            return;
        }
        let now = self.tick();
        for qp in self.qps.values_mut().filter(|qp| rung.iter().any(|r| r.0 == qp.spec.uar)) {
            let run = &mut qp.run;
            let blocks = u64::from(qp.spec.send_record().wrapping_sub(run.posted as u16));
            if blocks == 0 {
                continue;
            }
            run.posted += blocks;
            run.batches.push_back((run.posted, now));
            let (used, room) = (run.posted - run.confirmed, qp.spec.send_ring.len() as u64);
            let text = match qp.attributes.state {
                QpState::ReadyToSend | QpState::Error if used <= room => continue,
                QpState::ReadyToSend | QpState::Error => {
                    format!("{used} blocks are posted and not completed, in a ring of {room}")
                }
                state => format!("a WQE was posted in the state {state:?}"),
            };
            if qp.attributes.state == QpState::Error {
                self.log.push(Violation::flagged(16, text));
            } else {
                run.doomed = Some(Violation::new(16, Syndrome::LocalQpOperation, text));
            }
        }
    }

    /// Executes or flushes the QP's next WQE, if there is one and it need not wait.
    fn take_wqe(&mut self, qp: &mut Qp) -> bool {
        let Some(wqe) = qp.wqe_at(qp.run.executed).filter(|_| !self.fatal) else { return false };
        let outcome = if qp.attributes.state == QpState::Error {
            self.stats.flushed += 1;
            Err(invented(Syndrome::Flushed))
        } else if qp.run.doomed.is_none() && self.waits_for_receive(qp, &wqe) {
            return false;
        } else if self.faults.strikes(Fault::Fatal) {
            self.fatal = true;
            return false;
        } else {
            self.execute(qp, &wqe)
        };
        qp.consume(&wqe);
        if outcome.is_err() || wqe.ctrl.is_signalled() {
            self.complete(qp, &wqe, outcome);
        }
        true
    }

    fn execute(&mut self, qp: &mut Qp, wqe: &Wqe) -> Result<Done, wire::Fault> {
        let is_umr = wqe.ctrl.opcode() == Opcode::Umr;
        self.stats.wqes += 1;
        self.stats.umrs += u64::from(is_umr);
        let syndrome = if is_umr { Syndrome::Bind } else { Syndrome::LocalQpOperation };
        let outcome = match qp.run.doomed.take().map(Err).or_else(|| qp.run.early.pop_front()) {
            Some(outcome) => outcome.map(|()| Done::default()).map_err(Some),
            None if self.faults.strikes(Fault::WqeError) => Err(None),
            None => self.dispatch(qp, wqe).map_err(Some),
        };
        outcome.map_err(|violation| {
            if is_umr {
                self.spoil(qp, wqe);
            }
            qp.attributes.state = QpState::Error;
            qp.run.late_flushes = self.faults.strikes(Fault::LateFlushes);
            let fault = violation.as_ref().and_then(|violation| violation.fault);
            if let Some(mut violation) = violation {
                violation.text += &format!(" (QP {:#x}, WQE {})", qp.qpn, wqe.start as u16);
                self.log.push(violation);
            }
            fault.unwrap_or(invented(syndrome))
        })
    }

    fn dispatch(&mut self, qp: &mut Qp, wqe: &Wqe) -> Result<Done, Violation> {
        let fence = self.check_ctrl(qp, wqe)?;
        if matches!(fence, Fence::Small | Fence::Strong | Fence::SmallAndReads) {
            let unfenced = std::mem::take(&mut qp.run.unfenced);
            for umr in qp.run.unconfirmed.iter().rev().take(unfenced) {
                self.settle(*umr, |last| last.fenced = true);
            }
        }
        match wqe.ctrl.opcode() {
            Opcode::Nop => Ok(Done::default()),
            Opcode::Umr => self.umr(qp, wqe).map(|()| Done::default()),
            Opcode::RdmaRead if self.pace.late_reads => {
                self.overtake(qp, wqe);
                self.transfer(qp, wqe)
            }
            _ => self.transfer(qp, wqe),
        }
    }

    /// Runs the UMRs that follow a read and do not wait for it.
    fn overtake(&mut self, qp: &mut Qp, read: &Wqe) {
        let mut at = read.end;
        while let Some(wqe) = qp.wqe_at(at)
            && wqe.ctrl.opcode() == Opcode::Umr
            && matches!(wqe.ctrl.fence(), Some(Fence::None | Fence::Small))
            && qp.run.early.back().is_none_or(Result::is_ok)
        {
            let outcome = self.dispatch(qp, &wqe).map(drop);
            qp.run.early.push_back(outcome);
            at = wqe.end;
        }
    }

    /// Rule 5, as far as it holds for every WQE.
    fn check_ctrl(&self, qp: &Qp, wqe: &Wqe) -> Result<Fence, Violation> {
        let (ctrl, bytes) = (&wqe.ctrl, wqe.bytes());
        let limit = usize::from(self.config.capabilities.max_wqe_bytes);
        let text = if ctrl.index() != wqe.start as u16 {
            format!("the WQE at index {} says {}", wqe.start as u16, ctrl.index())
        } else if ctrl.qpn() != qp.qpn {
            format!("the WQE names QP {:#x}", ctrl.qpn())
        } else if !(size_of::<CtrlSegment>()..=limit).contains(&bytes.len()) {
            format!("a WQE has from 16 to {limit} bytes, not {}", bytes.len())
        } else if wqe.end > qp.run.posted {
            "the WQE ends beyond the doorbell record".into()
        } else if ctrl.opmod_index_opcode.get() >> 24 != 0 {
            "the opcode's modifier is not zero".into()
        } else if qp.spec.signatures && bytes.iter().fold(0, |sum, byte| sum ^ byte) != 0xff {
            "the WQE's signature is wrong".into()
        } else if let Some(fence) = ctrl.fence() {
            return Ok(fence);
        } else {
            format!("fence {:#x} has no meaning", ctrl.fm_ce_se & 0xe0)
        };
        let is_umr = ctrl.opcode() == Opcode::Umr;
        let syndrome = if is_umr { Syndrome::Bind } else { Syndrome::LocalQpOperation };
        Err(Violation::new(5, syndrome, text))
    }

    fn complete(&mut self, qp: &mut Qp, wqe: &Wqe, outcome: Result<Done, wire::Fault>) {
        let fault = outcome.as_ref().err().copied();
        let mut completion = Completion {
            opcode: if fault.is_some() { CqeOpcode::RequesterError } else { CqeOpcode::Requester },
            wqe_opcode: wqe.ctrl.opcode(),
            qpn: qp.qpn,
            wqe_counter: wqe.start as u16,
            fault,
        };
        if self.faults.strikes(Fault::NonsenseCqe) {
            match self.faults.random() % 3 {
                0 => completion.wqe_counter = (qp.run.posted as u16).wrapping_add(0x4000),
                1 => completion.qpn ^= 0x80_0000,
                _ => completion.opcode = CqeOpcode::Unknown(9),
            }
        }
        let done = outcome.unwrap_or_default();
        let mut cqe = completion.emit(false);
        cqe.srqn_uidx.set(qp.spec.user_index);
        cqe.byte_count.set(done.bytes);
        let lost = self.faults.strikes(Fault::LostCompletion);
        let entry = (!lost).then_some(Entry { cqe, data: done.scattered });

        let flushed = fault.is_some_and(|fault| fault.syndrome == Syndrome::Flushed);
        let late = self.faults.strikes(Fault::LateCompletion) || flushed && qp.run.late_flushes;
        let earliest = qp.run.outbox.back().map_or(0, |before| before.due).max(self.polls);
        let due = earliest + if late { self.config.late_polls.into() } else { 0 };
        qp.run.outbox.push_back(Outgoing { entry, end: qp.run.executed, due });
    }

    fn write_completions(&mut self, qp: &mut Qp) {
        while !self.pace.completions_held
            && !self.fatal
            && qp.run.outbox.front().is_some_and(|next| next.due <= self.polls)
            && let Some(Outgoing { entry, end, .. }) = qp.run.outbox.pop_front()
        {
            self.confirm(qp, end);
            if let Some(entry) = entry {
                self.write_cqe(qp, qp.spec.send_cq, entry);
            }
        }
    }

    pub fn write_cqe(&mut self, qp: &mut Qp, cqn: u32, entry: Entry) {
        let Some(cq) = self.cqs.get_mut(&cqn) else { return };
        let known = cq.overrun;
        if !cq.push(entry) {
            qp.attributes.state = QpState::Error;
            if !known {
                let text = format!("CQ {cqn:#x} of {} entries has overrun", cq.raw.entries);
                self.log.push(Violation::flagged(16, text));
            }
        }
    }

    /// Software can now know that the WQEs before `end` are done.
    pub fn confirm(&mut self, qp: &mut Qp, end: u64) {
        let now = self.tick();
        qp.run.confirmed = end;
        while let Some(umr) = qp.run.unconfirmed.front().copied().filter(|umr| umr.end <= end) {
            qp.run.unconfirmed.pop_front();
            self.settle(umr, |last| last.confirmed_at = Some(now));
        }
    }

    /// Notes something of a UMR, if it is still the last on its key.
    fn settle(&mut self, umr: Unconfirmed, note: impl FnOnce(&mut LastUmr)) {
        let last = self.keys.get_mut(umr.key).and_then(|mkey| mkey.last_umr.as_mut());
        if let Some(last) = last.filter(|last| last.ran_at == umr.ran_at) {
            note(last);
        }
    }
}
