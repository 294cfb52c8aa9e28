//! Counter-based randomness: a value depends on where it is used, never on what was drawn before.

/// Random words addressed by element index.
#[derive(Clone, Copy)]
pub struct Stream {
    key: [u32; 2],
}

impl Stream {
    /// The stream named by `coordinates`: seed, purpose, step, replica and the like.
    pub fn new(coordinates: &[u64]) -> Self {
        let key = digest(coordinates.iter().copied());
        Self {
            key: [key as u32, (key >> 32) as u32],
        }
    }

    /// 32 random bits for `element`. Only 32-bit arithmetic, so that loops over it vectorise.
    #[inline(always)]
    pub fn bits(self, element: u32) -> u32 {
        scramble(scramble(element ^ self.key[0]).wrapping_add(self.key[1]))
    }
}

/// A 64-bit hash of `words`, the same on every machine.
pub fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    words.into_iter().fold(0, |state, word| {
        // The output function of SplitMix64.
        let mut mixed = (state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
        mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    })
}

/// [`digest`] over bytes.
pub fn digest_bytes(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks::<8>();
    let words = words.iter().map(|word| u64::from_le_bytes(*word));
    digest(words.chain(rest.iter().map(|&byte| u64::from(byte))))
}

/// The finaliser of MurmurHash3.
#[inline(always)]
fn scramble(mut word: u32) -> u32 {
    word = (word ^ (word >> 16)).wrapping_mul(0x85eb_ca6b);
    word = (word ^ (word >> 13)).wrapping_mul(0xc2b2_ae35);
    word ^ (word >> 16)
}
