//! The device's one queue, its fences, and the way back for results.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, mpsc};

use siskin_gpu::Fence;
use wgpu::{BufferUsages, CommandEncoder, SubmissionIndex};

/// Waiting for an older fence than these waits for the oldest of them.
const REMEMBERED: usize = 256;

/// Bytes from an offset in one buffer to an offset in another.
pub struct Transfer {
    pub source: (wgpu::Buffer, u64),
    pub target: (wgpu::Buffer, u64),
    pub bytes: u64,
}

struct Submissions {
    raw: wgpu::Queue,
    /// Of the latest fences, of which the last is `latest`.
    indices: VecDeque<Option<SubmissionIndex>>,
    latest: u64,
    /// A submission is costly, so these go out at the head of the next.
    transfers: Vec<Transfer>,
}

pub struct Queue {
    device: wgpu::Device,
    /// A write must not overlap a submission. wgpu could order it before the zero fill that the
    /// submission does on a buffer's first use, which would wipe it.
    submissions: RwLock<Submissions>,
    readback: Mutex<Option<wgpu::Buffer>>,
    /// The first error that the driver reported. wgpu would otherwise panic.
    pub failure: Arc<OnceLock<String>>,
}

impl Queue {
    pub fn new(device: wgpu::Device, raw: wgpu::Queue) -> Self {
        let failure = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (failure.clone(), failure.clone());
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| {
            drop(on_error.set(error.to_string()))
        }));
        device.set_device_lost_callback(move |_, message| drop(on_loss.set(message)));
        let submissions = RwLock::new(Submissions {
            raw,
            indices: VecDeque::new(),
            latest: 0,
            transfers: Vec::new(),
        });
        Self { device, submissions, readback: Mutex::default(), failure }
    }

    pub fn write(&self, buffer: &wgpu::Buffer, offset: usize, bytes: &[u8]) {
        let queue = &self.submissions.read().unwrap_or_else(PoisonError::into_inner).raw;
        // Copies move whole words.
        let (words, rest) = bytes.as_chunks::<4>();
        queue.write_buffer(buffer, offset as u64, words.as_flattened());
        if !rest.is_empty() {
            let word = [0, 1, 2, 3].map(|at| rest.get(at).copied().unwrap_or(0));
            queue.write_buffer(buffer, (offset + 4 * words.len()) as u64, &word);
        }
    }

    pub fn transfer(&self, transfer: Transfer) -> Fence {
        let mut submissions = self.submissions.write().unwrap_or_else(PoisonError::into_inner);
        submissions.transfers.push(transfer);
        Fence(submissions.latest + 1)
    }

    pub fn submit(&self, record: impl FnOnce(&mut CommandEncoder)) -> Fence {
        let mut submissions = self.submissions.write().unwrap_or_else(PoisonError::into_inner);
        let mut encoder = self.device.create_command_encoder(&Default::default());
        for Transfer { source, target, bytes } in submissions.transfers.drain(..) {
            encoder.copy_buffer_to_buffer(&source.0, source.1, &target.0, target.1, bytes);
        }
        record(&mut encoder);
        let index = submissions.raw.submit([encoder.finish()]);
        if submissions.indices.len() == REMEMBERED {
            submissions.indices.pop_front();
        }
        submissions.indices.push_back(index);
        submissions.latest += 1;
        Fence(submissions.latest)
    }

    pub fn wait(&self, fence: Fence) {
        let submissions = self.submissions.read().unwrap_or_else(PoisonError::into_inner);
        let Submissions { indices, latest, .. } = &*submissions;
        let index = latest.checked_sub(fence.0).map(|age| {
            indices.iter().rev().nth(age as usize).or(indices.front()).cloned().flatten()
        });
        drop(submissions);
        match index {
            _ if fence == Fence::default() => {}
            Some(index) => self.poll(index),
            None => self.wait(self.submit(|_| {})),
        }
    }

    /// Submits, waits, and reads a buffer from a byte on.
    pub fn submit_and_read(
        &self,
        record: impl FnOnce(&mut CommandEncoder),
        (source, offset): (&wgpu::Buffer, usize),
        bytes: &mut [u8],
    ) {
        let size = bytes.len() as u64;
        let mut readback = self.readback.lock().unwrap_or_else(PoisonError::into_inner);
        readback.take_if(|buffer| buffer.size() < size);
        let readback = readback.get_or_insert_with(|| {
            let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
            let (label, mapped_at_creation) = (Some("results"), false);
            self.device.create_buffer(&wgpu::BufferDescriptor {
                label,
                size,
                usage,
                mapped_at_creation,
            })
        });
        let fence = self.submit(|encoder| {
            record(encoder);
            encoder.copy_buffer_to_buffer(source, offset as u64, readback, 0, size);
        });
        let (sender, mapped) = mpsc::channel();
        readback.map_async(wgpu::MapMode::Read, ..size, move |_| drop(sender));
        self.wait(fence);
        // A read thread may be the one that finishes the mapping, and may be late with it.
        while mapped.try_recv() == Err::<(), _>(mpsc::TryRecvError::Empty)
            && self.failure.get().is_none()
        {
            self.poll(None);
        }
        match readback.get_mapped_range(..size) {
            Ok(view) => bytes.copy_from_slice(&view),
            Err(error) => return drop(self.failure.set(error.to_string())),
        }
        readback.unmap();
    }

    fn poll(&self, submission_index: Option<SubmissionIndex>) {
        if let Err(error) =
            self.device.poll(wgpu::PollType::Wait { submission_index, timeout: None })
        {
            let _ = self.failure.set(error.to_string());
        }
    }
}
