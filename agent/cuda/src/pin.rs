//! Page-locks host regions through the driver, which the memlock limit does not restrict.

use crossdock_core::Result;
use crossdock_memory::{Home, Observer, Region};
use cudarc::driver::sys::CU_MEMHOSTREGISTER_PORTABLE;

use crate::Gpu;
use crate::driver::cu;

/// Pins each host region, for all of the process's GPUs.
pub struct Pinning(pub &'static Gpu);

impl Observer for Pinning {
    fn born(&self, region: &Region) -> Result<()> {
        if let Home::Host { .. } = region.home() {
            let (_entered, span) = (self.0.enter()?, region.span());
            // SAFETY: the region stays mapped until after `ended`.
            unsafe {
                cu!(self.0.driver, cuMemHostRegister_v2(span.address, span.len, CU_MEMHOSTREGISTER_PORTABLE))?
            };
            region.set_pinned(true);
        }
        Ok(())
    }

    fn ended(&self, region: &Region) {
        if let (Home::Host { .. }, Ok(_entered)) = (region.home(), self.0.enter()) {
            region.set_pinned(false);
            // SAFETY: `born` registered this address. It fails only once the driver is shutting down.
            unsafe { (self.0.driver.cuMemHostUnregister)(region.span().address) };
        }
    }
}
