//! Seeded randomness, and the delays that a real machine adds around a scheduler.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

pub(crate) struct Noise(pub ChaCha8Rng);

impl Noise {
    /// Each `stream` of a seed is independent of the others.
    pub fn new(seed: u64, stream: u64) -> Self {
        let mut generator = ChaCha8Rng::seed_from_u64(seed);
        generator.set_stream(stream);
        Self(generator)
    }

    /// From 0 up to 1.
    pub fn unit(&mut self) -> f64 {
        self.0.random::<f32>().into()
    }

    pub fn one_of<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[(self.unit() * choices.len() as f64) as usize].clone()
    }

    /// From `1 / most` to `most`, evenly in its logarithm.
    pub fn scale(&mut self, most: f64) -> f64 {
        most.powf(2.0 * self.unit() - 1.0)
    }

    pub fn exponential(&mut self, mean: f64) -> f64 {
        -mean * (1.0 - self.unit()).ln()
    }

    /// A factor within `spread` of 1.
    pub fn factor(&mut self, spread: f64) -> f64 {
        if spread == 0.0 { 1.0 } else { 1.0 + spread * (2.0 * self.unit() - 1.0) }
    }
}

/// The machine that runs the scheduler and its clients. The default adds no delay.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Host {
    /// How late a timer fires, on average.
    pub timer_late_us: f64,
    /// The mean time from a reply to the arrival of the client's next request.
    pub turnaround_us: f64,
    /// What each reply takes of one CPU, which all clients share.
    pub reply_us: f64,
    /// The chance that either takes up to `hiccup_us` longer, as when a process waits for a CPU.
    pub hiccup_chance: f64,
    pub hiccup_us: f64,
}

impl Host {
    /// A small virtual machine whose clients are other processes.
    pub const BUSY: Self = Self {
        timer_late_us: 60.0,
        turnaround_us: 50.0,
        reply_us: 0.0,
        hiccup_chance: 0.002,
        hiccup_us: 3000.0,
    };

    pub(crate) fn delay_ns(&self, mean_us: f64, noise: &mut Noise) -> u64 {
        if mean_us == 0.0 {
            return 0;
        }
        let hiccup_us = if noise.unit() < self.hiccup_chance { self.hiccup_us * noise.unit() } else { 0.0 };
        ((mean_us * noise.factor(0.6) + hiccup_us) * 1e3) as u64
    }
}
