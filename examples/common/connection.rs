//! Stands for the connection of a stack that drives its own send ring and polls its own CQ.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use mlx5_umr::device::{Mlx5dv, RawCompletionQueue, RawQueue, RawSendQueue};
use mlx5_umr::map::Buffer;
use mlx5_umr::mtt::Sge;
use mlx5_umr::sim::Sim;
use mlx5_umr::umr::{CompletionQueue, Nic};

use super::verbs::VerbsQp;

const RING_BLOCKS: u32 = 1024;
const MESSAGE_BYTES: u32 = 64;

/// An RC QP whose other end is in this process.
pub struct Connection {
    pub nic: Nic,
    pub send: RawSendQueue,
    cq: CompletionQueue,
    peer: Peer,
}

enum Peer {
    /// The model receives by itself.
    Model(Sim),
    /// The QP is connected to itself, and receives into this buffer.
    Card(VerbsQp, Buffer),
}

impl Connection {
    /// Connects on the device named on the command line.
    pub fn open() -> Result<Self> {
        let name = super::device_name();
        ensure!(!name.starts_with("vfio:"), "a VFIO function has no QP that can receive a send");
        let (nic, raw, peer) = match super::model(&name) {
            Some(sim) => {
                (Nic::new(sim.device())?, sim.device().create_queue(RING_BLOCKS)?, Peer::Model(sim))
            }
            None => {
                let card = Arc::new(Mlx5dv::open(&name, Default::default())?);
                let (nic, qp) = (Nic::new(card.clone())?, VerbsQp::new(&card, RING_BLOCKS / 4, 0)?);
                // SAFETY: the QP and its CQ are new, and we keep rdma-core off their send side.
                let raw = unsafe {
                    let completions = RawCompletionQueue::from_verbs(qp.send_cq)?;
                    RawQueue { send: RawSendQueue::from_verbs(qp.qp)?, completions }
                };
                let inbox = Buffer::new(&nic, MESSAGE_BYTES as usize)?;
                expect_message(&qp, &inbox)?;
                (nic, raw, Peer::Card(qp, inbox))
            }
        };
        // SAFETY: the CQ is new, and lives as long as `peer`.
        let cq = unsafe { CompletionQueue::new(raw.completions) };
        Ok(Self { nic, send: raw.send, cq, peer })
    }

    /// Waits for a send CQE, which must be a success, and gives its `wqe_counter`.
    pub fn completion(&mut self) -> Result<u16> {
        let deadline = super::deadline();
        loop {
            if let Some(completion) = self.cq.poll() {
                ensure!(completion.fault.is_none(), "{completion}");
                return Ok(completion.wqe_counter);
            }
            ensure!(Instant::now() < deadline, "no completion came");
            self.nic.device().progress();
        }
    }

    /// What the other end has received, once the send has completed.
    pub fn received(&mut self) -> Result<Vec<u8>> {
        match &mut self.peer {
            Peer::Model(sim) => Ok(sim.take_messages().pop().context("nothing was sent")?.data),
            Peer::Card(qp, inbox) => {
                let len = qp.received()?.byte_len as usize;
                let message = super::bytes(inbox)[..len].to_vec();
                expect_message(qp, inbox).map(|()| message)
            }
        }
    }
}

fn expect_message(qp: &VerbsQp, inbox: &Buffer) -> Result<()> {
    // SAFETY: the inbox is read only between a receive's completion and the next receive.
    unsafe { qp.post_receive(Sge::new(inbox.addr(), MESSAGE_BYTES, inbox.lkey())) }
}
