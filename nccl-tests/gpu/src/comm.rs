//! One NCCL communicator with blocking collectives.
//!
//! cudarc's own `Comm` will not do: it cannot report a transport's error, and it ends by aborting, which
//! would drop the last sends that a peer still waits for.

use std::sync::Arc;
use std::time::Duration;
use std::{ptr, thread};

use anyhow::{Result, anyhow, ensure};
use cudarc::driver::sys::{CUdeviceptr, CUresult, cuStreamQuery};
use cudarc::driver::{CudaContext, CudaStream, DevicePtr, DevicePtrMut};
use cudarc::nccl::result::{self as nccl, NcclError};
use cudarc::nccl::sys::{self, ncclDataType_t::ncclUint32, ncclRedOp_t::ncclSum, ncclResult_t};

const POLL_PERIOD: Duration = Duration::from_micros(200);

pub struct Comm {
    raw: sys::ncclComm_t,
    stream: Arc<CudaStream>,
    ranks: usize,
}

/// cudarc's error prints without its code.
pub fn checked<T>(outcome: Result<T, NcclError>) -> Result<T> {
    outcome.map_err(|NcclError(code)| anyhow!("NCCL returned {code:?}"))
}

impl Comm {
    pub fn join(device: &Arc<CudaContext>, id: sys::ncclUniqueId, rank: u32, ranks: u32) -> Result<Self> {
        // This also makes the device current, which is how NCCL learns of it.
        let stream = device.new_stream()?;
        let mut raw = ptr::null_mut();
        // SAFETY: `raw` is a place for the handle.
        checked(unsafe { nccl::comm_init_rank(&mut raw, ranks as i32, id, rank as i32) })?;
        Ok(Self { raw, stream, ranks: ranks as usize })
    }

    pub fn all_reduce(&self, input: &[u32]) -> Result<Vec<u32>> {
        self.run(input, input.len(), |from, to, stream| {
            // SAFETY: both buffers hold `input.len()` elements.
            unsafe {
                nccl::all_reduce(from as _, to as _, input.len(), ncclUint32, ncclSum, self.raw, stream)
            }
        })
    }

    pub fn all_gather(&self, input: &[u32]) -> Result<Vec<u32>> {
        self.run(input, input.len() * self.ranks, |from, to, stream| {
            // SAFETY: the output has room for every rank's input.
            unsafe { nccl::all_gather(from as _, to as _, input.len(), ncclUint32, self.raw, stream) }
        })
    }

    pub fn all_to_all(&self, input: &[u32]) -> Result<Vec<u32>> {
        let count = input.len() / self.ranks;
        self.run(input, input.len(), |from, to, stream| {
            nccl::group_start()?;
            for peer in 0..self.ranks {
                let at = (peer * count * size_of::<u32>()) as CUdeviceptr;
                // SAFETY: part `peer` lies inside both buffers.
                unsafe {
                    nccl::send((from + at) as _, count, ncclUint32, peer as i32, self.raw, stream)?;
                    nccl::recv((to + at) as _, count, ncclUint32, peer as i32, self.raw, stream)?;
                }
            }
            nccl::group_end()
        })
    }

    pub fn destroy(self) -> Result<()> {
        // SAFETY: the handle is live and idle, and `self` is consumed.
        checked(unsafe { nccl::comm_destroy(self.raw) }).map(drop)
    }

    fn run(
        &self,
        input: &[u32],
        output_len: usize,
        enqueue: impl FnOnce(CUdeviceptr, CUdeviceptr, sys::cudaStream_t) -> Result<nccl::NcclStatus, NcclError>,
    ) -> Result<Vec<u32>> {
        let source = self.stream.clone_htod(input)?;
        let mut result = self.stream.alloc_zeros::<u32>(output_len)?;
        {
            let (from, _reading) = source.device_ptr(&self.stream);
            let (to, _writing) = result.device_ptr_mut(&self.stream);
            checked(enqueue(from, to, self.stream.cu_stream().cast()))?;
        }
        if let Err(error) = self.wait() {
            // The kernel spins for ever, so whatever waits for the stream, as freeing may, would hang.
            std::mem::forget((source, result, self.stream.clone()));
            return Err(error);
        }
        let output = self.stream.clone_dtoh(&result)?;
        self.stream.synchronize()?;
        Ok(output)
    }

    fn wait(&self) -> Result<()> {
        loop {
            // SAFETY: the stream is live.
            match unsafe { cuStreamQuery(self.stream.cu_stream()) } {
                CUresult::CUDA_ERROR_NOT_READY => thread::sleep(POLL_PERIOD),
                done => return Ok(done.result()?),
            }
            let mut state = ncclResult_t::ncclSuccess;
            // SAFETY: the handle is live, and `state` is a place for the answer.
            checked(unsafe { sys::ncclCommGetAsyncError(self.raw, &mut state) }.result())?;
            ensure!(state.result().is_ok(), "the transport failed with {state:?}");
        }
    }
}
