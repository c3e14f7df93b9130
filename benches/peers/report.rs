//! Timing, and the table.

use std::time::{Duration, Instant};

const BUDGET: Duration = Duration::from_millis(1200);
const MIN_ROUNDS: usize = 15;

/// One round of a contender. It returns the time of the part that counts.
pub type Side<'a> = Box<dyn FnMut() -> Duration + 'a>;

pub fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

pub struct Report {
    json: bool,
    filters: Vec<String>,
    /// The ratios to libmlx5 of the `post/` cases.
    post_ratios: Vec<f64>,
}

impl Report {
    pub fn from_args() -> Self {
        let (flags, filters): (Vec<_>, _) =
            std::env::args().skip(1).partition(|it| it.starts_with('-'));
        let json = flags.iter().any(|flag| flag == "--json");
        if !json {
            let [case, ours, peer, floor, faster, over] =
                ["case", "ours ns", "peer ns", "floor ns", "peer/ours", "ours/floor"];
            println!("{case:<28}{ours:>13}{peer:>13}{floor:>13}{faster:>11}{over:>11}");
        }
        Self { json, filters, post_ratios: Vec::new() }
    }

    pub fn wants(&self, case: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|word| case.contains(word))
    }

    /// Runs the sides in turn, round after round, and prints each one's median for one of the
    /// `operations` in a round. The fastest of `floors` is the floor.
    pub fn case<'a>(
        &mut self,
        case: &str,
        operations: usize,
        ours: Side<'a>,
        peer: Option<Side<'a>>,
        floors: Vec<Side<'a>>,
    ) {
        let first_floor = 1 + usize::from(peer.is_some());
        let mut sides: Vec<_> = [ours].into_iter().chain(peer).chain(floors).collect();
        let mut times = vec![Vec::new(); sides.len()];
        let start = Instant::now();
        while times[0].len() < MIN_ROUNDS || start.elapsed() < BUDGET {
            for (side, times) in sides.iter_mut().zip(&mut times) {
                times.push(side());
            }
        }
        let median = |times: &mut Vec<Duration>| {
            times.sort();
            times[times.len() / 2].as_nanos() as f64 / operations as f64
        };
        let ns: Vec<_> = times.iter_mut().map(median).collect();
        let floor = ns[first_floor..].iter().copied().reduce(f64::min);
        self.print(case, ns[0], ns[1..first_floor].first().copied(), floor);
    }

    fn print(&mut self, case: &str, ours: f64, peer: Option<f64>, floor: Option<f64>) {
        let (faster, over) = (peer.map(|peer| peer / ours), floor.map(|floor| ours / floor));
        self.post_ratios.extend(faster.filter(|_| case.starts_with("post/")));
        if self.json {
            let line = serde_json::json!({"case": case, "ours_ns": ours, "peer_ns": peer, "floor_ns": floor});
            return println!("{line}");
        }
        let [peer, floor] = [peer, floor].map(|ns| ns.map_or("-".into(), |ns| format!("{ns:.1}")));
        let [faster, over] =
            [faster, over].map(|by| by.map_or("-".into(), |by| format!("{by:.2}x")));
        println!("{case:<28}{ours:>13.1}{peer:>13}{floor:>13}{faster:>11}{over:>11}");
    }

    pub fn finish(self) {
        let ratios = &self.post_ratios;
        if !self.json && !ratios.is_empty() {
            let mean = (ratios.iter().map(|it| it.ln()).sum::<f64>() / ratios.len() as f64).exp();
            let least = ratios.iter().copied().fold(f64::MAX, f64::min);
            println!("\npost/: {mean:.2}x libmlx5 by geometric mean, and {least:.2}x at the least");
        }
    }
}
