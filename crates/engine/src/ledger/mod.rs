//! The one account of the host's memory, which a server's engines share with all else.
//!
//! Whatever is about to allocate outside an engine takes a [`Reservation`] first. A plan keeps some
//! working memory free at all times. A reservation beyond that is recorded at once, and is
//! *granted* when the engines have evicted enough weights. Each engine has a [`Share`].

mod book;
mod heap;
mod share;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::watch;

use self::book::Book;
pub use self::share::{Demand, Share};

/// What new work leaves free, for connections and for answers that are growing.
const HEADROOM_BYTES: u64 = 4 << 20;
/// The heap is trimmed whenever this much has been released.
const TRIM_BYTES: u64 = 4 << 20;

/// Why there is no reservation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Shortage {
    #[error("the memory budget is taken up by other work.")]
    Busy,
    #[error(
        "it needs {} MiB of memory, and the budget has {} MiB beside the model.",
        needed.div_ceil(1 << 20),
        most >> 20
    )]
    TooLarge { needed: u64, most: u64 },
}

/// The state of a ledger, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Balance {
    pub reserved: u64,
    /// The most that has been reserved at once.
    pub peak: u64,
    /// The most that can be reserved.
    pub capacity: u64,
    /// What is free of the engines at all times.
    pub working: u64,
    /// What they have freed beyond that, by evicting weights.
    pub reclaimed: u64,
}

pub struct Ledger {
    book: watch::Sender<Book>,
    /// Since the heap was last trimmed.
    released: AtomicU64,
}

/// Bytes that their holder may allocate. Drop it after what it stands for.
pub struct Reservation {
    ledger: Arc<Ledger>,
    bytes: u64,
}

impl Ledger {
    /// With this much for reservations, and no engine.
    pub fn new(capacity: u64) -> Arc<Self> {
        let book = watch::Sender::new(Book { vacant: capacity, ..Book::default() });
        Arc::new(Self { book, released: 0.into() })
    }

    /// For a process that runs for long. Call it before starting threads.
    pub fn limit_heap_retention() {
        heap::limit_retention();
    }

    pub fn balance(&self) -> Balance {
        self.book.borrow().balance()
    }

    /// Sets what reservations may have while there is no engine.
    pub fn set_vacant_capacity(&self, capacity: u64) {
        self.change(|book| book.vacant = capacity);
    }

    /// A reservation of nothing, which can grow.
    pub fn reservation(self: &Arc<Self>) -> Reservation {
        Reservation { ledger: self.clone(), bytes: 0 }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Book) -> T) -> T {
        let mut outcome = None;
        self.book.send_modify(|book| {
            outcome = Some(change(book));
            book.wake();
        });
        outcome.expect("it has run")
    }
}

impl Reservation {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn ledger(&self) -> &Arc<Ledger> {
        &self.ledger
    }

    /// As [`Self::reserve`], but it waits while other work has the memory. The caller bounds the wait.
    pub async fn reserve_when_free(&mut self, bytes: u64) -> Result<(), Shortage> {
        let mut changes = self.ledger.book.subscribe();
        loop {
            match self.reserve(bytes) {
                Err(Shortage::Busy) => drop(changes.changed().await),
                outcome => return outcome,
            }
        }
    }

    /// Reserves bytes for new work without waiting. They may be used once they are
    /// [`granted`](Self::granted), or on the engine's thread after a rebalance.
    pub fn reserve(&mut self, bytes: u64) -> Result<(), Shortage> {
        self.reserve_leaving(bytes, HEADROOM_BYTES)
    }

    /// The same for work that should not be turned away, which may use the headroom.
    pub fn reserve_urgent(&mut self, bytes: u64) -> Result<(), Shortage> {
        self.reserve_leaving(bytes, 0)
    }

    /// Waits until the engines have freed all that is reserved so far.
    pub async fn granted(&self) {
        let mut changes = self.ledger.book.subscribe();
        let reserved = self.ledger.balance().reserved;
        drop(changes.wait_for(|book| reserved.min(book.reserved) <= book.free()).await);
    }

    /// Whether that is so already.
    pub fn is_granted(&self) -> bool {
        let book = self.ledger.book.borrow();
        book.reserved <= book.free()
    }

    fn reserve_leaving(&mut self, bytes: u64, headroom: u64) -> Result<(), Shortage> {
        let mut most = 0;
        let fits = self.ledger.book.send_if_modified(|book| {
            most = book.capacity().saturating_sub(headroom);
            let fits = book.reserved + bytes + headroom <= book.limit();
            if fits {
                book.reserved += bytes;
                book.peak = book.peak.max(book.reserved);
                book.wake();
            }
            fits
        });
        let needed = self.bytes + bytes;
        if fits {
            self.bytes = needed;
            return Ok(());
        }
        Err(if needed > most { Shortage::TooLarge { needed, most } } else { Shortage::Busy })
    }

    /// Moves up to this many of its bytes to a reservation of their own.
    pub fn split(&mut self, bytes: u64) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self { ledger: self.ledger.clone(), bytes }
    }

    /// Takes over another reservation of the same ledger.
    pub fn merge(&mut self, mut other: Self) {
        self.bytes += std::mem::take(&mut other.bytes);
    }

    /// Releases all but this many bytes.
    pub fn shrink_to(&mut self, bytes: u64) {
        let released = self.bytes.saturating_sub(bytes);
        if released == 0 {
            return;
        }
        self.bytes = bytes;
        if self.ledger.released.fetch_add(released, Relaxed) + released >= TRIM_BYTES {
            self.ledger.released.store(0, Relaxed);
            heap::trim();
        }
        self.ledger.change(|book| book.reserved -= released);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[cfg(test)]
mod tests;
