use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

use siskin_pager::{
    Access, Checksums, Error, Extent, HostSlot, Pool, Reader, Readers, Result, Slot, Span,
    host_bytes,
};
use tempfile::NamedTempFile;

const SPAN_BYTES: usize = 3001;

trait Pieces: Slot {
    fn piece(&self, index: usize) -> &[u8];
}

impl Pieces for HostSlot {
    fn piece(&self, index: usize) -> &[u8] {
        HostSlot::piece(self, index)
    }
}

/// A file of noise, with units of misaligned pieces. The last piece ends the file.
struct Fixture {
    file: NamedTempFile,
    bytes: Vec<u8>,
    units: Vec<Vec<Extent>>,
}

impl Fixture {
    fn new(count: usize, longest: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(7);
        let mut bytes = vec![0; 4 * longest + 300_001];
        random.fill(&mut bytes);
        let file = NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        std::fs::write(&file, &bytes).unwrap();
        let mut piece = || {
            let length = random.usize(0..longest);
            Extent { file: 0, offset: random.usize(0..bytes.len() - length) as u64, length }
        };
        let mut units: Vec<_> = (0..count).map(|_| vec![piece(), piece(), piece()]).collect();
        units[count - 1][2] = Extent { file: 0, offset: bytes.len() as u64 - 99, length: 99 };
        Self { file, bytes, units }
    }

    fn readers<S: Slot>(&self, access: Access) -> Arc<Readers<S>> {
        // Every test's reads are checked, in spans that are cut without regard to the units.
        let spans = (0..).step_by(SPAN_BYTES).zip(self.bytes.chunks(SPAN_BYTES));
        let checksums = Checksums::new(spans.map(|(at, bytes)| Span::of(at, bytes)).collect());
        let paths = [self.file.path().into()];
        Readers::start(&paths, self.units.clone(), access, checksums.into()).unwrap()
    }

    fn pool(&self, slots: usize, access: Access) -> Pool<HostSlot> {
        let capacity = self.units.iter().map(|unit| host_bytes(unit)).max().unwrap();
        Pool::new(self.readers(access), HostSlot::row(&vec![capacity; slots]).unwrap())
    }

    fn backed_pool(&self, sizes: [usize; 2]) -> Pool<Copied> {
        let [slots, backing] = sizes.map(|size| vec![Copied::default(); size]);
        Pool::backed(self.readers(Access::Buffered), slots, backing)
    }

    fn piece(&self, unit: usize, piece: usize) -> &[u8] {
        let extent = self.units[unit][piece];
        &self.bytes[extent.offset as usize..][..extent.length]
    }

    /// Uses the units, checks their bytes, and returns the misses.
    fn fetch(&self, pool: &mut Pool<impl Pieces>, units: &[usize]) -> Result<u64> {
        let before = pool.traffic().misses;
        let mut seen = Vec::new();
        units.iter().for_each(|&unit| pool.count_uses(unit, 1.0));
        pool.request(units.iter().copied());
        for wave in [0..units.len() / 2, units.len() / 2..units.len()] {
            pool.consume(wave, |batch| {
                for &(at, slot) in batch {
                    assert!((0..3).all(|piece| slot.piece(piece) == self.piece(units[at], piece)));
                    seen.push(at);
                }
                Ok::<_, Error>(())
            })?;
        }
        seen.sort();
        assert_eq!(seen, Vec::from_iter(0..units.len()));
        Ok(pool.traffic().misses - before)
    }
}

#[test]
fn any_request_completes_in_a_pool_of_any_size() {
    let fixture = Fixture::new(60, 9000);
    let mut random = fastrand::Rng::with_seed(3);
    for access in [Access::Direct, Access::Buffered, Access::Dropping] {
        let mut pool = fixture.pool(64, access);
        let mut units: Vec<_> = (0..60).collect();
        for _ in 0..150 {
            random.shuffle(&mut units);
            match random.u8(0..5) {
                0 => pool.resize([1, 2, 7, 64][random.usize(0..4)]),
                1 => pool.request(units[30..].iter().copied()),
                2 | 3 => pool.prefetch(units[random.usize(0..60)..].iter().copied()),
                _ => {}
            }
            let wanted = &units[..random.usize(1..=60)];
            assert!(fixture.fetch(&mut pool, wanted).unwrap() <= wanted.len() as u64);
            pool.decay_uses(0.97);
        }
    }
}

#[test]
fn a_frequent_unit_survives_scans_until_it_cools() {
    let fixture = Fixture::new(20, 100);
    let mut pool = fixture.pool(2, Access::Direct);
    (0..5).for_each(|_| drop(fixture.fetch(&mut pool, &[0])));
    (1..10).for_each(|unit| drop(fixture.fetch(&mut pool, &[unit])));
    assert_eq!(fixture.fetch(&mut pool, &[0]).unwrap(), 0);

    pool.decay_uses(0.01);
    (10..13).for_each(|unit| drop(fixture.fetch(&mut pool, &[unit])));
    assert_eq!(fixture.fetch(&mut pool, &[0]).unwrap(), 1);
}

