//! Rooms side by side in one mapping, so that huge pages cover them whatever their size. A direct
//! read is cut at every page that is not adjacent to the last, and small pages slow it by a third.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use memmap2::{Advice, MmapMut, MmapRaw, UncheckedAdvice};

use crate::pages::HUGE_PAGE;
use crate::{Error, Result};

struct Arena {
    map: MmapRaw,
    /// Where the first huge page begins.
    start: usize,
    /// How many occupied rooms reach into each huge page.
    tenants: Mutex<Vec<u32>>,
}

pub struct Room {
    arena: Arc<Arena>,
    /// Counted from the arena's start. No two rooms overlap.
    range: Range<usize>,
    occupied: bool,
}

impl Room {
    pub fn row(sizes: &[usize]) -> Result<Vec<Self>> {
        let bytes: usize = sizes.iter().sum();
        let map = MmapMut::map_anon(bytes + 2 * HUGE_PAGE)
            .map_err(|source| Error::Memory { bytes, source })?;
        let start = map.as_ptr().align_offset(HUGE_PAGE);
        // Advice only: a kernel without huge pages refuses it, and nothing is lost.
        let _ = (map.advise(Advice::NoHugePage))
            .and_then(|()| map.advise_range(Advice::HugePage, start, bytes - bytes % HUGE_PAGE));
        let tenants = Mutex::new(vec![0; bytes.div_ceil(HUGE_PAGE)]);
        let (arena, mut end) = (Arc::new(Arena { map: map.into(), start, tenants }), 0);
        let room = |size: &usize| {
            end += size;
            Self { arena: arena.clone(), range: end - size..end, occupied: false }
        };
        Ok(sizes.iter().map(room).collect())
    }

    pub fn bytes(&self) -> &[u8] {
        assert!(self.occupied);
        // SAFETY: the range is this room's alone, and no page of an occupied room is freed.
        unsafe { std::slice::from_raw_parts(self.address(), self.range.len()) }
    }

    pub fn occupy(&mut self) -> Result<&mut [u8]> {
        self.set_occupied(true);
        // SAFETY: as in `bytes`.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.address(), self.range.len()) })
    }

    /// Frees the huge pages that no other room needs. Freeing a part of one would split it.
    pub fn vacate(&mut self) {
        self.set_occupied(false);
    }

    fn address(&self) -> *mut u8 {
        self.arena.map.as_mut_ptr().wrapping_add(self.arena.start + self.range.start)
    }

    fn set_occupied(&mut self, occupied: bool) {
        if std::mem::replace(&mut self.occupied, occupied) == occupied {
            return;
        }
        let Arena { map, start, tenants } = &*self.arena;
        let mut tenants = tenants.lock().unwrap_or_else(PoisonError::into_inner);
        for page in self.range.start / HUGE_PAGE..self.range.end.div_ceil(HUGE_PAGE) {
            tenants[page] = if occupied { tenants[page] + 1 } else { tenants[page] - 1 };
            if tenants[page] == 0 {
                let offset = start + page * HUGE_PAGE;
                // SAFETY: no occupied room reaches into the page, so nothing borrows it.
                let _ = unsafe {
                    map.unchecked_advise_range(UncheckedAdvice::DontNeed, offset, HUGE_PAGE)
                };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_freed_with_its_last_room_and_not_before() {
        let mut rooms = Room::row(&[3 << 20, 4096, 2 << 20]).unwrap();
        rooms.iter_mut().for_each(|room| room.occupy().unwrap().fill(7));
        rooms[0].vacate();
        rooms[2].vacate();
        assert!(rooms[1].bytes().iter().all(|&byte| byte == 7));
        assert!(rooms[0].occupy().unwrap()[..HUGE_PAGE].iter().all(|&byte| byte == 0));
        rooms.iter_mut().for_each(Room::vacate);
        assert!(rooms[1].occupy().unwrap().iter().all(|&byte| byte == 0));
    }
}
