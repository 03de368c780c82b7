//! The pickle machine, for protocols 1 to 5.

use super::instruction::{self, unsigned};
use super::{Id, Node, Object, Pickle};
use crate::limits;

/// Why reading stopped early.
#[derive(Debug, PartialEq)]
pub enum Stop {
    /// More bytes are needed.
    Truncated,
    Malformed(String),
}

impl std::fmt::Display for Stop {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Truncated => f.write_str("its pickle ends too early"),
            Self::Malformed(cause) => write!(f, "its pickle {cause}"),
        }
    }
}

type Outcome<T> = Result<T, Stop>;

fn malformed(cause: &str) -> Stop {
    Stop::Malformed(cause.into())
}

impl Pickle {
    /// Reads one pickle, and leaves `bytes` at what follows it.
    pub fn parse(bytes: &mut &[u8]) -> Outcome<Self> {
        instruction::check_count(bytes)?;
        let mut machine = Machine { nodes: vec![Node::None], ..Machine::default() };
        loop {
            match instruction::next(bytes)? {
                (b'.', _) => return Ok(Self { root: machine.pop()?, nodes: machine.nodes }),
                (opcode, operand) if instruction::is_update(opcode) => machine.update(opcode, operand)?,
                (opcode, operand) => machine.make(opcode, operand)?,
            }
            if machine.stack.len() + machine.marks.len() > limits::PICKLE_STACK {
                return Err(Stop::Malformed(format!("has more than {} objects on its stack", limits::PICKLE_STACK)));
            }
        }
    }
}

#[derive(Default)]
struct Machine {
    nodes: Vec<Node>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: Vec<Option<Id>>,
    memoised: usize,
}

impl Machine {
    fn push(&mut self, node: Node) {
        self.stack.push(if let Node::None = node { 0 } else { self.nodes.len() as Id });
        self.nodes.extend(Some(node).filter(|node| !matches!(node, Node::None)));
    }

    fn top(&self) -> Outcome<Id> {
        let is_visible = self.stack.len() > self.marks.last().copied().unwrap_or(0);
        self.stack.last().copied().filter(|_| is_visible).ok_or_else(|| malformed("takes from an empty stack"))
    }

    fn pop(&mut self) -> Outcome<Id> {
        self.top().inspect(|_| self.stack.truncate(self.stack.len() - 1))
    }

    fn pop_several(&mut self, count: usize) -> Outcome<Vec<Id>> {
        let mut ids = (0..count).map(|_| self.pop()).collect::<Outcome<Vec<_>>>()?;
        ids.reverse();
        Ok(ids)
    }

    fn pop_marked(&mut self) -> Outcome<Vec<Id>> {
        let mark = self.marks.pop().ok_or_else(|| malformed("closes a group that it never opened"))?;
        Ok(self.stack.split_off(mark))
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
            b')' | b']' | 0x8f => Node::Sequence(vec![]),
            0x85..=0x87 => Node::Sequence(self.pop_several(usize::from(opcode - 0x84))?),
            b't' | b'l' | 0x91 => Node::Sequence(self.pop_marked()?),
            b'}' => Node::Dict(vec![]),
            b'd' => Node::Dict(self.pop_marked()?),
            b'c' => Node::Global(text().trim_end().replace('\n', ".").into()),
            0x93 => match self.pop_several(2)?.iter().map(|&id| &self.nodes[id as usize]).collect::<Vec<_>>()[..] {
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
        let first = if let Node::Sequence(all) = &self.nodes[arguments as usize] { all.first().copied() } else { None };
        if let Some(list) = first.filter(
            |_| matches!(&self.nodes[class as usize], Node::Global(name) if &**name == "collections.OrderedDict"),
        ) && let Node::Sequence(pairs) = &mut self.nodes[list as usize]
        {
            for pair in std::mem::take(pairs) {
                if let Node::Sequence(pair) = &self.nodes[pair as usize] {
                    object.pairs.extend(pair.first_chunk::<2>().into_iter().flatten());
                }
            }
        }
        Node::Object(Box::new(object))
    }

    fn update(&mut self, opcode: u8, operand: &[u8]) -> Outcome<()> {
        match opcode {
            b'(' => self.marks.push(self.stack.len()),
            b'0' => drop(self.pop()?),
            b'1' => drop(self.pop_marked()?),
            b'2' => self.stack.push(self.top()?),
            b'q' | b'r' | 0x94 => {
                let index = if opcode == 0x94 { self.memoised } else { unsigned(operand) };
                if index > 2 * self.nodes.len() + 256 {
                    return Err(malformed("numbers its objects out of order"));
                }
                self.memo.resize(self.memo.len().max(index + 1), None);
                let top = self.top()?;
                self.memoised += usize::from(self.memo[index].replace(top).is_none());
            }
            b'h' | b'j' => {
                let index = unsigned(operand);
                self.stack.push(
                    self.memo
                        .get(index)
                        .copied()
                        .flatten()
                        .ok_or_else(|| malformed("refers to an object that it never stored"))?,
                );
            }
            b'a' | b'e' | 0x90 | b's' | b'u' | b'b' => {
                let ids = match opcode {
                    b'a' | b'b' => self.pop_several(1)?,
                    b's' => self.pop_several(2)?,
                    _ => self.pop_marked()?,
                };
                let top = self.top()? as usize;
                match (&mut self.nodes[top], opcode) {
                    (Node::Object(object), b'b') => object.state = Some(ids[0]),
                    (Node::Dict(pairs), b's' | b'u') if ids.len().is_multiple_of(2) => pairs.extend(ids),
                    (Node::Object(object), b's' | b'u') if ids.len().is_multiple_of(2) => object.pairs.extend(ids),
                    (Node::Sequence(items), b'a' | b'e' | 0x90) => items.extend(ids),
                    (Node::Object(object), b'a' | b'e' | 0x90) => object.items.extend(ids),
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
