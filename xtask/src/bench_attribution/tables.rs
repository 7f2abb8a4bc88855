//! Seeded fleets and their jobs' outcomes, with a known cause.

use std::fmt::Write;

use fastrand::Rng;

const MODELS: [(&str, &str, u32); 5] = [
    ("T4", "Turing", 15360),
    ("2080 Ti", "Turing", 11264),
    ("A10", "Ampere", 23028),
    ("3060", "Ampere", 12288),
    ("L4", "Ada", 23034),
];
pub const BAD_CARD: &str = "n1/gpu1";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Planted {
    Nothing,
    /// Jobs fail at rates from 0 to 20%.
    UnevenJobs,
    BuggyJob,
    /// It ran four times in five on one card.
    PinnedJob,
    SizeBug,
    BadDriver,
    BadRack,
    BadCard,
    HotCard,
    BadNode,
    CardAndJob,
    /// One card in 200.
    ManyCards,
}

pub const NO_HARDWARE: [Planted; 7] = {
    use Planted::*;
    [
        Nothing, UnevenJobs, BuggyJob, PinnedJob, SizeBug, BadDriver, BadRack,
    ]
};

#[derive(Clone, Copy)]
pub struct Shape {
    pub nodes: u32,
    pub rows: u32,
    /// A fifth of the runs use several cards.
    pub gangs: bool,
    pub background: f64,
}

/// As CSV. A node has four cards, and a planted cause fails half of the runs that it touches.
pub fn table(
    seed: u64,
    planted: Planted,
    Shape {
        nodes,
        rows,
        gangs,
        background,
    }: Shape,
) -> String {
    let mut random = Rng::with_seed(seed);
    let fleet: Vec<_> = (0..nodes)
        .map(|node| (MODELS[node as usize % MODELS.len()], random.u32(..3)))
        .collect();
    let mut text =
        "run,job,node,gpu,rack,model,arch,memory_mib,driver,temp_c,outcome,error\n".to_owned();
    let mut written = 0;
    for run in 0.. {
        let job = random.u32(..10);
        let size = if gangs && random.u8(..5) == 0 {
            2 << random.u32(..3)
        } else {
            1
        };
        let pinned = planted == Planted::PinnedJob && job == 0 && random.u8(..5) > 0;
        let first = if pinned { 5 } else { random.u32(..4 * nodes) } / size * size;
        let cards: Vec<_> = (first..first + size)
            .map(|card| (card / 4 % nodes, card % 4, random.u32(55..92)))
            .collect();
        let any = |holds: &dyn Fn(u32, u32, u32) -> bool| {
            cards
                .iter()
                .any(|&(node, gpu, celsius)| holds(node, gpu, celsius))
        };
        let on_bad_card = any(&|node, gpu, _| (node, gpu) == (1, 1));
        let extra = match planted {
            Planted::UnevenJobs => f64::from(job) / 45.0,
            Planted::BuggyJob | Planted::PinnedJob if job == 0 => 0.5,
            Planted::SizeBug
                if job == 0 && any(&|node, _, _| fleet[node as usize].0.2 > 13_000) =>
            {
                0.5
            }
            Planted::BadDriver if any(&|node, _, _| fleet[node as usize].1 == 0) => 0.15,
            Planted::BadRack if any(&|node, _, _| node / 4 == 1) => 0.3,
            Planted::BadCard if on_bad_card => 0.5,
            Planted::HotCard
                if any(&|node, gpu, celsius| (node, gpu) == (1, 1) && celsius >= 75) =>
            {
                0.95
            }
            Planted::BadNode if any(&|node, _, _| node == 1) => 0.5,
            Planted::CardAndJob if on_bad_card || job == 0 => 0.5,
            Planted::ManyCards if any(&|node, gpu, _| (4 * node + gpu) % 200 == 5) => 0.5,
            _ => 0.0,
        };
        let failed = random.f64() < extra || cards.iter().any(|_| random.f64() < background);
        let outcome = if failed {
            "fail,CUDA error: unspecified launch failure"
        } else {
            "pass,"
        };
        for (node, gpu, celsius) in cards {
            let ((model, arch, mib), driver) = fleet[node as usize];
            writeln!(
                text,
                "{run},job{job},n{node},{gpu},r{},{model},{arch},{mib},5{driver}0.1,{celsius},{outcome}",
                node / 4
            )
            .ok();
            written += 1;
        }
        if written >= rows {
            break;
        }
    }
    text
}