#[test]
fn a_miss_does_not_evict_a_later_hit_of_the_same_request() {
    let fixture = Fixture::new(4, 100);
    let mut pool = fixture.pool(2, Access::Direct);
    fixture.fetch(&mut pool, &[2, 3]).unwrap();
    pool.count_uses(2, 100.0);
    assert_eq!(fixture.fetch(&mut pool, &[0, 3]).unwrap(), 1);
}

/// Tells which unit it begins to load, and then waits to be let through.
struct Gated(Sender<u64>, Arc<Mutex<Receiver<()>>>);

impl Slot for Gated {
    fn load(&mut self, unit: &[Extent], _: &mut Reader) -> Result<()> {
        self.0.send(unit[0].offset).unwrap();
        let _ = self.1.lock().unwrap().recv();
        Ok(())
    }
    fn release(&mut self) {}
}

#[test]
fn prefetches_go_two_at_a_time_and_give_way_to_a_request() {
    let mut fixture = Fixture::new(1, 100);
    fixture.units = (0..9).map(|offset| vec![Extent { file: 0, offset, length: 10 }]).collect();
    for (wanted, wasted) in [([1, 2], 0), ([1, 5], 10), ([4, 5], 20)] {
        let ((report, begun), (gate, waiting)) = (channel(), channel());
        let waiting = Arc::new(Mutex::new(waiting));
        let slots = (0..8).map(|_| Gated(report.clone(), waiting.clone())).collect();
        let mut pool = Pool::new(fixture.readers(Access::Buffered), slots);
        pool.prefetch([1, 2, 3]);
        let first = [(); 2].map(|()| begun.recv().unwrap());
        assert!(first.contains(&1) && first.contains(&2));
        pool.request(wanted);
        drop(gate);
        pool.consume(0..2, |_| Ok::<_, Error>(())).unwrap();
        pool.resize(0);
        assert!(begun.try_iter().all(|unit| unit > 3 && wanted.contains(&(unit as usize))));
        let traffic = pool.traffic();
        assert_eq!(
            (traffic.misses, traffic.wasted_bytes, traffic.read_bytes),
            (2, wasted, 20 + wasted)
        );
    }
}

#[test]
fn prefetches_spare_the_hotter_half_of_the_pool() {
    let fixture = Fixture::new(20, 100);
    let mut pool = fixture.pool(4, Access::Direct);
    for units in [&[0, 1, 2, 3][..], &[1, 3]] {
        fixture.fetch(&mut pool, units).unwrap();
    }
    pool.prefetch(4..20);
    assert_eq!(fixture.fetch(&mut pool, &[1, 3]).unwrap(), 0);
}

#[test]
fn a_failed_read_is_an_error_and_the_pool_goes_on() {
    let mut fixture = Fixture::new(8, 9000);
    fixture.units[7][2].length += 5000;
    let mut pool = fixture.pool(3, Access::Direct);
    let error = fixture.fetch(&mut pool, &[4, 5, 6, 7]).unwrap_err().to_string();
    assert!(error.contains("shorter"), "{error}");
    pool.resize(0);
    pool.resize(3);
    assert_eq!(fixture.fetch(&mut pool, &[0, 1, 2, 3]).unwrap(), 4);
}

#[test]
fn no_read_succeeds_after_a_write_that_keeps_the_size_and_the_time() {
    for access in [Access::Direct, Access::Buffered, Access::Dropping] {
        let fixture = Fixture::new(8, 9000);
        let snapshot = siskin_pager::FileStamps::take(&[fixture.file.path().into()]);
        let mut pool = fixture.pool(1, access);
        // Their checksums have passed by now, and are not checked again.
        assert_eq!(fixture.fetch(&mut pool, &[0, 1]).unwrap(), 2);
        snapshot.check().unwrap();

        let mut file = fixture.file.as_file();
        let modified = file.metadata().unwrap().modified().unwrap();
        std::io::Write::write_all(&mut file, &vec![0; fixture.bytes.len()]).unwrap();
        file.set_modified(modified).unwrap();
        for error in [fixture.fetch(&mut pool, &[0]).unwrap_err(), snapshot.check().unwrap_err()] {
            assert!(error.to_string().contains("has been changed"), "{error}");
        }
    }
}

/// A slot as a card has them, which no read can land in.
#[derive(Clone, Default)]
struct Copied(Vec<Vec<u8>>);

impl Slot for Copied {
    fn load(&mut self, unit: &[Extent], reader: &mut Reader) -> Result<()> {
        self.0 = unit.iter().map(|extent| vec![0; extent.length]).collect();
        reader.stream(unit, |parts| {
            for &(piece, start, bytes) in parts {
                self.0[piece][start..][..bytes.len()].copy_from_slice(bytes);
            }
        })
    }
    fn release(&mut self) {}
    fn copy_from(&mut self, source: &Self) {
        self.clone_from(source);
    }
}

