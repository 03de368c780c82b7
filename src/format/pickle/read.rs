//! The pickle machine, for protocols 1 to 5.

use std::fmt::Display;

use foldhash::HashMap;

use super::instruction::{self, Survey, unsigned};
use super::{Id, Ids, Node, Object, Pickle, RECORD, Ref};
use crate::error::Error;
use crate::limits;

/// Why reading stopped early.
#[derive(Debug, PartialEq)]
pub enum Stop {
    /// More bytes are needed.
    Truncated,
    Malformed(String),
    /// With the limit that it is past.
    TooLarge(String),
}

impl Stop {
    /// The error for `file`. `damaged` words the one for a file that cannot be intact.
    pub fn about(self, file: impl Display, damaged: impl FnOnce(String) -> Error) -> Error {
        match self {
            Self::Truncated => damaged("its pickle ends too early".into()),
            Self::Malformed(cause) => damaged(format!("its pickle {cause}")),
            Self::TooLarge(limit) => limits::exceeded(file, limit),
        }
    }
}

type Outcome<T> = Result<T, Stop>;

fn malformed(cause: &str) -> Stop {
    Stop::Malformed(cause.into())
}

/// Is shown the class and the fields of each object once it is built, and may keep it as a numbered record.
pub type Recorder<'r> = &'r mut dyn FnMut(&str, Ref) -> Option<u32>;

fn too_many() -> Stop {
    Stop::TooLarge(format!("{} objects in a pickle", limits::PICKLE_OBJECTS))
}

impl Pickle {
    /// Reads one pickle, and leaves `bytes` at what follows it.
    pub fn parse(bytes: &mut &[u8]) -> Outcome<Self> {
        let survey = Survey::of(bytes, limits::PICKLE_OBJECTS);
        if survey.objects > limits::PICKLE_OBJECTS {
            return Err(too_many());
        }
        Self::run(bytes, survey, &mut |_, _| None)
    }

    /// The same, where the objects that `recorder` keeps, and all inside them, take no room and do not count.
    pub fn parse_records(bytes: &mut &[u8], recorder: Recorder) -> Outcome<Self> {
        Self::run(bytes, Survey::of(bytes, usize::MAX), recorder)
    }

    fn run(bytes: &mut &[u8], survey: Survey, recorder: Recorder) -> Outcome<Self> {
        let mut machine = Machine { nodes: vec![Node::None], survey, shared: 1, ..Machine::default() };
        loop {
            match instruction::next(bytes)? {
                (b'.', _) => return Ok(Self { root: machine.pop()?, nodes: machine.nodes }),
                (b'b', _) if machine.record(recorder)? => {}
                (opcode, operand) if instruction::is_update(opcode) => machine.update(opcode, operand)?,
                (opcode, operand) => machine.make(opcode, operand)?,
            }
            if machine.stack.len() + machine.marks.len() > limits::PICKLE_STACK {
                return Err(Stop::TooLarge(format!("{} objects on a pickle's stack", limits::PICKLE_STACK)));
            }
            if machine.nodes.len() > limits::PICKLE_OBJECTS + 1 {
                return Err(too_many());
            }
        }
    }
}

#[derive(Default)]
struct Machine {
    nodes: Vec<Node>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    survey: Survey,
    /// Only the places that are ever fetched.
    memo: HashMap<usize, Id>,
    memoised: usize,
    /// Nodes before this one may be reached in more ways than one, and so can never be taken back.
    shared: usize,
}

impl Machine {
    fn push(&mut self, node: Node) {
        self.stack.push(if let Node::None = node { 0 } else { self.nodes.len() as Id });
        self.nodes.extend(Some(node).filter(|node| !matches!(node, Node::None)));
    }

