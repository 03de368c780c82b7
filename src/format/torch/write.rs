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
    zip.add("data.pkl", Data::Bytes(&pickle));
    zip.add("byteorder", Data::Bytes(b"little"));
    for (key, tensor) in tensors.into_iter().enumerate() {
        zip.add(&format!("data/{key}"), Data::Tensor(tensor));
    }
    zip.add("version", Data::Bytes(b"3\n"));
    zip.finish()
}

/// Saves one object after another. Ranks' objects often differ only in their tensors' values, and then share the rest.
#[derive(Default)]
pub struct Saver {
    model: Option<(Py, Vec<Part>)>,
}

impl Saver {
    pub fn save(&mut self, object: Py) -> Vec<Part> {
        let Some((_, model)) = self.model.as_ref().filter(|(model, _)| model.is_like(&object)) else {
            let parts = save(&object);
            self.model = Some((object, parts.clone()));
            return parts;
        };
        let mut tensors = Vec::new();
        object.move_tensors_to(&mut tensors);
        let checksums: Vec<Arc<Checksum>> = tensors.iter().map(|_| Arc::default()).collect();
        // Each tensor's CRC is there twice: after its values, and in the directory.
        let (mut own, mut crcs) = (tensors.into_iter().zip(&checksums), checksums.iter().cycle());
        let mut parts = Vec::with_capacity(model.len());
        for part in model {
            parts.extend(match part {
                Part::Bytes(_) => Some(part.clone()),
                Part::Tensor(..) => own.next().map(|(tensor, checksum)| Part::Tensor(tensor, Some(checksum.clone()))),
                Part::Crc { frame, at, size, .. } => crcs.next().map(|checksum| Part::Crc {
                    frame: frame.clone(),
                    at: *at,
                    checksum: checksum.clone(),
                    size: *size,
                }),
            });
        }
        parts
    }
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

enum Data<'a> {
    Bytes(&'a [u8]),
    Tensor(Stored),
}

#[derive(Clone)]
enum Crc {
    Known(u32),
    /// Of a tensor of that many bytes.
    Later(Arc<Checksum>, u64),
}

#[derive(Default)]
struct Zip {
    parts: Vec<Part>,
    offset: u64,
    /// The bytes after the last of `parts`, and the place in them of a CRC that is not known yet.
    frame: Vec<u8>,
    blank: Option<(usize, Arc<Checksum>, u64)>,
    /// Each entry's record, with its CRC between the two halves.
    directory: Vec<(Vec<u8>, Crc, Vec<u8>)>,
}

impl Zip {
    fn push(&mut self, bytes: &[u8]) {
        self.offset += bytes.len() as u64;
        self.frame.extend_from_slice(bytes);
    }

    fn push_crc(&mut self, crc: Crc) {
        match crc {
            Crc::Known(crc) => self.push(&crc.to_le_bytes()),
            Crc::Later(checksum, size) => {
                if self.blank.is_some() {
                    self.end_frame();
                }
                self.blank = Some((self.frame.len(), checksum, size));
                self.push(&[0; 4]);
            }
        }
    }

    fn end_frame(&mut self) {
        let frame = self.frame.drain(..).as_slice().into();
        self.parts.push(match self.blank.take() {
            Some((at, checksum, size)) => Part::Crc { frame, at, checksum, size },
            None => Part::Bytes(frame),
        });
    }

    fn add(&mut self, name: &str, data: Data) {
        let (name, start) = (format!("archive/{name}").into_bytes(), self.offset);
        let size = match &data {
            Data::Bytes(bytes) => bytes.len() as u64,
            Data::Tensor(tensor) => tensor.bytes(),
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

        self.push(&record![0x0403_4b50u32; common, record![0u32, small(0), small(0)], lengths(&extra), name, extra]);
        let crc = match data {
            Data::Bytes(bytes) => {
                self.push(bytes);
                Crc::Known(crc32fast::hash(bytes))
            }
            Data::Tensor(tensor) => {
                let checksum = Arc::new(Checksum::default());
                self.end_frame();
                self.parts.push(Part::Tensor(tensor, Some(checksum.clone())));
                self.offset += size;
                Crc::Later(checksum, size)
            }
        };
        self.push(&record![0x0807_4b50u32]);
        self.push_crc(crc.clone());
        self.push(&if is_large { record![size, size] } else { record![small(size), small(size)] });

        let extra = zip64(&[size, size, start]);
        let attributes = record![0u16, 0u16, 0u16, 0u32, small(start)];
        let after = record![small(size), small(size); lengths(&extra), attributes, name, extra];
        self.directory.push((record![0x0201_4b50u32, ZIP64_VERSION; common], crc, after));
    }

    fn finish(mut self) -> Vec<Part> {
        let (start, entries) = (self.offset, self.directory.len() as u64);
        for (before, crc, after) in std::mem::take(&mut self.directory) {
            self.push(&before);
            self.push_crc(crc);
            self.push(&after);
        }
        let (end, size) = (self.offset, self.offset - start);
        let (few, small) = (entries.min(u16::MAX.into()) as u16, |value: u64| value.min(u32::MAX.into()) as u32);
        self.push(&record![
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
        ]);
        self.push(&record![0x0706_4b50u32, 0u32, end, 1u32]);
        self.push(&record![0x0605_4b50u32, 0u16, 0u16, few, few, small(size), small(start), 0u16]);
        self.end_frame();
        self.parts
    }
}
