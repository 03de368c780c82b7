//! Writes what `torch.save` would: stored entries, aligned to 64 bytes, with true CRCs.
//!
//! Each CRC follows its data, in a descriptor, so that the file can be written front to back.

use std::sync::Arc;

use crate::format::pickle::Py;
use crate::format::{Part, Stored};
use crate::io::Checksum;
use crate::view::dense_strides;

/// Sizes are in a descriptor after the data, and names are UTF-8.
const FLAGS: u16 = 0x0808;
const ZIP64_VERSION: u16 = 45;
/// 1 January 1980, so that equal inputs give equal files.
const DATE: u16 = 0x21;

/// The parts of a file that holds `object`.
pub fn save(object: &Py) -> Vec<Part> {
    let mut tensors = Vec::new();
    let pickle = object.dumps(&mut |tensor| {
        tensors.push(tensor.clone());
        rebuild_call(tensor, tensors.len() - 1)
    });
    let mut zip = Zip::default();
    zip.add("data.pkl", Part::Bytes(pickle));
    zip.add("byteorder", Part::Bytes(b"little".to_vec()));
    for (key, tensor) in tensors.into_iter().enumerate() {
        zip.add(&format!("data/{key}"), Part::Tensor(tensor, None));
    }
    zip.add("version", Part::Bytes(b"3\n".to_vec()));
    zip.finish()
}

fn rebuild_call(tensor: &Stored, key: usize) -> Py {
    let typed = tensor.dtype.storage_class();
    let (class, count) =
        typed.map_or(("storage.UntypedStorage", tensor.bytes()), |class| (class, tensor.view.elements()));
    let id = vec![
        "storage".into(),
        Py::Global(format!("torch.{class}")),
        Py::Text(key.to_string()),
        "cpu".into(),
        count.into(),
    ];
    let mut arguments = vec![
        Py::Persistent(Box::new(Py::Tuple(id))),
        Py::Int(0),
        Py::counts(tensor.shape()),
        Py::counts(&dense_strides(tensor.shape())),
        Py::Bool(false),
        Py::Call("collections.OrderedDict", vec![]),
    ];
    arguments.extend(typed.is_none().then(|| Py::Global(format!("torch.{}", tensor.dtype))));
    Py::Call(
        if typed.is_some() { "torch._utils._rebuild_tensor_v2" } else { "torch._utils._rebuild_tensor_v3" },
        arguments,
    )
}

/// Little-endian numbers and byte strings, end to end.
macro_rules! record {
    ($($number:expr),* $(; $($bytes:expr),*)?) => {
        [$(&$number.to_le_bytes()[..],)* $($(&$bytes[..],)*)?].concat()
    };
}

#[derive(Default)]
struct Zip {
    parts: Vec<Part>,
    offset: u64,
    directory: Vec<Part>,
    entries: u64,
}

impl Zip {
    fn push(&mut self, part: Part) {
        self.offset += part.size();
        match (self.parts.last_mut(), part) {
            (Some(Part::Bytes(last)), Part::Bytes(bytes)) => last.extend(bytes),
            (_, part) => self.parts.push(part),
        }
    }

    fn add(&mut self, name: &str, data: Part) {
        let (name, start, size) = (format!("archive/{name}").into_bytes(), self.offset, data.size());
        let (data, crc) = match data {
            Part::Tensor(tensor, _) => {
                let checksum = Arc::new(Checksum::default());
                (Part::Tensor(tensor, Some(checksum.clone())), Part::Crc(checksum, size))
            }
            Part::Bytes(ref bytes) => (data.clone(), Part::Bytes(record![crc32fast::hash(bytes)])),
            Part::Crc(..) => return,
        };
        let is_large = start.max(size) >= u32::MAX.into();
        let small = |value: u64| if is_large { u32::MAX } else { value as u32 };
        let zip64 = |values: &[u64]| {
            let values: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
            if is_large { record![1u16, (values.len() as u16); values] } else { vec![] }
        };
        let unpadded = start + 30 + (name.len() + zip64(&[0, 0]).len() + 4) as u64;
        let padding = vec![b'Z'; (unpadded.next_multiple_of(64) - unpadded) as usize];
        let extra = [zip64(&[0, 0]), record![0x4246u16, (padding.len() as u16); padding]].concat();
        let common = record![if is_large { ZIP64_VERSION } else { 20 }, FLAGS, 0u16, 0u16, DATE];
        let lengths = |extra: &[u8]| record![(name.len() as u16), (extra.len() as u16)];

        self.push(Part::Bytes(
            record![0x0403_4b50u32; common, record![0u32, small(0), small(0)], lengths(&extra), name, extra],
        ));
        self.push(data);
        self.push(Part::Bytes(record![0x0807_4b50u32]));
        self.push(crc.clone());
        self.push(Part::Bytes(if is_large { record![size, size] } else { record![small(size), small(size)] }));

        let extra = zip64(&[size, size, start]);
        let attributes = record![0u16, 0u16, 0u16, 0u32, small(start)];
        self.directory.extend([
            Part::Bytes(record![0x0201_4b50u32, ZIP64_VERSION; common]),
            crc,
            Part::Bytes(record![small(size), small(size); lengths(&extra), attributes, name, extra]),
        ]);
        self.entries += 1;
    }

    fn finish(mut self) -> Vec<Part> {
        let start = self.offset;
        std::mem::take(&mut self.directory).into_iter().for_each(|part| self.push(part));
        let (end, size, entries) = (self.offset, self.offset - start, self.entries);
        let (few, small) = (entries.min(u16::MAX.into()) as u16, |value: u64| value.min(u32::MAX.into()) as u32);
        self.push(Part::Bytes(record![
            0x0606_4b50u32,
            44u64,
            ZIP64_VERSION,
            ZIP64_VERSION,
            0u32,
            0u32,
            entries,
            entries,
            size,
            start
        ]));
        self.push(Part::Bytes(record![0x0706_4b50u32, 0u32, end, 1u32]));
        self.push(Part::Bytes(record![0x0605_4b50u32, 0u16, 0u16, few, few, small(size), small(start), 0u16]));
        self.parts
    }
}