    /// Offers the object that is about to get its state to `recorder`, and says whether that kept it.
    fn record(&mut self, recorder: Recorder) -> Outcome<bool> {
        let [.., object, state] = self.stack[self.marks.last().copied().unwrap_or(0)..] else { return Ok(false) };
        let (built, fields) = (Ref::new(&self.nodes, object), Ref::new(&self.nodes, state));
        // With `__slots__`, state is a pair of dicts.
        let fields = [fields.at(1), fields.at(0)].into_iter().find(|dict| dict.pairs().len() > 0).unwrap_or(fields);
        let Some(number) = built.is_object().then(|| recorder(built.class_name(), fields)).flatten() else {
            return Ok(false);
        };
        if number as usize > 3 * limits::CHUNKS {
            return Err(Stop::TooLarge(format!("{} chunks", limits::CHUNKS)));
        }
        // Its arguments came just before it, and its state is all that came after.
        let has_own_arguments = built.arguments().identity() + 1 == object && built.arguments().items().len() == 0;
        self.nodes[object as usize] = Node::Record(number);
        self.nodes.truncate(self.shared.max(object as usize - usize::from(has_own_arguments)));
        self.stack.truncate(self.stack.len() - 2);
        self.stack.push(RECORD | number);
        Ok(true)
    }

    fn top(&self) -> Outcome<Id> {
        let is_visible = self.stack.len() > self.marks.last().copied().unwrap_or(0);
        self.stack.last().copied().filter(|_| is_visible).ok_or_else(|| malformed("takes from an empty stack"))
    }

    fn pop(&mut self) -> Outcome<Id> {
        self.top().inspect(|_| self.stack.truncate(self.stack.len() - 1))
    }

    fn pop_several(&mut self, count: usize) -> Outcome<Ids> {
        let mut ids = (0..count).map(|_| self.pop()).collect::<Outcome<Ids>>()?;
        ids.reverse();
        Ok(ids)
    }

    fn pop_marked(&mut self) -> Outcome<Ids> {
        let mark = self.marks.pop().ok_or_else(|| malformed("closes a group that it never opened"))?;
        Ok(self.stack.drain(mark..).collect())
    }

    fn node(&self, id: Id) -> &Node {
        Ref::new(&self.nodes, id).node()
    }

    fn make(&mut self, opcode: u8, operand: &[u8]) -> Outcome<()> {
        let text = || String::from_utf8_lossy(operand);
        let node = match opcode {
            b'N' => Node::None,
            0x88 | 0x89 => Node::Bool(opcode == 0x88),
            b'K' | b'M' => Node::Int(unsigned(operand) as i64),
            b'J' | 0x8a | 0x8b => integer(operand),
            b'I' | b'L' => match text().trim_end_matches(['L', '\n']) {
                flag @ ("00" | "01") => Node::Bool(flag == "01"),
                digits => digits.parse().map_or(Node::Opaque, Node::Int),
            },
            b'G' => operand.try_into().map_or(Node::Opaque, |bytes| Node::Float(f64::from_be_bytes(bytes))),
            b'U' | b'X' | b'T' | 0x8c | 0x8d => Node::Text(text().into()),
            b'C' | b'B' | 0x8e | 0x96 => Node::Opaque,
            b')' | b']' | 0x8f => Node::Sequence(Ids::new()),
            0x85..=0x87 => Node::Sequence(self.pop_several(usize::from(opcode - 0x84))?),
            b't' | b'l' | 0x91 => Node::Sequence(self.pop_marked()?),
            b'}' => Node::Dict(Ids::new()),
            b'd' => Node::Dict(self.pop_marked()?),
            b'c' => Node::Global(text().trim_end().replace('\n', ".").into()),
            0x93 => match self.pop_several(2)?.iter().map(|&id| self.node(id)).collect::<Vec<_>>()[..] {
                [Node::Text(module), Node::Text(name)] if module.len() + name.len() < 512 => {
                    Node::Global(format!("{module}.{name}").into())
                }
                _ => return Err(malformed("names a class with something other than two short strings")),
            },
            b'R' | 0x81 | 0x92 => {
                let parts = self.pop_several(if opcode == 0x92 { 3 } else { 2 })?;
                self.call(parts[0], parts[1])
            }
            b'Q' => Node::Persistent(self.pop()?),
            _ => return Err(Stop::Malformed(format!("has the unknown opcode {opcode:#04x}"))),
        };
        self.push(node);
        Ok(())
    }

