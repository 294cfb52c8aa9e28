//! Chooses an instruction set at run time.

use crate::error::{Error, Result, ensure, invalid};
use std::{fmt, str::FromStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    /// Differs from `Avx512` only in products of bf16 values.
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
    #[cfg(target_arch = "aarch64")]
    Neon,
    /// The portable set, with a model of the instruction that `Avx512Bf16` adds.
    #[cfg(test)]
    ModelledBf16,
}

/// A kernel set that this CPU can run: `portable`, `avx2`, `avx512`, `avx512bf16` or `neon`.
///
/// All give the same bits. The default is the fastest; parse a name to get another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Family);

impl Isa {
    /// Every kernel set that this CPU can run, fastest last.
    pub fn available() -> Vec<Self> {
        let mut families = vec![Family::Portable];
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("bmi1")
        {
            families.push(Family::Avx2);
            if is_x86_feature_detected!("avx512f") {
                families.push(Family::Avx512);
                families
                    .extend(is_x86_feature_detected!("avx512bf16").then_some(Family::Avx512Bf16));
            }
        }
        #[cfg(target_arch = "aarch64")]
        families.push(Family::Neon);
        families.into_iter().map(Self).collect()
    }

    #[cfg(test)]
    pub(crate) const MODELLED_BF16: Self = Self(Family::ModelledBf16);

    pub(crate) fn family(self) -> Family {
        self.0
    }

    /// Runs `work` compiled for this instruction set. Use it through [`vectorized`].
    #[inline(always)]
    #[doc(hidden)]
    pub fn run<R>(self, work: impl FnOnce() -> R) -> R {
        match self.0 {
            // SAFETY: an `Isa` exists only for a set that the CPU was found to have.
            #[cfg(target_arch = "x86_64")]
            Family::Avx2 => unsafe { with_avx2(work) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Family::Avx512 | Family::Avx512Bf16 => unsafe { with_avx512(work) },
            _ => work(),
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx2,fma")]
fn with_avx512<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Compiles a block of plain loops once for each instruction set, and runs the one for `isa`.
///
/// Only what is inlined gets vector instructions, so what the block calls is `#[inline(always)]`.
#[macro_export]
macro_rules! vectorized {
    ($isa:expr, $work:expr) => {
        $isa.run(
            #[inline(always)]
            || $work,
        )
    };
}
pub use vectorized;

/// Calls a method that is generic over the vector type, in a function compiled for `isa`. The
/// method is `#[inline(always)]`, and may assume that the CPU has its vector type.
macro_rules! with_vectors {
    (@ $vector:ty, $receiver:ident.$method:ident $arguments:tt) => {
        <$vector as $crate::vector::Vector>::apart(
            #[inline(always)]
            || $receiver.$method::<$vector> $arguments,
        )
    };
    ($isa:expr, $($call:tt)+) => {{
        use $crate::isa::Family;
        match $isa.family() {
            #[cfg(target_arch = "x86_64")]
            Family::Avx2 => with_vectors!(@ std::arch::x86_64::__m256, $($call)+),
            #[cfg(target_arch = "x86_64")]
            Family::Avx512 | Family::Avx512Bf16 => {
                with_vectors!(@ std::arch::x86_64::__m512, $($call)+)
            }
            #[cfg(target_arch = "aarch64")]
            Family::Neon => with_vectors!(@ std::arch::aarch64::float32x4_t, $($call)+),
            _ => with_vectors!(@ [f32; 4], $($call)+),
        }
    }};
}
pub(crate) use with_vectors;

impl Default for Isa {
    fn default() -> Self {
        Self::available().pop().unwrap_or(Self(Family::Portable))
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&format!("{:?}", self.0).to_lowercase())
    }
}

impl FromStr for Isa {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let available = Self::available();
        let names: Vec<String> = available.iter().map(Self::to_string).collect();
        let choices = names.join(", ");
        ensure!(
            ["portable", "avx2", "avx512", "avx512bf16", "neon"].contains(&name),
            "`{name}` is not a kernel set; this CPU runs {choices}"
        );
        let found = names
            .iter()
            .position(|known| known == name)
            .map(|index| available[index]);
        found.ok_or_else(|| invalid!("this CPU lacks {name}; it runs {choices}"))
    }
}
