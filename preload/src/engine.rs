//! The card, and the thread that runs it while it has a QP.

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, ptr};

use mlx5_umr::sim::Sim;

use crate::lock;
use crate::settings::SETTINGS;

/// After a WQE the thread looks this often for another before it starts to nap.
const EAGER_LOOKS: u32 = 200;
const NAP: Duration = Duration::from_micros(50);

/// The process's one card. Its own PD stays empty.
pub static CARD: LazyLock<Sim> = LazyLock::new(|| Sim::new(SETTINGS.config));

static PAUSED: AtomicBool = AtomicBool::new(false);
/// Held by the thread from its look at `PAUSED` until it has run the card.
static RUNNING: Mutex<()> = Mutex::new(());
static ENGINE: Mutex<Weak<Engine>> = Mutex::new(Weak::new());

/// Runs what has been posted, and gives the number of WQEs.
pub fn run() -> u64 {
    let wqes = CARD.step(u64::MAX);
    if SETTINGS.trace {
        CARD.take_violations().iter().for_each(|found| eprintln!("mlx5-umr-preload: {found}"));
    }
    wqes
}

pub fn set_paused(paused: bool) {
    PAUSED.store(paused, SeqCst);
    drop(lock(&RUNNING));
    if let Some(engine) = lock(&ENGINE).upgrade() {
        engine.wake();
    }
}

/// The thread. Every QP holds it, and it ends with the last.
#[derive(Debug)]
pub struct Engine {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Engine {
    pub fn get() -> io::Result<Arc<Self>> {
        let mut current = lock(&ENGINE);
        if let Some(engine) = current.upgrade() {
            return Ok(engine);
        }
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let thread =
            thread::Builder::new().name("mlx5-umr-sim".into()).spawn(move || work(&stopped));
        let engine = Arc::new(Self { stop, thread: Some(thread?) });
        *current = Arc::downgrade(&engine);
        Ok(engine)
    }

    fn wake(&self) {
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.stop.store(true, SeqCst);
        self.wake();
        self.thread.take().map(JoinHandle::join);
    }
}

fn work(stop: &AtomicBool) {
    let mut signals = MaybeUninit::uninit();
    // SAFETY: the set is filled before it is read. The program's signals are for its own threads.
    unsafe {
        libc::sigfillset(signals.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, signals.as_ptr(), ptr::null_mut());
    }
    let mut looks = 0;
    while !stop.load(SeqCst) {
        let running = lock(&RUNNING);
        let wqes = (!PAUSED.load(SeqCst)).then(run);
        drop(running);
        match wqes {
            None => thread::park(),
            Some(0) if looks == EAGER_LOOKS => thread::park_timeout(NAP),
            Some(wqes) => {
                looks = if wqes == 0 { looks + 1 } else { 0 };
                thread::yield_now();
            }
        }
    }
}