    fn call(&mut self, class: Id, arguments: Id) -> Node {
        let mut object = Object { class, arguments, ..Object::default() };
        // Python 2 passed an OrderedDict its items as a list of pairs. Each list is taken once, so sharing cannot multiply it.
        let first = if let Node::Sequence(all) = self.node(arguments) { all.first().copied() } else { None };
        if let Some(list) =
            first.filter(|_| matches!(self.node(class), Node::Global(name) if &**name == "collections.OrderedDict"))
            && let Some(Node::Sequence(pairs)) = self.nodes.get_mut(list as usize)
        {
            for pair in std::mem::take(pairs) {
                if let Node::Sequence(pair) = self.node(pair) {
                    object.contents.get_or_insert_default().pairs.extend(pair.first_chunk::<2>().into_iter().flatten());
                }
            }
        }
        Node::Object(object)
    }

    fn update(&mut self, opcode: u8, operand: &[u8]) -> Outcome<()> {
        match opcode {
            b'(' => self.marks.push(self.stack.len()),
            b'0' => drop(self.pop()?),
            b'1' => drop(self.pop_marked()?),
            b'2' => {
                self.stack.push(self.top()?);
                self.shared = self.nodes.len();
            }
            b'q' | b'r' | 0x94 => {
                let (place, top) = (if opcode == 0x94 { self.memoised } else { unsigned(operand) }, self.top()?);
                if place > 2 * (self.memoised + self.nodes.len()) + 256 {
                    return Err(malformed("numbers its objects out of order"));
                }
                self.memoised += 1;
                if self.survey.is_fetched(place) {
                    self.memo.insert(place, top);
                    self.shared = self.nodes.len();
                }
            }
            b'h' | b'j' => {
                let stored = self.memo.get(&unsigned(operand));
                self.stack.push(*stored.ok_or_else(|| malformed("refers to an object that it never stored"))?);
            }
            b'a' | b'e' | 0x90 | b's' | b'u' | b'b' => {
                let ids = match opcode {
                    b'a' | b'b' => self.pop_several(1)?,
                    b's' => self.pop_several(2)?,
                    _ => self.pop_marked()?,
                };
                let top = self.top()? as usize;
                if top < self.shared {
                    self.shared = self.nodes.len();
                }
                match (self.nodes.get_mut(top).unwrap_or(&mut Node::None), opcode) {
                    (Node::Object(object), b'b') => object.state = ids[0],
                    (Node::Dict(pairs), b's' | b'u') if ids.len().is_multiple_of(2) => pairs.extend(ids),
                    (Node::Object(object), b's' | b'u') if ids.len().is_multiple_of(2) => {
                        object.contents.get_or_insert_default().pairs.extend(ids)
                    }
                    (Node::Sequence(items), b'a' | b'e' | 0x90) => items.extend(ids),
                    (Node::Object(object), b'a' | b'e' | 0x90) => {
                        object.contents.get_or_insert_default().items.extend(ids)
                    }
                    _ => return Err(malformed("adds to something that is no container")),
                }
            }
            // The protocol, and frames.
            _ => {}
        }
        Ok(())
    }
}

/// Little-endian two's complement.
fn integer(bytes: &[u8]) -> Node {
    let sign = if bytes.last().is_some_and(|byte| *byte >= 0x80) { -1 } else { 0 };
    if bytes.len() > 8 {
        Node::Opaque
    } else {
        Node::Int(bytes.iter().rev().fold(sign, |n, byte| n << 8 | i64::from(*byte)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_only_recorded() {
        let pickle = Pickle::parse(&mut &b"\x80\x02cos\nsystem\nX\x04\x00\x00\x00true\x85R."[..]).unwrap();
        assert_eq!((pickle.root().class(), pickle.root().arguments().at(0).text()), ("os.system", Some("true")));
    }

    #[test]
    fn a_dict_may_hold_itself() {
        // pickle.dumps(d, 4) of d = {"n": -2 ** 40}; d["me"] = d
        let bytes = b"\x80\x04\x95\x18\x00\x00\x00\x00\x00\x00\x00}\x94(\x8c\x01n\x94\x8a\x06\x00\x00\x00\x00\x00\xff\x8c\x02me\x94h\x00u.";
        let pickle = Pickle::parse(&mut &bytes[..]).unwrap();
        assert_eq!(pickle.root().get("me").get("me").get("n").plain(), Some((-(1i64 << 40)).into()));
        assert_eq!(Pickle::parse(&mut &bytes[..20]).unwrap_err(), Stop::Truncated);
    }
}
