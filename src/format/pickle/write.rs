//! Writes protocol 2, with only what `torch.load(weights_only=True)` accepts for tensors and containers.

use serde_json::Value;

use crate::format::Stored;

#[derive(Clone)]
pub enum Py {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    Tuple(Vec<Py>),
    List(Vec<Py>),
    Dict(Vec<(Py, Py)>),
    /// `module.name`.
    Global(String),
    Call(&'static str, Vec<Py>),
    /// An instance of a class, and its state.
    Object(&'static str, Box<Py>),
    Persistent(Box<Py>),
    Tensor(Stored),
}

impl Py {
    pub fn dict<K: Into<String>>(fields: impl IntoIterator<Item = (K, Py)>) -> Self {
        Self::Dict(fields.into_iter().map(|(key, value)| (Self::Text(key.into()), value)).collect())
    }

    pub fn object<const N: usize>(class: &'static str, fields: [(&str, Py); N]) -> Self {
        Self::Object(class, Box::new(Self::dict(fields)))
    }

    pub fn counts(counts: &[u64]) -> Self {
        Self::Tuple(counts.iter().map(|&count| count.into()).collect())
    }

    pub fn size(shape: &[u64]) -> Self {
        Self::Call("torch.Size", vec![Self::counts(shape)])
    }

    /// Whether the two differ at most in the values of their tensors.
    pub fn is_like(&self, other: &Self) -> bool {
        let all = |ours: &[Self], theirs: &[Self]| {
            ours.len() == theirs.len() && ours.iter().zip(theirs).all(|(a, b)| a.is_like(b))
        };
        match (self, other) {
            (Self::None, Self::None) => true,
            (Self::Bool(a), Self::Bool(b)) => a == b,
            (Self::Int(a), Self::Int(b)) => a == b,
            (Self::Float(a), Self::Float(b)) => a.to_bits() == b.to_bits(),
            (Self::Text(a), Self::Text(b)) | (Self::Global(a), Self::Global(b)) => a == b,
            (Self::Tuple(a), Self::Tuple(b)) | (Self::List(a), Self::List(b)) => all(a, b),
            (Self::Dict(a), Self::Dict(b)) => {
                a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.0.is_like(&b.0) && a.1.is_like(&b.1))
            }
            (Self::Call(name, a), Self::Call(other, b)) => name == other && all(a, b),
            (Self::Object(name, a), Self::Object(other, b)) => name == other && a.is_like(b),
            (Self::Persistent(a), Self::Persistent(b)) => a.is_like(b),
            (Self::Tensor(a), Self::Tensor(b)) => (a.dtype, a.shape()) == (b.dtype, b.shape()),
            _ => false,
        }
    }

    /// Appends its tensors, in the order in which they are pickled.
    pub fn move_tensors_to(self, tensors: &mut Vec<Stored>) {
        match self {
            Self::Tuple(items) | Self::List(items) | Self::Call(_, items) => {
                items.into_iter().for_each(|item| item.move_tensors_to(tensors));
            }
            Self::Dict(pairs) => {
                pairs.into_iter().flat_map(<[Py; 2]>::from).for_each(|item| item.move_tensors_to(tensors))
            }
            Self::Object(_, inner) | Self::Persistent(inner) => inner.move_tensors_to(tensors),
            Self::Tensor(tensor) => tensors.push(tensor),
            Self::None | Self::Bool(_) | Self::Int(_) | Self::Float(_) | Self::Text(_) | Self::Global(_) => {}
        }
    }

    /// `tensor` says what to write in place of each tensor.
    pub fn dumps(&self, tensor: &mut dyn FnMut(&Stored) -> Py) -> Vec<u8> {
        let mut bytes = vec![0x80, 2];
        self.emit(&mut bytes, tensor);
        bytes.push(b'.');
        bytes
    }

    fn emit(&self, out: &mut Vec<u8>, tensor: &mut dyn FnMut(&Stored) -> Py) {
        let mut group = |open: &[u8], items: &mut dyn Iterator<Item = &Py>, close: &[u8], out: &mut Vec<u8>| {
            out.extend(open);
            items.for_each(|item| item.emit(out, tensor));
            out.extend(close);
        };
        let global =
            |name: &str| name.rsplit_once('.').map(|(module, name)| format!("c{module}\n{name}\n")).unwrap_or_default();
        match self {
            Self::None => out.push(b'N'),
            Self::Bool(flag) => out.push(if *flag { 0x88 } else { 0x89 }),
            Self::Int(n) => match i32::try_from(*n) {
                Ok(n) => out.extend([b'J'].into_iter().chain(n.to_le_bytes())),
                Err(_) => out.extend([0x8a, 8].into_iter().chain(n.to_le_bytes())),
            },
            Self::Float(x) => out.extend([b'G'].into_iter().chain(x.to_be_bytes())),
            Self::Text(text) => {
                out.extend([b'X'].into_iter().chain((text.len() as u32).to_le_bytes()).chain(text.bytes()))
            }
            Self::Tuple(items) => group(b"(", &mut items.iter(), b"t", out),
            Self::List(items) => group(b"](", &mut items.iter(), b"e", out),
            Self::Dict(pairs) => group(b"}(", &mut pairs.iter().flat_map(|(key, value)| [key, value]), b"u", out),
            Self::Global(name) => out.extend(global(name).bytes()),
            Self::Call(function, arguments) => {
                group((global(function) + "(").as_bytes(), &mut arguments.iter(), b"tR", out)
            }
            Self::Object(class, state) => {
                group(&[global(class).as_bytes(), b")\x81"].concat(), &mut [&**state].into_iter(), b"b", out)
            }
            Self::Persistent(id) => group(b"", &mut [&**id].into_iter(), b"Q", out),
            Self::Tensor(stored) => tensor(stored).emit(out, tensor),
        }
    }
}

impl From<u64> for Py {
    fn from(count: u64) -> Self {
        Self::Int(count as i64)
    }
}

impl From<&str> for Py {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<&Value> for Py {
    fn from(value: &Value) -> Self {
        match value {
            Value::Null => Self::None,
            Value::Bool(flag) => Self::Bool(*flag),
            Value::Number(number) => {
                number.as_i64().map_or(Self::Float(number.as_f64().unwrap_or(f64::NAN)), Self::Int)
            }
            Value::String(text) => {
                crate::marked::as_number(value).map_or_else(|| Self::Text(text.clone()), Self::Float)
            }
            Value::Array(items) => Self::List(items.iter().map(Self::from).collect()),
            Value::Object(fields) => Self::dict(fields.iter().map(|(key, value)| (key.as_str(), value.into()))),
        }
    }
}
