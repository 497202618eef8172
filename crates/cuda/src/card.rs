//! Finding the cards.

use std::ffi::CStr;
use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
    CU_DEVICE_ATTRIBUTE_INTEGRATED as INTEGRATED,
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT as MULTIPROCESSORS,
};
use cudarc::driver::sys::{CUdevice, is_culib_present};
use siskin_gpu::{Adapter, Device, DeviceError, Kind};

use crate::device::Cuda;
use crate::driver::{Result, ask, call};
use crate::target::Target;

/// CUDA 12.2, whose compiler made the PTX.
const OLDEST_DRIVER: i32 = 12020;

/// A card that has not been opened.
#[derive(Clone)]
pub struct Card {
    pub(crate) handle: CUdevice,
    name: String,
    kind: Kind,
    memory_bytes: u64,
    pub(crate) capability: (i32, i32),
    pub(crate) multiprocessors: u32,
    /// None if the card is too old.
    target: Option<Target>,
}

impl Card {
    /// The cards in the driver's order, or why the driver is of no use.
    pub fn all() -> Result<Vec<Self>> {
        // SAFETY: the library is there, and these take nothing but places for their answers.
        unsafe {
            if !is_culib_present() {
                return Err("NVIDIA's driver is not installed".into());
            }
            if ask!(cuDriverGetVersion())? < OLDEST_DRIVER {
                return Err("NVIDIA's driver is older than version 535".into());
            }
            call!(cuInit(0))?;
            (0..ask!(cuDeviceGetCount())?).map(Self::at).collect()
        }
    }

    fn at(index: i32) -> Result<Self> {
        let mut name = [0u8; 256];
        // SAFETY: the driver has been initialised, and the name has room for that many bytes.
        unsafe {
            let handle = ask!(cuDeviceGet(index))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, handle))?;
            let attribute = |which| ask!(cuDeviceGetAttribute(which, handle));
            let capability = (attribute(MAJOR)?, attribute(MINOR)?);
            Ok(Self {
                handle,
                name: CStr::from_bytes_until_nul(&name)
                    .unwrap_or_default()
                    .to_string_lossy()
                    .into(),
                kind: if attribute(INTEGRATED)? == 0 { Kind::Discrete } else { Kind::Integrated },
                memory_bytes: ask!(cuDeviceTotalMem_v2(handle))? as u64,
                capability,
                multiprocessors: attribute(MULTIPROCESSORS)? as u32,
                target: Target::of(capability, ask!(cuDriverGetVersion())?),
            })
        }
    }
}

impl Adapter for Card {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn kind(&self) -> Kind {
        self.kind
    }

    fn memory_bytes(&self) -> Option<u64> {
        (self.kind == Kind::Discrete).then_some(self.memory_bytes)
    }

    fn fallback(&self) -> Option<Box<dyn Adapter>> {
        Some(Box::new(Self { target: Some(self.target?.previous()?), ..self.clone() }))
    }

    fn open(&self) -> std::result::Result<Arc<dyn Device>, DeviceError> {
        let target =
            self.target.ok_or_else(|| DeviceError::TooOldForCuda { device: self.name() })?;
        let failed = |cause| DeviceError::Open { device: self.name(), cause };
        Ok(Arc::new(Cuda::open(self, target).map_err(failed)?))
    }
}
