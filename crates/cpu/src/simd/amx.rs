//! Intel's matrix extensions, for the integer sums of a prefill. Those are exact, so the results
//! have the bits that AVX-512 alone gives.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::sync::LazyLock;

use super::avx512::Avx512;
use super::{Kernel, PANELS};

/// The inputs of a tile.
pub const INPUTS: usize = 16;
/// The bytes of a tile's line.
const LINE: usize = 64;

/// One block of each input's codes.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Inputs(pub [[u8; 32]; INPUTS]);

/// For each panel and input, a sum for each row.
#[repr(align(64))]
pub struct Dots(pub [[[i32; 16]; INPUTS]; PANELS]);

#[derive(Clone, Copy, Debug)]
pub struct Amx(pub Avx512);

/// This thread's tile registers. 0 to 3 take sums, 4 and 5 inputs, and 6 and 7 weights.
pub struct Tiles(std::marker::PhantomData<*const ()>);

impl Amx {
    pub fn detect() -> Option<Self> {
        static PRESENT: LazyLock<bool> = LazyLock::new(|| {
            const TILES_OF_BYTES: u32 = 3 << 24;
            __cpuid_count(7, 0).edx & TILES_OF_BYTES == TILES_OF_BYTES && is_permitted()
        });
        Avx512::detect().filter(|_| *PRESENT).map(Self)
    }

    pub fn enter<K: Kernel>(self, kernel: K) -> K::Output {
        self.0.enter(kernel)
    }

    pub fn tiles(self) -> Tiles {
        // The first palette, and then each tile's bytes in a line, and its lines.
        let mut config = [0u8; 64];
        config[0] = 1;
        for (tile, (bytes, lines)) in [(LINE, INPUTS); 4]
            .into_iter()
            .chain([(32, INPUTS); 2])
            .chain([(LINE, 8); 2])
            .enumerate()
        {
            (config[16 + 2 * tile], config[48 + tile]) = (bytes as u8, lines as u8);
        }
        // SAFETY: `detect` found the instructions, and the configuration is valid.
        unsafe { asm!("ldtilecfg [{}]", in(reg) config.as_ptr(), options(nostack, readonly)) };
        Tiles(std::marker::PhantomData)
    }
}

/// Linux gives a process the tiles' state only when it asks.
fn is_permitted() -> bool {
    const ARCH_PRCTL: usize = 158;
    const REQUEST_PERMISSION: usize = 0x1023;
    const TILE_DATA: usize = 18;
    let mut result = ARCH_PRCTL;
    if cfg!(target_os = "linux") {
        // SAFETY: the call changes nothing but that permission.
        unsafe {
            asm!("syscall", inout("rax") result, in("rdi") REQUEST_PERMISSION, in("rsi") TILE_DATA, out("rcx") _, out("r11") _, options(nostack));
        }
    }
    result == 0
}

impl Tiles {
    /// Multiplies a block of unsigned codes, laid out as for [`Simd::dot_block`](super::Simd::dot_block),
    /// by the inputs. Tiles are not renamed, so consecutive calls should differ in `ODD`.
    #[inline(always)]
    pub unsafe fn dot_block<const ODD: usize>(
        &self,
        codes: *const u8,
        inputs: &Inputs,
        dots: *mut Dots,
    ) {
        // SAFETY: the tiles are configured, and the caller has the codes and room for the sums.
        unsafe {
            asm!(
                "tileloadd tmm{inputs}, [{input} + {half} * 1]",
                "tileloadd tmm6, [{codes} + {line} * 2]",
                "tileloadd tmm7, [{codes} + {line} * 2 + 64]",
                "tilezero tmm{first}",
                "tilezero tmm{second}",
                "tdpbsud tmm{first}, tmm{inputs}, tmm6",
                "tdpbsud tmm{second}, tmm{inputs}, tmm7",
                "tilestored [{dots} + {line} * 1], tmm{first}",
                "tilestored [{dots} + {line} * 1 + 1024], tmm{second}",
                first = const 2 * ODD,
                second = const 2 * ODD + 1,
                inputs = const 4 + ODD,
                input = in(reg) inputs.0.as_ptr(),
                codes = in(reg) codes,
                dots = in(reg) dots,
                half = in(reg) 32usize,
                line = in(reg) LINE,
                options(nostack),
            );
        }
    }
}

impl Drop for Tiles {
    fn drop(&mut self) {
        // SAFETY: the tiles are configured, and nothing else uses them.
        unsafe { asm!("tilerelease", options(nostack, nomem)) };
    }
}
