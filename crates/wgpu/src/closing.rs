//! Keeps a device from closing while a thread that has called the driver ends.
//!
//! NVIDIA's driver for Linux takes two locks in opposite orders for those, and hangs the process if they
//! meet. They can in a server, which plans or unloads one model while the threads of another end.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use parking_lot::Mutex;

/// How often a closing device looks for a thread's end, a millisecond apart. A newer thread may have its number.
const LOOKS: usize = 1000;

/// The threads that have begun to end, as `/proc` lists them. A device holds this while it closes.
static ENDING: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// It is dropped before the driver's own state for its thread.
struct Caller;

impl Drop for Caller {
    fn drop(&mut self) {
        if let Ok(own) = fs::read_link("/proc/thread-self") {
            let mut ending = ENDING.lock();
            ending.retain(|thread| thread.exists());
            ending.push(Path::new("/proc").join(own));
        }
    }
}

/// Every thread that calls the driver must call this.
pub fn note_caller() {
    thread_local!(static CALLER: Caller = const { Caller });
    // It fails only if the thread has been noted, and is ending.
    let _ = CALLER.try_with(|_| {});
}

/// A device closes with its last handle, so this one must outlive the others, and all that was made on it.
pub struct LastHandle(Option<wgpu::Device>);

impl From<wgpu::Device> for LastHandle {
    fn from(device: wgpu::Device) -> Self {
        Self(Some(device))
    }
}

impl Deref for LastHandle {
    type Target = wgpu::Device;

    fn deref(&self) -> &wgpu::Device {
        self.0.as_ref().expect("it is open until it is dropped")
    }
}

impl Drop for LastHandle {
    fn drop(&mut self) {
        let mut ending = ENDING.lock();
        for other in ending.drain(..) {
            let looks = (0..LOOKS).take_while(|_| other.exists());
            looks.for_each(|_| thread::sleep(Duration::from_millis(1)));
        }
        self.0 = None;
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::cell::Cell;
    use std::sync::mpsc::{Sender, channel};

    use super::*;

    /// It takes a while to go, and says when it begins and ends.
    struct DriverState(Sender<&'static str>);

    impl Drop for DriverState {
        fn drop(&mut self) {
            self.0.send("begun").unwrap();
            thread::sleep(Duration::from_millis(20));
            self.0.send("ended").unwrap();
        }
    }

    #[test]
    fn a_device_closes_only_after_a_thread_that_is_ending_has_ended() {
        thread_local!(static STATE: Cell<Option<DriverState>> = const { Cell::new(None) });
        let (sender, events) = channel();
        thread::spawn(|| {
            STATE.set(Some(DriverState(sender)));
            note_caller();
        });
        assert_eq!(events.recv(), Ok("begun"));
        drop(LastHandle(None));
        assert_eq!(events.try_recv(), Ok("ended"));
    }
}
