//! Encodes a request's images just before the step that needs them, in memory from the ledger. One that
//! lies in the cached part of a prompt, or whose rows are cached, is never even decoded.

use std::ops::Range;
use std::time::{Duration, Instant};

use siskin_engine::{Error, ImageRows, Reservation, Shortage, image_runs, splits_image};
use siskin_image::Image;
use siskin_pager::Pages;

use super::{Ending, Scheduler, Task};
use crate::ImageEncoder;
use crate::prefix_cache::ImageKey;
use crate::vision::Encoding;

/// How long an image waits for memory that other work has, and how often it looks.
const MEMORY_WAIT: Duration = Duration::from_secs(30);
const MEMORY_POLL: Duration = Duration::from_millis(5);

/// The images of a request.
#[derive(Default)]
pub struct Images {
    /// In the prompt's order, each with its tiles' tokens.
    all: Vec<(Image, Vec<Range<usize>>)>,
    /// The rows that a step has yet to take.
    encoded: Vec<(Image, Pages, Reservation)>,
    /// Whether the next step is to end before an image for which there was no memory.
    is_postponed: bool,
    waiting_since: Option<Instant>,
}

/// The one image that is being encoded.
pub struct Current {
    /// Its request's.
    arrival: u64,
    image: Image,
    /// If so, its memory is only that of its rows.
    is_cached: bool,
    /// From when the memory has been granted.
    encoding: Option<Encoding>,
    memory: Reservation,
    since: Instant,
}

impl Images {
    pub fn new(encoder: Option<&ImageEncoder>, images: &[Image], tokens: &[u32]) -> Self {
        let mut runs = image_runs(tokens);
        let with_runs = |image: &Image| {
            let vision = &encoder.expect("the prompt was prepared for it").vision;
            (image.clone(), runs.by_ref().take(vision.tiling(image.size()).count()).collect())
        };
        Self { all: images.iter().map(with_runs).collect(), ..Self::default() }
    }

    fn rows_of(&self, image: &Image) -> Option<&[f32]> {
        self.encoded.iter().find(|it| it.0 == *image).map(|it| bytemuck::cast_slice(&it.1))
    }

    /// The first that has tokens among these positions and no rows yet, with its tokens.
    fn next(&self, positions: Range<usize>) -> Option<(&Image, Range<usize>)> {
        let mut extents = self.all.iter().map(|(image, runs)| (image, extent(runs)));
        extents.find(|(image, own)| {
            own.start < positions.end && positions.start < own.end && self.rows_of(image).is_none()
        })
    }

    /// The rows for some positions, which a step has from `first_row` on.
    pub fn rows(&self, positions: Range<usize>, first_row: usize) -> Vec<ImageRows<'_>> {
        let mut found = Vec::new();
        for (image, runs) in &self.all {
            let Some(rows) = self.rows_of(image) else { continue };
            let width = rows.len() / runs.len() / runs[0].len();
            for (run, rows) in runs.iter().zip(rows.chunks(rows.len() / runs.len())) {
                let (start, end) = (run.start.max(positions.start), run.end.min(positions.end));
                if start < end {
                    let rows = &rows[(start - run.start) * width..(end - run.start) * width];
                    found.push(ImageRows { first_row: first_row + start - positions.start, rows });
                }
            }
        }
        found
    }

    /// Frees the rows that nothing after `length` tokens needs.
    pub fn pass(&mut self, length: usize) {
        let later = || self.all.iter().filter(|(_, runs)| extent(runs).end > length);
        self.encoded.retain(|(image, ..)| later().any(|(later, _)| later == image));
        self.is_postponed = false;
    }
}

fn extent(runs: &[Range<usize>]) -> Range<usize> {
    runs[0].start..runs[runs.len() - 1].end
}

fn key(prompt: &[u32], extent: Range<usize>) -> ImageKey<'_> {
    ImageKey { tokens: &prompt[extent], conversation_len: prompt.len() }
}

impl<T: Task> Scheduler<T> {
    pub fn set_image_encoder(&mut self, encoder: ImageEncoder) {
        self.image_encoder = Some(encoder);
    }

    /// The image that a slot's next step waits for.
    pub(super) fn awaited_image(&self, index: usize) -> Option<(&Image, Range<usize>)> {
        let (images, start) = (&self.request(index).images, self.runner.sequence(index).written);
        images.next(start..start + self.runner.plan().chunk).filter(|_| !images.is_postponed)
    }

    /// Whether a request needs rows of an image that it does not have, as one does that only extends
    /// a prefix which has since been lost.
    pub(super) fn lacks_images(&self, index: usize) -> bool {
        let (request, start) = (self.request(index), self.runner.sequence(index).written);
        request.images.all.is_empty() && image_runs(&request.tokens[start..]).next().is_some()
    }

    /// Where a slot's next step can end, if that is before `end`.
    pub(super) fn end_among_images(&self, index: usize, end: usize) -> usize {
        let (request, start) = (self.request(index), self.runner.sequence(index).written);
        let end =
            request.images.next(start..end).map_or(end, |(_, tokens)| tokens.start.max(start));
        let splits =
            |&end: &usize| self.runner.plan().has_blocks && splits_image(&request.tokens, end);
        (start..=end).rev().find(|end| !splits(end)).unwrap_or(start)
    }

