//! Launches the kernels in kernels/kernels.cu.

use std::ffi::{CStr, c_void};

use crossdock_core::reduce::Scalar;
use crossdock_core::{Reduction, Result};
use crossdock_memory::Span;

use crate::Stream;
use crate::driver::cu;

const PTX: &str = concat!(include_str!("../kernels/kernels.ptx"), "\0");
const THREADS: u32 = 256;
const TILE: usize = THREADS as usize * 16 * 4;
const PIECES: usize = 64;

/// One copy within a GPU.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Piece {
    to: usize,
    from: usize,
    len: usize,
    first_tile: usize,
}

impl Piece {
    pub fn new(to: Span, from: Span) -> Self {
        Self { to: to.address, from: from.address, len: from.len.min(to.len), first_tile: 0 }
    }
}

#[repr(C)]
struct Batch {
    pieces: [Piece; PIECES],
    count: i32,
}

impl Stream {
    /// Queues all of `pieces`, 64 to a launch.
    ///
    /// # Safety
    /// This GPU can reach each piece's memory, which stays valid until the copy has run.
    pub unsafe fn copy_pieces(self, pieces: &[Piece]) -> Result<()> {
        for pieces in pieces.chunks(PIECES) {
            let mut batch = Batch { pieces: [Piece::default(); PIECES], count: pieces.len() as i32 };
            let mut tiles = 0;
            for (slot, piece) in batch.pieces.iter_mut().zip(pieces) {
                *slot = Piece { first_tile: tiles, ..*piece };
                tiles += piece.len.div_ceil(TILE).max(1);
            }
            // SAFETY: `Batch` is laid out as the kernel's is, and the caller vouches for the pieces.
            unsafe { self.launch(c"copy_pieces", tiles, &batch)? };
        }
        Ok(())
    }

    /// Queues the fold of `from`, which is blocks as long as `to`, into `to`.
    ///
    /// # Safety
    /// Both are this GPU's memory, aligned for `scalar` and valid until the kernel has run; `to` is not empty.
    pub unsafe fn reduce_blocks(
        self,
        to: Span,
        from: Span,
        scalar: Scalar,
        reduction: Reduction,
    ) -> Result<()> {
        #[repr(C)]
        struct Reduce(usize, usize, usize, [i32; 3]);
        let count = to.len / scalar.size();
        let job = Reduce(
            to.address,
            from.address,
            count,
            [(from.len / to.len) as i32, scalar as i32, reduction as i32],
        );
        // SAFETY: `Reduce` is laid out as the kernel's is, and the caller vouches for the spans.
        unsafe { self.launch(c"reduce_blocks", count.div_ceil(THREADS as usize).min(1 << 16), &job) }
    }

    /// # Safety
    /// `argument` is what the kernel takes.
    unsafe fn launch<T>(self, kernel: &CStr, blocks: usize, argument: &T) -> Result<()> {
        let (_entered, driver) = (self.gpu.enter()?, self.gpu.driver);
        let module = self.gpu.module.get_or_init(|| {
            let mut module = 0;
            // SAFETY: the text ends with a NUL.
            unsafe { cu!(driver, cuModuleLoadData(&mut module, PTX.as_ptr().cast())).map(|()| module) }
        });
        let (mut function, arguments) = (0, [std::ptr::from_ref(argument).cast::<c_void>()]);
        // SAFETY: the driver copies the argument before it returns.
        unsafe {
            cu!(driver, cuModuleGetFunction(&mut function, module.clone()?, kernel.as_ptr()))?;
            cu!(
                driver,
                cuLaunchKernel(
                    function,
                    blocks as u32,
                    1,
                    1,
                    THREADS,
                    1,
                    1,
                    0,
                    self.handle,
                    arguments.as_ptr(),
                    std::ptr::null()
                )
            )
        }
    }
}
