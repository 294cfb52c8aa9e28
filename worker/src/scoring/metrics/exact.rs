//! A sum of floats with no rounding until the end, so the order of its terms cannot matter.

use serde::{Deserialize, Serialize};

/// Digits of 64 bits: enough for every `f64`, and for 2^64 of them added up.
const DIGITS: usize = 35;
/// The value of the lowest bit is 2 to this power.
const LOWEST_EXPONENT: i32 = -1074;

/// A fixed-point number. Each digit has 64 spare bits, so carries can wait until it is read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExactSum(Vec<u128>);

impl Default for ExactSum {
    fn default() -> Self {
        Self(vec![0; DIGITS])
    }
}

impl ExactSum {
    /// Adds the magnitude of a finite number.
    pub fn add(&mut self, value: f64) {
        debug_assert!(value.is_finite());
        let bits = value.abs().to_bits();
        let (exponent, fraction) = ((bits >> 52) as usize, bits & ((1 << 52) - 1));
        let (shift, mantissa) = match exponent {
            0 => (0, fraction),
            _ => (exponent - 1, fraction | 1 << 52),
        };
        let shifted = u128::from(mantissa) << (shift % 64);
        self.0[shift / 64] += u128::from(shifted as u64);
        self.0[shift / 64 + 1] += shifted >> 64;
    }

    pub fn merge(&mut self, other: &Self) {
        self.0
            .iter_mut()
            .zip(&other.0)
            .for_each(|(digit, other)| *digit += other);
    }

    pub fn value(&self) -> f64 {
        let (mut total, mut carry) = (0.0, 0);
        for (place, digit) in (0..).zip(&self.0) {
            let digit = digit + carry;
            total += libm::scalbn(digit as u64 as f64, 64 * place + LOWEST_EXPONENT);
            carry = digit >> 64;
        }
        total
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum(values: impl IntoIterator<Item = f64>) -> ExactSum {
        let mut sum = ExactSum::default();
        values.into_iter().for_each(|value| sum.add(value));
        sum
    }

    #[test]
    fn one_term_comes_back_unchanged() {
        for value in [0.0, 5e-324, f64::MIN_POSITIVE, 0.1, 1.0, 3e77, f64::MAX] {
            assert_eq!(sum([value]).value(), value);
        }
    }

    #[test]
    fn small_terms_are_not_lost_beside_a_large_one() {
        let large = (1u64 << 53) as f64;
        assert_eq!(
            sum([large].into_iter().chain([0.25; 4000])).value(),
            large + 1000.0
        );
    }

    #[test]
    fn any_split_gives_the_same_bits() {
        let values: Vec<f64> = (1..500)
            .map(|n| f64::from(n).sqrt() * 10f64.powi(n % 23 - 11))
            .collect();
        for cut in [0, 1, 77, 498] {
            let mut parts = sum(values[cut..].iter().rev().copied());
            parts.merge(&sum(values[..cut].iter().copied()));
            assert_eq!(parts.value(), sum(values.clone()).value());
        }
    }
}
