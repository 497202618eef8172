//! The device's one queue, its fences, and the way back for results.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use siskin_gpu::{Fence, Kind};
use wgpu::{BufferUsages, CommandEncoder, SubmissionIndex};

use crate::closing::note_caller;

/// Waiting for an older fence than these waits for the oldest of them.
const REMEMBERED: usize = 256;
/// A sleeping thread takes 0.1 ms to wake, so a wait for a card first spins this long, as CUDA's does.
/// Other GPUs share their power or their cores with the host.
const SPIN: Duration = Duration::from_millis(5);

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
    spin: Duration,
    /// A write must not overlap a submission. wgpu could order it before the zero fill that the
    /// submission does on a buffer's first use, which would wipe it.
    submissions: RwLock<Submissions>,
    readback: Mutex<Option<wgpu::Buffer>>,
    /// A word that is written after other writes and read back, and its last value.
    probe: Mutex<(wgpu::Buffer, u32)>,
    /// The first error that the driver reported. wgpu would otherwise panic.
    pub failure: Arc<OnceLock<String>>,
}

impl Queue {
    pub fn new(device: wgpu::Device, raw: wgpu::Queue, kind: Kind) -> Self {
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
        let usage = BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let probe = Mutex::new((device.create_buffer(&descriptor("probe", 4, usage)), 0));
        let spin = if kind == Kind::Discrete { SPIN } else { Duration::ZERO };
        Self { device, spin, submissions, readback: Mutex::default(), probe, failure }
    }

    pub fn write(&self, buffer: &wgpu::Buffer, offset: usize, bytes: &[u8]) {
        note_caller();
        let queue = &self.submissions.read().raw;
        // Copies move whole words.
        let (words, rest) = bytes.as_chunks::<4>();
        queue.write_buffer(buffer, offset as u64, words.as_flattened());
        if !rest.is_empty() {
            let word = [0, 1, 2, 3].map(|at| rest.get(at).copied().unwrap_or(0));
            queue.write_buffer(buffer, (offset + 4 * words.len()) as u64, &word);
        }
    }

    /// Waits for the writes so far. No submission need follow them, so they get a proof of their own.
    pub fn finish_writes(&self) {
        let (probe, number) = &mut *self.probe.lock();
        *number = number.wrapping_add(1);
        self.write(probe, 0, &number.to_le_bytes());
        let mut seen = [0; 4];
        self.submit_and_read(|_| {}, &mut [(probe.clone(), 0, &mut seen)]);
        if seen != number.to_le_bytes() {
            let _ = self.failure.set("it aborted an upload, for lack of memory or time".into());
        }
    }

    pub fn transfer(&self, transfer: Transfer) -> Fence {
        let mut submissions = self.submissions.write();
        submissions.transfers.push(transfer);
        Fence(submissions.latest + 1)
    }

    pub fn submit(&self, record: impl FnOnce(&mut CommandEncoder)) -> Fence {
        note_caller();
        let mut submissions = self.submissions.write();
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
        let submissions = self.submissions.read();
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

    /// Submits, waits, and reads each buffer from a byte on.
    pub fn submit_and_read(
        &self,
        record: impl FnOnce(&mut CommandEncoder),
        reads: &mut [(wgpu::Buffer, usize, &mut [u8])],
    ) {
        let size = reads.iter().map(|(.., bytes)| bytes.len() as u64).sum();
        let mut readback = self.readback.lock();
        readback.take_if(|buffer| buffer.size() < size);
        let readback = readback.get_or_insert_with(|| {
            let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
            self.device.create_buffer(&descriptor("results", size, usage))
        });
        let fence = self.submit(|encoder| {
            record(encoder);
            let mut start = 0;
            for (source, offset, bytes) in &*reads {
                let length = bytes.len() as u64;
                encoder.copy_buffer_to_buffer(source, *offset as u64, readback, start, length);
                start += length;
            }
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
            Ok(view) => {
                let mut start = 0;
                for (.., bytes) in reads {
                    bytes.copy_from_slice(&view[start..][..bytes.len()]);
                    start += bytes.len();
                }
            }
            Err(error) => return drop(self.failure.set(error.to_string())),
        }
        readback.unmap();
    }

    /// Keys and values pass through it on their way to the prompt cache.
    pub fn wipe_readback(&self) {
        if let Some(readback) = &*self.readback.lock() {
            self.submit(|encoder| encoder.clear_buffer(readback, 0, None));
        }
    }

    fn poll(&self, submission_index: Option<SubmissionIndex>) {
        note_caller();
        let start = Instant::now();
        let outcome = loop {
            let timeout = (start.elapsed() < self.spin).then_some(Duration::ZERO);
            let submission_index = submission_index.clone();
            match self.device.poll(wgpu::PollType::Wait { submission_index, timeout }) {
                Err(wgpu::PollError::Timeout) if timeout.is_some() => {}
                outcome => break outcome,
            }
        };
        if let Err(error) = outcome {
            let _ = self.failure.set(error.to_string());
        }
    }
}

fn descriptor(label: &str, size: u64, usage: BufferUsages) -> wgpu::BufferDescriptor<'_> {
    wgpu::BufferDescriptor { label: Some(label), size, usage, mapped_at_creation: false }
}
