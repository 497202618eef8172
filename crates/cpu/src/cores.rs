use std::num::NonZero;

/// How many threads to compute on. Every step waits for its slowest thread, so a Mac's efficiency
/// cores are left out.
pub fn fast_cores() -> usize {
    #[cfg(target_os = "macos")]
    if let Some(count) = performance_cores() {
        return count;
    }
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

/// Level 0 is the fastest kind of core, and there may be more than two kinds.
#[cfg(target_os = "macos")]
fn performance_cores() -> Option<usize> {
    use sysctl::{Ctl, Sysctl};
    let read = |level: usize, key: &str| {
        Ctl::new(&format!("hw.perflevel{level}.{key}")).and_then(|it| it.value_string()).ok()
    };
    let fast = (0..).take_while(|&level| read(level, "name").is_none_or(|it| it != "Efficiency"));
    let counts = fast.map_while(|level| read(level, "physicalcpu")?.parse::<usize>().ok());
    Some(counts.sum()).filter(|&count| count > 0)
}
