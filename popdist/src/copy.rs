//! Copying into and out of memory that another core has just used.
//!
//! The C library copies with `rep movsb`, which does not prefetch such cache lines early enough. On
//! some CPUs it is also ten times slower between a page-aligned ring and memory from `malloc`.

/// Asks for `bytes` to be brought into the cache.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn prefetch(bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    for line in bytes.chunks(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 CPU has SSE, and a prefetch changes nothing but the cache.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().cast()) };
    }
}

/// Like `copy_from_slice`.
#[inline]
pub fn copy(target: &mut [u8], source: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if source.len() >= 1024 && is_x86_feature_detected!("avx2") {
        // SAFETY: the CPU has AVX2.
        return unsafe { copy_ahead(target, source) };
    }
    target.copy_from_slice(source);
}

/// Like [`copy`], but writes straight to memory and not to the cache. The reader then gets the
/// bytes more slowly than from a nearby core's cache, but much faster than from a distant core's.
pub fn stream(target: &mut [u8], source: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if target.as_ptr().addr().is_multiple_of(64) && is_x86_feature_detected!("avx2") {
        // SAFETY: the CPU has AVX2, and the target is aligned.
        return unsafe { stream_aligned(target, source) };
    }
    copy(target, source);
}

/// # Safety
/// `target` must start on a cache line.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn stream_aligned(target: &mut [u8], source: &[u8]) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_stream_si256};
    let (targets, target_rest) = target.as_chunks_mut::<64>();
    let (sources, source_rest) = source.as_chunks::<64>();
    assert_eq!(targets.len(), sources.len());
    for (line, (target, source)) in targets.iter_mut().zip(sources).enumerate() {
        if let Some(later) = sources.get(line + 32) {
            prefetch(later);
        }
        let [low, high]: [__m256i; 2] = bytemuck::cast(*source);
        let halves = target.as_mut_ptr().cast::<__m256i>();
        // SAFETY: both halves are aligned and in bounds, and the fence comes before any other use.
        unsafe {
            _mm256_stream_si256(halves, low);
            _mm256_stream_si256(halves.add(1), high);
        }
    }
    _mm_sfence();
    target_rest.copy_from_slice(source_rest);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn copy_ahead(target: &mut [u8], source: &[u8]) {
    const AHEAD: usize = 32;
    let (targets, target_rest) = target.as_chunks_mut::<64>();
    let (sources, source_rest) = source.as_chunks::<64>();
    assert_eq!(targets.len(), sources.len());
    for (line, source) in sources.iter().enumerate() {
        // Prefetching stops at the end of the buffer, since the other core may be working on the
        // lines after it.
        let ahead = (line + AHEAD).min(sources.len() - 1);
        // SAFETY: a prefetch changes nothing but the cache.
        unsafe {
            std::arch::asm!(
                "prefetchw [{}]",
                "prefetcht0 [{}]",
                in(reg) &raw const targets[ahead],
                in(reg) &raw const sources[ahead],
                options(nostack, preserves_flags),
            );
        }
        targets[line] = *source;
    }
    target_rest.copy_from_slice(source_rest);
}
