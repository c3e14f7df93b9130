//! The cost of posting one UMR, through each interface.

use std::hint::black_box;
use std::time::Duration;

use mlx5_umr::mkey::Mkey;
use mlx5_umr::mtt::{Klms, Repeat, Sge, Strand};
use mlx5_umr::umr::{
    Batch, CompletionQueue, DataQueue, Encoder, Error, Queue, QueueConfig, Request, Sends, Token,
};
use mlx5_umr::wire::{Access, Block, Key, KeySpec};

use crate::floor;
use crate::libmlx5::Peer;
use crate::report::{Report, Side, timed};
use crate::rig::{ROUND, Rig, fragments, soon, strands, window};

pub const ACCESS: Access = Access::LOCAL_WRITE.union(Access::REMOTE_WRITE);
const REPEATS: u32 = 8;

#[derive(Clone, Copy)]
pub enum Kind {
    List(usize),
    Repeat(usize),
    Invalidate,
}

impl Kind {
    pub fn name(self) -> String {
        match self {
            Self::List(entries) => format!("list_{entries}"),
            Self::Repeat(strands) => format!("repeat_{strands}"),
            Self::Invalidate => "local_inv".into(),
        }
    }

    fn blocks(self) -> usize {
        2 + match self {
            Self::List(entries) => entries.div_ceil(4),
            Self::Repeat(strands) => (strands + 1).div_ceil(4),
            Self::Invalidate => 0,
        }
    }
}

pub struct Inputs {
    pub fragments: Vec<Sge>,
    strands: Vec<Strand>,
}

impl Inputs {
    pub fn new() -> Self {
        Self { fragments: fragments(ROUND + 64), strands: strands(ROUND + 64) }
    }
}

/// A round of `kind`, `size` to a doorbell. Gives the token of the last, signalled batch.
fn round<Q: Sends>(
    queue: &mut Q,
    keys: &mut [Mkey],
    inputs: &Inputs,
    kind: Kind,
    size: usize,
) -> Result<Token, Error> {
    // SAFETY: the keys outlive the round, and no data moves through them.
    unsafe {
        match kind {
            Kind::List(entries) => {
                each(queue, keys, inputs.fragments.windows(entries), size, |batch, key, list| {
                    batch.register(key, Klms::new(list), ACCESS)
                })
            }
            Kind::Repeat(strands) => {
                each(queue, keys, inputs.strands.windows(strands), size, |batch, key, strands| {
                    batch.register(key, Repeat::new(strands, REPEATS), ACCESS)
                })
            }
            Kind::Invalidate => each(queue, keys, std::iter::repeat(()), size, |batch, key, ()| {
                batch.invalidate(key)
            }),
        }
    }
}

#[inline(never)]
fn each<Q: Sends, I, R>(
    queue: &mut Q,
    keys: &mut [Mkey],
    inputs: impl Iterator<Item = I> + Clone,
    size: usize,
    add: impl Fn(&mut Batch<'_, Q>, &mut Mkey, I) -> Result<R, Error>,
) -> Result<Token, Error> {
    // A copy, which the compiler keeps in registers.
    let (mut rest, mut inputs) = (keys, inputs.clone());
    loop {
        let (mut batch, keys);
        (batch, (keys, rest)) = (queue.batch(), rest.split_at_mut(size));
        for (key, input) in keys.iter_mut().zip(&mut inputs) {
            add(&mut batch, key, input)?;
        }
        if rest.is_empty() {
            return batch.ring();
        }
        let _ = batch.ring_unsignalled()?;
    }
}

/// Times a round of `kind`. The round before it, untimed, puts the keys in the state that it needs.
pub fn prepared<'a>(kind: Kind, mut round: impl FnMut(Kind) -> Duration + 'a) -> Side<'a> {
    Box::new(move || {
        round(if let Kind::Invalidate = kind { Kind::List(1) } else { Kind::Invalidate });
        round(black_box(kind))
    })
}

pub fn keys(rig: &Rig) -> Vec<Mkey> {
    (0..ROUND).map(|_| rig.nic.create_key(KeySpec::klm(64)).unwrap()).collect()
}

pub fn on_queue<'a>(rig: &'a Rig, inputs: &'a Inputs, kind: Kind, batch: usize) -> Side<'a> {
    let (mut queue, mut keys) = (Queue::new(&rig.nic, &QueueConfig::default()).unwrap(), keys(rig));
    prepared(kind, move |kind| {
        let mut token = None;
        let time = timed(|| token = Some(round(&mut queue, &mut keys, inputs, kind, batch)));
        rig.run();
        queue.wait(token.unwrap().unwrap(), soon()).unwrap();
        time
    })
}

/// `poll` takes the round's one completion.
fn on_data_queue<'a>(
    rig: &'a Rig,
    inputs: &'a Inputs,
    (kind, batch): (Kind, usize),
    mut queue: DataQueue,
    mut poll: impl FnMut() + 'a,
) -> Side<'a> {
    let mut keys = keys(rig);
    prepared(kind, move |kind| {
        let mut token = None;
        let time = timed(|| token = Some(round(&mut queue, &mut keys, inputs, kind, batch)));
        rig.run();
        poll();
        // SAFETY: `poll` has seen the completion.
        unsafe { queue.completed(token.unwrap().unwrap()) }.unwrap();
        time
    })
}

