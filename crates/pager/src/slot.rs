use std::ops::Range;

use crate::layout::Layout;
use crate::{Extent, Pages, Reader, Result};

/// Memory for one unit at a time.
pub trait Slot: Send + 'static {
    /// Replaces the contents. Runs on a read thread.
    fn load(&mut self, unit: &[Extent], reader: &mut Reader) -> Result<()>;

    /// Gives the memory back until the next load, if this kind of slot can.
    fn release(&mut self);
}

/// A slot that reads land in directly. It takes no memory until its first load.
pub struct HostSlot {
    capacity: usize,
    pages: Option<Pages>,
    pieces: Vec<Range<usize>>,
}

impl HostSlot {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, pages: None, pieces: Vec::new() }
    }

    pub fn bytes(&self) -> &[u8] {
        self.pages.as_ref().expect("the slot is loaded")
    }

    /// A piece of the unit, as misaligned as it is in its file.
    pub fn piece(&self, index: usize) -> &[u8] {
        &self.bytes()[self.pieces[index].clone()]
    }
}

impl Slot for HostSlot {
    fn load(&mut self, unit: &[Extent], reader: &mut Reader) -> Result<()> {
        let pages = self.pages.take().map_or_else(|| Pages::new(self.capacity), Ok)?;
        let layout = Layout::of(unit);
        reader.read(&layout, self.pages.insert(pages))?;
        self.pieces = layout.pieces;
        Ok(())
    }

    fn release(&mut self) {
        self.pages = None;
    }
}
