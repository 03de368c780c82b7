//! Device memory that a test owns, as a trainer would.

use std::sync::OnceLock;

use super::Gpu;
use super::driver::{Buffer, Current, OnDevice, Pinned, Stream};

pub struct TestBuffer {
    device: OnDevice,
    host: Pinned,
    _current: Current,
}

impl TestBuffer {
    pub fn new(ordinal: u32, bytes: &[u8]) -> Self {
        let current = Gpu::get(ordinal).unwrap().context.enter().unwrap();
        let (device, mut host) = (OnDevice::new(bytes.len()).unwrap(), Pinned::new(bytes.len()).unwrap());
        host.bytes().copy_from_slice(bytes);
        // SAFETY: they are equally long, and `drop` waits. Nothing waits here: the runtime has to.
        unsafe { Stream::borrowed(0).upload(host.bytes(), device.address).unwrap() };
        Self { device, host, _current: current }
    }

    pub fn address(&self) -> usize {
        self.device.address
    }

    pub fn size(&self) -> u64 {
        self.device.size() as u64
    }

    /// Through a stream of its own, so that work which is still queued elsewhere shows as missing.
    pub fn bytes(&mut self) -> Vec<u8> {
        static STREAM: OnceLock<Stream> = OnceLock::new();
        let stream = STREAM.get_or_init(|| Stream::new().unwrap());
        // SAFETY: they are equally long, and the wait follows.
        unsafe { stream.download(self.device.address, self.host.bytes()).unwrap() };
        stream.wait().unwrap();
        self.host.bytes().to_vec()
    }
}

impl Drop for TestBuffer {
    fn drop(&mut self) {
        Stream::borrowed(0).wait().unwrap();
    }
}