fn on_ring<'a>(rig: &'a Rig, inputs: &'a Inputs, kind: Kind, batch: usize) -> Side<'a> {
    let raw = rig.nic.device().create_queue(4096).unwrap();
    // SAFETY: the QP is new, and lives as long as the device.
    let (queue, mut cq) = unsafe {
        let queue = DataQueue::from_ring(&rig.nic, raw.send, 0, &QueueConfig::default());
        (queue.unwrap(), CompletionQueue::new(raw.completions))
    };
    on_data_queue(rig, inputs, (kind, batch), queue, move || {
        assert_eq!(cq.poll().unwrap().fault, None)
    })
}

fn on_verbs<'a>(rig: &'a Rig, inputs: &'a Inputs, kind: Kind, batch: usize) -> Option<Side<'a>> {
    let (peer, slots) = (Peer::new(rig)?, ROUND as u32);
    // SAFETY: the QP is new, and is never destroyed.
    let queue =
        unsafe { DataQueue::from_verbs(&rig.nic, peer.qp, slots, slots, &QueueConfig::default()) };
    Some(on_data_queue(rig, inputs, (kind, batch), queue.unwrap(), move || peer.poll(1)))
}

/// The encoder rings no doorbell, so this is fair only to the floor's batches.
fn on_encoder<'a>(rig: &'a Rig, inputs: &'a Inputs, entries: usize) -> Side<'a> {
    let (caps, mut ring, mut index) = (*rig.nic.capabilities(), vec![Block::ZERO; 4096], 0);
    Box::new(move || {
        let mut encoder = Encoder::new(&mut ring, 0x2a, index, &caps).unwrap();
        let entries = black_box(entries);
        let time = timed(|| {
            for request in 0..ROUND {
                let table = Klms::new(window(&inputs.fragments, request, entries));
                let request = Request::register(Key::new(request as u32, 1), &table, &caps);
                encoder.push_inline(request.access(ACCESS, Access::REMOTE_READ), table).unwrap();
            }
            black_box(encoder.publish());
        });
        index = encoder.index();
        time
    })
}

fn on_libmlx5<'a>(
    rig: &'a Rig,
    peer: &'a Peer,
    inputs: &'a Inputs,
    kind: Kind,
    batch: usize,
) -> Side<'a> {
    prepared(kind, move |kind| {
        let time = timed(|| match kind {
            Kind::List(entries) => peer.round(batch, ROUND, |request, flags| {
                peer.list(request, flags, window(&inputs.fragments, request, entries));
            }),
            Kind::Repeat(strands) => peer.round(batch, ROUND, |request, flags| {
                peer.repeat(request, flags, window(&inputs.strands, request, strands), REPEATS);
            }),
            Kind::Invalidate => {
                peer.round(batch, ROUND, |request, flags| peer.invalidate(request, flags))
            }
        });
        rig.run();
        peer.poll(1);
        time
    })
}

pub fn run(report: &mut Report, rig: &Rig) {
    use Kind::{Invalidate, List, Repeat};
    type Ours = for<'a> fn(&'a Rig, &'a Inputs, Kind, usize) -> Option<Side<'a>>;
    let queue: Ours = |rig, inputs, kind, batch| Some(on_queue(rig, inputs, kind, batch));
    let ring: Ours = |rig, inputs, kind, batch| Some(on_ring(rig, inputs, kind, batch));
    let encoder: Ours = |rig, inputs, kind, batch| match (kind, batch) {
        (List(entries), 16) => Some(on_encoder(rig, inputs, entries)),
        _ => None,
    };
    let groups: [(&str, Ours, &[Kind]); 5] = [
        ("post", queue, &[List(1), List(4), List(16), List(52), Repeat(2), Repeat(4), Invalidate]),
        ("sizes", queue, &[List(3), List(7), List(23)]),
        ("encoder", encoder, &[List(4), List(16), List(52)]),
        ("data_qp", ring, &[List(4), List(16), List(52), Invalidate]),
        ("verbs_qp", on_verbs, &[List(4), List(16), List(52)]),
    ];

    let (peer, inputs) = (Peer::new(rig), Inputs::new());
    for (group, ours, kinds) in groups {
        for (&kind, batch) in kinds.iter().flat_map(|kind| [(kind, 1), (kind, 16)]) {
            let case = format!("{group}/{}/{batch}", kind.name());
            if let Some(ours) =
                report.wants(&case).then(|| ours(rig, &inputs, kind, batch)).flatten()
            {
                let peer = peer.as_ref().map(|peer| on_libmlx5(rig, peer, &inputs, kind, batch));
                report.case(&case, ROUND, ours, peer, floor::post(kind.blocks(), batch));
            }
        }
    }
}
