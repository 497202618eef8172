//! Which unit is in which slot.

use std::collections::BTreeSet;

/// A victim is the cheapest of this many slots, which take turns. Looking at all of a large cache
/// would take longer than a copy to a card.
const SAMPLE: usize = 1024;

/// These are scanned for every miss, and so lie apart from the slots.
#[derive(Clone, Copy, Default)]
struct Entry {
    unit: Option<u32>,
    /// It takes only units of this size class.
    class: u8,
    /// Whether a read thread has the slot.
    is_away: bool,
}

/// Slots of one kind of memory.
pub(crate) struct SlotTable<S> {
    slots: Vec<Option<S>>,
    entries: Vec<Entry>,
    /// The entry of each unit.
    places: Vec<Option<usize>>,
    empty: BTreeSet<usize>,
    away: usize,
    /// How often a slot has been given to a unit.
    taken: usize,
}

impl<S> SlotTable<S> {
    pub fn new(slots: Vec<S>, units: usize) -> Self {
        let entries = vec![Entry::default(); slots.len()];
        Self {
            empty: (0..slots.len()).collect(),
            taken: 0,
            slots: slots.into_iter().map(Some).collect(),
            entries,
            places: vec![None; units],
            away: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_reading(&self) -> bool {
        self.away > 0
    }

    pub fn set_classes(&mut self, classes: &[u8]) {
        self.entries.iter_mut().zip(classes).for_each(|(entry, &class)| entry.class = class);
    }

    /// How many of the first `count` slots are of a class.
    pub fn of_class(&self, count: usize, class: u8) -> usize {
        self.entries[..count].iter().filter(|entry| entry.class == class).count()
    }

    /// Those of them that have no unit, in order.
    pub fn empty(&self, count: usize, class: u8) -> impl Iterator<Item = usize> {
        self.empty.range(..count).copied().filter(move |&index| self.entries[index].class == class)
    }

    /// Whether a unit is in a slot, or on its way into one.
    pub fn has(&self, unit: usize) -> bool {
        self.places[unit].is_some()
    }

    pub fn slot_of(&self, unit: usize) -> Option<&S> {
        self.slots[self.places[unit]?].as_ref()
    }

    pub fn slot_mut(&mut self, index: usize) -> Option<&mut S> {
        self.slots[index].as_mut()
    }

    /// Among the first `count` slots, an empty one of a class, or else the one whose unit costs least
    /// to lose. A unit without a cost must stay.
    pub fn victim(
        &self,
        count: usize,
        class: u8,
        cost: impl Fn(usize) -> Option<u64>,
    ) -> Option<usize> {
        if let Some(index) = self.empty(count, class).next() {
            return Some(index);
        }
        let start = if count > SAMPLE { self.taken * SAMPLE % count } else { 0 };
        let (mut least, mut victim, mut seen) = (u64::MAX, None, 0);
        for index in (start..count).chain(0..start) {
            let Entry { unit: Some(unit), class: own, is_away: false } = self.entries[index] else {
                continue;
            };
            let Some(cost) = cost(unit as usize).filter(|_| own == class) else { continue };
            if cost < least {
                (least, victim) = (cost, Some(index));
            }
            seen += 1;
            if seen == SAMPLE {
                break;
            }
        }
        victim
    }

    /// Gives a slot to a unit, and hands it out to be filled.
    pub fn take_out(&mut self, index: usize, unit: usize) -> S {
        self.vacate(index);
        (self.entries[index].unit, self.places[unit]) = (Some(unit as u32), Some(index));
        self.entries[index].is_away = true;
        self.empty.remove(&index);
        self.away += 1;
        self.taken += 1;
        self.slots[index].take().expect("a victim is not being read into")
    }

    pub fn take_back(&mut self, index: usize, slot: S, filled: bool) {
        (self.slots[index], self.entries[index].is_away) = (Some(slot), false);
        self.away -= 1;
        if !filled {
            self.vacate(index);
        }
    }

    pub fn vacate(&mut self, index: usize) {
        if let Some(unit) = self.entries[index].unit.take() {
            self.places[unit as usize] = None;
            self.empty.insert(index);
        }
    }
}