impl Pieces for Copied {
    fn piece(&self, index: usize) -> &[u8] {
        &self.0[index]
    }
}

#[test]
fn any_request_completes_with_a_backing_of_any_size() {
    let fixture = Fixture::new(60, 900);
    let (mut random, mut units) = (fastrand::Rng::with_seed(5), Vec::from_iter(0..60));
    for sizes in [[1, 1], [1, 9], [9, 1], [7, 30], [7, 60]] {
        let (mut pool, mut misses) = (fixture.backed_pool(sizes), 0);
        for _ in 0..40 {
            random.shuffle(&mut units);
            misses += fixture.fetch(&mut pool, &units[..random.usize(1..=60)]).unwrap();
        }
        assert!(sizes[1] < 60 || misses == 60, "a backing with region for all reads each once");
    }
}

#[test]
fn a_small_backing_is_spent_on_what_the_card_lacks() {
    let fixture = Fixture::new(4, 100);
    let mut pool = fixture.backed_pool([2, 2]);
    for unit in [0, 0, 0, 0, 0, 0, 1, 2] {
        fixture.fetch(&mut pool, &[unit]).unwrap();
    }
    assert_eq!([1, 2, 0].map(|unit| fixture.fetch(&mut pool, &[unit]).unwrap()), [0; 3]);
    assert!(pool.traffic().copied_bytes > 0);
}

#[test]
fn streaming_delivers_units_larger_than_the_staging_buffer() {
    let fixture = Fixture::new(3, 2 * Reader::STAGING_BYTES);
    let mut pool = Pool::new(fixture.readers(Access::Direct), vec![Copied(Vec::new())]);
    pool.request(0..3);
    pool.consume(0..3, |batch| {
        let (unit, slot) = batch[0];
        assert!((0..3).all(|piece| slot.0[piece] == fixture.piece(unit, piece)));
        Ok::<_, Error>(())
    })
    .unwrap();
}

#[test]
fn damage_fails_each_read_of_the_units_that_it_is_in() {
    let mut fixture = Fixture::new(1, 9000);
    let unit = |offset, length| vec![Extent { file: 0, offset, length }; 3];
    // The damaged span lies inside the first unit, and the next two have one end of it each.
    fixture.units = vec![unit(2000, 9000), unit(0, 3002), unit(6001, 500), unit(6002, 9000)];
    let mut damaged = fixture.bytes.clone();
    damaged[4000] ^= 1;
    std::fs::write(&fixture.file, damaged).unwrap();

    let mut pool = fixture.pool(2, Access::Buffered);
    for unit in [0, 1, 2, 0] {
        let error = fixture.fetch(&mut pool, &[unit]).unwrap_err();
        assert!(matches!(error, Error::Damaged { offset: 3001, .. }), "{unit}: {error}");
    }
    fixture.fetch(&mut pool, &[3]).unwrap();
}

#[test]
fn a_unit_takes_only_slots_of_its_size_class() {
    let mut fixture = Fixture::new(24, 40_000);
    fixture.units.sort_by_key(|unit| host_bytes(unit));
    let (class_of, slots) = (|unit: usize| (unit / 12) as u8, [0, 1, 0, 1, 0]);
    let sizes = slots.map(|class| host_bytes(&fixture.units[11 + 12 * usize::from(class)]));
    let mut pool = Pool::new(fixture.readers(Access::Buffered), HostSlot::row(&sizes).unwrap())
        .with_classes(&slots, (0..24).map(|unit| (unit, class_of(unit))));

    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..200 {
        pool.prefetch(random.choose_multiple(0..24, 3));
        let count = random.usize(1..12);
        fixture.fetch(&mut pool, &random.choose_multiple(0..24, count)).unwrap();
    }
    // However many small units pass through, the large ones stay.
    fixture.fetch(&mut pool, &[22, 23]).unwrap();
    fixture.fetch(&mut pool, &Vec::from_iter(0..12)).unwrap();
    assert_eq!(fixture.fetch(&mut pool, &[22, 23]).unwrap(), 0);
}

#[test]
fn a_pool_too_large_to_scan_still_keeps_its_hot_units() {
    let fixture = Fixture::new(2600, 10);
    let mut pool = fixture.pool(1500, Access::Buffered);
    let (hot, cold) = (Vec::from_iter(0..1100), Vec::from_iter(1100..2600));
    (0..3).for_each(|_| drop(fixture.fetch(&mut pool, &hot)));
    cold.chunks(8).for_each(|units| drop(fixture.fetch(&mut pool, units)));
    assert!(fixture.fetch(&mut pool, &hot).unwrap() < 20);
}