    /// Takes the next step towards the rows that a slot waits for.
    pub(super) fn encode(&mut self, waiting: &[usize]) {
        let is_current = |index: &&usize| {
            self.current_image
                .as_ref()
                .is_some_and(|it| it.arrival == self.request(**index).arrival)
        };
        let index = *waiting.iter().find(is_current).unwrap_or(&waiting[0]);
        let ending = match self.reserve_for_image(index) {
            Ok(true) => {
                let is_cached = self.current_image.as_ref().is_some_and(|it| it.is_cached);
                let outcome =
                    if is_cached { self.restore_image(index) } else { self.advance_image(index) };
                outcome.err().map(|error| Ending::Failed(error.into()))
            }
            Ok(false) => None,
            Err(shortage) => self.wait_for_memory(index, shortage),
        };
        if let Some(ending) = ending {
            self.end(index, ending);
        }
    }

    /// Gives up an image that nobody waits for any more.
    pub(super) fn drop_unwanted_image(&mut self) {
        let arrival = self.current_image.as_ref().map(|it| it.arrival);
        if self.running().all(|(_, request)| Some(request.arrival) != arrival) {
            self.current_image = None;
        }
    }

    /// Tells whether the memory may be used now.
    fn reserve_for_image(&mut self, index: usize) -> Result<bool, Shortage> {
        let (arrival, image) = (self.request(index).arrival, self.awaited_image(index));
        let (image, tokens) = image.expect("it waits for one");
        let image = image.clone();
        self.current_image.take_if(|it| it.arrival != arrival || it.image != image);
        if self.current_image.is_none() {
            let key = key(&self.request(index).tokens, tokens);
            let is_cached = self.cache.as_ref().is_some_and(|cache| cache.has_image(key));
            let encoder = self.image_encoder.as_ref().expect("there is one");
            let bytes =
                if is_cached { encoder.rows_bytes(&image) } else { encoder.peak_bytes(&image) };
            let (mut memory, since) = (self.ledger().reservation(), Instant::now());
            memory.reserve(bytes)?;
            self.current_image =
                Some(Current { arrival, image, is_cached, encoding: None, memory, since });
            self.request_mut(index).images.waiting_since = None;
            self.rebalance_idle();
        }
        let Current { encoding, memory, .. } = self.current_image.as_ref().expect("it was set");
        let is_granted = encoding.is_some() || memory.is_granted();
        if !is_granted {
            self.yield_slice(MEMORY_POLL);
        }
        Ok(is_granted)
    }

    fn wait_for_memory(&mut self, index: usize, shortage: Shortage) -> Option<Ending> {
        let start = self.runner.sequence(index).written;
        let is_later = self.awaited_image(index).is_some_and(|(_, tokens)| tokens.start > start);
        let images = &mut self.request_mut(index).images;
        // The step before it frees the rows of the images that it takes.
        if is_later && !images.encoded.is_empty() {
            images.is_postponed = true;
            return None;
        }
        let waited = images.waiting_since.get_or_insert_with(Instant::now).elapsed();
        if shortage != Shortage::Busy || waited > MEMORY_WAIT {
            return Some(Ending::OutOfMemory(shortage));
        }
        self.yield_slice(MEMORY_POLL);
        None
    }

    /// If the cache has lost the rows meanwhile, the next turn begins to encode them.
    fn restore_image(&mut self, index: usize) -> Result<(), Error> {
        let tokens = self.awaited_image(index).expect("it waits for one").1;
        let Current { image, memory, .. } = self.current_image.take().expect("it has its memory");
        let request = self.slots[index].request.as_mut().expect("the slot is taken");
        let (key, mut rows) = (key(&request.tokens, tokens), Pages::new(memory.bytes() as usize)?);
        if self.cache.as_mut().is_some_and(|cache| cache.restore_image(key, &mut rows)) {
            request.images.encoded.push((image, rows, memory));
        }
        Ok(())
    }

    fn save_image(&mut self, index: usize, tokens: Range<usize>, rows: &[u8]) -> Result<(), Error> {
        let (limit, slot) = (self.cache_limit(), &self.slots[index]);
        let Some(cache) = self.cache.as_mut().filter(|_| !slot.to_erase) else { return Ok(()) };
        let key = key(&slot.request.as_ref().expect("the slot is taken").tokens, tokens);
        cache.save_image(&mut *self.runner, key, rows, limit)
    }

    fn advance_image(&mut self, index: usize) -> Result<(), Error> {
        let tokens = self.awaited_image(index).expect("it waits for one").1;
        let encoder = self.image_encoder.as_mut().expect("there is one");
        let current = self.current_image.as_mut().expect("it has its memory");
        let encoding = match &mut current.encoding {
            Some(encoding) => encoding,
            None => current.encoding.insert(encoder.begin(&current.image)?),
        };
        let share = encoder.advance(encoding)?;
        // Encoding counts as half of the work on an image's tokens.
        let images = &self.request(index).images;
        let earlier = images.all.iter().filter(|it| images.rows_of(&it.0).is_some());
        let earlier: usize = earlier.map(|it| extent(&it.1).len()).sum();
        let done = self.runner.sequence(index).written
            + (earlier + (share * tokens.len() as f32) as usize) / 2;
        self.request_mut(index).report_progress(done.min(tokens.end));
        if let Some(Current { image, encoding, mut memory, since, .. }) =
            self.current_image.take_if(|_| share >= 1.0)
        {
            let rows = encoding.expect("it has begun").finish();
            memory.shrink_to(rows.len() as u64);
            let (count, seconds) = (tokens.len(), since.elapsed().as_secs_f64());
            tracing::info!("An image of {count} tokens took {seconds:.3} s to encode");
            self.save_image(index, tokens, &rows)?;
            self.request_mut(index).images.encoded.push((image, rows, memory));
        }
        Ok(())
    }
}
