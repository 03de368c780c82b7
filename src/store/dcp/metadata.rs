//! Reads `.metadata`, which has a record for each chunk of each tensor. A large run has millions.

use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};

use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::format::pickle::{Pickle, Ref};
use crate::format::torch;
use crate::io::{Blob, Inputs, Location};
use crate::mesh::Shape;
use crate::{limits, threads};

/// A start or a size, by its position in [`Metadata::points`].
pub type Point = u32;

/// The bytes of one chunk or object.
#[derive(Clone, Copy)]
pub struct Range {
    pub file: u32,
    pub offset: u64,
    pub length: u64,
}

pub struct Described {
    pub dtype: DType,
    pub shape: Vec<u64>,
    /// The start and size of each.
    pub chunks: Vec<(Point, Point)>,
    /// Where the chunk at each start is stored, in order of the starts' numbers.
    pub ranges: Vec<(Point, Range)>,
}

#[derive(Default)]
pub struct Metadata {
    pub tensors: IndexMap<String, Described>,
    pub objects: IndexMap<String, Range>,
    pub points: IndexSet<Shape, RandomState>,
    pub files: std::sync::Arc<[std::sync::Arc<dyn Blob>]>,
    /// The nested keys that each key was joined from, and which of those are positions in a list.
    pub paths: foldhash::HashMap<String, Vec<(String, bool)>>,
}

/// One of the three objects that the pickle has for each chunk.
#[derive(Clone, Copy)]
enum Record {
    Chunk {
        start: Point,
        size: Point,
    },
    /// An object has no start.
    Index {
        key: u32,
        start: Option<Point>,
    },
    Place(Range),
    /// A place whose bytes are compressed or encrypted.
    Transformed,
}

/// What is kept of those objects while the pickle is read.
#[derive(Default)]
struct Records {
    all: Vec<Record>,
    points: IndexSet<Shape, RandomState>,
    keys: IndexSet<String, RandomState>,
    files: IndexSet<String, RandomState>,
}

fn number_of(name: Ref, names: &mut IndexSet<String, RandomState>) -> Option<u32> {
    let name = name.text().filter(|name| name.len() <= limits::NAME_BYTES)?;
    Some(names.get_index_of(name).unwrap_or_else(|| names.insert_full(name.into()).0) as u32)
}

impl Records {
    fn point(&mut self, value: Ref) -> Option<Point> {
        Some(self.points.insert_full(value.counts().filter(|all| all.len() <= limits::AXES)?.into()).0 as u32)
    }

    /// The number of the record that stands for an object, if it is one of those and is readable.
    fn add(&mut self, class: &str, fields: Ref) -> Option<u32> {
        let record = match class {
            "ChunkStorageMetadata" => {
                Record::Chunk { start: self.point(fields.get("offsets"))?, size: self.point(fields.get("sizes"))? }
            }
            "MetadataIndex" => {
                let key = number_of(fields.get("fqn"), &mut self.keys)?;
                Record::Index { key, start: self.point(fields.get("offset")) }
            }
            "_StorageInfo" if fields.get("transform_descriptors").items().len() > 0 => Record::Transformed,
            "_StorageInfo" => Record::Place(Range {
                file: number_of(fields.get("relative_path"), &mut self.files)?,
                offset: fields.get("offset").count()?,
                length: fields.get("length").count()?,
            }),
            _ => return None,
        };
        self.all.push(record);
        Some(self.all.len() as u32 - 1)
    }

    fn get(&self, value: Ref) -> Option<Record> {
        self.all.get(value.record()? as usize).copied()
    }

    fn describe(&self, item: Ref) -> Option<Described> {
        let properties = item.get("properties");
        let dtype = torch::dtype(properties.state().at(0)).or_else(|| torch::dtype(properties.get("dtype")))?;
        let shape = item.get("size").counts().filter(|shape| limits::elements(shape).is_ok())?;
        let chunks = item.get("chunks").items().map(|chunk| match self.get(chunk)? {
            Record::Chunk { start, size } if limits::elements(&self.points[size as usize]).is_ok() => {
                Some((start, size))
            }
            _ => None,
        });
        Some(Described { dtype, shape, chunks: chunks.collect::<Option<_>>()?, ranges: vec![] })
    }
}

fn damaged(location: &Location, cause: impl std::fmt::Display) -> Error {
    err!(Checkpoint: Damaged, "{location} is damaged: {cause}").help("copy it again, or use another save")
}

