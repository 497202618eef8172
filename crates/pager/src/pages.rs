use std::ops::{Deref, DerefMut, Range};

use memmap2::MmapMut;

use crate::{Error, Result};

pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// Zeroed, page-aligned memory that goes back to the system when dropped. The heap promises
/// neither, and the budget depends on both.
pub struct Pages {
    map: MmapMut,
    range: Range<usize>,
}

impl Pages {
    /// Memory that will be used whole, on huge pages as far as they fit inside it.
    pub fn new(bytes: usize) -> Result<Self> {
        Self::map(bytes, bytes / HUGE_PAGE * HUGE_PAGE)
    }

    /// Memory of which only the touched part should count.
    pub fn sparse(bytes: usize) -> Result<Self> {
        Self::map(bytes, 0)
    }

    fn map(bytes: usize, huge_bytes: usize) -> Result<Self> {
        let slack = if cfg!(target_os = "linux") && huge_bytes > 0 { HUGE_PAGE } else { 0 };
        let map = MmapMut::map_anon(bytes.max(1) + slack)
            .map_err(|source| Error::Memory { bytes, source })?;
        let start = map.as_ptr().align_offset(slack.max(1));
        // Advice only: a kernel without huge pages refuses it, and nothing is lost.
        #[cfg(target_os = "linux")]
        let _ = map
            .advise(memmap2::Advice::NoHugePage)
            .and_then(|()| map.advise_range(memmap2::Advice::HugePage, start, huge_bytes));
        Ok(Self { map, range: start..start + bytes })
    }
}

impl Deref for Pages {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.map[self.range.clone()]
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.map[self.range.clone()]
    }
}
