//! Connecting a verbs QP to itself, on InfiniBand or RoCE.

use super::domain::Domain;
use super::handle::check;
use crate::device::{Error, sys};

/// A packet is sent again after 4.096 µs times two to this power: 67 ms.
pub const ACK_TIMEOUT: u8 = 14;
/// The most retries that a QP can be given.
pub const RETRIES: u8 = 7;
/// In a P_Key: the port is a full member of the partition.
const FULL_MEMBER: u16 = 0x8000;
/// The step in which the kernel resolves the address.
const TO_RTR: &str = "ibv_modify_qp to RTR";

/// The address by which a [`Mlx5dv`](super::Mlx5dv) device's queues reach themselves. No packet
/// leaves the card, but only an active port has an address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mlx5dvOptions {
    /// The port, from 1. By default, the first that is active and has a GID.
    pub port: Option<u8>,
    /// The index in the port's GID table. By default, the first that the kernel can resolve.
    pub gid_index: Option<u8>,
}

/// A port's own address.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    port: u8,
    lid: u16,
    gid: [u8; 16],
    gid_index: u8,
    pkey_index: u16,
    mtu: sys::ibv_mtu,
}

impl Route {
    /// Connects a QP by the first address that works, on a device that has `ports` ports.
    ///
    /// # Safety
    ///
    /// As for [`connect`](Self::connect).
    pub unsafe fn connect_any(
        domain: &Domain,
        ports: u8,
        options: Mlx5dvOptions,
        qp: *mut sys::ibv_qp,
    ) -> Result<Self, Error> {
        let mut refusal = Error::PortDown { port: options.port.unwrap_or(ports) };
        for port in options.port.map_or(1..=ports, |port| port..=port) {
            let mut attr = sys::ibv_port_attr::default();
            // SAFETY: the context is open, and the call fills a prefix of `ibv_port_attr`.
            check("ibv_query_port", unsafe {
                domain.library.ibv_query_port(domain.context.get(), port, (&raw mut attr).cast())
            })?;
            if attr.state != sys::IBV_PORT_ACTIVE {
                continue;
            }
            refusal = Error::NoGid { port };
            // Limited members of a partition do not hear each other, and so not themselves.
            let pkey_index = (0..attr.pkey_tbl_len).find(|&at| is_full_member(domain, port, at));
            let (pkey_index, lid, mtu) = (pkey_index.unwrap_or(0), attr.lid, attr.active_mtu);
            let gids = (0..=u8::MAX)
                .take_while(|&index| i32::from(index) < attr.gid_tbl_len)
                .filter(|&index| options.gid_index.is_none_or(|chosen| chosen == index))
                .filter_map(|index| Some((index, gid(domain, port, index)?)));
            for (gid_index, gid) in gids {
                let route = Self { port, lid, gid, gid_index, pkey_index, mtu };
                // SAFETY: the caller's promise.
                match unsafe { route.connect(domain, qp) } {
                    // A RoCE v2 GID goes through the IP stack, which may have no route for it.
                    Err(error @ Error::Call { call: TO_RTR, .. }) => refusal = error,
                    outcome => return outcome.map(|()| route),
                }
            }
        }
        Err(refusal)
    }

    /// Takes a QP from any state through RESET to RTS, with itself as its peer.
    ///
    /// # Safety
    ///
    /// `qp` is a live RC QP of this domain.
    pub unsafe fn connect(&self, domain: &Domain, qp: *mut sys::ibv_qp) -> Result<(), Error> {
        // RoCE needs the global header, and so do some InfiniBand ports. The rest accept it.
        let (dgid, sgid_index) = (sys::ibv_gid { raw: self.gid }, self.gid_index);
        let grh = sys::ibv_global_route { dgid, sgid_index, hop_limit: 1, ..Default::default() };
        let (dlid, port_num) = (self.lid, self.port);
        let attr = sys::ibv_qp_attr {
            port_num,
            pkey_index: self.pkey_index,
            qp_access_flags: sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_WRITE,
            ah_attr: sys::ibv_ah_attr { grh, dlid, port_num, is_global: 1, ..Default::default() },
            path_mtu: self.mtu,
            // SAFETY: the QP is alive.
            dest_qp_num: unsafe { (*qp).qp_num },
            max_dest_rd_atomic: 1,
            min_rnr_timer: 7,
            timeout: ACK_TIMEOUT,
            retry_cnt: RETRIES,
            rnr_retry: RETRIES,
            max_rd_atomic: 1,
            ..Default::default()
        };
        // Each mask is just what the kernel requires for that step.
        let init = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS;
        let receive = sys::IBV_QP_AV
            | sys::IBV_QP_PATH_MTU
            | sys::IBV_QP_DEST_QPN
            | sys::IBV_QP_RQ_PSN
            | sys::IBV_QP_MAX_DEST_RD_ATOMIC
            | sys::IBV_QP_MIN_RNR_TIMER;
        let send = sys::IBV_QP_TIMEOUT
            | sys::IBV_QP_RETRY_CNT
            | sys::IBV_QP_RNR_RETRY
            | sys::IBV_QP_SQ_PSN
            | sys::IBV_QP_MAX_QP_RD_ATOMIC;
        for (call, qp_state, mask) in [
            // libmlx5 zeroes the doorbell record here, and leaves alone a CQ that it has handed over.
            ("ibv_modify_qp to RESET", sys::IBV_QPS_RESET, 0),
            ("ibv_modify_qp to INIT", sys::IBV_QPS_INIT, init),
            (TO_RTR, sys::IBV_QPS_RTR, receive),
            ("ibv_modify_qp to RTS", sys::IBV_QPS_RTS, send),
        ] {
            let mut attr = sys::ibv_qp_attr { qp_state, ..attr };
            let mask = (mask | sys::IBV_QP_STATE) as i32;
            // SAFETY: the QP is alive.
            check(call, unsafe { domain.library.ibv_modify_qp(qp, &mut attr, mask) })?;
        }
        Ok(())
    }
}

/// The GID at this index, unless the entry is empty. On InfiniBand an empty one still has the
/// subnet's prefix in its first half.
fn gid(domain: &Domain, port: u8, index: u8) -> Option<[u8; 16]> {
    let mut gid = sys::ibv_gid::default();
    // SAFETY: the context is open, and any bytes are a GID.
    unsafe {
        let failed =
            domain.library.ibv_query_gid(domain.context.get(), port, index.into(), &mut gid);
        (failed == 0 && gid.raw[8..] != [0; 8]).then_some(gid.raw)
    }
}

/// Whether this entry of the P_Key table makes the port a full member of a partition.
fn is_full_member(domain: &Domain, port: u8, index: u16) -> bool {
    let mut pkey = 0;
    // SAFETY: the context is open.
    let failed = unsafe {
        domain.library.ibv_query_pkey(domain.context.get(), port, index.into(), &mut pkey)
    };
    // The bit alone, with partition 0, marks an empty entry.
    failed == 0 && u16::from_be(pkey) > FULL_MEMBER
}
