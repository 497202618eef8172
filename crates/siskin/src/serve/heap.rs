//! Makes the heap give back what a passing job has freed.
//!
//! Once glibc has seen a large block freed, it keeps up to 64 MiB for each thread. Reading a
//! tokenizer would then leave tens of MiB that no plan counts.

pub fn tidily<T>(job: impl FnOnce() -> T) -> T {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    glibc::fix_thresholds();
    let outcome = job();
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    glibc::malloc_trim(0);
    outcome
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
mod glibc {
    const M_TRIM_THRESHOLD: i32 = -1;
    const M_MMAP_THRESHOLD: i32 = -3;
    /// Above what sampling takes for each token, which should stay in the heap.
    const BYTES: i32 = 4 << 20;

    unsafe extern "C" {
        safe fn mallopt(parameter: i32, value: i32) -> i32;
        pub safe fn malloc_trim(kept_bytes: usize) -> i32;
    }

    pub fn fix_thresholds() {
        mallopt(M_MMAP_THRESHOLD, BYTES);
        mallopt(M_TRIM_THRESHOLD, BYTES);
    }
}
