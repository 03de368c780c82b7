//! Device memory that a test owns, as a trainer would.

use std::sync::OnceLock;

use super::Gpu;
use super::driver::{Current, Mirror, Stream};

pub struct TestBuffer {
    mirror: Mirror,
    _current: Current,
}

impl TestBuffer {
    pub fn new(ordinal: u32, bytes: &[u8]) -> Self {
        let current = Gpu::get(ordinal).unwrap().context.enter().unwrap();
        let mut mirror = Mirror::new(bytes.len()).unwrap();
        mirror.host().copy_from_slice(bytes);
        // Nothing waits for it here: the runtime has to.
        Stream::borrowed(0).upload(&mut mirror, bytes.len()).unwrap();
        Self { mirror, _current: current }
    }

    pub fn address(&self) -> usize {
        self.mirror.device
    }

    pub fn size(&self) -> u64 {
        self.mirror.size() as u64
    }

    /// Through a stream of its own, so that work which is still queued elsewhere shows as missing.
    pub fn bytes(&mut self) -> Vec<u8> {
        static STREAM: OnceLock<Stream> = OnceLock::new();
        let (stream, size) = (STREAM.get_or_init(|| Stream::new().unwrap()), self.mirror.size());
        stream.download(&mut self.mirror, 0, size).and_then(|()| stream.wait()).unwrap();
        self.mirror.host().to_vec()
    }
}

impl Drop for TestBuffer {
    fn drop(&mut self) {
        Stream::borrowed(0).wait().unwrap();
    }
}
