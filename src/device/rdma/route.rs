//! Connecting a verbs QP to itself, on InfiniBand or RoCE.

use super::domain::Domain;
use super::handle::check;
use crate::device::{Error, sys};

/// A packet is sent again after 4.096 µs times two to this power: 67 ms.
pub const ACK_TIMEOUT: u8 = 14;
/// The most retries that a QP can be given.
pub const RETRIES: u8 = 7;

/// The address by which a [`Mlx5dv`](super::Mlx5dv) device's queues reach themselves. No packet
/// leaves the card, but verbs connects a QP only through an active port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mlx5dvOptions {
    /// The port, from 1. By default, the first that is active and has a GID.
    pub port: Option<u8>,
    /// The index in the port's GID table. By default, the first that is in use.
    pub gid_index: Option<u8>,
}

/// A port's own address, as it is now.
pub struct Route {
    path: sys::ibv_ah_attr,
    mtu: sys::ibv_mtu,
}

impl Route {
    /// Finds a route on a device that has `ports` ports.
    pub fn find(domain: &Domain, ports: u8, options: Mlx5dvOptions) -> Result<Self, Error> {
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
            let indices = (0..=u8::MAX).take_while(|&index| i32::from(index) < attr.gid_tbl_len);
            let found = indices
                .filter(|&index| options.gid_index.is_none_or(|chosen| chosen == index))
                .find_map(|index| Some((index, gid(domain, port, index)?)));
            let Some((sgid_index, dgid)) = found else {
                refusal = Error::NoGid { port };
                continue;
            };
            // RoCE needs the global header, and so do some InfiniBand ports. The rest accept it.
            let grh =
                sys::ibv_global_route { dgid, sgid_index, hop_limit: 1, ..Default::default() };
            let (dlid, port_num) = (attr.lid, port);
            let path = sys::ibv_ah_attr { grh, dlid, port_num, is_global: 1, ..Default::default() };
            return Ok(Self { path, mtu: attr.active_mtu });
        }
        Err(refusal)
    }

    /// Takes a QP from RESET to RTS, with itself as its peer.
    ///
    /// # Safety
    ///
    /// `qp` is a live RC QP of this domain.
    pub unsafe fn connect(&self, domain: &Domain, qp: *mut sys::ibv_qp) -> Result<(), Error> {
        let attr = sys::ibv_qp_attr {
            port_num: self.path.port_num,
            qp_access_flags: sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_WRITE,
            ah_attr: self.path,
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
            ("ibv_modify_qp to INIT", sys::IBV_QPS_INIT, init),
            ("ibv_modify_qp to RTR", sys::IBV_QPS_RTR, receive),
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

/// The GID at this index, unless the entry is empty or belongs to another network namespace.
fn gid(domain: &Domain, port: u8, index: u8) -> Option<sys::ibv_gid> {
    let mut gid = sys::ibv_gid::default();
    // SAFETY: the context is open, and any bytes are a GID.
    unsafe {
        let failed =
            domain.library.ibv_query_gid(domain.context.get(), port, index.into(), &mut gid);
        (failed == 0 && gid.raw != [0; 16]).then_some(gid)
    }
}
