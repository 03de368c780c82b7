//! Pickles as inert data. A call is recorded and never made, so any class may appear.

mod instruction;
mod read;
mod write;

use serde_json::Value;

pub use read::Stop;
pub use write::Py;

use crate::marked;

type Id = u32;
type Ids = smallvec::SmallVec<[Id; 4]>;

/// An id with this bit is the number of a record, and has no node.
const RECORD: Id = 1 << 31;

const MOST_FIELDS: usize = 4096;

#[derive(Debug)]
enum Node {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(Box<str>),
    /// Bytes, or an integer too wide for 64 bits.
    Opaque,
    /// A tuple, list or set.
    Sequence(Ids),
    /// Keys and values in turn.
    Dict(Ids),
    /// `module.name`.
    Global(Box<str>),
    Object(Object),
    Persistent(Id),
    /// An object that the reader's caller has kept under this number.
    Record(u32),
}

#[derive(Debug, Default)]
struct Object {
    class: Id,
    arguments: Id,
    state: Id,
    /// Few have any.
    contents: Option<Box<Contents>>,
}

/// What was set on an object as on a dict, or appended as to a list.
#[derive(Debug, Default)]
struct Contents {
    pairs: Vec<Id>,
    items: Vec<Id>,
}

/// Objects refer to each other by index, so cycles and deep nesting cost nothing to hold or free.
#[derive(Debug)]
pub struct Pickle {
    nodes: Vec<Node>,
    root: Id,
}

impl Pickle {
    pub fn root(&self) -> Ref<'_> {
        Ref::new(&self.nodes, self.root)
    }

    pub fn persistent_ids(&self) -> impl Iterator<Item = Ref<'_>> {
        self.nodes
            .iter()
            .filter_map(|node| if let Node::Persistent(id) = *node { Some(Ref::new(&self.nodes, id)) } else { None })
    }
}

/// One object. Asking for a part that it lacks gives `None`, Python's, so that lookups can be chained.
#[derive(Clone, Copy)]
pub struct Ref<'a> {
    nodes: &'a [Node],
    id: Id,
}

impl<'a> Ref<'a> {
    fn new(nodes: &'a [Node], id: Id) -> Self {
        Self { nodes, id }
    }

