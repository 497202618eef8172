//! Calls into the driver.

use std::mem::MaybeUninit;

use cudarc::driver::sys::CUresult;

/// A failure is in the driver's words.
pub type Result<T = ()> = std::result::Result<T, String>;

pub fn check(status: CUresult) -> Result {
    status.result().map_err(|error| match error.error_string() {
        Ok(words) => words.to_string_lossy().into(),
        Err(_) => format!("{status:?}"),
    })
}

/// Calls a function of the driver. The caller vouches for the arguments.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        $crate::driver::check(cudarc::driver::sys::$function($($argument),*))
    };
}

/// The same for a function that answers through its first argument, which is left out.
macro_rules! ask {
    ($function:ident($($argument:expr),*)) => {
        $crate::driver::answer(|answer| cudarc::driver::sys::$function(answer, $($argument),*))
    };
}

pub(crate) use {ask, call};

/// # Safety
///
/// A call that succeeds must have written the value.
pub unsafe fn answer<T>(call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    // SAFETY: the caller's promise.
    check(call(value.as_mut_ptr())).map(|()| unsafe { value.assume_init() })
}
