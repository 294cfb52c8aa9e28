//! A shuffle that needs no table.

/// With a tiny data set, each half of the Feistel network has only a bit or two. It then takes this
/// many rounds to shuffle evenly.
const ROUNDS: usize = 12;

/// The order of a data set in one epoch: a function of its length, the seed and the epoch.
///
/// It is a Feistel network over the next power of four, applied again until the result is in
/// range. So any position can be looked up directly, in constant memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Permutation {
    len: u64,
    half_bits: u32,
    keys: [u64; ROUNDS],
}

impl Permutation {
    /// The shuffle of `0..len` for this seed and epoch.
    pub fn new(len: usize, seed: u64, epoch: u64) -> Self {
        let len = len as u64;
        let bits = u64::BITS - len.saturating_sub(1).leading_zeros();
        let key = mix(mix(seed) ^ epoch);
        Self {
            len,
            half_bits: bits.div_ceil(2).max(2),
            keys: std::array::from_fn(|round| mix(key.wrapping_add(round as u64))),
        }
    }

    /// The sample at `position`.
    ///
    /// # Panics
    /// If `position` is not below the length.
    pub fn get(&self, position: usize) -> usize {
        let mut value = position as u64;
        assert!(value < self.len, "position {value} of {}", self.len);
        loop {
            value = self.scramble(value);
            if value < self.len {
                return value as usize;
            }
        }
    }

    fn scramble(&self, value: u64) -> u64 {
        let mask = (1 << self.half_bits) - 1;
        let (mut left, mut right) = (value >> self.half_bits, value & mask);
        for key in self.keys {
            (left, right) = (right, left.wrapping_add(mix(key ^ right)) & mask);
        }
        (left << self.half_bits) | right
    }
}

/// One step of SplitMix64.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(len: usize, seed: u64, epoch: u64) -> Vec<usize> {
        let permutation = Permutation::new(len, seed, epoch);
        (0..len).map(|position| permutation.get(position)).collect()
    }

    #[test]
    fn every_sample_comes_once() {
        for len in (0..70).chain([255, 256, 257, 60_000]) {
            let mut samples = order(len, 7, 3);
            samples.sort_unstable();
            assert!(samples.into_iter().eq(0..len));
        }
    }

    /// A checkpoint holds only a step, so a run resumes rightly only if the order never changes.
    #[test]
    fn the_order_is_fixed() {
        assert_eq!(order(10, 42, 3), [5, 7, 6, 1, 0, 2, 4, 9, 8, 3]);
    }

    #[test]
    fn seed_and_epoch_both_matter() {
        assert_ne!(order(50, 0, 0), order(50, 0, 1));
        assert_ne!(order(50, 0, 1), order(50, 1, 0));
    }

    #[test]
    fn each_sample_is_equally_likely_at_each_position() {
        let mut counts = [[0; 5]; 5];
        for epoch in 0..10_000 {
            for (position, sample) in order(5, 1, epoch).into_iter().enumerate() {
                counts[position][sample] += 1;
            }
        }
        // The mean is 2,000 and the standard deviation 40.
        let is_near_mean = |count| (1840..2160).contains(count);
        assert!(counts.as_flattened().iter().all(is_near_mean), "{counts:?}");
    }
}