    fn node(self) -> &'a Node {
        self.nodes.get(self.id as usize).unwrap_or(&Node::Opaque)
    }

    /// Its number, if it was kept as a record by [`Pickle::parse_records`].
    pub fn record(self) -> Option<u32> {
        match self.node() {
            Node::Record(number) => Some(*number),
            _ => (self.id & RECORD != 0).then_some(self.id & !RECORD),
        }
    }

    /// The first node is always `None`.
    fn to(self, id: Option<&Id>) -> Self {
        Self { id: id.copied().unwrap_or(0), ..self }
    }

    fn object(self) -> Option<&'a Object> {
        if let Node::Object(object) = self.node() { Some(object) } else { None }
    }

    pub fn identity(self) -> u32 {
        self.id
    }

    pub fn is_none(self) -> bool {
        matches!(self.node(), Node::None)
    }

    pub fn is_object(self) -> bool {
        self.object().is_some()
    }

    pub fn is_true(self) -> bool {
        matches!(self.node(), Node::Bool(true))
    }

    /// An enumeration's member counts as its value.
    pub fn count(self) -> Option<u64> {
        let value = if self.object().is_some() { self.arguments().at(0) } else { self };
        match value.node() {
            Node::Int(n) => u64::try_from(*n).ok(),
            Node::Float(x) if x.fract() == 0.0 && *x >= 0.0 => Some(*x as u64),
            _ => None,
        }
    }

    pub fn text(self) -> Option<&'a str> {
        if let Node::Text(text) = self.node() { Some(text) } else { None }
    }

    /// A dict's key, as part of a name.
    pub fn key(self) -> Option<String> {
        if let Node::Int(n) = self.node() { Some(n.to_string()) } else { self.text().map(String::from) }
    }

    pub fn global(self) -> Option<&'a str> {
        if let Node::Global(name) = self.node() { Some(name) } else { None }
    }

    /// The class or function that made it, with its module.
    pub fn class(self) -> &'a str {
        self.to(self.object().map(|object| &object.class)).global().unwrap_or_default()
    }

    /// The same without its module, which changes between releases.
    pub fn class_name(self) -> &'a str {
        self.class().rsplit('.').next().unwrap_or_default()
    }

    pub fn arguments(self) -> Self {
        self.to(self.object().map(|object| &object.arguments))
    }

    pub fn state(self) -> Self {
        self.to(self.object().map(|object| &object.state))
    }

    pub fn persistent_id(self) -> Self {
        self.to(if let Node::Persistent(id) = self.node() { Some(id) } else { None })
    }

    fn ids(self) -> &'a [Id] {
        match self.node() {
            Node::Sequence(items) => items,
            Node::Object(Object { contents: Some(contents), .. }) => &contents.items,
            _ => &[],
        }
    }

    pub fn items(self) -> impl ExactSizeIterator<Item = Self> {
        self.ids().iter().map(move |id| self.to(Some(id)))
    }

    pub fn at(self, index: usize) -> Self {
        self.to(self.ids().get(index))
    }

    pub fn pairs(self) -> impl ExactSizeIterator<Item = (Self, Self)> {
        let ids: &[Id] = match self.node() {
            Node::Dict(ids) => ids,
            Node::Object(Object { contents: Some(contents), .. }) => &contents.pairs,
            _ => &[],
        };
        ids.as_chunks().0.iter().map(move |[key, value]| (self.to(Some(key)), self.to(Some(value))))
    }

    /// A dict's value or an object's attribute. With `__slots__`, state is a pair of dicts.
    pub fn get(self, key: &str) -> Self {
        let holders = [self, self.state(), self.state().at(0), self.state().at(1)];
        let found = holders.into_iter().flat_map(Self::pairs).filter(|(name, _)| name.text() == Some(key)).last();
        found.map_or(self.to(None), |(_, value)| value)
    }

    /// The numbers of a tuple, a list or a `torch.Size`.
    pub fn counts(self) -> Option<Vec<u64>> {
        let list = if self.class() == "torch.Size" { self.arguments().at(0) } else { self };
        matches!(list.node(), Node::Sequence(_)).then(|| list.items().map(Self::count).collect())?
    }

    /// Its fields or keys that have [plain](Self::plain) values.
    pub fn plain_fields(self) -> serde_json::Map<String, Value> {
        let fields = self.pairs().chain(self.state().pairs()).take(MOST_FIELDS);
        fields.filter_map(|(key, value)| Some((key.scalar()?.as_str()?.to_owned(), value.plain()?))).collect()
    }

    /// All its fields. Those that are not [plain](Self::plain) are described, so that none seems to be absent.
    pub fn described_fields(self) -> serde_json::Map<String, Value> {
        self.fields_within(&mut { MOST_FIELDS }, 0)
    }

    fn fields_within(self, budget: &mut usize, depth: usize) -> serde_json::Map<String, Value> {
        let mut fields = serde_json::Map::new();
        for (key, value) in self.pairs().chain(self.state().pairs()) {
            if *budget == 0 {
                fields.insert("further fields".into(), marked::unreadable("too many fields"));
                break;
            }
            *budget -= 1;
            let Some(Value::String(key)) = key.scalar() else { continue };
            let value = match value.node() {
                Node::Dict(_) if depth < 4 => value.fields_within(budget, depth + 1).into(),
                _ => value.plain().unwrap_or_else(|| value.describe()),
            };
            fields.insert(key, value);
        }
        fields
    }

    fn describe(self) -> Value {
        let short = |name: &str| name[..name.floor_char_boundary(256)].to_owned();
        match self.node() {
            Node::Float(number) => marked::number(*number),
            Node::Global(name) => marked::mark(&short(name)).into(),
            Node::Object(_) => marked::unreadable(&format!("an object of {}", short(self.class()))),
            _ => marked::unreadable("a long or nested value"),
        }
    }

    /// A constant, a number, a short string, or a short list of those.
    pub fn plain(self) -> Option<Value> {
        match self.node() {
            Node::Sequence(items) if items.len() <= 128 => self.items().map(Self::scalar).collect(),
            _ => self.scalar(),
        }
    }

    fn scalar(self) -> Option<Value> {
        match self.node() {
            Node::None => Some(Value::Null),
            Node::Bool(flag) => Some((*flag).into()),
            Node::Int(n) => Some((*n).into()),
            Node::Float(x) => x.is_finite().then(|| (*x).into()),
            Node::Text(text) => (text.len() <= 256).then(|| text[..].into()),
            _ => None,
        }
    }
}