impl Metadata {
    pub fn read(folder: &Location, location: &Location, inputs: &Inputs) -> Result<Self> {
        let (mut records, mut metadata) = (Records::default(), Self::default());
        let bytes = inputs.open(location)?.read_all(limits::PICKLE_BYTES)?;
        if bytes.first() != Some(&0x80) {
            return Err(crate::format::not_a_checkpoint(&location.to_string(), &bytes[..bytes.len().min(64)]));
        }
        let pickle = Pickle::parse_records(&mut &bytes[..], &mut |class, fields| records.add(class, fields));
        let pickle = pickle.map_err(|stop| stop.about(location, |cause| damaged(location, cause)))?;
        drop(bytes);

        let name = |key: Ref| {
            let name = key.text().filter(|key| key.len() <= limits::NAME_BYTES);
            name.map(String::from).ok_or_else(|| damaged(location, "a key is not a name"))
        };
        let (root, mut chunks) = (pickle.root(), 0);
        let is_tensor = |(_, item): &(Ref, Ref)| item.class_name() == "TensorStorageMetadata";
        for (key, item) in root.get("state_dict_metadata").pairs().filter(is_tensor) {
            chunks += item.get("chunks").items().len() + 1;
            if chunks > limits::CHUNKS || metadata.tensors.len() > limits::TENSORS {
                let what = format!("{} chunks, and {} tensors", limits::CHUNKS, limits::TENSORS);
                return Err(limits::exceeded(location, what));
            }
            let key = name(key)?;
            let unreadable = || damaged(location, format!("{key} has no readable dtype, shape or chunks"));
            metadata.tensors.insert(key.clone(), records.describe(item).ok_or_else(unreadable)?);
        }
        let open = |path: &&String| {
            let file = folder.join_untrusted(path, location)?;
            inputs.open(&file).or_else(|error| {
                crate::store::missing_files(folder, (!file.is_file()?).then(|| path.to_string()))?;
                Err(error)
            })
        };
        metadata.files = threads::map(&records.files.iter().collect::<Vec<_>>(), open)?.into();
        metadata.place(root.get("storage_data"), &records, folder, location)?;
        for (key, path) in root.get("planner_data").pairs().filter(|(_, path)| path.items().len() <= limits::NESTING) {
            let words: Vec<_> = path.items().filter_map(|word| Some((word.key()?, word.text().is_none()))).collect();
            let key = name(key)?;
            if words.iter().map(|(word, _)| word.as_str()).collect::<Vec<_>>().join(".") == key {
                metadata.paths.insert(key, words);
            }
        }
        Ok(Self { points: records.points, ..metadata })
    }

    /// Gives each tensor and object the ranges that `stored` has for it.
    fn place(&mut self, stored: Ref, records: &Records, folder: &Location, location: &Location) -> Result<()> {
        if stored.pairs().len() > limits::CHUNKS {
            return Err(limits::exceeded(location, format!("{} chunks", limits::CHUNKS)));
        }
        let tensor_of: Vec<_> = records.keys.iter().map(|key| self.tensors.get_index_of(key)).collect();
        for (index, place) in stored.pairs() {
            let (key, start, range) = match (records.get(index), records.get(place)) {
                (Some(Record::Index { key, start }), Some(Record::Place(range))) => (key as usize, start, range),
                (_, Some(Record::Transformed)) => {
                    return Err(err!(Checkpoint, "the chunks in {folder} are compressed or encrypted")
                        .help("save without stream transforms"));
                }
                _ => return Err(damaged(location, "a chunk has no key, file or position")),
            };
            crate::io::check_range(&*self.files[range.file as usize], range.offset, range.length)?;
            match (start, tensor_of[key]) {
                (Some(start), Some(tensor)) => self.tensors[tensor].ranges.push((start, range)),
                (Some(_), None) => {}
                (None, _) => _ = self.objects.insert(records.keys[key].clone(), range),
            }
        }
        for tensor in self.tensors.values_mut() {
            tensor.ranges.sort_by_key(|(start, _)| *start);
            tensor.ranges.shrink_to_fit();
        }
        Ok(())
    }
}

impl Described {
    /// As in a dict, the last entry counts.
    pub fn range_at(&self, start: Point) -> Option<Range> {
        let (found, range) = self.ranges[..self.ranges.partition_point(|(other, _)| *other <= start)].last()?;
        (*found == start).then_some(*range)
    }
}
